"""How a model tells the adapters where they can act."""

from dataclasses import dataclass
from functools import cached_property

from tokenloom_shard.checkpoint.split import RankSlice


@dataclass(frozen=True)
class Site:
    """One matmul of a model: linear layers that read the same input, and run with their outputs side by side."""

    modules: dict[str, RankSlice]  # the outputs of each layer, by its name in the checkpoint
    inputs: RankSlice
    is_gated: bool = False  # whether the first half of the outputs gates the second

    @cached_property
    def name(self) -> str:
        """The name of its first layer, which no other site has."""
        return next(iter(self.modules))
