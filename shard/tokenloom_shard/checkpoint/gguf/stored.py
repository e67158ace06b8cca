"""One tensor of a GGUF file, seen as rows: all its dimensions but the last count as one."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import gguf
import torch
from torch import Tensor

from tokenloom_proto.errors import StartupError
from tokenloom_shard.checkpoint.gguf import conversions
from tokenloom_shard.checkpoint.tensor_files import Header, as_slice, map_tensor
from tokenloom_shard.checkpoint.tensor_source import DTYPES
from tokenloom_shard.kernels.codes import Coded, CodeFormat
from tokenloom_shard.kernels.codes.blocks import order_of

Indices = range | Tensor  # of rows or of columns. A tensor is int64


@dataclass(frozen=True)
class Stored:
    """Says where a tensor lies. A row is whole blocks, and each block holds its own scales."""

    name: str
    path: Path
    offset: int  # of its first byte in the file
    type: str  # as GGUF names it
    shape: tuple[int, ...]

    @property
    def format(self) -> CodeFormat | None:
        """That in which the kernels will hold it, or None if it is not quantised."""
        return None if self.type in DTYPES else conversions.held_format(self.type)

    @property
    def block(self) -> int:
        """The number of weights in a block."""
        return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.type]][0]

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) // self.block * self._block_bytes

    @property
    def _block_bytes(self) -> int:
        return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.type]][1]

    def values(self, rows: Indices, columns: Indices) -> Tensor:
        """Give some of the weights. Quantised ones come as float32, which holds them exactly."""
        if self.type in DTYPES:
            return take(self._map(rows).flatten(1).view(DTYPES[self.type]), columns, dim=1)
        blocks, places = self._blocks_with(rows, columns)
        return take(conversions.expand(blocks, self.type), places, dim=1)

    def repack(self, rows: Indices, columns: Indices) -> Coded:
        """Give some of the weights as codes. A block that has any of the columns is kept whole."""
        blocks, places = self._blocks_with(rows, columns)
        depth = blocks.shape[1] * self.block
        try:
            coded = conversions.encode(blocks, self.type, places if isinstance(places, range) else range(depth))
        except ValueError as error:
            raise StartupError(f"Cannot read tensor {self.name} of {self.path}: {error}") from None
        if isinstance(places, range):
            return coded
        return Coded(coded.words, replace(coded.coding, inputs=len(places), order=order_of(places, depth)))

    def count_codes(self, columns: Indices) -> int:
        """Give the number of codes in each row of what `repack` gives."""
        return len(_cover(columns, self.block)[0]) * self.block

    def _blocks_with(self, rows: Indices, columns: Indices) -> tuple[Tensor, Indices]:
        """Give the blocks that hold these columns, as uint8 [rows, blocks, bytes], and each column's place in them."""
        blocks, places = _cover(columns, self.block)
        return take(self._map(rows), blocks, dim=1), places

    def _map(self, rows: Indices) -> Tensor:
        """Give uint8 [rows, blocks, bytes]. The file's pages are let go of when the tensor is dropped."""
        shape = [math.prod(self.shape[:-1]), self.shape[-1] // self.block, self._block_bytes]
        return take(map_tensor(Header(self.path, shape, "U8", self.name, self.offset)), rows)


def take(tensor: Tensor, indices: Indices, dim: int = 0) -> Tensor:
    """Pick along a dimension, without a copy if the indices are a range."""
    if isinstance(indices, range):
        return tensor[(slice(None),) * dim + (as_slice(indices),)]
    return tensor.index_select(dim, indices)


def as_tensor(indices: Indices) -> Tensor:
    return torch.arange(len(indices)) * indices.step + indices.start if isinstance(indices, range) else indices


def simplify(indices: Indices) -> Indices:
    """Give neighbouring indices as a range, and all others as a tensor."""
    if isinstance(indices, range) and indices.step == 1:
        return indices
    indices = as_tensor(indices)
    first = int(indices[0]) if len(indices) else 0
    return range(first, first + len(indices)) if (indices.diff() == 1).all() else indices


def _cover(columns: Indices, block: int) -> tuple[Indices, Indices]:
    """Give the blocks that hold these columns, and each column's place once only those blocks are left.

    The blocks come in the order of their first use, so a permutation that moves whole blocks leaves nothing to reorder.
    """
    if isinstance(columns, range):
        first = columns.start // block
        start = columns.start - first * block
        return range(first, math.ceil(columns.stop / block)), range(start, start + len(columns))
    blocks = torch.tensor(list(dict.fromkeys((columns // block).unique_consecutive().tolist())))
    new_index = torch.empty(int(blocks.max()) + 1, dtype=torch.int64)
    new_index[blocks] = torch.arange(len(blocks))
    return simplify(blocks), simplify(new_index[columns // block] * block + columns % block)
