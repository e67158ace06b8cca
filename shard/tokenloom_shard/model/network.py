"""What the runner and the engine ask of a model, whoever's code runs it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Set

from torch import Tensor

from tokenloom_proto.shares import FairQueue
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.adapters.site import Site
from tokenloom_shard.adapters.slots import AdapterSlots
from tokenloom_shard.checkpoint.config import NetworkConfig
from tokenloom_shard.hardware.ranks import TensorParallelGroup
from tokenloom_shard.kernels.batch import BatchBuffer
from tokenloom_shard.kernels.kv_cache import LayerCache
from tokenloom_shard.kernels.reference import Kernels
from tokenloom_shard.model.head import HeadLayer
from tokenloom_shard.scheduler.cache_layout import CacheLayout, lay_out_cache
from tokenloom_shard.scheduler.cache_specs import LayerSpec
from tokenloom_shard.scheduler.chunk import Chunk
from tokenloom_shard.scheduler.sequence import Sequence
from tokenloom_shard.scheduler.transcript import PromptLayout

# Runs the step that the batch buffer holds, and gives the final states of its output rows. It is also given the step's
# chunks, on rank 0 only. Just the padded fallback reads them, since it has no use for a flat batch.
Forward = Callable[[list[Chunk]], Tensor]


class Network(ABC):
    """One rank's part of a model. It owns the weights, says what it needs cached, and never changes a sequence."""

    impl: str  # as InfoResponse.model_impl
    config: NetworkConfig
    kernels: Kernels
    group: TensorParallelGroup
    digest: str  # of this rank's weights
    cache_specs: list[LayerSpec]  # one for each of the caches that `compile` takes
    most_drafts = 0  # that recurrent layers need room to undo; it must be set before the cache is sized
    slots: AdapterSlots | None = None  # if it may have adapters
    pooling_head: list[HeadLayer] = []

    @property
    def page_bytes(self) -> int:
        """The memory that one page of tokens takes in all layers together, on this rank."""
        return self.cache_layout().page_bytes

    def cache_layout(self) -> CacheLayout:
        return lay_out_cache(
            self.cache_specs, self.kernels.dtype.itemsize, self.most_drafts, self.cache_specs_by_rank()
        )

    def cache_specs_by_rank(self) -> list[list[LayerSpec]]:
        """Give every rank's specs, since all must agree on the frames of a page. This asks no other rank."""
        return [self.cache_specs]

    @abstractmethod
    def compile(self, buffer: BatchBuffer, caches: list[LayerCache]) -> Forward:
        """Bind the forward pass to this buffer and these caches, which must never move."""

    @abstractmethod
    def lay_out(self, request: pb.Sequence, max_new_tokens: int) -> PromptLayout:
        """Say how the model takes this prompt, or raise `InvalidRequest`."""

    @abstractmethod
    def constants(self) -> Iterator[Tensor]:
        """Give the weights, and the tables that were computed with them, in a fixed order. No step changes them."""

    def held_back(self, order: FairQueue[Sequence], num_places: int) -> Set[Sequence]:
        """Before each plan, name the sequences that should not be in the step, which has so many places."""
        return frozenset()

    def sites(self) -> list[Site]:
        """List the places where an adapter can act."""
        return []

    def logits(self, hidden: Tensor) -> Tensor:
        """Turn final states into logits. Every rank calls this, and only rank 0 gets the whole vocabulary."""
        raise NotImplementedError
