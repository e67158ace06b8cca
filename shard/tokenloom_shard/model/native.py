"""What our own decoder and encoder share."""

from abc import abstractmethod
from collections.abc import Iterator

from torch import Tensor

from tokenloom_shard.checkpoint.config import ModelConfig
from tokenloom_shard.checkpoint.reader import Checkpoint, Piece
from tokenloom_shard.hardware.ranks import TensorParallelGroup
from tokenloom_shard.kernels import cases
from tokenloom_shard.kernels.batch import Batch, BatchBuffer
from tokenloom_shard.kernels.kv_cache import LayerCache
from tokenloom_shard.kernels.reference import Kernels
from tokenloom_shard.model.blueprint import Blueprint
from tokenloom_shard.model.head import load_head
from tokenloom_shard.model.loader import WeightLoader, tensors_of
from tokenloom_shard.model.network import Forward, Network
from tokenloom_shard.scheduler.cache_specs import LayerSpec
from tokenloom_shard.weight_cache.folder import CacheEntry
from tokenloom_shard.weight_cache.packed import PackedWeights


class NativeNetwork(Network):
    """A model that our own code runs, through the kernels' interface. It owns one rank's part of the weights.

    The mixers and MLPs come from a `Blueprint`. A subclass adds what lies around them: embeddings, norms and the
    residual stream. Every rank holds the same residual stream, since each sublayer's terms are all-reduced.
    """

    impl = "tokenloom"
    config: ModelConfig

    def __init__(
        self,
        config: ModelConfig,
        checkpoint: Checkpoint,
        kernels: Kernels,
        group: TensorParallelGroup,
        context_length: int,
        weights: PackedWeights | None = None,
        num_threads: int = 1,
    ):
        """`weights` has those that need no packing, and gets the others. So many threads load layers."""
        weights = weights or PackedWeights()
        self.weights_origin = weights.origin
        self.is_updated = False  # whether other weights have been written over those that it loaded
        self.cache_entry: CacheEntry | None = None  # where its packed weights are kept on disk, if anywhere
        self.config = config
        self.kernels = kernels
        self.group = group
        self.context_length = context_length
        self.bits = checkpoint.bits
        self.blueprint = Blueprint(config, group.rank, group.size)
        self.cache_specs = self.blueprint.cache_specs(kernels, context_length)
        self.pooling_head = load_head(config, checkpoint, kernels)
        loader = WeightLoader(config, checkpoint, kernels, group.rank, context_length, weights, num_threads)
        self._load(loader)
        self._shared_tables = loader.shared_tensors()
        self.digest = checkpoint.digest.hexdigest()

    def cache_specs_by_rank(self) -> list[list[LayerSpec]]:
        size = self.group.size
        blueprints = [Blueprint(self.config, rank, size) for rank in range(size)]
        return [blueprint.cache_specs(self.kernels, self.context_length) for blueprint in blueprints]

    def compile(self, buffer: BatchBuffer, caches: list[LayerCache]) -> Forward:
        run = self.kernels.compile(lambda batch: self.forward(batch, caches), buffer)
        return lambda _: run()

    @abstractmethod
    def forward(self, batch: Batch, caches: list[LayerCache]) -> Tensor:
        """Give the final hidden states of the batch's output rows."""

    def kernel_cases(self, has_adapters: bool) -> Iterator[cases.Case]:
        """Give every use of a kernel that this rank's steps can make, for the start-up check."""
        for sublayer in self.blueprint.sublayers():
            yield from sublayer.kernel_cases(has_adapters)
        for layer in self.pooling_head:
            yield cases.Matmul(cases.WeightShape.of(layer.weight), is_logits=True)
        if self.group.size > 2:  # two ranks leave their sum to the library
            yield cases.RankSum(self.group.size, self.config.hidden_size, is_float32=True)
            yield cases.RankSum(self.group.size, self.config.hidden_size, is_float32=False)
            for width in (1, 3):  # a norm that spans the ranks adds only a few numbers for each row
                yield cases.RankSum(self.group.size, width, is_float32=True)

    def tensors(self) -> Iterator[Tensor]:
        """Give all that came from the checkpoint, in a fixed order. A tensor with two uses is given twice."""
        for sublayer in self.blueprint.sublayers():
            yield from sublayer.tensors()
        for layer in self.pooling_head:
            yield from tensors_of(layer.weight)

    def constants(self) -> Iterator[Tensor]:
        yield from self.tensors()
        yield from self._shared_tables

    @abstractmethod
    def _load(self, loader: WeightLoader) -> None:
        """Load the blueprint's sublayers and all that lies around them, and refuse tensors that are left over."""

    def _our_rows(self, table: str) -> Piece:
        """Describe this rank's part of a table that has a row for each token."""
        hidden_size = self.config.hidden_size
        return Piece(table, (self.config.vocab_size, hidden_size), self.blueprint.vocabulary, range(hidden_size))
