"""What the header of a GGUF file says, as plain data."""

import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from tokenloom_proto.errors import StartupError

_T = TypeVar("_T")
_STRUCT_CODES = {"F32": "f", "F16": "e"}
MAX_FLOATS = 2**20

# These tensors describe the rope, and so belong to the config and not to the weights.
DIVISORS = "rope_freqs.weight"  # one for each frequency
LONG_DIVISORS = "rope_factors_long.weight"
SHORT_DIVISORS = "rope_factors_short.weight"
ROPE_TENSORS = (DIVISORS, LONG_DIVISORS, SHORT_DIVISORS)


class GgufError(StartupError):
    """A file cannot be served. The message leaves out the file's name, which the caller puts before it."""


def check_count(count: int, limit: int, what: str) -> None:
    """Refuse a header that has far more of something than any model, before that can fill the memory."""
    if count > limit:
        raise GgufError(f"its header is damaged: it claims {count:,} {what}, and the limit is {limit:,}")


@dataclass(frozen=True)
class TensorInfo:
    file: int  # its index among the parts of a split model
    offset: int  # in bytes, from the start of that file
    type: str  # such as "Q4_K"
    shape: tuple[int, ...]  # outermost first, as torch has it


@dataclass(frozen=True)
class Header:
    """The metadata of a model's first file, under its full keys, and the tensors of all its files."""

    architecture: str
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]
    files: tuple[Path, ...] = ()

    def value(self, key: str, kind: type[_T]) -> _T | None:
        """Give the key's value, which must be of this kind, or None if the file lacks the key."""
        value = self.metadata.get(key)
        if value is not None and not isinstance(value, kind):
            raise GgufError(f"`{key}` must be of type {kind.__name__}, not {type(value).__name__}")
        return value

    def array(self, key: str, *kinds: type) -> list[Any]:
        """Give the key's items, which must be of one of these kinds, or none if the file lacks the key."""
        items = self.value(key, list) or []
        if items and not isinstance(items[0], kinds):  # the format gives all of them one type
            raise GgufError(f"`{key}` must hold items of type {kinds[0].__name__}, not {type(items[0]).__name__}")
        return items

    def read_floats(self, name: str) -> list[float]:
        """Read a small tensor that stands for a part of the config, such as the factors of a rope."""
        tensor = self.tensors[name]
        count = math.prod(tensor.shape)
        if tensor.type not in _STRUCT_CODES or count > MAX_FLOATS:
            raise GgufError(f"{name} must be a small tensor of floats, not {count:,} values in {tensor.type}")
        layout = struct.Struct(f"<{count}{_STRUCT_CODES[tensor.type]}")
        with self.files[tensor.file].open("rb") as file:
            file.seek(tensor.offset)
            return list(layout.unpack(file.read(layout.size)))
