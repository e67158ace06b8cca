"""Loads the C library, and mirrors the types of `c/abi.h`, which says what their fields mean."""

import ctypes
import functools
import importlib.util
from ctypes import POINTER, Structure, Union, c_char_p, c_double, c_int64, c_void_p

import torch
from torch import Tensor

from tokenloom_shard.kernels.codes import CodeFormat

# `enum format`
FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
BF16_PAIRS = 3
CACHE_CODES = {"int8": 4, "fp8": 5}
FOLDED = 6
_CODE_NAMES = "FP8 INT4 INT8 MXFP4 NVFP4 Q4_0 Q5_0 Q8_0 IQ4_NL IQ4_XS Q4_K Q5_K Q6_K"
CODES = {CodeFormat[name]: number for number, name in enumerate(_CODE_NAMES.split(), FOLDED + 1)}
CHUNK = 256
ROUNDED_CHUNK_BYTES = 448


def fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Matrix(Structure):
    _fields_ = (
        ("data", c_void_p),
        *fields(c_int64, "width stride"),
    )


class PackedWeight(Structure):
    _fields_ = (
        *fields(c_void_p, "data bias order"),
        *fields(c_int64, "format columns depth block panel_bytes"),
        ("integers", c_void_p),
    )


class PackedAdapters(Structure):
    _fields_ = (
        *fields(c_void_p, "pool table slots count"),
        ("format", c_int64),
        *fields(Matrix, "narrow pairs"),
    )


class _Array(Union):
    _fields_ = fields(c_void_p, "arguments indices gains settings")


class _Number(Union):
    _fields_ = fields(c_double, "first_id epsilon")


class Op(Structure):
    _anonymous_ = ("array", "number")
    _fields_ = (
        *fields(c_void_p, "run rows"),
        *fields(Matrix, "x y z"),
        ("weight", PackedWeight),
        ("adapters", PackedAdapters),
        ("array", _Array),
        ("scratch", c_void_p),
        ("number", _Number),
        ("scale", c_double),
    )


class KernelSet(Structure):
    _fields_ = (
        *fields(c_int64, "lanes has_bf16_pairs folds"),
        *fields(c_void_p, "kernels integers"),
    )


def address_of(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def matrix(tensor: Tensor) -> Matrix:
    row_stride, column_stride = tensor.stride()
    assert tensor.dtype == torch.float32 and column_stride == 1
    return Matrix(tensor.data_ptr(), tensor.shape[1], row_stride)


@functools.cache
def built_library() -> ctypes.CDLL | None:
    """Give the library, or None if the package was installed without a compiler."""
    spec = importlib.util.find_spec("tokenloom_shard.kernels._c")
    return open_library(spec.origin) if spec and spec.origin else None


def open_library(path: str) -> ctypes.CDLL:
    library = ctypes.CDLL(path)
    library.tl_kernels.argtypes = [c_char_p]
    library.tl_kernels.restype = POINTER(KernelSet)
    library.tl_find_kernel.argtypes = [POINTER(KernelSet), c_char_p]
    library.tl_find_kernel.restype = c_void_p
    library.tl_run.argtypes = [POINTER(Op), c_int64]
    library.tl_run.restype = None
    library.tl_start_threads.argtypes = [c_int64]
    library.tl_start_threads.restype = None
    assert library.tl_op_bytes() == ctypes.sizeof(Op), "the C library is stale: install the package again"
    return library
