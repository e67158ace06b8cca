"""What the engine asks of a model, whoever's code runs it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor

from tokenloom_shard.adapters.site import Site
from tokenloom_shard.adapters.slots import AdapterSlots
from tokenloom_shard.checkpoint.config import NetworkConfig
from tokenloom_shard.hardware.ranks import Group
from tokenloom_shard.kernels.batch import BatchBuffer
from tokenloom_shard.kernels.kv_cache import LayerCache
from tokenloom_shard.kernels.reference import Kernels
from tokenloom_shard.model.head import HeadLayer
from tokenloom_shard.scheduler.cache_specs import CacheSpec
from tokenloom_shard.scheduler.sequence import Sequence


class Network(ABC):
    impl: str  # as InfoResponse.model_impl
    config: NetworkConfig
    kernels: Kernels
    group: Group
    digest: str  # of this rank's weights
    cache_specs: list[CacheSpec]  # one for each of the caches that `compile` takes
    slots: AdapterSlots | None = None  # if it may have adapters
    pooling_head: list[HeadLayer] = []

    @property
    def page_bytes(self) -> int:
        """On this rank."""
        return sum(math.prod(spec.page_shape) for spec in self.cache_specs) * self.kernels.dtype.itemsize

    @abstractmethod
    def compile(self, buffer: BatchBuffer, caches: list[LayerCache]) -> Callable[[], Tensor]:
        """A function that gives the final states of the output rows of whatever `buffer` then holds."""

    @abstractmethod
    def prepare(self, sequence: Sequence) -> None:
        """Give a new sequence what a step needs beside its tokens, or raise `InvalidRequest`."""

    def hold_back(self, sequences: list[Sequence]) -> None:  # noqa: B027
        """Before each plan: mark those that should not start yet."""

    def sites(self) -> list[Site]:
        """Where an adapter can act."""
        return []

    def logits(self, hidden: Tensor) -> Tensor:
        """From final states. Whole on rank 0 only."""
        raise NotImplementedError
