"""What the kernels are told of one layer's selective scan, and the blocks of state that it needs."""

import math
from dataclasses import dataclass

from torch import Tensor

from tokenloom_shard.kernels.operands.recurrent import STATE_COLUMNS, History


@dataclass(frozen=True)
class SelectiveScan:
    """One layer's Mamba-2 on one rank. A head's state S is [state_size, head_dim], and a token does

        step   = softplus(its time step + the bias), within the limits
        S      = exp(-rate * step) * S + B ⊗ (step * x)
        output = (C·S + skip * x) * silu(gate)

    Each group has a B and a C for a run of heads. The states are the layer's first blocks: head after head, and
    `STATE_COLUMNS` columns to a block. The two histories are its first input blocks.
    """

    heads: int
    head_dim: int
    groups: int
    state_size: int
    # These three are [heads] in float32.
    decay_rates: Tensor
    time_biases: Tensor
    skips: Tensor
    step_limits: tuple[float, float]

    @property
    def width(self) -> int:
        """Of all heads' x together, and so of the gates and of the output."""
        return self.heads * self.head_dim

    @property
    def xbc_width(self) -> int:
        """Of a row that has every head's x, then every group's B, and then every group's C."""
        return self.width + 2 * self.groups * self.state_size

    @property
    def x_and_b(self) -> History:
        """A token that is replayed has no output, so its C is not kept."""
        return History(self.width + self.groups * self.state_size)

    @property
    def time_steps(self) -> History:
        return History(self.heads, first_input_block=self.x_and_b.num_slices)

    @property
    def blocks(self) -> tuple[int, ...]:
        blocks_per_head = math.ceil(self.head_dim / STATE_COLUMNS)
        return (self.state_size * STATE_COLUMNS,) * (self.heads * blocks_per_head)

    @property
    def input_blocks(self) -> tuple[int, ...]:
        return self.x_and_b.input_blocks + self.time_steps.input_blocks
