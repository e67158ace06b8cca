"""What a network asks of a mixer."""

from abc import abstractmethod
from collections.abc import Iterator

from torch import Tensor

from tokenloom_shard.kernels import cases
from tokenloom_shard.kernels.kv_cache import LayerCache
from tokenloom_shard.kernels.reference import Kernels
from tokenloom_shard.model.forward_context import ForwardContext
from tokenloom_shard.model.sublayer import Sublayer
from tokenloom_shard.scheduler.cache_specs import LayerSpec


class Mixer(Sublayer):
    """Lets each token read others of its sequence, through a cache that the engine keeps for it.

    It runs in two parts, because the last layer must `mix` every token, but need `project` only the output rows.
    """

    @abstractmethod
    def cache_spec(self, kernels: Kernels, context_length: int) -> LayerSpec:
        """Say what it caches for sequences of up to that many tokens. This must work before `load`."""

    @abstractmethod
    def mixing_cases(self) -> Iterator[cases.Case]:
        """Give the uses of the kernels that read its cache. This must work before `load`, for `tokenloom doctor`."""

    @abstractmethod
    def mix(self, x: Tensor, cache: LayerCache, context: ForwardContext) -> Tensor:
        """Add the tokens `x`, which are [tokens, hidden], to the cache, and give a row of any width for each.

        A mixer that asked for a `StateSpec` is given a `LayerState`.
        """

    @abstractmethod
    def project(self, mixed: Tensor, context: ForwardContext) -> Tensor:
        """Turn some rows from `mix`, each by itself, into this rank's term of the update, which is [rows, hidden]."""

    def kernel_cases(self, has_adapters: bool) -> Iterator[cases.Case]:
        yield from super().kernel_cases(has_adapters)
        yield from self.mixing_cases()
