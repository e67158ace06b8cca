"""The safetensors files of a checkpoint: which tensors they hold, and reading those."""

import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from tokenloom_proto.errors import StartupError
from tokenloom_text.files import refuse_lfs_pointer

# These prefixes are there only if the model was saved with a head, or with media encoders.
_WRAPPERS = re.compile(r"^((model|language_model|text_model|bert|roberta|distilbert|mpnet)\.)+")


class Header(NamedTuple):
    """What is known of a stored tensor without reading it."""

    path: Path
    shape: list[int]
    dtype: str  # as safetensors names it
    stored_name: str

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


def read_headers(paths: Iterable[Path]) -> dict[str, Header]:
    """Give every tensor's header, under a name that does not depend on how the model was wrapped when it was saved."""
    headers = {}
    for path in paths:
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    stored = file.get_slice(name)
                    headers[_our_name(name)] = Header(path, stored.get_shape(), stored.get_dtype(), name)
        except SafetensorError as error:
            refuse_lfs_pointer(path)
            raise StartupError(f"{path} is damaged or incomplete: {error}") from None
    return headers


def read_part(header: Header, part: Sequence[range]) -> Tensor:
    """Read a range of each leading dimension. The file is opened anew, so that earlier reads are no longer mapped."""
    slices = tuple(slice(each.start, each.stop) for each in part)
    with safe_open(header.path, "pt") as file:
        tensor: Tensor = file.get_slice(header.stored_name)[slices or ...]
        return tensor.contiguous()


class OpenFiles:
    """Reads whole tensors, and opens each file only once. The files close when this and their tensors are dropped."""

    def __init__(self) -> None:
        self._files: dict[Path, safe_open] = {}

    def read(self, header: Header) -> Tensor:
        if header.path not in self._files:
            self._files[header.path] = safe_open(header.path, "pt")
        tensor: Tensor = self._files[header.path].get_tensor(header.stored_name)
        return tensor


def _our_name(stored: str) -> str:
    return _WRAPPERS.sub("", stored).replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
