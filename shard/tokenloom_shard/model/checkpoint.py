"""Reads weights from safetensors files, one tensor at a time. A quantised layer appears as its plain `weight`."""

import functools
import logging
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import EllipsisType

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tokenloom_proto.errors import StartupError
from tokenloom_shard.model.quantization import Quantization, read_quantization
from tokenloom_shard.model.quantized import ROLES, Load, QuantizedLayer
from tokenloom_text.files import weight_files

log = logging.getLogger(__name__)

DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}

# There only if the model was saved with a head, or with towers.
_BASE = re.compile(r"^((model|language_model|text_model|bert|roberta|distilbert|mpnet)\.)+")
# For rounding activations and the cache, which we keep at full width.
_UNAPPLIED = re.compile(r"\.(input|output|activation|q|k|v|kv|prob)_(scale|scale_ub|global_scale|zero_point)$")
_QUANTIZED = re.compile(r"\.(qweight|weight_packed|weight_scale|weight_scale_inv)$")

Header = tuple[Path, list[int], str, str]  # file, shape, type and stored name


@dataclass(frozen=True)
class Stored:
    """A tensor that `[...]` reads, as with safetensors' slices."""

    read: Callable[[], Tensor]

    def __getitem__(self, _: EllipsisType) -> Tensor:
        return self.read()


class Checkpoint:
    def __init__(self, folder: Path, files: list[Path] | None = None) -> None:
        self.folder = folder
        self._headers: dict[str, Header] = {}
        self._quantized: dict[str, tuple[QuantizedLayer, dict[str, Header]]] = {}
        self._idle: set[str] = set()  # tensors that change nothing, and need no place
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
        if not files and (quantization := read_quantization(folder)):
            self._fold_quantized(quantization)
        for _, _, dtype, name in self._headers.values():
            is_narrow = dtype.startswith("F8") or (name.endswith(".weight") and dtype[0] in "IU")
            if is_narrow or name.endswith((".qweight", ".weight_packed")):
                raise StartupError(f"Tensor {name} is quantised, but no quantization_config and scales explain it")
        self.unread = set(self._headers) - self._idle
        self.digest = xxhash.xxh3_128()  # of everything read so far

    @property
    def dtype(self) -> torch.dtype:
        """That of the largest tensor."""
        stored = max(self._headers.values(), key=lambda header: math.prod(header[1]))[2] if self._headers else ""
        return DTYPES.get(stored, torch.float32)

    @property
    def num_parameters(self) -> int:
        return sum(math.prod(header[1]) for header in self._headers.values())

    def state_dict(self, is_wanted: Callable[[str], bool] = bool) -> dict[str, Stored]:
        """Tensors under the names that they are stored with, for transformers to load."""
        wanted = [ours for ours in self._headers if is_wanted(ours) and ours not in self._idle]
        return {self._headers[ours][3]: Stored(functools.partial(self._read, ours, [])) for ours in wanted}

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
        path, shape, dtype, stored_name = self._headers[name]
        if name in self._quantized:
            (layer, headers), (rows, columns) = self._quantized[name], [*part, *map(range, shape[len(part) :])]
            tensor = layer.expand(_loader(headers, _opener()), rows, columns, DTYPES[dtype])
        else:
            with safe_open(path, "pt") as file:  # opened anew, so that what was read before is no longer mapped
                tensor = file.get_slice(stored_name)[tuple(slice(r.start, r.stop) for r in part) or ...].contiguous()
        self.digest.update(tensor.view(-1).view(torch.uint8).numpy().data)
        return tensor

    def _fold_quantized(self, quantization: Quantization) -> None:
        """Replace each quantised layer's headers by that of its weight, in the type of the tensors that remain."""
        modules = {_QUANTIZED.sub("", name) for name in self._headers if _QUANTIZED.search(name)}
        stored_bytes = sum(path.stat().st_size for path in {header[0] for header in self._headers.values()})
        opened = _opener()
        for module in sorted(modules):
            names = {f"{module}.{suffix}": role for suffix, role in ROLES.items()}
            headers = {role: self._headers.pop(name) for name, role in names.items() if name in self._headers}
            shapes = {role: (shape, dtype) for role, (_, shape, dtype, _) in headers.items()}
            layer = QuantizedLayer(module, quantization, shapes, _loader(headers, opened))
            self._quantized[f"{module}.weight"] = layer, headers
            # AutoGPTQ once gave every layer a bias.
            bias = self._headers.get(f"{module}.bias")
            if bias and quantization.method == "gptq" and not opened(bias[0]).get_tensor(bias[3]).any():
                self._idle.add(f"{module}.bias")
        self._headers = {name: header for name, header in self._headers.items() if not _UNAPPLIED.search(name)}
        if scaled := [name for name in self._headers if name.endswith(".scales")]:
            raise StartupError(f"Tensor {scaled[0]} scales an activation function, which is not supported")
        dtype = next(name for name in DTYPES if DTYPES[name] == self.dtype)
        for name, (layer, headers) in self._quantized.items():
            path, *_, stored_name = headers["codes"]
            self._headers[name] = (path, list(layer.shape), dtype, f"{stored_name.rpartition('.')[0]}.weight")
        if modules:
            log.info(
                f"Expanding {len(modules)} {quantization.method} layers to {str(self.dtype).removeprefix('torch.')}, "
                f"so no memory is saved: {stored_bytes / 1e9:.2f} GB of files become "
                f"{self.num_parameters * self.dtype.itemsize / 1e9:.2f} GB"
            )
        log.info("Activations and the cache stay at full width; any scales for them are not applied")


def _opener() -> Callable[[Path], safe_open]:
    """Opens each file once. They close when it and their tensors are dropped."""
    return functools.cache(lambda path: safe_open(path, "pt"))


def _loader(headers: dict[str, Header], opened: Callable[[Path], safe_open]) -> Load:
    return lambda role: opened(headers[role][0]).get_tensor(headers[role][3])
