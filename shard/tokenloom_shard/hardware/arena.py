"""Long-lived CPU memory: on huge pages, in the order it was asked for, and untouched until it is written."""

import contextlib
import math
import mmap
from collections.abc import Sequence

import torch

REGION_BYTES = 256 * 2**20
ALIGNMENT_BYTES = 128


class Arena:
    """Hands out consecutive parts of large regions. A region is freed only once all its parts are.

    Each part has a storage of its own, so the start of a view's storage tells which part it is a view of.
    """

    def __init__(self) -> None:
        self._rest = memoryview(b"")

    def take(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Give a tensor of zeros."""
        size = math.prod(shape) * dtype.itemsize
        if not size:  # torch makes no tensor of an empty buffer
            return torch.zeros(shape, dtype=dtype)
        if size > len(self._rest):
            region = mmap.mmap(-1, max(size, REGION_BYTES), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
                region.madvise(mmap.MADV_HUGEPAGE)
            self._rest = memoryview(region)
        taken = self._rest[:size]
        padding = -size % ALIGNMENT_BYTES
        self._rest = self._rest[size + padding :]
        return torch.frombuffer(taken, dtype=dtype).view(*shape)
