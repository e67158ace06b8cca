"""The safetensors files of a checkpoint: which tensors they hold, and reading those."""

import json
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tokenloom_proto.errors import StartupError
from tokenloom_shard.checkpoint.mapping import map_bytes
from tokenloom_text.files import refuse_lfs_pointer

LENGTH_BYTES = 8  # a file begins with the length of its table of tensors
STORED_DTYPES = {
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}

# These prefixes are there only if the model was saved with a head, or with media encoders.
_WRAPPERS = re.compile(r"^((model|language_model|text_model|backbone|bert|roberta|distilbert|mpnet)\.)+")


class Header(NamedTuple):
    """What is known of a stored tensor without reading it."""

    path: Path
    shape: list[int]
    dtype: str  # as safetensors names it
    stored_name: str
    offset: int = 0  # of its first byte in the file
    is_transposed: bool = False  # whether it is a stack of experts whose matrices have their inputs first

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


def read_headers(paths: Iterable[Path]) -> dict[str, Header]:
    """Give every tensor's header, under `our_name` for it."""
    return {our_name(header.stored_name): header for path in paths for header in _headers_in(path)}


def map_tensor(header: Header) -> Tensor:
    """Give a tensor whose pages are read when they are touched, and are let go of when it is dropped.

    safetensors does the same, but parses the file's table each time. With experts, that may have 30,000 entries.
    """
    if header.dtype not in STORED_DTYPES:
        raise StartupError(f"Tensor {header.stored_name} has type {header.dtype}, which cannot be read")
    dtype = STORED_DTYPES[header.dtype]
    if not header.numel:
        return torch.empty(header.shape, dtype=dtype)
    try:
        return map_bytes(header.path, header.offset, header.numel * dtype.itemsize, dtype).view(header.shape)
    except OSError as error:
        raise StartupError(f"Cannot read {header.stored_name} from {header.path}: {error}") from None


def as_slice(indices: range) -> slice:
    return slice(indices.start, indices.stop, indices.step)


def our_name(stored: str) -> str:
    """Give a name that does not depend on how the model was wrapped when it was saved."""
    return _WRAPPERS.sub("", stored).replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")


def _headers_in(path: Path) -> list[Header]:
    try:
        safe_open(path, "pt")  # checks that the table is sound, and agrees with the file's size
    except SafetensorError as error:
        refuse_lfs_pointer(path)
        raise StartupError(f"{path} is damaged or incomplete: {error}") from None
    with path.open("rb") as file:
        table = json.loads(file.read(int.from_bytes(file.read(LENGTH_BYTES), "little")))
        data_start = file.tell()
    table.pop("__metadata__", None)
    return [
        Header(path, entry["shape"], entry["dtype"], name, data_start + entry["data_offsets"][0])
        for name, entry in sorted(table.items())
    ]
