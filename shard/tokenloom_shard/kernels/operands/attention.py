"""What the kernels are told of one layer's attention."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from tokenloom_shard.kernels.batch import Batch
from tokenloom_shard.settings import CacheDtype

# What a layer computes for each token. With "qk", the keys also serve as values, as they are before their norm and
# rotation. With "q", the layer stores nothing, and attends over what another layer has stored in the same step.
Projections = Literal["qkv", "qk", "q"]


@dataclass(frozen=True)
class Attention:
    """One layer's attention on one rank: its heads, and all that it does to queries, keys and scores."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int  # keys up to its own that a query sees, that one included; 0: all
    # [context, rotated dimensions] in float32: the cosines, then the sines. With no columns, nothing is rotated.
    rotary: Tensor
    bias: Tensor | None = None  # [heads, 2 * context] in float32: added to scores, by key - query + context
    cap: float = 0  # scores become cap * tanh(scores / cap); 0: off
    # [2, head_dim] in float32: the gains of an RMS norm of each query, and then of each key if the layer computes any
    head_norm: Tensor | None = None
    epsilon: float = 0  # of every norm
    # int32 [rotated dimensions / 2]: whether `position_ids` (0), `height_ids` (1) or `width_ids` (2) rotate each pair
    axes: Tensor | None = None
    # Whether a dimension is rotated with the one half a head further on, however few are rotated.
    pairs_span_head: bool = False
    query_scales: Tensor | None = None  # [context] in float32: each query is multiplied by that of its position
    projections: Projections = "qkv"
    norms_values: bool = False  # by an RMS norm without gains
    # [heads] in float32: the score of one more key, which every query sees, and whose value is zero
    sinks: Tensor | None = None
    is_gated: bool = False  # whether each query is followed by as many gates, whose sigmoids multiply its result
    is_strictly_causal: bool = False  # whether it sees no later key, even in a span that is read both ways
    cache_dtype: CacheDtype = "auto"  # "auto" is the kernels' own type; for the others, see `reference/cache_codes.py`

    @property
    def has_codes(self) -> bool:
        """Whether the cache holds 8-bit codes and their scales."""
        return self.cache_dtype != "auto"

    @property
    def pair_distance(self) -> int:
        """How far apart two dimensions lie that are rotated together."""
        return (self.head_dim if self.pairs_span_head else self.rotary.shape[1]) // 2

    @property
    def query_step(self) -> int:
        """How far apart the query heads lie in a token's row."""
        return 2 * self.head_dim if self.is_gated else self.head_dim

    @property
    def keys_start(self) -> int:
        return self.heads * self.query_step

    @property
    def values_start(self) -> int:
        if self.projections == "qkv":
            return self.keys_start + self.kv_heads * self.head_dim
        return self.keys_start

    @property
    def row_width(self) -> int:
        """How many numbers the layer computes for each token."""
        if self.projections == "q":
            return self.keys_start
        return self.values_start + self.kv_heads * self.head_dim

    def last_visible(self, batch: Batch) -> Tensor:
        """Give the last position that each of the batch's tokens attends to."""
        return batch.positions if self.is_strictly_causal else batch.last_visible
