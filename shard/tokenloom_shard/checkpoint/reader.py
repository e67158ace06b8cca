"""Reads weights from safetensors files, one tensor at a time. A quantised layer appears as one `weight`."""

import functools
import logging
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import EllipsisType
from typing import NamedTuple

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tokenloom_proto.errors import StartupError
from tokenloom_shard.checkpoint.quantization_config import Quantization, read_quantization
from tokenloom_shard.checkpoint.quantized_tensors import ROLES, Headers, Kind, Load, QuantizedLayer
from tokenloom_shard.hardware.device import Device
from tokenloom_shard.kernels import codes
from tokenloom_shard.kernels.codes import Coded
from tokenloom_text.files import refuse_lfs_pointer, weight_files

log = logging.getLogger(__name__)

DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}

# There only if the model was saved with a head, or with towers.
_BASE = re.compile(r"^((model|language_model|text_model|bert|roberta|distilbert|mpnet)\.)+")
# For rounding activations and the cache, which we keep at full width.
_UNAPPLIED = re.compile(r"\.(input|output|activation|q|k|v|kv|prob)_(scale|scale_ub|global_scale|zero_point)$")
_QUANTIZED = re.compile(r"\.(qweight|weight_packed|weight_scale|weight_scale_inv)$")
_TABLE = re.compile(r"embed_tokens|word_embeddings|lm_head")
_SPLIT_BY_INPUTS = ("o_proj.weight", "down_proj.weight")
TABLE_BITS = 8  # every logit comes from one row of such a table, so its rounding costs the most

Header = tuple[Path, list[int], str, str]  # file, shape, type and stored name


class Piece(NamedTuple):
    """A rectangle within a stored weight."""

    name: str
    shape: tuple[int, int]  # of the whole weight: its outputs and inputs
    rows: range
    columns: range


@dataclass(frozen=True)
class Stored:
    """A tensor that `[...]` reads, as with safetensors' slices."""

    read: Callable[[], Tensor]

    def __getitem__(self, _: EllipsisType) -> Tensor:
        return self.read()


class Checkpoint:
    def __init__(self, folder: Path, files: list[Path] | None = None, *, bits: int = 0) -> None:
        self.folder = folder
        self.bits = bits  # to which `read_linear` quantises what is not stored as integers; 0: it does not
        self._headers: dict[str, Header] = {}
        self._quantized: dict[str, tuple[QuantizedLayer, dict[str, Header]]] = {}
        self._idle: set[str] = set()  # tensors that change nothing, and need no place
        for path in files or weight_files(folder):
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118 (not a dict)
                        stored = file.get_slice(name)
                        self._headers[_our_name(name)] = (path, stored.get_shape(), stored.get_dtype(), name)
            except SafetensorError as error:
                refuse_lfs_pointer(path)
                raise StartupError(f"{path} is damaged or incomplete: {error}") from None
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

    def bytes_per_weight(self, dtype: torch.dtype, num_ranks: int) -> float:
        """On average, once `read_linear` has read them."""
        total = 0.0
        for name, (_, shape, *_) in self._headers.items():
            kind = self._kind(name) if "embed_tokens" not in name else None
            bits = max(self.bits, TABLE_BITS * bool(self.bits and _TABLE.search(name)))
            coding = (kind.bits, kind.group) if kind else (bits, codes.OWN_BLOCKS[bits]) if bits else None
            each = codes.bytes_per_weight(*coding) if coding else dtype.itemsize
            if kind and kind.groups and num_ranks > 1 and name.endswith(_SPLIT_BY_INPUTS):
                # A rank gets some of every group, and fills each up by half a run on average.
                each = codes.bytes_per_weight(kind.bits, codes.RUN) * (1 + num_ranks * codes.RUN / 2 / kind.group)
            total += math.prod(shape) * each
        return total / self.num_parameters if self._headers else dtype.itemsize

    def describe_quantized(self, is_native: bool) -> str:
        """What becomes of the quantised layers, if there are any."""
        kept = sum(is_native and layer.kind is not None for layer, _ in self._quantized.values())
        rest = f"requantised to {self.bits} bits" if self.bits else "expanded, which saves no memory"
        fates = {"kept compressed": kept, rest: len(self._quantized) - kept}
        text = " and ".join(f"{count} quantised layers are {fate}" for fate, count in fates.items() if count)
        return text and f"{text}. Activations and the cache stay at full width; any scales for them are not applied"

    def state_dict(self, is_wanted: Callable[[str], bool] = bool) -> dict[str, Stored]:
        """Tensors under the names that they are stored with, for transformers to load."""
        wanted = [ours for ours in self._headers if is_wanted(ours) and ours not in self._idle]
        return {self._headers[ours][3]: Stored(functools.partial(self._read, ours, [])) for ours in wanted}

    def check_all_read(self, is_spare: Callable[[str], bool]) -> None:
        if extra := [self._headers[name][3] for name in self.unread if not is_spare(name)]:
            raise StartupError(f"The checkpoint has tensors that config.json gives no place, such as {min(extra)}")

    def read(self, name: str, shape: tuple[int, ...], *part: range) -> Tensor:
        """Only `part` is read: a range for each leading dimension. A quantised layer is expanded."""
        self._check(name, shape)
        return self._read(name, part)

    def read_linear(self, pieces: list[Piece], may_repack: bool = True) -> Tensor | Coded:
        """The pieces' outputs one after another, as the kernels are to hold them."""
        if may_repack and self.are_alike([name for name, *_ in pieces]):
            parts = [self._repack(*piece) for piece in pieces]
            return Coded(torch.cat([part.words for part in parts]), parts[0].coding)
        first, *rest = (self.read(*piece) for piece in pieces)
        weight = torch.cat([first, *rest]) if rest else first
        if not self.bits:
            return weight
        self.digest.update(bytes([self.bits]))
        return codes.quantize(weight, TABLE_BITS if _TABLE.search(pieces[0][0]) else self.bits)

    def are_alike(self, names: list[str]) -> bool:
        """Whether these weights are all stored as integers in one way, so that they can stay so in one product."""
        kinds = set(map(self._kind, names))
        if len(kinds) > 1:
            log.warning(f"Expanding {names[0]} and the layers that run with it, since they are not quantised alike")
        return len(kinds) == 1 and None not in kinds

    def _kind(self, name: str) -> Kind | None:
        return self._quantized[name][0].kind if name in self._quantized else None

    def _repack(self, name: str, shape: tuple[int, int], rows: range, columns: range) -> Coded:
        self._check(name, shape)
        self.unread.discard(name)
        layer, headers = self._quantized[name]
        coded = layer.repack(_loader(headers, _opener()), rows, columns)
        for tensor in (coded.words, coded.coding.order):
            self.digest.update(b"" if tensor is None else tensor.numpy().data)
        return coded

    def _check(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self._headers:
            raise StartupError(f"The checkpoint has no tensor {name}")
        _, stored_shape, dtype, stored_name = self._headers[name]
        if tuple(stored_shape) != shape:
            raise StartupError(f"Tensor {stored_name} has shape {stored_shape}, but the config implies {list(shape)}")
        if dtype not in DTYPES:
            raise StartupError(f"Tensor {stored_name} has type {dtype}; supported are {', '.join(DTYPES)}")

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

    def _quantized_layer(self, name: str, quantization: Quantization, shapes: Headers, load: Load) -> QuantizedLayer:
        return QuantizedLayer(name, quantization, shapes, load)

    def _fold_quantized(self, quantization: Quantization) -> None:
        """Replace each quantised layer's headers by that of its weight, in the type of the tensors that remain."""
        modules = {_QUANTIZED.sub("", name) for name in self._headers if _QUANTIZED.search(name)}
        opened = _opener()
        for module in sorted(modules):
            names = {f"{module}.{suffix}": role for suffix, role in ROLES.items()}
            headers = {role: self._headers.pop(name) for name, role in names.items() if name in self._headers}
            shapes = {role: (shape, dtype) for role, (_, shape, dtype, _) in headers.items()}
            layer = self._quantized_layer(module, quantization, shapes, _loader(headers, opened))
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


def choose_dtype(name: str, stored: torch.dtype, device: Device) -> torch.dtype:
    """What --dtype means for weights that are stored so."""
    dtype: torch.dtype = stored if name == "auto" else getattr(torch, name)
    return torch.float16 if dtype == torch.bfloat16 and not device.has_bfloat16 else dtype


def _our_name(stored: str) -> str:
    return _BASE.sub("", stored).replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")


def _opener() -> Callable[[Path], safe_open]:
    """Opens each file once. They close when it and their tensors are dropped."""
    return functools.cache(lambda path: safe_open(path, "pt"))


def _loader(headers: dict[str, Header], opened: Callable[[Path], safe_open]) -> Load:
    return lambda role: opened(headers[role][0]).get_tensor(headers[role][3])
