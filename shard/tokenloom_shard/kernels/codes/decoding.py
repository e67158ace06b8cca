"""Expands a quantised weight of any format, which is what all kernels are checked against."""

from torch import Tensor

from tokenloom_shard.kernels.codes.floats import decode_fp4, decode_fp8
from tokenloom_shard.kernels.codes.formats import CodeFormat, Coding
from tokenloom_shard.kernels.codes.gguf_decoding import decode_gguf
from tokenloom_shard.kernels.codes.integers import decode_integers


def decode(words: Tensor, coding: Coding) -> Tensor:
    """Give the weights that these rows of words stand for, as float32 [outputs, inputs].

    A GPU looks up embeddings through this, within a CUDA graph, so no format may upload a table.
    """
    match coding.format:
        case CodeFormat.INT4 | CodeFormat.INT8:
            values = decode_integers(words, coding)
        case CodeFormat.MXFP4 | CodeFormat.NVFP4:
            values = decode_fp4(words, coding)
        case CodeFormat.FP8:
            values = decode_fp8(words, coding)
        case _:
            values = decode_gguf(words, coding)
    if coding.order is None:
        return values
    width = coding.inputs + 1  # a spare last column takes the codes that have no input
    return values.new_zeros(len(words), width).index_add_(1, coding.order % width, values)[:, :-1].contiguous()
