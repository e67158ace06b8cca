"""What all C kernels share: the library, buffers for activations, and running or recording an operation."""

import ctypes
from collections.abc import Callable

import torch
from torch import Tensor

from tokenloom_shard.hardware.device import Device
from tokenloom_shard.kernels.batch import Batch, BatchBuffer
from tokenloom_shard.kernels.cpu.abi import BF16_PAIRS, FORMATS, Op
from tokenloom_shard.kernels.cpu.recording import Recording
from tokenloom_shard.kernels.reference import Kernels


class CpuBase(Kernels):
    """The part of `CpuKernels` on which every operation builds."""

    batch_invariant = True

    def __init__(self, dtype: torch.dtype, device: Device, name: str, library: ctypes.CDLL) -> None:
        super().__init__(dtype, device)
        self.name = name
        self._library = library
        self._set = library.tl_kernels(name.encode()).contents
        self._lanes: int = self._set.lanes  # floats in a vector
        self._panel_columns: int = 2 * self._lanes
        self._format = BF16_PAIRS if dtype == torch.bfloat16 and self._set.has_bf16_pairs else FORMATS[dtype]
        self._recording: Recording | None = None  # while `compile` runs

    def use_threads(self, count: int) -> None:
        torch.set_num_threads(1)  # two pools would spin on each other's cores
        self._library.tl_start_threads(count)

    def compile(self, forward: Callable[[Batch], Tensor], buffer: BatchBuffer) -> Callable[[], Tensor]:
        recording = Recording(buffer.whole, self.device, self._library)
        self._recording = recording
        with recording.forbidding_torch():
            result = forward(buffer.whole)
        recording.end_stage()
        self._recording = None

        def replay() -> Tensor:
            recording.replay()
            return result[: buffer.counts.outputs]

        return replay

    def apply(self, change: Callable[[Tensor], None], x: Tensor) -> None:
        assert self._recording
        self._recording.add_python(change, x)

    def _kernel(self, name: str) -> int:
        """Give the address of a kernel, by the name under which its header lists it."""
        address: int = self._library.tl_find_kernel(self._set, name.encode())
        assert address, f"the C library has no kernel {name}: install the package again"
        return address

    def _padded(self, width: int) -> int:
        return width + -width % self._panel_columns

    def _new(self, like: Tensor, width: int) -> Tensor:
        """Give as many rows as `like` has, each with room for whole panels."""
        padded = self._padded(width)
        rows = self._recording.lend_buffer(like, padded) if self._recording else torch.empty(len(like), padded)
        return rows if padded == width else rows[:, :width]

    def _run(self, output: Tensor, op: Op, arguments: ctypes.Structure | ctypes.c_int32 | None = None) -> None:
        """Run or record an operation on as many rows as `output` has. `op.arguments` then points to `arguments`."""
        if arguments is not None:
            op.arguments = ctypes.addressof(arguments)
        if self._recording:
            self._recording.add_op(op, output)
            self._recording.keep(arguments)
        else:
            rows = ctypes.c_int32(len(output))
            op.rows = ctypes.addressof(rows)
            self._library.tl_run(op, 1)
