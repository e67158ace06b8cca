"""Long-lived CPU memory: on huge pages, in the order it was asked for, and untouched until it is written."""

import contextlib
import math
import mmap
from collections.abc import Sequence

import torch

REGION_BYTES = 256 * 2**20
ALIGNMENT_BYTES = 128


class Arena:
    """Hands out consecutive parts of large regions. A region is freed only once all its parts are."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def take(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Give a tensor of zeros."""
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._rest):
            region = mmap.mmap(-1, max(size, REGION_BYTES), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
                region.madvise(mmap.MADV_HUGEPAGE)
            self._rest = torch.frombuffer(region, dtype=torch.uint8)
        taken = self._rest[:size]
        padding = -size % ALIGNMENT_BYTES
        self._rest = self._rest[size + padding :]
        return taken.view(dtype).view(*shape)
