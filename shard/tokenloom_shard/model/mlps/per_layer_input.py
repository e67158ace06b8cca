"""Gemma 4's per-layer embeddings: each layer looks the tokens up in a narrow table of its own."""

from collections.abc import Iterator

from torch import Tensor

from tokenloom_shard.checkpoint.reader import Piece
from tokenloom_shard.checkpoint.split import RankSlice
from tokenloom_shard.kernels import cases
from tokenloom_shard.kernels.batch import NO_TOKEN
from tokenloom_shard.kernels.cases.rows import Add, GateRows
from tokenloom_shard.kernels.operands.weights import Weight
from tokenloom_shard.model.forward_context import ForwardContext
from tokenloom_shard.model.linear import ColumnParallelLinear, Linear
from tokenloom_shard.model.loader import WeightLoader, tensors_of
from tokenloom_shard.model.mlps.base import Mlp
from tokenloom_shard.model.sublayer import LayerConfig

TABLE = "embed_tokens_per_layer.weight"  # all layers' tables, side by side
MEAN_SCALE = 2**-0.5  # of the sum of a token's row and of its projected embedding


class PerLayerInput(Mlp):
    """The residual stream gates this layer's input for each token, which is then projected back up.

    The ranks share the table by vocabulary. The matmuls are narrow, so each rank holds them whole.
    """

    gives_sum = True

    # Once loaded.
    _table: Weight
    _padding_row: Weight  # for the tokens of images, which have no id
    _gains: Tensor

    def __init__(self, layer: LayerConfig) -> None:
        super().__init__(layer)
        config = layer.model
        hidden_size = config.hidden_size
        self._width = width = config.hidden_size_per_layer_input
        self._columns = RankSlice(config.num_hidden_layers, (range(layer.index, layer.index + 1),)).times(width)
        self._vocabulary = layer.split(config.vocab_size_per_layer_input).only_range
        self.from_embedding = ColumnParallelLinear({"per_layer_model_projection": self._columns}, hidden_size)
        self.gate = ColumnParallelLinear({layer.name("per_layer_input_gate"): RankSlice.whole(width)}, hidden_size)
        self.up = ColumnParallelLinear({layer.name("per_layer_projection"): RankSlice.whole(hidden_size)}, width)

    @property
    def linears(self) -> list[Linear]:
        return [self.from_embedding, self.gate, self.up]

    @property
    def num_parameters(self) -> int:
        return super().num_parameters + len(self._vocabulary) * self._width

    @property
    def most_packed_at_once(self) -> int:
        return max(super().most_packed_at_once, len(self._vocabulary) * self._width)

    def load(self, loader: WeightLoader) -> None:
        super().load(loader)
        padding_id = self.layer.model.pad_token_id or 0
        self._table = self._load_rows(self._vocabulary, loader)
        self._padding_row = self._load_rows(range(padding_id, padding_id + 1), loader)
        self._gains = loader.gains("per_layer_projection_norm", self._width) * MEAN_SCALE

    def kernel_cases(self, has_adapters: bool) -> Iterator[cases.Case]:
        yield from super().kernel_cases(has_adapters)
        yield cases.Embed(cases.WeightShape.of(self._table))
        yield cases.Norm(self._width, "post")
        yield Add(self._width, "first")
        yield Add(self._width, "residual")
        yield GateRows(self._width, "gelu")

    def tensors(self) -> Iterator[Tensor]:
        yield from super().tensors()
        yield from tensors_of(self._table)
        yield from tensors_of(self._padding_row)
        yield self._gains

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        gates = self.gate.forward(x, context)
        x = context.kernels.gate_rows(self._inputs(context), gates, "gelu")
        return self.up.forward(x, context)

    def _inputs(self, context: ForwardContext) -> Tensor:
        """Give the mean of each token's row and of its embedding, projected and normed."""
        config = self.layer.model
        kernels = context.kernels
        token_ids = context.batch.token_ids
        scale = self._width**0.5 * MEAN_SCALE
        rows = context.all_reduce(kernels.embed(token_ids, self._table, self._vocabulary.start, scale))
        kernels.add(rows, kernels.embed(token_ids, self._padding_row, NO_TOKEN, scale))

        assert context.embedded is not None
        projected = self.from_embedding.forward(context.embedded, context)
        epsilon = config.rms_norm_eps * config.hidden_size  # as if it had been divided by the root of that size
        return kernels.add(rows, kernels.norm(projected, None, self._gains, epsilon))

    def _load_rows(self, rows: range, loader: WeightLoader) -> Weight:
        shape = (self.layer.model.vocab_size_per_layer_input, self._columns.total)
        piece = Piece(TABLE, shape, rows, self._columns.only_range)
        return loader.table(piece)
