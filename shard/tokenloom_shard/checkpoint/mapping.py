"""Maps a part of a file into memory.

torch maps a file only from its start, and Linux refuses a private mapping that is larger than the machine's memory, as
one GGUF file may be. Python's `mmap` takes an offset, but holds a file descriptor for as long as each mapping lives.
"""

import ctypes
import mmap
import os
import weakref
from ctypes import c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import torch
from torch import Tensor

MAP_FAILED = c_void_p(-1).value

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = (c_void_p, c_size_t, c_int, c_int, c_int, c_int64)
_libc.mmap.restype = c_void_p
_libc.munmap.argtypes = (c_void_p, c_size_t)


def map_bytes(path: Path, offset: int, size: int, dtype: torch.dtype) -> Tensor:
    """Give some bytes as a copy-on-write vector, which is unmapped with its last view. Failures are `OSError`."""
    lead = offset % mmap.PAGESIZE
    length = lead + size
    with path.open("rb", buffering=0) as file:
        if offset + size > os.fstat(file.fileno()).st_size:  # touching such a page would kill the process
            raise OSError("the file is cut short")
        if hasattr(os, "posix_fadvise"):  # Linux then reads further ahead
            os.posix_fadvise(file.fileno(), offset, size, os.POSIX_FADV_SEQUENTIAL)
        access = mmap.PROT_READ | mmap.PROT_WRITE
        address = _libc.mmap(None, length, access, mmap.MAP_PRIVATE, file.fileno(), offset - lead)
        if address == MAP_FAILED:
            raise OSError(os.strerror(ctypes.get_errno()))
    pages = (ctypes.c_char * length).from_address(address)
    weakref.finalize(pages, _libc.munmap, address, length).atexit = False  # other threads may read until the end
    return torch.frombuffer(pages, dtype=dtype, offset=lead)
