"""How a model tells the adapters where they can act."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property

from tokenloom_shard.checkpoint.split import RankSlice


@dataclass(frozen=True)
class Site:
    """One matmul of a model: linear layers that read the same input, and run with their outputs side by side."""

    modules: dict[str, RankSlice]  # the outputs of each layer, by its name in the checkpoint
    inputs: RankSlice
    is_gated: bool = False  # whether the first half of the outputs gates the second
    is_transposed: bool = False  # whether it runs backwards, from the layers' outputs to their inputs

    @cached_property
    def key(self) -> Hashable:
        """Tells it from all other sites, also from those that hold other outputs of the same stored layer."""
        return tuple(self.modules.items()), self.is_transposed
