"""Reads a model's weights, one tensor at a time, whatever kind of file holds them."""

import functools
import itertools
import logging
import math
import re
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import EllipsisType

import torch
import xxhash
from torch import Tensor

from tokenloom_proto.errors import StartupError
from tokenloom_shard.checkpoint.safetensors_source import SafetensorsSource
from tokenloom_shard.checkpoint.tensor_source import Packing, Piece, TensorSource
from tokenloom_shard.hardware.device import Device
from tokenloom_shard.kernels import codes
from tokenloom_shard.kernels.codes import Coded, CodeFormat
from tokenloom_text.files import is_from_gguf

__all__ = ["Checkpoint", "LazyTensor", "Piece", "choose_dtype", "is_table"]

log = logging.getLogger(__name__)

TABLE_BITS = 8  # every logit comes from one row of a vocabulary's table, so its rounding costs the most

_EMBEDDING = re.compile(r"embed_tokens|word_embeddings|^embeddings\.weight")


@dataclass(frozen=True)
class LazyTensor:
    """A tensor that `[...]` reads, as with safetensors' slices."""

    read: Callable[[], Tensor]

    def __getitem__(self, _: EllipsisType) -> Tensor:
        return self.read()


class Checkpoint:
    """The weights in a folder, for one network to load. They come from a `TensorSource`.

    Making one reads no weights. Every read checks the tensor against the shape that the caller expects, takes its name
    out of `unread`, and adds it to `digest`. So once a network is loaded, `unread` holds what it has no place for, and
    `digest` names the weights that it holds.
    """

    def __init__(self, folder: Path, files: list[Path] | None = None, *, bits: int = 0) -> None:
        """With `files`, only those are read, and as unquantised. With `bits`, `read_linear` quantises to so many."""
        self.folder = folder
        self.bits = bits
        self.opened_ns = time.time_ns()
        self._source = self._open(files)
        self.unread = self._source.names()
        self.digest = xxhash.xxh3_128()

    def __contains__(self, name: str) -> bool:
        return name in self._source

    @property
    def files(self) -> list[Path]:
        """All that the weights come from."""
        return self._source.files

    @property
    def dtype(self) -> torch.dtype:
        """The type that --dtype auto stands for."""
        return self._source.dtype

    @property
    def num_parameters(self) -> int:
        return sum(map(math.prod, self._source.shapes().values()))

    def weight_counts(self) -> dict[str, int]:
        """Give the number of weights in each matrix, and in each stack of experts."""
        return {name: math.prod(shape) for name, shape in self._source.shapes().items() if len(shape) > 1}

    def linear_bytes(self, pieces: list[Piece], dtype: torch.dtype) -> float:
        """Give the memory that these pieces take, once `read_linear` has read each run of them that is stored alike."""
        total = 0.0
        for piece, packing in self._runs(pieces):
            if packing:
                total += len(piece.rows) * self._source.packed_row_bytes(piece, packing)
            else:
                total += len(piece.rows) * len(piece.columns) * self._bytes_if_expanded(piece.name, dtype)
        return total

    def bytes_per_weight(self, names: Collection[str], dtype: torch.dtype) -> float:
        """Give the memory that each weight takes, if these whole tensors are to be kept in one way."""
        packing = self._shared_packing(names)
        if packing is None:
            return self._bytes_if_expanded(min(names), dtype)
        return packing.format.bytes_per_weight(packing.group_size)

    def describe_quantized(self, is_native: bool) -> str:
        """Say what becomes of the quantised layers, for the log. Without any, give an empty string."""
        names = self._source.quantized_names()
        if not names:
            return ""
        num_kept = sum(any(self._packings(name)) for name in names) if is_native else 0
        otherwise = f"requantised to {self.bits} bits" if self.bits else "expanded, which saves no memory"
        counts = {"kept compressed": num_kept, otherwise: len(names) - num_kept}
        fates = " and ".join(f"{count} quantised layers are {fate}" for fate, count in counts.items() if count)
        return f"{fates}. {self._source.remark()}"

    def state_dict(self, is_wanted: Callable[[str], bool] = lambda _: True) -> dict[str, LazyTensor]:
        """Give tensors under the names that they are stored with, for transformers to load."""
        return {
            stored_name: LazyTensor(functools.partial(self._read, name, []))
            for name, stored_name in self._source.stored_names().items()
            if is_wanted(name)
        }

    def check_all_read(self, may_stay_unread: Callable[[str], bool]) -> None:
        if extra := [self._source.describe(name) for name in self.unread if not may_stay_unread(name)]:
            raise StartupError(f"The checkpoint has tensors that config.json gives no place, such as {min(extra)}")

    def read(self, name: str, shape: tuple[int, ...], *part: range) -> Tensor:
        """Read only `part`, which has a range for each leading dimension. A quantised layer is expanded."""
        self._check(name, shape)
        return self._read(name, part)

    def read_linear(self, pieces: list[Piece], may_repack: bool = True) -> Tensor | Coded:
        """Give the pieces' rows one after another, as the kernels are to hold them.

        Stored codes stay as they are, repacked, if all are alike. All else is expanded, and then quantised to `bits`.
        """
        packings = {packing for _, packing in self._runs(pieces)}
        if may_repack and len(packings) == 1 and None not in packings:
            return Coded.join([self._repack(piece) for piece in pieces])
        if may_repack and len(packings) > 1:
            _warn_of_expanding(pieces[0].name)
        expanded = [self.read(piece.name, piece.shape, piece.rows, piece.columns) for piece in pieces]
        weight = torch.cat(expanded) if len(expanded) > 1 else expanded[0].contiguous()
        if not self.bits:
            return weight
        self.digest.update(bytes([self.bits]))
        return codes.quantize(weight, self._bits_for(pieces[0].name))

    def read_table(self, piece: Piece) -> Tensor | Coded:
        """Do what `read_linear` does, for a weight whose rows are looked up. Its codes must be in the inputs' order."""
        table = self.read_linear([piece])
        if isinstance(table, Coded) and table.coding.order is not None and any(self._packings(piece.name)):
            return self.read_linear([piece], may_repack=False)
        return table

    def cut_alike(self, pieces: list[Piece]) -> list[list[Piece]]:
        """Cut the pieces' rows, wherever the way in which they are stored changes. Each part can be one weight."""
        parts = itertools.groupby(self._runs(pieces), key=lambda run: run[1])
        return [[piece for piece, _ in runs] for _, runs in parts]

    def are_alike(self, names: list[str]) -> bool:
        """Say whether these weights are all stored as codes of one kind, so that they can stay so in one stack."""
        if self._shared_packing(names):
            return True
        if any(packing for name in names for packing in self._packings(name)):
            _warn_of_expanding(names[0])
        return False

    def _open(self, files: list[Path] | None) -> TensorSource:
        if files or not is_from_gguf(self.folder):
            return self._open_safetensors(files)
        from tokenloom_shard.checkpoint.gguf.source import GgufSource  # others need not wait for the gguf library

        return GgufSource(self.folder)

    def _open_safetensors(self, files: list[Path] | None) -> TensorSource:
        return SafetensorsSource(self.folder, files)

    def _runs(self, pieces: list[Piece]) -> Iterator[tuple[Piece, Packing | None]]:
        """Cut each piece into rows that are stored alike. A missing or misshapen one is left for a read to refuse."""
        for piece in pieces:
            if not self._has_shape(piece.name, piece.shape):
                yield piece, None
                continue
            start = 0
            for count, packing in self._source.packings(piece.name, piece.rows):
                yield piece._replace(rows=piece.rows[start : start + count]), self._if_kept(packing)
                start += count

    def _shared_packing(self, names: Collection[str]) -> Packing | None:
        packings = {packing for name in names for packing in self._packings(name)}
        return packings.pop() if len(packings) == 1 else None

    def _packings(self, name: str) -> set[Packing | None]:
        """Say how a weight's rows are kept compressed. None stands for those that are not."""
        if name not in self:
            return {None}
        return {self._if_kept(packing) for _, packing in self._source.packings(name)}

    def _if_kept(self, packing: Packing | None) -> Packing | None:
        if packing and packing.format is CodeFormat.FP8 and self.bits == 4:  # the flag asks for less than it takes
            return None
        return packing

    def _bytes_if_expanded(self, name: str, dtype: torch.dtype) -> float:
        if not self.bits:
            return dtype.itemsize
        bits = self._bits_for(name)
        return CodeFormat.integers(bits).bytes_per_weight(codes.OWN_BLOCKS[bits])

    def _bits_for(self, name: str) -> int:
        return TABLE_BITS if is_table(name) else self.bits

    def _has_shape(self, name: str, shape: tuple[int, ...]) -> bool:
        return name in self and tuple(self._source.shape(name)) == shape

    def _check(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self:
            raise StartupError(f"The checkpoint has no tensor {name}")
        if not self._has_shape(name, shape):
            found = list(self._source.shape(name))
            tensor = f"Tensor {self._source.describe(name)}"
            raise StartupError(f"{tensor} has shape {found}, but the config implies {list(shape)}")
        self._source.check_type(name)

    def _read(self, name: str, part: Sequence[range]) -> Tensor:
        self.unread.discard(name)
        tensor = self._source.read(name, part).contiguous()
        self.digest.update(tensor.view(-1).view(torch.uint8).numpy().data)
        return tensor

    def _repack(self, piece: Piece) -> Coded:
        self._check(piece.name, piece.shape)
        self.unread.discard(piece.name)
        coded = self._source.repack(piece)
        self.digest.update(coded.coding.format.value.encode())  # the same words mean other weights in another
        self.digest.update(coded.words.contiguous().numpy().data)
        if coded.coding.order is not None:
            self.digest.update(coded.coding.order.numpy().data)
        return coded


def _warn_of_expanding(name: str) -> None:
    log.warning(f"Expanding {name} and the layers that run with it, since they are not quantised alike")


def is_table(name: str) -> bool:
    """Say whether a weight has a row for each token."""
    return "lm_head" in name or _EMBEDDING.search(name) is not None


def choose_dtype(name: str, stored: torch.dtype, device: Device) -> torch.dtype:
    """Give the type that --dtype `name` means, on this device and for weights that are stored so."""
    dtype: torch.dtype = stored if name == "auto" else getattr(torch, name)
    if dtype == torch.bfloat16 and not device.has_bfloat16:
        return torch.float16
    return dtype
