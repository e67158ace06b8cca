"""Reads weights from safetensors files, one tensor at a time."""

import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tokenloom_proto.errors import StartupError
from tokenloom_text.files import weight_files

DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}

# There only if the model was saved with a head, or with towers.
_BASE = re.compile(r"^((model|language_model|text_model|bert|roberta|distilbert|mpnet)\.)+")


class Checkpoint:
    def __init__(self, folder: Path, files: list[Path] | None = None) -> None:
        self.folder = folder
        self._headers: dict[str, tuple[Path, list[int], str, str]] = {}
        for path in files or weight_files(folder):
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118 (not a dict)
                        stored = file.get_slice(name)
                        ours = (
                            _BASE.sub("", name).replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
                        )
                        self._headers[ours] = (path, stored.get_shape(), stored.get_dtype(), name)
            except SafetensorError as error:
                raise StartupError(f"{path} is damaged, incomplete or a Git LFS pointer: {error}") from None
        self.unread = set(self._headers)
        self.digest = xxhash.xxh3_128()  # of everything read so far

    @property
    def dtype(self) -> torch.dtype:
        """That of the largest tensor."""
        stored = max(self._headers.values(), key=lambda header: math.prod(header[1]))[2] if self._headers else ""
        return DTYPES.get(stored, torch.float32)

    @property
    def num_parameters(self) -> int:
        return sum(math.prod(header[1]) for header in self._headers.values())

    def read_whole(self, is_wanted: Callable[[str], bool] = bool) -> dict[str, Tensor]:
        """Tensors under the names that they are stored with, for transformers to load."""
        return {name: self._read(ours, []) for ours, (*_, name) in self._headers.items() if is_wanted(ours)}

    def check_all_read(self, is_spare: Callable[[str], bool]) -> None:
        if extra := [self._headers[name][3] for name in self.unread if not is_spare(name)]:
            raise StartupError(f"The checkpoint has tensors that config.json gives no place, such as {min(extra)}")

    def read(self, name: str, shape: tuple[int, ...], *part: range) -> Tensor:
        """Only `part` is read: a range for each leading dimension."""
        if name not in self._headers:
            raise StartupError(f"The checkpoint has no tensor {name}")
        _, stored_shape, dtype, stored_name = self._headers[name]
        if tuple(stored_shape) != shape:
            raise StartupError(f"Tensor {stored_name} has shape {stored_shape}, but the config implies {list(shape)}")
        if dtype not in DTYPES:
            raise StartupError(f"Tensor {stored_name} has type {dtype}; supported are {', '.join(DTYPES)}")
        return self._read(name, part)

    def _read(self, name: str, part: Sequence[range]) -> Tensor:
        self.unread.discard(name)
        path, _, _, name = self._headers[name]
        with safe_open(path, "pt") as file:  # opened anew, so that what was read before is no longer mapped
            tensor: Tensor = file.get_slice(name)[tuple(slice(r.start, r.stop) for r in part) or ...]
        tensor = tensor.contiguous()
        self.digest.update(tensor.view(-1).view(torch.uint8).numpy().data)
        return tensor
