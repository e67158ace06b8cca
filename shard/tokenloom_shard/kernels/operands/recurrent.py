"""What the recurrent kernels take beside tensors, and the blocks of state that each of them needs."""

import math
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

HISTORY_CHANNELS = 128  # in one slice of a history
STATE_COLUMNS = 32  # in one block of the delta rule's state
L2_EPSILON = 1e-6  # of the norm of the delta rule's queries and keys


@dataclass(frozen=True)
class History:
    """The earlier rows of one matrix of a layer's inputs, which outlast the step that computed them.

    There are two kinds. The saved inputs are those that a later step may have to replay. The window is part of the
    state: the `lookback` rows before the position at which that stands, which a convolution needs. Each slice of
    `HISTORY_CHANNELS` channels has an input block for the former and, if there is a window, a block for the latter.
    """

    channels: int
    first_input_block: int = 0  # among the layer's `StateSpec.input_blocks`
    lookback: int = 0
    first_block: int = 0  # among its `StateSpec.blocks`

    @property
    def num_slices(self) -> int:
        return math.ceil(self.channels / HISTORY_CHANNELS)

    @property
    def blocks(self) -> tuple[int, ...]:
        return (self.lookback * HISTORY_CHANNELS,) * self.num_slices if self.lookback else ()

    @property
    def input_blocks(self) -> tuple[int, ...]:
        return (HISTORY_CHANNELS,) * self.num_slices


@dataclass(frozen=True)
class Convolution:
    """A short causal convolution of each channel by itself. Its only state is the history of its inputs."""

    history: History
    weights: Tensor  # [lookback + 1, channels] in float32. The last row weighs the token's own input
    bias: Tensor | None  # [channels] in float32
    has_silu: bool  # whether a SiLU follows


@dataclass(frozen=True)
class DeltaRule:
    """One layer's gated delta rule on one rank. Each query and key head serves a run of value heads.

    A value head's state is [key_dim, value_dim]. These states are the layer's first blocks: head after head, and
    `STATE_COLUMNS` columns to a block. The two histories are its first input blocks.
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    # Both are [value_heads] in float32. A token's decay is exp(-rate * softplus(its time step + the bias)).
    decay_rates: Tensor
    time_biases: Tensor

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def blocks_per_head(self) -> int:
        return math.ceil(self.value_dim / STATE_COLUMNS)

    @property
    def keys_values(self) -> History:
        return History(self.key_width + self.value_width)

    @property
    def gates(self) -> History:
        return History(2 * self.value_heads, first_input_block=self.keys_values.num_slices)

    @property
    def blocks(self) -> tuple[int, ...]:
        return (self.key_dim * STATE_COLUMNS,) * (self.value_heads * self.blocks_per_head)

    @property
    def input_blocks(self) -> tuple[int, ...]:
        return self.keys_values.input_blocks + self.gates.input_blocks


@dataclass(frozen=True)
class GatedNorm:
    """An RMS norm of each head, whose result a gate then weighs."""

    gains: Tensor  # [head_dim] in float32
    epsilon: float
    activation: Literal["silu", "sigmoid"]  # of the gate
