"""A checkpoint's multi-token prediction head, which guesses the token after the next."""

from collections.abc import Iterator

from torch import Tensor

from tokenloom_shard.adapters.site import Site
from tokenloom_shard.checkpoint.config import ModelConfig
from tokenloom_shard.checkpoint.reader import Checkpoint
from tokenloom_shard.checkpoint.split import RankSlice
from tokenloom_shard.kernels import cases
from tokenloom_shard.kernels.kv_cache import LayerCache
from tokenloom_shard.kernels.reference import Kernels
from tokenloom_shard.model.forward_context import ForwardContext
from tokenloom_shard.model.layer import Layer
from tokenloom_shard.model.linear import Linear
from tokenloom_shard.model.loader import WeightLoader, tensors_of
from tokenloom_shard.model.stack import Stack
from tokenloom_shard.model.sublayer import LayerConfig


class PredictionHead:
    """One rank's part of a head. Like a sublayer, it is made from the config alone, and loaded later.

    Its row at a position joins the model's final state there with the embedding of the token at the next position. Its
    layers are split over the ranks as the model's are, and one of them has a mixer. It takes no adapters.
    """

    def __init__(self, config: ModelConfig, rank: int, num_ranks: int) -> None:
        self._config = config
        self.style = config.family.prediction
        last = config.num_hidden_layers - 1  # what depends on a layer's index is as in the model's last layer
        self._layers = [
            Layer(LayerConfig(config, last, rank, num_ranks, _name(config, prefix), layer_type))
            for prefix, layer_type in self.style.layers
        ]
        self.sublayers = [sublayer for layer in self._layers for sublayer in layer.sublayers]
        (self.mixer,) = [layer.mixer for layer in self._layers if layer.mixer]
        # The projection is read as two halves, so that its inputs need not be joined. Every rank holds both whole.
        width = config.hidden_size
        outputs = {_name(config, self.style.projection): RankSlice.whole(width)}
        self._from_embedding = Linear(Site(outputs, RankSlice(2 * width, (range(width),))), has_bias=False)
        self._from_state = Linear(Site(outputs, RankSlice(2 * width, (range(width, 2 * width),))), has_bias=False)
        self.linears = [self._from_embedding, self._from_state]

    @property
    def num_parameters(self) -> int:
        return sum(part.num_parameters for part in (*self.linears, *self.sublayers))

    def load(self, loader: WeightLoader) -> None:
        def gains(norm: str) -> Tensor:
            return loader.gains(_name(self._config, norm), self._config.hidden_size)

        self._embedding_norm = gains(self.style.embedding_norm)
        self._state_norm = gains(self.style.state_norm)
        for linear in self.linears:
            linear.load(loader)
        self._stack = Stack(self._layers, _name(self._config, self.style.final_norm), loader)

    def forward(self, embedded: Tensor, states: Tensor, cache: LayerCache, context: ForwardContext) -> Tensor:
        """Give its own states at the batch's output rows, from which the next guesses go on."""
        kernels = context.kernels
        epsilon = self._config.rms_norm_eps
        embedded = kernels.norm(embedded, None, self._embedding_norm, epsilon)
        states = kernels.norm(states, None, self._state_norm, epsilon)
        residual = kernels.logits(embedded, self._from_embedding.weight)  # the matmul that gives float32
        update = self._from_state.forward(states, context)
        return self._stack.forward(
            residual, update, [cache], context, before_final_norm=not self.style.feeds_back_normed
        )

    def normed(self, kernels: Kernels, states: Tensor) -> Tensor:
        """Turn what `forward` gave into the LM head's input."""
        if self.style.feeds_back_normed:
            return states
        return kernels.norm(states, None, self._stack.final_norm, self._config.rms_norm_eps)

    def kernel_cases(self) -> Iterator[cases.Case]:
        yield cases.Norm(self._config.hidden_size, "alone")
        yield cases.Matmul(cases.WeightShape.of(self._from_embedding.weight), is_logits=True)
        yield from self._stack.kernel_cases()
        for part in (self._from_state, *self.sublayers):
            yield from part.kernel_cases(has_adapters=False)

    def tensors(self) -> Iterator[Tensor]:
        yield from (self._embedding_norm, self._state_norm)
        for linear in self.linears:
            yield from tensors_of(linear.weight)
        yield from self._stack.tensors()
        for sublayer in self.sublayers:
            yield from sublayer.tensors()


def why_no_head(config: ModelConfig, checkpoint: Checkpoint) -> str:
    """Say why this checkpoint, of which nothing has been read yet, has no head to run. If it has one, give nothing."""
    style = config.family.prediction
    if config.pooling:
        return f"the task is {config.pooling.task}"
    if not style.layers or config.num_deepstack_layers:
        return f"tokenloom runs no prediction head for a {config.model_type}"
    projection = f"{_name(config, style.projection)}.weight"
    if projection not in checkpoint.unread:
        return f"the checkpoint has no tensor {projection}"
    return ""


def _name(config: ModelConfig, pattern: str) -> str:
    return pattern.format(after_last=config.num_hidden_layers)
