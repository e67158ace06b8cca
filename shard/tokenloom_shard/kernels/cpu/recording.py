"""A forward pass of the C kernels, recorded once at start-up and replayed at each step."""

import ctypes
import weakref
from collections import defaultdict
from collections.abc import Callable, Container
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tokenloom_shard.hardware.device import Device
from tokenloom_shard.kernels.batch import Batch
from tokenloom_shard.kernels.cpu.abi import Op

# What may be done with an activation while recording: asking where it lies, cutting a view from it, and casting it to
# the type that it has. The kernels refuse any other type themselves.
HARMLESS_FUNCTIONS = {"__get__", "__len__", "__getitem__", "data_ptr", "stride", "storage_offset", "numpy", "to"}


def _start_of(view: Tensor) -> int:
    """Give the address of the buffer that a slice of columns lies in."""
    return view.data_ptr() - int(view.storage_offset()) * view.itemsize


class _NoTorchArithmetic(TorchFunctionMode):
    """Refuses to let torch compute with an activation. That would happen once, on junk, and never in a step."""

    def __init__(self, addresses: Container[int]) -> None:
        super().__init__()
        self._addresses = addresses

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ not in HARMLESS_FUNCTIONS and self._has_activation(args):
            raise RuntimeError(f"A forward pass must compute through its kernels, but used torch's {function.__name__}")
        return function(*args, **(kwargs or {}))

    def _has_activation(self, value: object) -> bool:
        if isinstance(value, list | tuple):
            return any(map(self._has_activation, value))
        return isinstance(value, Tensor) and _start_of(value) in self._addresses


class Recording:
    """Owns a pass's operations, and the buffers that they work on.

    Buffers have room for the largest step. Each is tied to one of the batch's counts, from which an operation reads how
    many rows are in use when it runs. Operations that follow each other are replayed in one native call.
    """

    def __init__(self, batch: Batch, device: Device, library: ctypes.CDLL) -> None:
        self._device = device
        self._library = library
        self._stages: list[Callable[[], object]] = []  # each is a native call, or Python's work between two
        self._ops: list[Op] = []  # of the stage that is being recorded
        self._kept: list[object] = []
        self._buffers: dict[int, Tensor] = {}  # by address
        self._unused: defaultdict[tuple[int, int], list[Tensor]] = defaultdict(list)  # by shape
        # From the address of a tensor to that of the number of its rows that are in use.
        self._row_counts = {
            batch.token_ids.data_ptr(): batch.count("tokens").data_ptr(),
            batch.position_ids.data_ptr(): batch.count("tokens").data_ptr(),
            batch.embeddings.data_ptr(): batch.count("tokens").data_ptr(),
            batch.output_rows.data_ptr(): batch.count("outputs").data_ptr(),
        }

    def forbidding_torch(self) -> TorchFunctionMode:
        """Give the context in which to run the pass that is recorded."""
        return _NoTorchArithmetic(self._buffers)

    def lend_buffer(self, like: Tensor, width: int) -> Tensor:
        """Give a buffer with the rows of `like`.

        Once the model's code drops it, the next layer gets it, and finds it in the CPU's cache.
        """
        shape = (len(like), width)
        unused = self._unused[shape]
        memory = unused.pop() if unused else self._device.allocate(shape, torch.float32)
        self._buffers[memory.data_ptr()] = memory
        self._row_counts[memory.data_ptr()] = self._row_count_of(like)
        loan = memory.numpy()  # which lives as long as any view of the tensor below
        weakref.finalize(loan, unused.append, memory)
        return torch.from_numpy(loan)

    def add_op(self, op: Op, output: Tensor) -> None:
        op.rows = self._row_count_of(output)
        self._ops.append(op)

    def add_python(self, change: Callable[[Tensor], None], x: Tensor) -> None:
        """Have `change` called on the rows of `x` that are in use."""
        self.end_stage()
        rows = ctypes.c_int32.from_address(self._row_counts[x.data_ptr()])
        memory = self._buffers[x.data_ptr()][:, : x.shape[1]]  # holding `x` would keep it from reuse
        self._stages.append(lambda: change(memory[: rows.value]))

    def keep(self, pointed_to: object) -> None:
        """Keep alive something whose address an operation holds."""
        self._kept.append(pointed_to)

    def end_stage(self) -> None:
        ops = (Op * len(self._ops))(*self._ops)
        self._stages.append(partial(self._library.tl_run, ops, len(ops)))
        self._ops = []

    def replay(self) -> None:
        for stage in self._stages:
            stage()

    def _row_count_of(self, tensor: Tensor) -> int:
        """The batch's fields share one buffer, so they are known by their own addresses."""
        return self._row_counts.get(tensor.data_ptr()) or self._row_counts[_start_of(tensor)]
