"""Reads a model's weights, one tensor at a time. A quantised layer appears as one `weight`."""

import functools
import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import EllipsisType
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

from tokenloom_proto.errors import StartupError
from tokenloom_shard.checkpoint.quantization_config import Quantization, read_quantization
from tokenloom_shard.checkpoint.quantized_tensors import ROLES, Headers, Load, Packing, QuantizedLayer
from tokenloom_shard.checkpoint.tensor_files import Header, OpenFiles, read_headers, read_part
from tokenloom_shard.hardware.device import Device
from tokenloom_shard.kernels import codes
from tokenloom_shard.kernels.codes import Coded
from tokenloom_text.files import weight_files

log = logging.getLogger(__name__)

DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
TABLE_BITS = 8  # every logit comes from one row of a vocabulary's table, so its rounding costs the most

# Scales for rounding activations and the KV cache, which we keep at full width.
_UNAPPLIED = re.compile(r"\.(input|output|activation|q|k|v|kv|prob)_(scale|scale_ub|global_scale|zero_point)$")
# A layer that has one of these tensors is quantised.
_QUANTIZED = re.compile(r"\.(qweight|weight_packed|weight_scale|weight_scale_inv)$")
_TABLE = re.compile(r"embed_tokens|word_embeddings|lm_head")
_ROW_PARALLEL = ("o_proj.weight", "down_proj.weight")


class Piece(NamedTuple):
    """A rectangle within a stored weight."""

    name: str
    shape: tuple[int, int]  # of the whole weight: its outputs and inputs
    rows: range
    columns: range


@dataclass(frozen=True)
class LazyTensor:
    """A tensor that `[...]` reads, as with safetensors' slices."""

    read: Callable[[], Tensor]

    def __getitem__(self, _: EllipsisType) -> Tensor:
        return self.read()


class Checkpoint:
    """The weights in a folder, for one network to load.

    Making one reads only the headers, and the small tensors that describe a quantised layout. Every read checks the
    tensor against the shape that the caller expects, takes its name out of `unread`, and adds it to `digest`. So once
    a network is loaded, `unread` holds what it has no place for, and `digest` names the weights that it holds.
    """

    def __init__(self, folder: Path, files: list[Path] | None = None, *, bits: int = 0) -> None:
        """With `files`, only those are read, and as unquantised. With `bits`, `read_linear` quantises to so many."""
        self.folder = folder
        self.bits = bits
        self._headers = read_headers(files or weight_files(folder))
        self._quantized: dict[str, QuantizedLayer] = {}  # by the name of the weight that each stands for
        self._zero_biases: set[str] = set()  # they change nothing, and need no place
        quantization = None if files else read_quantization(folder)
        if quantization:
            self._fold_quantized(quantization)
        self._refuse_unexplained_codes()
        self.unread = set(self._headers) - self._zero_biases
        self.digest = xxhash.xxh3_128()

    @property
    def dtype(self) -> torch.dtype:
        """The type of the largest tensor."""
        if not self._headers:
            return torch.float32
        largest = max(self._headers.values(), key=lambda header: header.numel)
        return DTYPES.get(largest.dtype, torch.float32)

    @property
    def num_parameters(self) -> int:
        return sum(header.numel for header in self._headers.values())

    def bytes_per_weight(self, dtype: torch.dtype, num_ranks: int) -> float:
        """Give the memory that a weight takes on average, once `read_linear` has read them all."""
        if not self._headers:
            return dtype.itemsize
        sizes = [header.numel * self._held_bytes(name, dtype, num_ranks) for name, header in self._headers.items()]
        return sum(sizes) / self.num_parameters

    def describe_quantized(self, is_native: bool) -> str:
        """Say what becomes of the quantised layers, for the log. Without any, give an empty string."""
        if not self._quantized:
            return ""
        num_kept = sum(layer.packing is not None for layer in self._quantized.values()) if is_native else 0
        otherwise = f"requantised to {self.bits} bits" if self.bits else "expanded, which saves no memory"
        counts = {"kept compressed": num_kept, otherwise: len(self._quantized) - num_kept}
        fates = " and ".join(f"{count} quantised layers are {fate}" for fate, count in counts.items() if count)
        return f"{fates}. Activations and the cache stay at full width; any scales for them are not applied"

    def state_dict(self, is_wanted: Callable[[str], bool] = lambda _: True) -> dict[str, LazyTensor]:
        """Give tensors under the names that they are stored with, for transformers to load."""
        return {
            header.stored_name: LazyTensor(functools.partial(self._read, name, []))
            for name, header in self._headers.items()
            if is_wanted(name) and name not in self._zero_biases
        }

    def check_all_read(self, may_stay_unread: Callable[[str], bool]) -> None:
        if extra := [self._headers[name].stored_name for name in self.unread if not may_stay_unread(name)]:
            raise StartupError(f"The checkpoint has tensors that config.json gives no place, such as {min(extra)}")

    def read(self, name: str, shape: tuple[int, ...], *part: range) -> Tensor:
        """Read only `part`, which has a range for each leading dimension. A quantised layer is expanded."""
        self._check(name, shape)
        return self._read(name, part)

    def read_linear(self, pieces: list[Piece], may_repack: bool = True) -> Tensor | Coded:
        """Give the pieces' rows one after another, as the kernels are to hold them.

        Stored integers stay as they are, repacked, if they can. All else is expanded, and then quantised to `bits`.
        """
        if may_repack and self.are_alike([piece.name for piece in pieces]):
            parts = [self._repack(piece) for piece in pieces]
            return Coded(torch.cat([part.words for part in parts]), parts[0].coding)
        expanded = [self.read(piece.name, piece.shape, piece.rows, piece.columns) for piece in pieces]
        weight = torch.cat(expanded) if len(expanded) > 1 else expanded[0]
        if not self.bits:
            return weight
        self.digest.update(bytes([self.bits]))
        return codes.quantize(weight, self._bits_for(pieces[0].name))

    def are_alike(self, names: list[str]) -> bool:
        """Say whether these weights are all stored as integers in one way, so that they can stay so in one matmul."""
        packings = {self._packing(name) for name in names}
        if len(packings) > 1:
            log.warning(f"Expanding {names[0]} and the layers that run with it, since they are not quantised alike")
        return len(packings) == 1 and None not in packings

    def _packing(self, name: str) -> Packing | None:
        return self._quantized[name].packing if name in self._quantized else None

    def _bits_for(self, name: str) -> int:
        return TABLE_BITS if _TABLE.search(name) else self.bits

    def _held_bytes(self, name: str, dtype: torch.dtype, num_ranks: int) -> float:
        """Give the memory that each weight of one tensor will take."""
        packing = None if "embed_tokens" in name else self._packing(name)  # an embedding is never repacked
        if packing is None:
            if not self.bits:
                return dtype.itemsize
            bits = self._bits_for(name)
            return codes.bytes_per_weight(bits, codes.OWN_BLOCKS[bits])
        if packing.input_groups and num_ranks > 1 and name.endswith(_ROW_PARALLEL):
            # A rank gets some of every reordered group, and fills each up by half a run on average.
            padding = num_ranks * codes.RUN / 2 / packing.group_size
            return codes.bytes_per_weight(packing.bits, codes.RUN) * (1 + padding)
        return codes.bytes_per_weight(packing.bits, packing.group_size)

    def _check(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self._headers:
            raise StartupError(f"The checkpoint has no tensor {name}")
        header = self._headers[name]
        tensor = f"Tensor {header.stored_name}"
        if tuple(header.shape) != shape:
            raise StartupError(f"{tensor} has shape {header.shape}, but the config implies {list(shape)}")
        if header.dtype not in DTYPES:
            raise StartupError(f"{tensor} has type {header.dtype}; supported are {', '.join(DTYPES)}")

    def _read(self, name: str, part: Sequence[range]) -> Tensor:
        self.unread.discard(name)
        header = self._headers[name]
        if name in self._quantized:
            layer = self._quantized[name]
            whole_dimensions = [range(size) for size in header.shape[len(part) :]]
            rows, columns = [*part, *whole_dimensions]
            tensor = layer.expand(_loader(layer.headers, OpenFiles()), rows, columns, DTYPES[header.dtype])
        else:
            tensor = read_part(header, part)
        self.digest.update(tensor.view(-1).view(torch.uint8).numpy().data)
        return tensor

    def _repack(self, piece: Piece) -> Coded:
        self._check(piece.name, piece.shape)
        self.unread.discard(piece.name)
        layer = self._quantized[piece.name]
        coded = layer.repack(_loader(layer.headers, OpenFiles()), piece.rows, piece.columns)
        self.digest.update(coded.words.numpy().data)
        if coded.coding.order is not None:
            self.digest.update(coded.coding.order.numpy().data)
        return coded

    def _fold_quantized(self, quantization: Quantization) -> None:
        """Replace each quantised layer's headers by that of its weight, in the type of the tensors that remain."""
        modules = {_QUANTIZED.sub("", name) for name in self._headers if _QUANTIZED.search(name)}
        files = OpenFiles()
        for module in sorted(modules):
            headers = self._take_headers(module)
            layer = self._quantized_layer(module, quantization, headers, _loader(headers, files))
            self._quantized[f"{module}.weight"] = layer
            bias = self._headers.get(f"{module}.bias")
            if bias and quantization.method == "gptq" and not files.read(bias).any():
                self._zero_biases.add(f"{module}.bias")  # AutoGPTQ once gave every layer a bias

        self._headers = {name: header for name, header in self._headers.items() if not _UNAPPLIED.search(name)}
        if scaled := [name for name in self._headers if name.endswith(".scales")]:
            raise StartupError(f"Tensor {scaled[0]} scales an activation function, which is not supported")

        dtype_name = next(name for name, dtype in DTYPES.items() if dtype == self.dtype)
        for name, layer in self._quantized.items():
            stored = layer.headers["codes"]
            stored_module = stored.stored_name.rpartition(".")[0]
            self._headers[name] = Header(stored.path, list(layer.shape), dtype_name, f"{stored_module}.weight")

    def _take_headers(self, module: str) -> Headers:
        """Remove the headers of a quantised layer's tensors, and give them by role."""
        roles = {f"{module}.{suffix}": role for suffix, role in ROLES.items()}
        return {role: self._headers.pop(name) for name, role in roles.items() if name in self._headers}

    def _quantized_layer(self, name: str, quantization: Quantization, headers: Headers, load: Load) -> QuantizedLayer:
        """A checkpoint whose files have only their headers overrides this."""
        return QuantizedLayer(name, quantization, headers, load)

    def _refuse_unexplained_codes(self) -> None:
        for header in self._headers.values():
            name = header.stored_name
            is_integer_weight = name.endswith(".weight") and header.dtype.startswith(("I", "U"))
            if is_integer_weight or header.dtype.startswith("F8") or name.endswith((".qweight", ".weight_packed")):
                raise StartupError(f"Tensor {name} is quantised, but no quantization_config and scales explain it")


def choose_dtype(name: str, stored: torch.dtype, device: Device) -> torch.dtype:
    """Give the type that --dtype `name` means, on this device and for weights that are stored so."""
    dtype: torch.dtype = stored if name == "auto" else getattr(torch, name)
    if dtype == torch.bfloat16 and not device.has_bfloat16:
        return torch.float16
    return dtype


def _loader(headers: Headers, files: OpenFiles) -> Load:
    return lambda role: files.read(headers[role])
