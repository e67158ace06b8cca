"""One quantised layer. Every format is unpacked to codes, scales and zero points, to be repacked or expanded."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from tokenloom_proto.errors import StartupError
from tokenloom_shard.checkpoint.bit_fields import AWQ_BITS, AWQ_FIELDS, WORD_BITS, unpack_awq, unpack_bits, words_for
from tokenloom_shard.checkpoint.quantization_config import MX_BLOCK, Block, Quantization
from tokenloom_shard.checkpoint.scale_grid import Grid
from tokenloom_shard.checkpoint.stacked_experts import expert_shape
from tokenloom_shard.checkpoint.tensor_files import Header, as_slice, map_tensor
from tokenloom_shard.checkpoint.tensor_source import Packing
from tokenloom_shard.kernels.codes import (
    CHUNK_WEIGHTS,
    FP4_BLOCKS,
    FP4_VALUES,
    RUN,
    Coded,
    CodeFormat,
    encode,
    encode_fp4,
    encode_fp8,
)

# From each library's name for a layer's tensor to its role, which is our name for it.
ROLES = {
    **dict.fromkeys(["qweight", "weight_packed", "weight"], "codes"),
    **dict.fromkeys(["scales", "weight_scale", "qscale_weight"], "scales"),
    "weight_scale_inv": "scales",  # which multiply too, despite the name
    **dict.fromkeys(["qzeros", "weight_zero_point"], "zeros"),
    **dict.fromkeys(["g_idx", "weight_g_idx"], "groups"),
    "weight_shape": "shape",
    "weight_global_scale": "divisor",  # of all the scales
    "weight_scale_2": "factor",  # likewise
}
E8M0_BIAS = 127  # a scale that is stored as a byte is a power of two, with this added to its exponent
INT8_OFFSET = 128  # added to signed codes and their zero points, since the kernels' are unsigned

# The types in which each method stores its codes. I32 holds packed integers, and U8 holds pairs of FP4.
_CODE_DTYPES = {
    "gptq": ["I32"],
    "awq": ["I32"],
    "compressed-tensors": ["I32", "I8", "U8", "F8_E4M3"],
    "mxfp4": ["U8"],
    "modelopt": ["U8", "F8_E4M3"],
}
_FP8_DTYPES = ["F8_E4M3", "F8_E5M2"]  # for the other methods
_FP4_FORMATS = {"U8": CodeFormat.MXFP4, "F8_E8M0": CodeFormat.MXFP4, "F8_E4M3": CodeFormat.NVFP4}  # by the scales' type

Headers = dict[str, Header]  # by role
Load = Callable[[str], Tensor]  # reads the tensor that has a role
Shape = tuple[int, int]  # a layer's outputs and inputs
_T = TypeVar("_T")


class QuantizedLayer:
    """Knows how one layer is stored, and holds none of its tensors: each method is given a way to `load` them.

    A stack of experts is one layer too. Its methods work on the expert whose tensors `load` gives.

    Making one works out the layout from the tensors' shapes, and raises `StartupError` unless all of them agree.
    """

    def __init__(self, name: str, quantization: Quantization, headers: Headers, load: Load) -> None:
        self.headers = headers
        self._name = name
        self._quantization = quantization
        self._is_transposed = quantization.method in ("gptq", "awq")  # inputs come first
        stored = self._header("codes")
        if self._is_transposed and _is_stacked("codes", headers):
            raise self._error("its experts are stacked")
        if len(stored.shape) != 2 or stored.dtype not in _CODE_DTYPES.get(quantization.method, _FP8_DTYPES):
            raise self._error(f"its weights have type {stored.dtype} and shape {stored.shape}")
        self._is_packed = stored.dtype == "I32"
        self._is_fp4 = stored.dtype == "U8"
        self._bits, self.shape = self._find_bits_and_shape(load)
        self._grid_shape = self._find_grid_shape()
        self._block = self._find_block()
        self._check_other_tensors()
        self.packing = self._find_packing(load)  # None if the layer can only be expanded

    def repack(self, load: Load, rows: range, columns: range) -> Coded:
        """Give a part of the layer with its codes unchanged, in the kernels' layout."""
        assert self.packing
        try:
            if self.packing.format is CodeFormat.FP8:
                return self._repack_fp8(load, rows, columns)
            if self.packing.format in FP4_BLOCKS:
                return self._repack_fp4(load, rows, columns)
        except ValueError as error:
            raise self._error(str(error)) from None
        return self._repack_integers(load, rows, columns, self.packing.format.bits)

    def expand(self, load: Load, rows: range, columns: range, dtype: torch.dtype) -> Tensor:
        """Give the weights that a part of the layer stands for."""
        grid = self._unpack_grid(load)
        stored = load("codes")
        weight = torch.empty(len(rows), len(columns), dtype=dtype)
        rows_at_once = max(AWQ_FIELDS, CHUNK_WEIGHTS // max(1, len(columns)))
        for start in range(0, len(rows), rows_at_once):
            some_rows = rows[start : start + rows_at_once]
            values = self._unpack_codes(stored, some_rows, columns).float()
            if grid.zeros is not None:
                values -= grid.spread(grid.zeros, some_rows, columns)
            weight[start : start + rows_at_once] = values.mul_(grid.spread(grid.scales, some_rows, columns))
        return weight

    # Repacking each kind of code.

    def _repack_integers(self, load: Load, rows: range, columns: range, bits: int) -> Coded:
        grid = self._unpack_grid(load)
        codes = self._unpack_codes(load("codes"), rows, columns)
        zeros = torch.zeros_like(grid.scales) if grid.zeros is None else grid.zeros
        if self._is_packed:
            codes = codes.to(torch.uint8)
        else:
            codes = codes.view(torch.uint8) ^ INT8_OFFSET  # in two's complement, this adds it
            zeros = zeros + INT8_OFFSET
        groups = torch.arange(self.shape[1]) // grid.block[1] if grid.groups is None else grid.groups
        our_groups = groups[as_slice(columns)]
        return encode(codes, grid.of_rows(grid.scales, rows), grid.of_rows(zeros, rows), our_groups, bits)

    def _repack_fp8(self, load: Load, rows: range, columns: range) -> Coded:
        grid = self._unpack_grid(load)
        return encode_fp8(load("codes")[as_slice(rows)], grid.of_rows(grid.scales, rows), grid.block[1], columns)

    def _repack_fp4(self, load: Load, rows: range, columns: range) -> Coded:
        """The scales stay as bytes, and so what multiplies them all is kept apart."""
        scales = load("scales").reshape(self._grid_shape)[as_slice(rows)]
        if scales.dtype == torch.float8_e8m0fnu:
            scales = scales.view(torch.uint8)
        factor = self._times_global_scale(torch.ones(()), load)
        return encode_fp4(load("codes")[as_slice(rows)], scales, columns, factor)

    # Unpacking the tensors.

    def _unpack_codes(self, stored: Tensor, rows: range, columns: range) -> Tensor:
        """Give [rows, columns], as integers or as floats."""
        if self._quantization.method == "awq":
            return unpack_awq(stored[columns.start : columns.stop], rows)
        stored = self._outputs_first(stored)[as_slice(rows)]
        if self._is_packed:
            return unpack_bits(stored, self._bits, columns)
        if self._is_fp4:
            return FP4_VALUES.take(unpack_bits(stored, self._bits, columns).long())
        return stored[:, columns.start : columns.stop]

    def _unpack_grid(self, load: Load) -> Grid:
        stored = load("scales")
        scales = (stored.float() - E8M0_BIAS).exp2() if stored.dtype == torch.uint8 else stored.float()
        scales = self._outputs_first(scales).reshape(self._grid_shape)
        scales = self._times_global_scale(scales, load)
        if not scales.isfinite().all():
            raise self._error("some of its scales are NaN or infinite")
        return Grid(scales.contiguous(), self._unpack_zeros(load), self._block, self._unpack_groups(load))

    def _times_global_scale(self, scales: Tensor, load: Load) -> Tensor:
        if "divisor" in self.headers:
            scales = scales / load("divisor").float()
        if "factor" in self.headers:
            scales = scales * load("factor").float()
        return scales

    def _unpack_groups(self, load: Load) -> Tensor | None:
        if "groups" not in self.headers:
            return None
        groups = load("groups").long()
        in_order = torch.arange(len(groups)) // self._block[1]
        if groups.equal(in_order) or (groups == -1).all():  # compressed-tensors once wrote -1 for inputs in order
            return None
        num_groups = self._grid_shape[1]
        if groups.min() < 0 or groups.max() >= num_groups:
            raise self._error(f"its g_idx names a group outside the {num_groups} that it has")
        return groups

    def _unpack_zeros(self, load: Load) -> Tensor | None:
        offset = 2.0 ** (self._bits - 1) if self._is_packed else 0  # compressed-tensors adds it to whatever it packs
        if "zeros" not in self.headers:
            return torch.tensor(offset).expand(self._grid_shape) if offset else None
        stored = load("zeros")
        if stored.dtype != torch.int32:
            return stored.float().reshape(self._grid_shape) + offset

        bits = self._bits
        rows = range(self._grid_shape[0])
        if self._quantization.method == "awq":
            return unpack_awq(stored, rows).float()
        if not self._quantization.zeros_are_lowered:
            zeros = unpack_bits(stored if self._is_transposed else stored.T, bits, rows)
        elif bits == 3:
            zeros = (unpack_bits(stored, bits, rows) + 1) & (2**bits - 1)
        else:  # GPTQModel lowers whole words, so a zero point of 0 has borrowed from the next
            one_in_every_field = (2**WORD_BITS - 1) // (2**bits - 1)
            zeros = unpack_bits(stored + one_in_every_field, bits, rows)
        return zeros.T.contiguous().float()

    def _outputs_first(self, stored: Tensor) -> Tensor:
        return stored.T if self._is_transposed else stored

    # Working out the layout.

    def _find_bits_and_shape(self, load: Load) -> tuple[int, Shape]:
        """Give the bits of a code, and the shape of the weight."""
        stored = self._header("codes").shape
        height, width = stored
        if self._quantization.method == "awq":
            return AWQ_BITS, (width * AWQ_FIELDS, height)
        if self._is_fp4:
            return 4, (height, width * 2)
        if not self._is_packed:
            return 8, (height, width)

        candidates = self._gptq_candidates() if self._quantization.method == "gptq" else self._stated_candidates(load)
        packed = stored[::-1] if self._is_transposed else stored
        fitting = [
            (bits, (outputs, inputs))
            for bits, (outputs, inputs) in candidates
            if [outputs, words_for(inputs, bits)] == packed
        ]
        return self._only(fitting, f"packed weights of shape {stored}")

    def _gptq_candidates(self) -> list[tuple[int, Shape]]:
        """GPTQ stores no shape. Its zero points are packed along the outputs, so their width tells the bits."""
        input_words, outputs = self._header("codes").shape
        zeros_shape = self._header("zeros").shape
        groups_shape = self.headers["groups"].shape if "groups" in self.headers else []
        candidates = []
        for bits in self._quantization.bits:
            if zeros_shape[1:] == [words_for(outputs, bits)]:
                inputs = groups_shape[0] if groups_shape else input_words * WORD_BITS // bits
                candidates.append((bits, (outputs, inputs)))
        return candidates

    def _stated_candidates(self, load: Load) -> list[tuple[int, Shape]]:
        """compressed-tensors stores the shape beside the codes."""
        self._expect("shape", [2])
        outputs, inputs = load("shape").tolist()
        return [(bits, (outputs, inputs)) for bits in self._quantization.bits]

    def _find_grid_shape(self) -> tuple[int, ...]:
        """Give the shape of the scales with the outputs first. A scalar or a vector is filled up to a matrix."""
        stored = self._header("scales").shape
        shape = stored[::-1] if self._is_transposed else stored
        if shape[1::2] == [1, 1]:  # ModelOpt keeps the two dimensions within a block
            shape = shape[0::2]
        missing = [1] * (2 - len(shape))
        return (*shape, *missing)

    def _find_block(self) -> Block:
        """Give the one of the config's blocks that cuts the weight into as many as there are scales."""
        outputs, inputs = self.shape
        blocks = {(_span(height, outputs), _span(width, inputs)) for height, width in self._quantization.blocks}
        fitting = [
            (height, width)
            for height, width in blocks
            if (-(-outputs // height), -(-inputs // width)) == self._grid_shape
        ]
        scales_shape = self._header("scales").shape
        return self._only(fitting, f"scales of shape {scales_shape} for {outputs} outputs and {inputs} inputs")

    def _check_other_tensors(self) -> None:
        scales = self._header("scales")
        grid_rows, num_groups = self._grid_shape
        if self._quantization.has_zeros or "zeros" in self.headers:
            zero_words = words_for(grid_rows, self._bits)
            if self._is_transposed:
                self._expect("zeros", [num_groups, zero_words])
            elif self._header("zeros").dtype == "I32":
                self._expect("zeros", [zero_words, num_groups])
            else:
                self._expect("zeros", scales.shape)
        if "groups" in self.headers or (self._quantization.is_reordered and num_groups > 1):
            self._expect("groups", [self.shape[1]])
        if self._is_fp4 and _FP4_FORMATS.get(scales.dtype) is CodeFormat.MXFP4:
            if self._block[1] != _span(MX_BLOCK[1], self.shape[1]):
                raise self._error(f"its scales are powers of two, as in MXFP4, but each is for {self._block[1]} inputs")
        elif self._is_fp4:
            self._header("factor" if self._quantization.method == "modelopt" else "divisor")  # NVFP4 must have it
        for role in self.headers.keys() & {"factor", "divisor"}:
            self._expect(role, [1], [])

    def _find_packing(self, load: Load) -> Packing | None:
        groups = self._unpack_groups(load)
        if self._header("codes").dtype in ("I32", "I8"):
            return self._integer_packing(groups)
        if groups is not None or "zeros" in self.headers:  # the kernels have these only for integers
            return None
        return self._float_packing()

    def _integer_packing(self, groups: Tensor | None) -> Packing | None:
        group_size = self._block[1]
        if group_size < RUN:  # it would take more room repacked
            return None
        if groups is not None and ".experts." in self._name:  # a layer's experts must take their inputs in one order
            return None
        input_groups = b"" if groups is None else groups.numpy().tobytes()
        return Packing(CodeFormat.INT4 if self._bits <= 4 else CodeFormat.INT8, group_size, input_groups)

    def _float_packing(self) -> Packing | None:
        group_size = self._block[1]
        if self._header("codes").dtype == "F8_E4M3" and group_size >= RUN:
            return Packing(CodeFormat.FP8, group_size)
        fp4 = _FP4_FORMATS.get(self._header("scales").dtype) if self._is_fp4 else None
        if fp4 and self._block == (1, FP4_BLOCKS[fp4]):
            return Packing(fp4, group_size)
        return None

    def _only(self, fitting: list[_T], what: str) -> _T:
        if len(fitting) != 1:
            raise self._error(f"{what} fit {'several' if fitting else 'none'} of the config's bits and group sizes")
        return fitting[0]

    def _header(self, role: str) -> Header:
        if role not in self.headers:
            raise self._error(f"it has no {' or '.join(name for name in ROLES if ROLES[name] == role)}")
        header = self.headers[role]
        return header._replace(shape=expert_shape(header)) if _is_stacked(role, self.headers) else header

    def _expect(self, role: str, *allowed_shapes: list[int]) -> None:
        shape = self._header(role).shape
        if shape not in allowed_shapes:
            raise self._error(f"its tensor of {role} has shape {shape}, but its weights imply {allowed_shapes[0]}")

    def _error(self, problem: str) -> StartupError:
        return StartupError(f"Cannot read {self._name} as a {self._quantization.method} layer: {problem}")


def loader(headers: Headers, expert: int = 0) -> Load:
    """Give the way to read a layer's tensors, or those of one expert if it is a stack."""

    def load(role: str) -> Tensor:
        tensor = map_tensor(headers[role])
        if not _is_stacked(role, headers):
            return tensor
        return tensor[expert].T if headers[role].is_transposed else tensor[expert]

    return load


def _is_stacked(role: str, headers: Headers) -> bool:
    """Say whether a tensor has a part for each expert. Those of a stack may also share one scale."""
    codes_shape = headers["codes"].shape
    return len(codes_shape) == 3 and headers[role].shape[:1] == codes_shape[:1]


def _span(configured: int, size: int) -> int:
    """Give one side of a block, in a dimension of this size. A config says 0 or -1 for all of it."""
    return size if configured <= 0 else min(configured, size)
