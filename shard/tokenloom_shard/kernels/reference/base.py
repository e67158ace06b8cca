"""What every set of kernels has: its number types, its device, and its way of running a forward pass."""

from collections.abc import Callable

import torch
from torch import Tensor

from tokenloom_shard.hardware.device import Device
from tokenloom_shard.kernels.batch import Batch, BatchBuffer
from tokenloom_shard.kernels.codes import CodeFormat


class BaseKernels:
    """The part of `Kernels` on which every operation builds."""

    name = "torch"
    # Whether a row's bits are the same in any batch. Torch picks its order of summing by the shape.
    batch_invariant = False
    overlaps = False  # whether a step runs behind the caller's back, so that the next can be prepared meanwhile
    activation_dtype = torch.float32
    tile_limits: tuple[int, ...] = (16, 128, 256)  # past each of these numbers of rows, a matmul may run other code

    def __init__(self, dtype: torch.dtype, device: Device) -> None:
        self.dtype = dtype
        self.device = device

    def rounds_inputs(self, code_format: CodeFormat | None) -> bool:
        """Say whether a matmul with a weight of this format rounds its inputs to 8 bits."""
        return False

    def use_threads(self, count: int) -> None:
        torch.set_num_threads(count)

    def compile(self, forward: Callable[[Batch], Tensor], buffer: BatchBuffer) -> Callable[[], Tensor]:
        """Give a function that runs `forward` on whatever `buffer` then holds. Its result lasts until the next call."""
        return lambda: forward(buffer.trimmed())

    def apply(self, change: Callable[[Tensor], None], x: Tensor) -> None:
        """Within a forward pass, have Python change `x` in place, at every step even if the pass is recorded."""
        change(x)
