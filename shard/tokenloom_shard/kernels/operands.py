"""What the kernels' operations take beside tensors: packed weights, adapters, and the settings of attention."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from tokenloom_shard.kernels.codes import Coding

WIDEST_PADDING = 32  # no kernels pad a weight's side to a multiple of more

Gate = Literal["silu", "gelu"]  # the GELU of gates is the approximation by tanh


def padded(size: int) -> int:
    """Give the most that a weight's side of this size can take once it is packed."""
    return size + -size % WIDEST_PADDING


@dataclass(frozen=True)
class Weight:
    """A linear layer, laid out as the kernels that packed it want. No other kernels can read it."""

    data: Tensor
    bias: Tensor | None
    outputs: int  # of a gated layer: after the gate
    inputs: int
    coding: Coding | None = None  # if `data` is quantised


@dataclass(frozen=True)
class Experts:
    """Gated MLPs, of which each row takes a few. The data of `gate_up` and `down` has one more dimension, for them."""

    router: Weight
    gate_up: Weight
    down: Weight
    gate: Gate
    num_chosen: int
    normalizes: bool  # whether the chosen ones' weights sum to 1


@dataclass(frozen=True)
class LowRank:
    """What adapters add to one matmul, before its activation: x * A.T * B.T, by each row's own A and B."""

    pool: Tensor  # flat; every slot's A and B, packed as weights are
    table: Tensor  # int64 [slots, 3]: where A starts in the pool, where B does, and LoRA's rank, which may be 0
    max_rank: int
    slots: Tensor  # int32 [rows]; -1: no adapter
    count: Tensor  # int32; 0 if no row of the step has one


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
    head_norm: Tensor | None = None  # [2, head_dim] in float32: the gains of an RMS norm of each query, and of each key
    epsilon: float = 0  # of that norm
    # int32 [rotated dimensions / 2]: whether `position_ids` (0), `height_ids` (1) or `width_ids` (2) rotate each pair
    axes: Tensor | None = None
