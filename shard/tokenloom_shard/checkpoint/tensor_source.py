"""What `Checkpoint` asks of a kind of weight file."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom_shard.kernels.codes import RUN, Coded, CodeFormat

DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


class Piece(NamedTuple):
    """A rectangle within a stored weight."""

    name: str
    shape: tuple[int, int]  # of the whole weight: its outputs and inputs
    rows: range
    columns: range


class Packing(NamedTuple):
    """How a layer's codes will be laid out for the kernels. Rows with equal packings can be one weight."""

    format: CodeFormat
    group_size: int
    input_groups: bytes = b""  # says where each input lies among the codes, or is empty if they are in order


class TensorSource(ABC):
    """The tensors in a model's files, under the names and in the shapes that a network asks for.

    However they are stored, a quantised layer appears as one `weight`, and experts appear one by one. A read changes
    nothing and keeps no file mapped, so several threads may read at once.
    """

    files: list[Path]  # all that the weights come from

    @property
    @abstractmethod
    def dtype(self) -> torch.dtype:
        """The type that --dtype auto stands for."""

    @abstractmethod
    def __contains__(self, name: str) -> bool: ...

    @abstractmethod
    def names(self) -> set[str]:
        """Give the tensors for which a network must have a place."""

    @abstractmethod
    def shapes(self) -> dict[str, Sequence[int]]:
        """Give shapes that cover every weight once. A stack of experts may stand for its members."""

    @abstractmethod
    def shape(self, name: str) -> Sequence[int]: ...

    @abstractmethod
    def stored_names(self) -> dict[str, str]:
        """Give the name under which transformers knows each tensor. `read` takes all of these tensors."""

    @abstractmethod
    def describe(self, name: str) -> str:
        """Name a tensor for a message, so that it can be found in the files."""

    @abstractmethod
    def check_type(self, name: str) -> None:
        """Raise `StartupError` unless the tensor's numbers can be read as weights."""

    @abstractmethod
    def read(self, name: str, part: Sequence[range]) -> Tensor:
        """Read only `part`, which has a range for each leading dimension. Codes are expanded."""

    @abstractmethod
    def packings(self, name: str, rows: range | None = None) -> Iterator[tuple[int, Packing | None]]:
        """Cut a weight's rows into runs that are stored alike. Give each one's length, and how it stays compressed."""

    @abstractmethod
    def repack(self, piece: Piece) -> Coded:
        """Give a piece with its codes unchanged, in the kernels' layout. All its rows have one packing."""

    def packed_row_bytes(self, piece: Piece, packing: Packing) -> float:
        """Estimate the size of one row of what `repack` gives."""
        width = len(piece.columns)
        if packing.input_groups and width < piece.shape[1]:
            # A rank gets some of every reordered group, and fills each up by half a run on average.
            num_groups = piece.shape[1] / packing.group_size
            return packing.format.bytes_per_weight(RUN) * (width + num_groups * RUN / 2)
        return packing.format.bytes_per_weight(packing.group_size) * width

    @abstractmethod
    def quantized_names(self) -> list[str]:
        """Give the layers that are stored as codes."""

    @abstractmethod
    def remark(self) -> str:
        """Say what else the log should tell about the quantised layers."""


def filled_up(part: Sequence[range], shape: Sequence[int]) -> list[range]:
    """Add the whole of each dimension that `part` leaves out."""
    return [*part, *map(range, shape[len(part) :])]
