"""The tensors of a GGUF model, by the table in its converted folder."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from tokenloom_proto.errors import StartupError
from tokenloom_shard.checkpoint.gguf import conversions
from tokenloom_shard.checkpoint.gguf.architectures import name_tensors
from tokenloom_shard.checkpoint.gguf.stored import Stored, as_tensor, take
from tokenloom_shard.checkpoint.gguf.views import Segment, View
from tokenloom_shard.checkpoint.tensor_files import our_name
from tokenloom_shard.checkpoint.tensor_source import DTYPES, Packing, Piece, TensorSource
from tokenloom_shard.kernels.codes import Coded
from tokenloom_text.files import GGUF_INDEX, gguf_index, read_json


class GgufSource(TensorSource):
    """Making one reads nothing of the GGUF files, but checks that they are long enough."""

    def __init__(self, folder: Path) -> None:
        index = gguf_index(folder)
        paths = [Path(path) for path in index["files"]]
        self.files = [*paths, folder / GGUF_INDEX]
        self._stored = [
            Stored(name, paths[entry["file"]], entry["offset"], entry["type"], tuple(entry["shape"]) or (1,))
            for name, entry in index["tensors"].items()
        ]
        sizes = {path: path.stat().st_size for path in paths}
        for stored in self._stored:
            _check(stored, sizes[stored.path])
        views = {stored.name: View.of(stored) for stored in self._stored}
        named = name_tensors(index["architecture"], views, read_json(folder / "config.json"))
        self._views = {our_name(name): view for name, view in named.items()}

    @property
    def dtype(self) -> torch.dtype:
        """The type of the largest tensor, unless some are quantised.

        Such a file does not say which type its model was trained in. In bfloat16, no model's activations overflow.
        """
        if any(stored.format for stored in self._stored):
            return torch.bfloat16
        largest = max(self._stored, key=lambda stored: math.prod(stored.shape), default=None)
        return DTYPES[largest.type] if largest else torch.float32

    def __contains__(self, name: str) -> bool:
        return name in self._views

    def names(self) -> set[str]:
        return set(self._views)

    def shapes(self) -> dict[str, Sequence[int]]:
        return {name: view.shape for name, view in self._views.items()}

    def shape(self, name: str) -> Sequence[int]:
        return self._views[name].shape

    def stored_names(self) -> dict[str, str]:
        raise StartupError("transformers cannot be given the tensors of a GGUF file: serve the model's safetensors")

    def describe(self, name: str) -> str:
        stored_name = self._views[name].name
        return name if name == stored_name else f"{name} (stored as {stored_name})"

    def check_type(self, name: str) -> None:
        """All types were checked at the start."""

    def read(self, name: str, part: Sequence[range]) -> Tensor:
        view = self._views[name]
        if len(part) == len(view.shape) == 2:  # only the blocks that are needed are expanded
            return view.rows(part[0]).columns(part[1]).values()
        tensor = (view.rows(part[0]) if part else view).values()
        for dim, indices in enumerate(part[1:], 1):
            tensor = take(tensor, indices, dim)
        return tensor

    def packings(self, name: str, rows: range | None = None) -> Iterator[tuple[int, Packing | None]]:
        view = self._views[name] if rows is None else self._views[name].rows(rows)
        for packing, segments in itertools.groupby(view.segments, _packing):
            yield sum(len(segment.rows) for segment in segments), packing

    def repack(self, piece: Piece) -> Coded:
        parts = []
        for origin, rows, columns in self._segments(piece):
            assert isinstance(origin, Stored)
            parts.append(origin.repack(rows, columns))
        return Coded.join(parts)

    def packed_row_bytes(self, piece: Piece, packing: Packing) -> float:
        origin, _, columns = self._segments(piece)[0]
        assert isinstance(origin, Stored)
        return origin.count_codes(columns) * packing.format.bytes_per_weight(packing.group_size)

    def quantized_names(self) -> list[str]:
        return [name for name, view in self._views.items() if any(map(_packing, view.segments))]

    def remark(self) -> str:
        counts = Counter(stored.type for stored in self._stored if stored.format)
        return f"By type, the file has {', '.join(_describe_type(*each) for each in counts.most_common())}"

    def _segments(self, piece: Piece) -> tuple[Segment, ...]:
        return self._views[piece.name].rows(piece.rows).columns(piece.columns).segments


def _packing(segment: Segment) -> Packing | None:
    origin, _, columns = segment
    if not isinstance(origin, Stored) or origin.format is None:
        return None
    is_whole = isinstance(columns, range) and len(columns) == origin.shape[-1]
    # A rank's columns are cut by the stored block, so types that are held alike join only if that is the same too.
    return Packing(origin.format, origin.block, b"" if is_whole else as_tensor(columns).numpy().tobytes())


def _describe_type(stored_type: str, count: int) -> str:
    if stored_type in conversions.KEPT:
        return f"{count} {stored_type}"
    held = conversions.held_format(stored_type).name
    how = "by rounding" if stored_type in conversions.ROUNDED else "exactly"
    size = "" if held == stored_type else ", which takes more memory"
    return f"{count} {stored_type} (converted {how} to {held}{size})"


def _check(stored: Stored, file_size: int) -> None:
    tensor = f"Tensor {stored.name} of {stored.path}"
    if stored.type not in (*DTYPES, *conversions.READABLE):
        raise StartupError(f"{tensor} has type {stored.type}, which cannot be read")
    if stored.shape[-1] % stored.block:
        raise StartupError(f"{tensor} has rows of {stored.shape[-1]}, which are not whole blocks of {stored.type}")
    if stored.offset + stored.num_bytes > file_size:
        raise StartupError(f"{stored.path} is damaged or incomplete: it ends before tensor {stored.name} does")
