"""What all Triton kernels share: launching, and the padded steps that CUDA graphs replay."""

import bisect
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from triton import KernelInterface, next_power_of_2

from tokenloom_shard.hardware.device import Device, Gpu
from tokenloom_shard.kernels import tiles
from tokenloom_shard.kernels.batch import Batch, BatchBuffer
from tokenloom_shard.kernels.reference import Kernels

GRAPH_TOKENS = [1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512]  # past these, launching hides behind the work
DEPTH_BYTES = 128  # of each row, that a matmul takes at once
NUMBERS_PER_WARP = 512  # where a program takes one row
MOST_WARPS = 16


class TritonBase(Kernels):
    """The part of `TritonKernels` on which every operation builds."""

    name = "triton"
    batch_invariant = True
    overlaps = True
    tile_limits = tuple(tiles.TILES)

    def __init__(self, dtype: torch.dtype, device: Device) -> None:
        super().__init__(dtype, device)
        self.activation_dtype = dtype
        self._shared_bytes = device.shared_bytes if isinstance(device, Gpu) else tiles.LARGE_SHARED_BYTES
        self._fits_largest_tile = self._shared_bytes >= tiles.LARGE_SHARED_BYTES and dtype != torch.float32
        self._depth = DEPTH_BYTES // dtype.itemsize

    def compile(self, forward: Callable[[Batch], Tensor], buffer: BatchBuffer) -> Callable[[], Tensor]:
        """Capture graphs. A small step, prompt chunks included, is then padded to the next size that has one."""
        most_tokens = len(buffer.whole.token_ids)
        most_sequences = len(buffer.whole.query_starts) - 1
        sizes = sorted({min(size, most_tokens) for size in GRAPH_TOKENS})
        # A step without adapters has graphs of its own, and so pays nothing for them.
        kinds = (True, False) if buffer.whole.may_adapt else (False,)
        graphs = {}
        for size in reversed(sizes):  # the largest first, so that the others fit into its memory
            for may_adapt in kinds:
                batch = buffer.view(tokens=size, sequences=min(size, most_sequences), outputs=size, may_adapt=may_adapt)
                graphs[size, may_adapt] = self.device.capture(partial(forward, batch))

        def run() -> Tensor:
            counts = buffer.counts
            if counts.tokens > sizes[-1]:
                return forward(buffer.trimmed())
            size = sizes[bisect.bisect_left(sizes, counts.tokens)]
            replay = graphs[size, counts.adapted > 0]
            return replay()[: counts.outputs]

        return run

    def launch(self, kernel: KernelInterface, grid: tuple[int, ...], **arguments: object) -> None:
        for name, argument in arguments.items():
            assert not isinstance(argument, Tensor) or argument.is_contiguous() or f"{name}_stride" in arguments
        if all(grid):
            # Left to choose, the compiler could fuse a multiply and an add in one kernel and not in its twin.
            kernel[grid](enable_fp_fusion=False, **arguments)


def strided(**tensors: Tensor | None) -> dict[str, object]:
    """Give the arguments for tensors whose rows may lie apart: each one, and its `_stride` from row to row."""
    strides = {f"{name}_stride": None if tensor is None else tensor.stride(0) for name, tensor in tensors.items()}
    return {**tensors, **strides}


def row_shape(width: int) -> dict[str, int]:
    """Give the constants of a kernel that has one program for each row."""
    padded = next_power_of_2(width)
    return {"WIDTH": width, "PADDED": padded, "num_warps": max(1, min(MOST_WARPS, padded // NUMBERS_PER_WARP))}
