"""Loads the C library, and mirrors the types of `c/abi.h`, which says what their fields mean."""

import ctypes
import functools
import importlib.util
from ctypes import POINTER, Structure, Union, c_char_p, c_double, c_int64, c_void_p

import torch

# `enum format`
FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
BF16_PAIRS = 3
CODES = {4: 4, 8: 5}  # by bits
FOLDED = 6


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Matrix(Structure):
    _fields_ = (
        ("data", c_void_p),
        *_fields(c_int64, "width stride"),
    )


class PackedWeight(Structure):
    _fields_ = (
        *_fields(c_void_p, "data bias order"),
        *_fields(c_int64, "format columns depth block panel_bytes"),
    )


class PackedAdapters(Structure):
    _fields_ = (
        *_fields(c_void_p, "pool table slots count"),
        ("format", c_int64),
        *_fields(Matrix, "narrow pairs"),
    )


class PagedCache(Structure):
    _fields_ = (
        ("data", c_void_p),
        *_fields(c_int64, "frames_per_page frame_offset"),
        *_fields(c_int64, "format heads kv_heads head_dim window rotary_dim context"),
        *_fields(c_void_p, "bias head_norm axes num_sequences sequence_indices positions"),
        *_fields(c_void_p, "position_ids height_ids width_ids last_visible query_starts table_starts page_tables"),
    )


class _Array(Union):
    _fields_ = _fields(c_void_p, "indices gains rotary matmuls settings")


class _FirstNumber(Union):
    _fields_ = _fields(c_double, "first_id epsilon num_chosen score_scale")


class _SecondNumber(Union):
    _fields_ = _fields(c_double, "scale cap normalizes")


class Op(Structure):
    _anonymous_ = ("array", "first_number", "second_number")
    _fields_ = (
        *_fields(c_void_p, "run rows"),
        *_fields(Matrix, "x y z"),
        ("weight", PackedWeight),
        ("adapters", PackedAdapters),
        ("cache", PagedCache),
        ("array", _Array),
        ("scratch", c_void_p),
        ("first_number", _FirstNumber),
        ("second_number", _SecondNumber),
    )


class KernelSet(Structure):
    _fields_ = (
        *_fields(c_int64, "lanes has_bf16_pairs"),
        *_fields(c_void_p, "embed take_rows norm layer_norm linear silu_gated gelu_gated gelu experts"),
        *_fields(c_void_p, "rotate_and_store attend logsumexp draw fold"),
    )


@functools.cache
def built_library() -> ctypes.CDLL | None:
    """Give the library, or None if the package was installed without a compiler."""
    spec = importlib.util.find_spec("tokenloom_shard.kernels._c")
    return open_library(spec.origin) if spec and spec.origin else None


def open_library(path: str) -> ctypes.CDLL:
    library = ctypes.CDLL(path)
    library.tl_kernels.argtypes = [c_char_p]
    library.tl_kernels.restype = POINTER(KernelSet)
    library.tl_run.argtypes = [POINTER(Op), c_int64]
    library.tl_run.restype = None
    library.tl_start_threads.argtypes = [c_int64]
    library.tl_start_threads.restype = None
    assert library.tl_op_bytes() == ctypes.sizeof(Op), "the C library is stale: install the package again"
    return library
