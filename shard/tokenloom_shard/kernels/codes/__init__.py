"""Weights that stay quantised in memory: each format's layout, which all kernels read, and the ways in and out of it.

An output's row is int32 words. It holds all that is needed to decode it, so rows of one coding can be joined at will.
`integers.py`, `floats.py` and `gguf_encoding.py` each begin with the layouts of their formats.
"""

from tokenloom_shard.kernels.codes.decoding import decode
from tokenloom_shard.kernels.codes.floats import FP4_VALUES, encode_fp4, encode_fp8
from tokenloom_shard.kernels.codes.formats import (
    BLOCKS,
    FP4_BLOCKS,
    GGUF_FORMATS,
    GGUF_LAYOUTS,
    RUN,
    SUPER_BLOCK,
    Coded,
    CodeFormat,
    Coding,
)
from tokenloom_shard.kernels.codes.gguf_encoding import encode_gguf
from tokenloom_shard.kernels.codes.integers import encode
from tokenloom_shard.kernels.codes.rounding import CHUNK_WEIGHTS, OWN_BLOCKS, quantize

__all__ = [
    "BLOCKS",
    "CHUNK_WEIGHTS",
    "FP4_BLOCKS",
    "FP4_VALUES",
    "GGUF_FORMATS",
    "GGUF_LAYOUTS",
    "OWN_BLOCKS",
    "RUN",
    "SUPER_BLOCK",
    "CodeFormat",
    "Coded",
    "Coding",
    "decode",
    "encode",
    "encode_fp4",
    "encode_fp8",
    "encode_gguf",
    "quantize",
]
