"""Reads the headers of GGUF files with the `gguf` library, and trusts no count or offset in them."""

import math
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField
from gguf.gguf_reader import READER_SUPPORTED_VERSIONS
from numpy.typing import DTypeLike, NDArray

from tokenloom_proto.errors import StartupError
from tokenloom_text.files import refuse_lfs_pointer
from tokenloom_text.gguf.header import GgufError, Header, TensorInfo, check_count

MAGIC = b"GGUF"
OLDER_MAGICS = (b"lmgg", b"fmgg", b"tjgg")
MAX_KEYS = 2**14
MAX_TENSORS = 2**16
MAX_DIMENSIONS = 4
MAX_NAME_CHARACTERS = 256  # of a key or a tensor
MAX_ITEMS = 2**23  # in all arrays together; Gemma's vocabulary has 1.3 million
MAX_HEADER_BYTES = 2**28

_LENGTH = struct.Struct("<Q")


def read_header(*paths: Path) -> Header:
    """Read a model's one file, or all its parts in order."""
    metadata: dict[str, Any] = {}
    tensors: dict[str, TensorInfo] = {}
    for index, path in enumerate(paths):
        reader = _read(path)  # one at a time, since each keeps its file open
        if index == 0:
            metadata = reader.metadata
        _check_place(path, reader.metadata, index, len(paths))
        for name, (offset, kind, shape) in reader.places.items():
            if name in tensors:
                raise StartupError(f"Cannot read {path}: an earlier part has the tensor {name} too")
            tensors[name] = TensorInfo(index, offset, kind, shape)
    num_expected = metadata.get("split.tensors.count", len(tensors))
    if num_expected != len(tensors):
        raise StartupError(
            f"Cannot read {paths[0]}: its parts have {len(tensors)} tensors in place of {num_expected!s:.20}, "
            "so they are not all of one model"
        )
    architecture = metadata.get("general.architecture")
    if not isinstance(architecture, str):
        raise StartupError(f"Cannot read {paths[0]}: it has no `general.architecture`, so it holds no model")
    return Header(architecture, metadata, tensors, tuple(path.resolve() for path in paths))


def tensor_spans(beginning: Path, size: int) -> dict[str, range] | None:
    """Give the bytes of each tensor in a file of this size, or None if its `beginning` lacks some of the header."""
    try:
        return _read(beginning, size).spans
    except _NeedsMore:
        return None


class _NeedsMore(Exception):
    """The header goes on past the part of the file that is at hand."""


def _read(path: Path, size: int | None = None) -> "_Reader":
    refuse_lfs_pointer(path)
    try:
        _check_start(path)
        return _Reader(path, size or path.stat().st_size)
    except GgufError as error:
        raise StartupError(f"Cannot read {path}: {error}") from None
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}") from None
    except (ValueError, KeyError) as error:  # the library's own
        raise StartupError(f"Cannot read {path}: its header is damaged ({error!s:.200})") from None


def _check_start(path: Path) -> None:
    with path.open("rb") as file:
        magic = file.read(len(MAGIC))
        version_bytes = file.read(4)
    version = int.from_bytes(version_bytes, "little")
    if not magic:
        raise GgufError("it is empty")
    if magic in OLDER_MAGICS:
        raise GgufError("it is in GGML, the format that came before GGUF; get a newer file")
    if magic != MAGIC:
        raise GgufError("it is not a GGUF file")
    if int.from_bytes(version_bytes, "big") in READER_SUPPORTED_VERSIONS and len(version_bytes) == 4:
        raise GgufError("it is big-endian; `gguf-convert-endian` can make it little-endian")
    if version not in READER_SUPPORTED_VERSIONS and len(version_bytes) == 4:
        known = " and ".join(map(str, READER_SUPPORTED_VERSIONS))
        raise GgufError(f"it is in version {version} of GGUF, and only versions {known} are read")


def _check_place(path: Path, metadata: dict[str, Any], index: int, count: int) -> None:
    """Check that a file is the part that its name says. One that was merged from parts may give their count as 0."""
    stated_count = metadata.get("split.count") or 1
    stated_index = metadata.get("split.no", 0)
    if not isinstance(stated_count, int) or not isinstance(stated_index, int):
        raise StartupError(f"Cannot read {path}: `split.no` and `split.count` must be whole numbers")
    if (stated_index, stated_count) != (index, count):
        raise StartupError(
            f"Cannot read {path}: it is part {stated_index + 1} of {stated_count}, so its name must end in "
            f"-{stated_index + 1:05}-of-{stated_count:05}.gguf, with any other parts beside it"
        )


class _Reader(GGUFReader):
    """The library's reader, with bounds on all that it reads, and with arrays read in one piece.

    The library makes numpy arrays for each item of an array, which takes many seconds for a vocabulary.
    """

    def __init__(self, path: Path, size: int) -> None:
        self.spans: dict[str, range] = {}  # each tensor's bytes
        self.places: dict[str, tuple[int, str, tuple[int, ...]]] = {}  # each tensor's offset, type and shape
        self._size = size
        self._num_items = 0
        super().__init__(path)
        self.metadata = {name: _plain_value(field) for name, field in self.fields.items()}

    def _check_reach(self, end: int) -> None:
        if end > self._size:
            raise GgufError(f"it is cut short or damaged: its header runs past its {self._size:,} bytes")
        check_count(end, MAX_HEADER_BYTES, "bytes")
        if end > len(self.data):
            raise _NeedsMore

    def _get(self, offset: int, dtype: DTypeLike, count: int = 1, override_order: Any = None) -> NDArray[Any]:
        little_endian = np.dtype(dtype).newbyteorder("<")
        self._check_reach(offset + int(count) * little_endian.itemsize)
        return np.frombuffer(self.data, little_endian, int(count), offset)

    def _build_fields(self, offs: int, count: int) -> int:
        check_count(int(count), MAX_KEYS, "keys")
        end = super()._build_fields(offs, count)
        _check_names(self.fields.values())
        return end

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[ReaderField]]:
        check_count(int(count), MAX_TENSORS, "tensors")
        return super()._build_tensor_info(offs, count)

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[NDArray[Any]], list[int], list[GGUFValueType]]:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, int(raw_type))
        item_type = GGUFValueType(int(self._get(orig_offs, np.uint32)[0]))
        count = int(self._get(orig_offs + 4, np.uint64)[0])
        start = orig_offs + 12
        self._num_items += count
        check_count(self._num_items, MAX_ITEMS, "items in arrays")
        if item_type == GGUFValueType.ARRAY:
            raise GgufError("its header has an array of arrays, which no model needs")
        if item_type == GGUFValueType.STRING:
            strings, end = self._strings(start, count)
            items = np.array(strings, dtype=object)
        else:
            items = self._get(start, self.gguf_scalar_to_np[item_type], count)
            end = start + items.nbytes
        return end - orig_offs, [items], [0], [GGUFValueType.ARRAY]

    def _strings(self, offset: int, count: int) -> tuple[list[str], int]:
        """Give the strings that begin at the offset, and where they end."""
        data = self.data[:MAX_HEADER_BYTES].data
        size = len(data)
        strings = []
        for _ in range(count):
            start = offset + _LENGTH.size
            offset = start + _LENGTH.unpack_from(data, offset)[0] if start <= size else start
            if offset > size:
                self._check_reach(offset)
            strings.append(str(data[start:offset], "utf-8", "replace"))
        return strings, offset

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        """Note where each tensor lies, and map none."""
        alignment = int(self.alignment)
        data_start = int(start_offs)
        _check_names(fields)
        for field in fields:
            name = field.name
            *_, dimensions, raw_type, offset = field.parts
            shape = tuple(reversed(dimensions[: MAX_DIMENSIONS + 1].tolist()))
            kind = _tensor_type(name, int(raw_type[0]))
            start = data_start + int(offset[0])
            if name in self.places or start % alignment:
                raise GgufError(f"its header is damaged: the tensor {name} is listed twice or is out of place")
            self.places[name] = (start, kind.name, shape)
            self.spans[name] = range(start, start + _num_bytes(name, kind, shape))
        self._check_spans()

    def _check_spans(self) -> None:
        reached = 0
        for span in sorted(self.spans.values(), key=lambda span: (span.start, span.stop)):
            if span.start < reached:
                raise GgufError("its header is damaged: two tensors overlap")
            reached = span.stop
        if reached > self._size:
            raise GgufError(
                f"it is cut short: it has {self._size:,} bytes, and its tensors need {reached:,}; download it again"
            )


def _check_names(fields: Iterable[ReaderField]) -> None:
    for field in fields:
        check_count(len(field.name), MAX_NAME_CHARACTERS, "characters in a name")


def _plain_value(field: ReaderField) -> Any:
    data = field.parts[-1]
    if field.types[0] == GGUFValueType.STRING:
        return data.tobytes().decode(errors="replace")
    return data.tolist() if field.types[0] == GGUFValueType.ARRAY else data[0].item()


def _tensor_type(name: str, number: int) -> GGMLQuantizationType:
    try:
        return GGMLQuantizationType(number)
    except ValueError:
        raise GgufError(
            f"the tensor {name} is of type {number}, which the gguf library does not know; "
            "get another quantisation, such as Q4_K_M"
        ) from None


def _num_bytes(name: str, kind: GGMLQuantizationType, shape: tuple[int, ...]) -> int:
    block, block_bytes = GGML_QUANT_SIZES[kind]
    row = shape[-1] if shape else 1
    if len(shape) > MAX_DIMENSIONS or row % block:
        raise GgufError(f"its header is damaged: the tensor {name} cannot have the shape {list(shape)} in {kind.name}")
    return math.prod(shape) // block * block_bytes
