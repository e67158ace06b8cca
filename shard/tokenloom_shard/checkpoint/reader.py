"""Reads a model's weights, one tensor at a time.

However they are stored, a quantised layer appears as one `weight`, and experts appear one by one.
"""

import functools
import logging
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import EllipsisType
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

from tokenloom_proto.errors import StartupError
from tokenloom_shard.checkpoint.quantization_config import Quantization, read_quantization
from tokenloom_shard.checkpoint.quantized_tensors import ROLES, Headers, Load, Packing, QuantizedLayer, loader
from tokenloom_shard.checkpoint.stacked_experts import name_stacks, stacking_of, view_stacks
from tokenloom_shard.checkpoint.tensor_files import Header, as_slice, map_tensor, read_headers
from tokenloom_shard.hardware.device import Device
from tokenloom_shard.kernels import codes
from tokenloom_shard.kernels.codes import Coded, CodeFormat
from tokenloom_text.files import weight_files

log = logging.getLogger(__name__)

DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
TABLE_BITS = 8  # every logit comes from one row of a vocabulary's table, so its rounding costs the most

# Scales for rounding activations and the KV cache, which we keep at full width.
_UNAPPLIED = re.compile(
    r"\.((input|output|activation|q|k|v|kv|prob)_(scale|scale_ub|global_scale|zero_point)|qscale_act)$"
)
# A layer that has one of these tensors is quantised.
_QUANTIZED = re.compile(r"\.(qweight|weight_packed|weight_scale|weight_scale_inv|qscale_weight)$")
_EMBEDDING = re.compile(r"embed_tokens|word_embeddings|^embeddings\.weight")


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
        stacking = stacking_of(folder)
        self._headers = name_stacks(read_headers(files or weight_files(folder)), stacking)
        self._quantized: dict[str, QuantizedLayer] = {}  # by the name of the weight that each stands for
        self._zero_biases: set[str] = set()  # they change nothing, and need no place
        quantization = None if files else read_quantization(folder)
        if quantization:
            self._fold_quantized(quantization)
        self._refuse_unexplained_codes()
        self._views = view_stacks(self._headers, stacking)
        stacks = {view.stack for view in self._views.values()}
        self.unread = (self._headers.keys() | self._views.keys()) - stacks - self._zero_biases
        self.digest = xxhash.xxh3_128()

    def __contains__(self, name: str) -> bool:
        return name in self._headers or name in self._views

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

    def weight_counts(self) -> dict[str, int]:
        """Give the number of weights in each matrix, and in each stack of experts."""
        return {name: header.numel for name, header in self._headers.items() if len(header.shape) > 1}

    def bytes_per_weight(self, names: Collection[str], dtype: torch.dtype, input_parts: int = 1) -> float:
        """Give the memory that each weight of one matmul takes, once `read_linear` has read these tensors for it.

        `input_parts` is the number of ranks that divide its inputs among them.
        """
        name = min(names)
        packing = None if _EMBEDDING.search(name) else self._shared_packing(names)  # an embedding is never repacked
        if packing is None:
            if not self.bits:
                return dtype.itemsize
            bits = self._bits_for(name)
            return CodeFormat.integers(bits).bytes_per_weight(codes.OWN_BLOCKS[bits])
        if packing.input_groups and input_parts > 1:
            # A rank gets some of every reordered group, and fills each up by half a run on average.
            padding = input_parts * codes.RUN / 2 / packing.group_size
            return packing.format.bytes_per_weight(codes.RUN) * (1 + padding)
        return packing.format.bytes_per_weight(packing.group_size)

    def describe_quantized(self, is_native: bool) -> str:
        """Say what becomes of the quantised layers, for the log. Without any, give an empty string."""
        if not self._quantized:
            return ""
        num_kept = sum(self._packing(name) is not None for name in self._quantized) if is_native else 0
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
        if extra := [self._describe(name) for name in self.unread if not may_stay_unread(name)]:
            raise StartupError(f"The checkpoint has tensors that config.json gives no place, such as {min(extra)}")

    def read(self, name: str, shape: tuple[int, ...], *part: range) -> Tensor:
        """Read only `part`, which has a range for each leading dimension. A quantised layer is expanded."""
        self._check(name, shape)
        view = self._views.get(name)
        if view is None:
            return self._read(name, part)
        self.unread.discard(name)
        rows, *columns = _filled_up(part, shape)
        expert = range(view.expert, view.expert + 1)
        rows = view.rows[as_slice(rows)]
        if self._headers[view.stack].is_transposed:
            return self._read(view.stack, [expert, *columns, rows])[0].T
        return self._read(view.stack, [expert, rows, *columns])[0]

    def read_linear(self, pieces: list[Piece], may_repack: bool = True) -> Tensor | Coded:
        """Give the pieces' rows one after another, as the kernels are to hold them.

        Stored codes stay as they are, repacked, if they can. All else is expanded, and then quantised to `bits`.
        """
        if may_repack and self.are_alike([piece.name for piece in pieces]):
            parts = [self._repack(piece) for piece in pieces]
            return Coded(torch.cat([part.words for part in parts]), parts[0].coding) if len(parts) > 1 else parts[0]
        expanded = [self.read(piece.name, piece.shape, piece.rows, piece.columns) for piece in pieces]
        weight = torch.cat(expanded) if len(expanded) > 1 else expanded[0].contiguous()
        if not self.bits:
            return weight
        self.digest.update(bytes([self.bits]))
        return codes.quantize(weight, self._bits_for(pieces[0].name))

    def are_alike(self, names: list[str]) -> bool:
        """Say whether these weights are all stored as codes of one kind, so that they can stay so in one matmul."""
        if self._shared_packing(names):
            return True
        if any(map(self._packing, names)):
            log.warning(f"Expanding {names[0]} and the layers that run with it, since they are not quantised alike")
        return False

    def _shared_packing(self, names: Collection[str]) -> Packing | None:
        packings = {self._packing(name) for name in names}
        return packings.pop() if len(packings) == 1 else None

    def _packing(self, name: str) -> Packing | None:
        """Say how a weight is kept compressed, or give None if it is not."""
        layer = self._quantized.get(self._source(name))
        packing = layer.packing if layer else None
        if packing and packing.format is CodeFormat.FP8 and self.bits == 4:  # the flag asks for less than it takes
            return None
        return packing

    def _source(self, name: str) -> str:
        """Give the name of the tensor that holds this one, which is another only for an expert of a stack."""
        return self._views[name].stack if name in self._views else name

    def _describe(self, name: str) -> str:
        stored_name = self._headers[self._source(name)].stored_name
        return f"{name} (within {stored_name})" if name in self._views else stored_name

    def _bits_for(self, name: str) -> int:
        return TABLE_BITS if is_table(name) else self.bits

    def _check(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self:
            raise StartupError(f"The checkpoint has no tensor {name}")
        header = self._headers[self._source(name)]
        found = self._views.get(name, header).shape
        tensor = f"Tensor {self._describe(name)}"
        if tuple(found) != shape:
            raise StartupError(f"{tensor} has shape {found}, but the config implies {list(shape)}")
        if header.dtype not in DTYPES:
            raise StartupError(f"{tensor} has type {header.dtype}; supported are {', '.join(DTYPES)}")

    def _read(self, name: str, part: Sequence[range]) -> Tensor:
        self.unread.discard(name)
        header = self._headers[name]
        if name in self._quantized:
            tensor = _expand(self._quantized[name], header, _filled_up(part, header.shape))
        else:
            tensor = map_tensor(header)[tuple(map(as_slice, part))].contiguous()
        self.digest.update(tensor.view(-1).view(torch.uint8).numpy().data)
        return tensor

    def _repack(self, piece: Piece) -> Coded:
        self._check(piece.name, piece.shape)
        self.unread.discard(piece.name)
        layer = self._quantized[self._source(piece.name)]
        if view := self._views.get(piece.name):
            coded = layer.repack(loader(layer.headers, view.expert), view.rows[as_slice(piece.rows)], piece.columns)
        else:
            coded = layer.repack(loader(layer.headers), piece.rows, piece.columns)
        self.digest.update(coded.words.contiguous().numpy().data)
        if coded.coding.order is not None:
            self.digest.update(coded.coding.order.numpy().data)
        return coded

    def _fold_quantized(self, quantization: Quantization) -> None:
        """Replace each quantised layer's headers by that of its weight, in the type of the tensors that remain."""
        modules = {_QUANTIZED.sub("", name) for name in self._headers if _QUANTIZED.search(name)}
        for module in sorted(modules):
            headers = self._take_headers(module)
            layer = self._quantized_layer(module, quantization, headers, loader(headers))
            self._quantized[f"{module}.weight"] = layer
            bias = self._headers.get(f"{module}.bias")
            if bias and quantization.method == "gptq" and not map_tensor(bias).any():
                self._zero_biases.add(f"{module}.bias")  # AutoGPTQ once gave every layer a bias

        self._headers = {name: header for name, header in self._headers.items() if not _UNAPPLIED.search(name)}
        if scaled := [name for name in self._headers if name.endswith((".scales", ".pre_quant_scale"))]:
            raise StartupError(f"Tensor {scaled[0]} scales an activation, which is not supported")

        dtype_name = next(name for name, dtype in DTYPES.items() if dtype == self.dtype)
        for name, layer in self._quantized.items():
            self._headers[name] = _expanded_header(layer, dtype_name)

    def _take_headers(self, module: str) -> Headers:
        """Remove the headers of a quantised layer's tensors, and give them by role."""
        roles = {f"{module}.{suffix}": role for suffix, role in ROLES.items()}
        return {role: self._headers.pop(name) for name, role in roles.items() if name in self._headers}

    def _quantized_layer(self, name: str, quantization: Quantization, headers: Headers, load: Load) -> QuantizedLayer:
        """A checkpoint whose files have only their headers overrides this."""
        return QuantizedLayer(name, quantization, headers, load)

    def _refuse_unexplained_codes(self) -> None:
        for name, header in self._headers.items():
            is_integer_weight = name.endswith(".weight") and header.dtype.startswith(("I", "U"))
            if is_integer_weight or header.dtype.startswith("F8") or name.endswith((".qweight", ".weight_packed")):
                tensor = f"Tensor {header.stored_name}"
                raise StartupError(f"{tensor} is quantised, but no quantization_config and scales explain it")


def is_table(name: str) -> bool:
    """Say whether a weight has a row for each token."""
    return "lm_head" in name or _EMBEDDING.search(name) is not None


def choose_dtype(name: str, stored: torch.dtype, device: Device) -> torch.dtype:
    """Give the type that --dtype `name` means, on this device and for weights that are stored so."""
    dtype: torch.dtype = stored if name == "auto" else getattr(torch, name)
    if dtype == torch.bfloat16 and not device.has_bfloat16:
        return torch.float16
    return dtype


def _filled_up(part: Sequence[range], shape: Sequence[int]) -> list[range]:
    """Add the whole of each dimension that `part` leaves out."""
    return [*part, *map(range, shape[len(part) :])]


def _expanded_header(layer: QuantizedLayer, dtype: str) -> Header:
    """Describe the tensor that an unquantised checkpoint would have in place of the layer's."""
    stored = layer.headers["codes"]
    name = re.sub(r"\.(qweight|weight_packed)$", ".weight", stored.stored_name)
    is_transposed = stored.is_transposed or name.endswith("_blocks")  # gpt-oss has its outputs first only in MXFP4
    matrix = layer.shape[::-1] if is_transposed else layer.shape
    shape = [*stored.shape[:-2], *matrix]
    return Header(stored.path, shape, dtype, name.removesuffix("_blocks"), is_transposed=is_transposed)


def _expand(layer: QuantizedLayer, header: Header, part: list[range]) -> Tensor:
    """Give a part of the tensor that `_expanded_header` describes."""
    dtype = DTYPES[header.dtype]
    if len(part) == 2:
        return layer.expand(loader(layer.headers), part[0], part[1], dtype)
    stack = torch.empty(*map(len, part), dtype=dtype)
    experts, rows, columns = part
    matrices = stack
    if header.is_transposed:
        matrices = stack.mT
        rows, columns = columns, rows
    for matrix, expert in zip(matrices, experts, strict=True):
        matrix.copy_(layer.expand(loader(layer.headers, expert), rows, columns, dtype))
    return stack
