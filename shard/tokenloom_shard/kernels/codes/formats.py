"""The formats of quantised weights, and the room that each takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor

RUN = 32  # every row has a multiple of so many codes
BLOCKS = (128, 64, 32)  # of INT4, INT8 and FP8
SUPER_BLOCK = 256  # GGUF's name for a block whose parts have small scales of their own
BUNDLE_BLOCKS = 4  # of FP4, whose scales fill a word


class CodeFormat(Enum):
    """What a weight's codes stand for. The Triton kernels know a format by its value, and GGUF by its name."""

    INT4 = "int4"
    INT8 = "int8"
    MXFP4 = "mxfp4"
    NVFP4 = "nvfp4"
    FP8 = "fp8"
    Q4_0 = "q4_0"
    Q5_0 = "q5_0"
    Q8_0 = "q8_0"
    IQ4_NL = "iq4_nl"
    Q4_K = "q4_k"
    Q5_K = "q5_k"
    Q6_K = "q6_k"
    IQ4_XS = "iq4_xs"

    @classmethod
    def integers(cls, bits: int) -> "CodeFormat":
        return cls(f"int{bits}")

    @property
    def bits(self) -> int:
        if self in GGUF_LAYOUTS:
            return GGUF_LAYOUTS[self].bits
        return 8 if self in (CodeFormat.INT8, CodeFormat.FP8) else 4

    @property
    def block(self) -> int | None:
        """The size of the format's blocks, unless each weight chooses its own."""
        return GGUF_LAYOUTS[self].block if self in GGUF_LAYOUTS else FP4_BLOCKS.get(self)

    def bytes_per_weight(self, group: int) -> float:
        """Give a weight's size, scales included, where `group` neighbouring inputs share a scale.

        A format whose blocks have a fixed size ignores `group`.
        """
        if self in GGUF_LAYOUTS:
            return 4 * GGUF_LAYOUTS[self].bundle_words / GGUF_LAYOUTS[self].bundle
        if self in FP4_BLOCKS:
            return 1 / 2 + 1 / FP4_BLOCKS[self]
        return min(math.ceil(group / block) * (4 + block * self.bits / 8) for block in BLOCKS) / group


class GgufLayout(NamedTuple):
    """The sizes of a format that only GGUF files have. Its rows are whole bundles."""

    bits: int
    block: int
    bundle: int  # codes: two blocks, or one super-block
    bundle_words: int


FP4_BLOCKS = {CodeFormat.MXFP4: 32, CodeFormat.NVFP4: 16}
GGUF_LAYOUTS = {
    CodeFormat.Q4_0: GgufLayout(bits=4, block=32, bundle=64, bundle_words=9),
    CodeFormat.Q5_0: GgufLayout(bits=5, block=32, bundle=64, bundle_words=11),
    CodeFormat.Q8_0: GgufLayout(bits=8, block=32, bundle=64, bundle_words=17),
    CodeFormat.IQ4_NL: GgufLayout(bits=4, block=32, bundle=64, bundle_words=9),
    CodeFormat.Q4_K: GgufLayout(bits=4, block=SUPER_BLOCK, bundle=SUPER_BLOCK, bundle_words=36),
    CodeFormat.Q5_K: GgufLayout(bits=5, block=SUPER_BLOCK, bundle=SUPER_BLOCK, bundle_words=44),
    CodeFormat.Q6_K: GgufLayout(bits=6, block=SUPER_BLOCK, bundle=SUPER_BLOCK, bundle_words=53),
    CodeFormat.IQ4_XS: GgufLayout(bits=4, block=SUPER_BLOCK, bundle=SUPER_BLOCK, bundle_words=34),
}
GGUF_FORMATS = {member.name: member for member in (*GGUF_LAYOUTS, CodeFormat.MXFP4)}  # by a tensor's type


@dataclass(frozen=True)
class Coding:
    """Says how to read a quantised weight's words."""

    format: CodeFormat
    block: int  # codes that share a float scale
    inputs: int
    # int32: the input that each code is for, unless that is its index. -1 is no input, as if x were 0 there.
    order: Tensor | None = field(compare=False)

    @property
    def bits(self) -> int:
        return self.format.bits

    @property
    def block_words(self) -> int:
        """The words from one word of scales to the next. For FP4 and GGUF's formats, that is a bundle."""
        if self.format in GGUF_LAYOUTS:
            return GGUF_LAYOUTS[self.format].bundle_words
        num_codes = BUNDLE_BLOCKS * self.block if self.format in FP4_BLOCKS else self.block
        return 1 + num_codes * self.bits // 32

    @property
    def row_words(self) -> int:
        if self.format in GGUF_LAYOUTS:
            return math.ceil(self.depth / GGUF_LAYOUTS[self.format].bundle) * self.block_words
        code_words = self.depth * self.bits // 32
        scale_words = math.ceil(code_words / (self.block_words - 1))
        factor_words = 1 if self.format in FP4_BLOCKS else 0
        return factor_words + scale_words + code_words

    @property
    def depth(self) -> int:
        """The number of codes in a row, which with `order` may be more than `inputs`."""
        return self.inputs if self.order is None else len(self.order)


@dataclass(frozen=True)
class Coded:
    """A quantised weight that no kernels have packed yet."""

    words: Tensor  # int32 [outputs, words]
    coding: Coding

    @staticmethod
    def join(parts: Sequence["Coded"]) -> "Coded":
        """Put the rows of weights that have one coding end to end. A lone part is not copied."""
        if len(parts) == 1:
            return parts[0]
        return Coded(torch.cat([part.words for part in parts]), parts[0].coding)
