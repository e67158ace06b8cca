"""The tensors of safetensors files, in which a quantised layer is several tensors, and experts may be stacked."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from tokenloom_proto.errors import StartupError
from tokenloom_shard.checkpoint.quantization_config import Quantization, read_quantization
from tokenloom_shard.checkpoint.quantized_tensors import ROLES, Headers, Load, QuantizedLayer, loader
from tokenloom_shard.checkpoint.stacked_experts import name_stacks, stacking_of, view_stacks
from tokenloom_shard.checkpoint.tensor_files import Header, as_slice, map_tensor, read_headers
from tokenloom_shard.checkpoint.tensor_source import DTYPES, Packing, Piece, TensorSource, filled_up
from tokenloom_shard.kernels.codes import Coded
from tokenloom_text.files import weight_files

# Scales for rounding activations and the KV cache, which we work out as we go.
_UNAPPLIED = re.compile(
    r"\.((input|output|activation|q|k|v|kv|prob)_(scale|scale_ub|global_scale|zero_point)|qscale_act)$"
)
# A layer that has one of these tensors is quantised.
_QUANTIZED = re.compile(r"\.(qweight|weight_packed|weight_scale|weight_scale_inv|qscale_weight)$")


class SafetensorsSource(TensorSource):
    """Making one reads only the headers, and the small tensors that describe a quantised layout."""

    def __init__(self, folder: Path, files: list[Path] | None = None) -> None:
        """With `files`, only those are read, and as unquantised."""
        self.files = files or weight_files(folder)
        stacking = stacking_of(folder)
        self._headers = name_stacks(read_headers(self.files), stacking)
        self._quantized: dict[str, QuantizedLayer] = {}  # by the name of the weight that each stands for
        self._zero_biases: set[str] = set()  # they change nothing, and need no place
        quantization = None if files else read_quantization(folder)
        if quantization:
            self._fold_quantized(quantization)
        self._refuse_unexplained_codes()
        self._views = view_stacks(self._headers, stacking)

    @property
    def dtype(self) -> torch.dtype:
        """The type of the largest tensor."""
        if not self._headers:
            return torch.float32
        largest = max(self._headers.values(), key=lambda header: header.numel)
        return DTYPES.get(largest.dtype, torch.float32)

    def __contains__(self, name: str) -> bool:
        return name in self._headers or name in self._views

    def names(self) -> set[str]:
        stacks = {view.stack for view in self._views.values()}
        return (self._headers.keys() | self._views.keys()) - stacks - self._zero_biases

    def shapes(self) -> dict[str, Sequence[int]]:
        return {name: header.shape for name, header in self._headers.items()}

    def shape(self, name: str) -> Sequence[int]:
        return (self._views.get(name) or self._headers[name]).shape

    def stored_names(self) -> dict[str, str]:
        return {name: header.stored_name for name, header in self._headers.items() if name not in self._zero_biases}

    def describe(self, name: str) -> str:
        stored_name = self._headers[self._holder(name)].stored_name
        return f"{name} (within {stored_name})" if name in self._views else stored_name

    def check_type(self, name: str) -> None:
        dtype = self._headers[self._holder(name)].dtype
        if dtype not in DTYPES:
            raise StartupError(f"Tensor {self.describe(name)} has type {dtype}; supported are {', '.join(DTYPES)}")

    def read(self, name: str, part: Sequence[range]) -> Tensor:
        view = self._views.get(name)
        if view is None:
            return self._read_stored(name, part)
        rows, *columns = filled_up(part, view.shape)
        expert = range(view.expert, view.expert + 1)
        rows = view.rows[as_slice(rows)]
        if self._headers[view.stack].is_transposed:
            return self._read_stored(view.stack, [expert, *columns, rows])[0].T
        return self._read_stored(view.stack, [expert, rows, *columns])[0]

    def packings(self, name: str, rows: range | None = None) -> Iterator[tuple[int, Packing | None]]:
        layer = self._quantized.get(self._holder(name))
        yield self.shape(name)[0] if rows is None else len(rows), layer.packing if layer else None

    def repack(self, piece: Piece) -> Coded:
        layer = self._quantized[self._holder(piece.name)]
        if view := self._views.get(piece.name):
            return layer.repack(loader(layer.headers, view.expert), view.rows[as_slice(piece.rows)], piece.columns)
        return layer.repack(loader(layer.headers), piece.rows, piece.columns)

    def quantized_names(self) -> list[str]:
        return list(self._quantized)

    def remark(self) -> str:
        return "If the checkpoint rounds activations or the cache, its scales for them are not applied"

    def _holder(self, name: str) -> str:
        """Give the name of the tensor that holds this one, which is another only for an expert of a stack."""
        return self._views[name].stack if name in self._views else name

    def _read_stored(self, name: str, part: Sequence[range]) -> Tensor:
        header = self._headers[name]
        if name in self._quantized:
            return _expand(self._quantized[name], header, filled_up(part, header.shape))
        return map_tensor(header)[tuple(map(as_slice, part))]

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
        """A source whose files have only their headers overrides this."""
        return QuantizedLayer(name, quantization, headers, load)

    def _refuse_unexplained_codes(self) -> None:
        for name, header in self._headers.items():
            is_integer_weight = name.endswith(".weight") and header.dtype.startswith(("I", "U"))
            if is_integer_weight or header.dtype.startswith("F8") or name.endswith((".qweight", ".weight_packed")):
                tensor = f"Tensor {header.stored_name}"
                raise StartupError(f"{tensor} is quantised, but no quantization_config and scales explain it")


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
