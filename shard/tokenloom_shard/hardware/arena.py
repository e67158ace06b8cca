"""Long-lived CPU memory: on huge pages, in the order it was asked for, and untouched until it is written."""

import contextlib
import math
import mmap
import threading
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
        self._lock = threading.Lock()  # layers are packed side by side

    def take(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Give a tensor of zeros."""
        size = math.prod(shape) * dtype.itemsize
        if not size:  # torch makes no tensor of an empty buffer
            return torch.zeros(shape, dtype=dtype)
        padding = -size % ALIGNMENT_BYTES
        with self._lock:
            if size > len(self._rest):
                self._rest = memoryview(new_region(max(size, REGION_BYTES)))
            taken = self._rest[:size]
            self._rest = self._rest[size + padding :]
        return torch.frombuffer(taken, dtype=dtype).view(*shape)


def new_region(size: int) -> mmap.mmap:
    region = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    ask_for_huge_pages(region)
    return region


def ask_for_huge_pages(mapping: mmap.mmap) -> None:
    with contextlib.suppress(AttributeError, OSError):  # not every system has them
        mapping.madvise(mmap.MADV_HUGEPAGE)
