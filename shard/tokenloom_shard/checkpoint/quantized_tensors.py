"""One quantised layer. Every format is unpacked to codes, scales and zero points, to be repacked or expanded."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from tokenloom_proto.errors import StartupError
from tokenloom_shard.checkpoint.quantization_config import Block, Quantization
from tokenloom_shard.kernels.codes import CHUNK_WEIGHTS, RUN, Coded, encode

# Each library's names for a layer's tensors, and ours.
ROLES = {
    **dict.fromkeys(["qweight", "weight_packed", "weight"], "codes"),
    **dict.fromkeys(["scales", "weight_scale", "weight_scale_inv"], "scales"),  # the last is a factor too
    **dict.fromkeys(["qzeros", "weight_zero_point"], "zeros"),
    **dict.fromkeys(["g_idx", "weight_g_idx"], "groups"),
    "weight_shape": "shape",
    "weight_global_scale": "divisor",
}
FP4_VALUES = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])

Headers = dict[str, tuple[list[int], str]]  # shape and type, by role
Load = Callable[[str], Tensor]  # by role
_T = TypeVar("_T")


@dataclass(frozen=True)
class Grid:
    """A weight is (its code - its zero point) * its scale."""

    scales: Tensor  # [blocks of outputs, groups of inputs], float32
    zeros: Tensor | None  # likewise
    block: Block
    groups: Tensor | None  # [inputs], the group of each, unless they are in order

    def spread(self, values: Tensor, rows: range, columns: range) -> Tensor:
        """The scale or zero point of each of these weights."""
        (height, width), start = self.block, columns.start
        values = values.index_select(0, torch.arange(rows.start, rows.stop) // height)
        if self.groups is not None:
            return values.gather(1, self.groups[start : columns.stop].expand(len(rows), -1))
        values = values[:, start // width : -(-columns.stop // width), None]
        return values.expand(-1, -1, width).flatten(1)[:, start % width :][:, : len(columns)]


class Kind(NamedTuple):
    """Layers of one kind can be repacked as one."""

    bits: int
    group: int
    groups: bytes  # as in `Grid`


class QuantizedLayer:
    def __init__(self, name: str, quantization: Quantization, headers: Headers, load: Load) -> None:
        """Works out the layout, and checks every tensor's shape against it."""
        self._name, self._quantization, self._headers = name, quantization, headers
        self._is_transposed = quantization.method in ("gptq", "awq")  # inputs come first
        stored, dtype = self._header("codes")
        allowed = {"gptq": ["I32"], "awq": ["I32"], "compressed-tensors": ["I32", "I8", "U8", "F8_E4M3"]}
        if len(stored) != 2 or dtype not in allowed.get(quantization.method, ["F8_E4M3", "F8_E5M2"]):
            raise self._error(f"its weights have type {dtype} and shape {stored}")
        self._is_packed, self._is_fp4 = dtype == "I32", dtype == "U8"
        self._bits, self.shape = self._find_width(stored, load)
        (outputs, inputs), scales = self.shape, self._header("scales")[0]
        self._grid_shape = (*(scales[::-1] if self._is_transposed else scales), 1, 1)[: max(2, len(scales))]
        blocks = {
            tuple(n if span <= 0 else min(span, n) for span, n in zip(block, self.shape, strict=True))
            for block in quantization.blocks
        }
        fitting = [(h, w) for h, w in blocks if (-(-outputs // h), -(-inputs // w)) == self._grid_shape]
        self._block = self._only(fitting, f"scales of shape {scales} for {outputs} outputs and {inputs} inputs")
        if quantization.has_zeros or "zeros" in headers:
            (height, width), is_packed = self._grid_shape, self._header("zeros")[1] == "I32"
            packed = [width, self._words(height)] if self._is_transposed else [self._words(height), width]
            self._expect("zeros", packed if is_packed or self._is_transposed else scales)
        if "groups" in headers or (quantization.is_reordered and self._grid_shape[1] > 1):
            self._expect("groups", [inputs])
        if self._is_fp4 and self._header("scales")[1] != "U8":
            self._expect("divisor", [1], [])
        groups, self.kind = self._unpack_groups(load), None
        # Small groups would take more room repacked, and all of a layer's experts must take their inputs in one order.
        if dtype in ("I32", "I8") and self._block[1] >= RUN and (groups is None or ".experts." not in name):
            order = b"" if groups is None else groups.numpy().tobytes()
            self.kind = Kind(4 if self._bits <= 4 else 8, self._block[1], order)

    def repack(self, load: Load, rows: range, columns: range) -> Coded:
        """For a layer that has a `kind`."""
        grid, codes = self.unpack_grid(load), self.unpack_codes(load("codes"), rows, columns)
        assert self.kind
        zeros = (torch.zeros_like(grid.scales) if grid.zeros is None else grid.zeros) + 128 * (not self._is_packed)
        codes = codes.to(torch.uint8) if self._is_packed else codes.view(torch.uint8) ^ 128
        groups = torch.arange(self.shape[1]) // grid.block[1] if grid.groups is None else grid.groups
        ours = torch.arange(rows.start, rows.stop) // grid.block[0]
        return encode(codes, grid.scales[ours], zeros[ours], groups[columns.start : columns.stop], self.kind.bits)

    def expand(self, load: Load, rows: range, columns: range, dtype: torch.dtype) -> Tensor:
        grid, stored = self.unpack_grid(load), load("codes")
        weight = torch.empty(len(rows), len(columns), dtype=dtype)
        step = max(8, CHUNK_WEIGHTS // max(1, len(columns)))
        for start in range(0, len(rows), step):
            chunk = rows[start : start + step]
            values = self.unpack_codes(stored, chunk, columns).float()
            if grid.zeros is not None:
                values -= grid.spread(grid.zeros, chunk, columns)
            weight[start : start + step] = values.mul_(grid.spread(grid.scales, chunk, columns))
        return weight

    def unpack_codes(self, stored: Tensor, rows: range, columns: range) -> Tensor:
        """[rows, columns], as integers or as floats."""
        if self._quantization.method == "awq":
            return _unpack_awq(stored[columns.start : columns.stop], rows)
        stored = (stored.T if self._is_transposed else stored)[rows.start : rows.stop]
        if not (self._is_packed or self._is_fp4):
            return stored[:, columns.start : columns.stop]
        codes = unpack_bits(stored, self._bits, columns)
        return FP4_VALUES.take(codes.long()) if self._is_fp4 else codes

    def unpack_grid(self, load: Load) -> Grid:
        scales = load("scales")
        scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
        scales = (scales.T if self._is_transposed else scales).reshape(self._grid_shape)
        if "divisor" in self._headers:
            scales = scales / load("divisor").float()
        if not scales.isfinite().all():
            raise self._error("some of its scales are NaN or infinite")
        return Grid(scales.contiguous(), self._unpack_zeros(load), self._block, self._unpack_groups(load))

    def _unpack_groups(self, load: Load) -> Tensor | None:
        groups = load("groups").long() if "groups" in self._headers else None
        if groups is None or (groups == -1).all() or groups.equal(torch.arange(len(groups)) // self._block[1]):
            return None  # compressed-tensors once wrote -1 for inputs in order
        if groups.min() < 0 or groups.max() >= self._grid_shape[1]:
            raise self._error(f"its g_idx names a group outside the {self._grid_shape[1]} that it has")
        return groups

    def _unpack_zeros(self, load: Load) -> Tensor | None:
        bits, rows = self._bits, range(self._grid_shape[0])
        middle = 2.0 ** (bits - 1) * self._is_packed  # compressed-tensors adds it to whatever it packs
        if "zeros" not in self._headers:
            return torch.tensor(middle).expand(self._grid_shape) if middle else None
        stored = load("zeros")
        if stored.dtype != torch.int32:
            return stored.float().reshape(self._grid_shape) + middle
        if self._quantization.method == "awq":
            return _unpack_awq(stored, rows).float()
        if not self._quantization.zeros_are_lowered:
            zeros = unpack_bits(stored if self._is_transposed else stored.T, bits, rows)
        elif bits == 3:
            zeros = (unpack_bits(stored, bits, rows) + 1) & 7
        else:  # GPTQModel lowers whole words, so a zero point of 0 has borrowed from the next
            zeros = unpack_bits(stored + (2**32 - 1) // (2**bits - 1), bits, rows)
        return zeros.T.contiguous().float()

    def _find_width(self, stored: list[int], load: Load) -> tuple[int, tuple[int, int]]:
        """The bits of a code, and the layer's outputs and inputs."""
        method, widths = self._quantization.method, self._quantization.bits
        if method == "awq":
            return 4, (stored[1] * 8, stored[0])
        if not self._is_packed:
            return (4, (stored[0], stored[1] * 2)) if self._is_fp4 else (8, (stored[0], stored[1]))
        if method == "gptq":
            listed, zeros = self._headers.get("groups", ([], ""))[0], self._header("zeros")[0]
            widths = {bits for bits in widths if [self._words(stored[1], bits)] == zeros[1:]}
            kinds = [(bits, (stored[1], listed[0] if listed else stored[0] * 32 // bits)) for bits in widths]
        else:
            self._expect("shape", [2])
            outputs, inputs = load("shape").tolist()
            kinds = [(bits, (outputs, inputs)) for bits in widths]
        packed = stored[::-1] if self._is_transposed else stored
        fitting = [(bits, shape) for bits, shape in kinds if [shape[0], self._words(shape[1], bits)] == packed]
        return self._only(fitting, f"packed weights of shape {stored}")

    def _words(self, count: int, bits: int = 0) -> int:
        return -(-count * (bits or self._bits) // 32)

    def _only(self, fitting: list[_T], what: str) -> _T:
        if len(fitting) != 1:
            raise self._error(f"{what} fit {'several' if fitting else 'none'} of the config's bits and group sizes")
        return fitting[0]

    def _header(self, role: str) -> tuple[list[int], str]:
        if role not in self._headers:
            raise self._error(f"it has no {' or '.join(name for name in ROLES if ROLES[name] == role)}")
        return self._headers[role]

    def _expect(self, role: str, *shapes: list[int]) -> None:
        if (shape := self._header(role)[0]) not in shapes:
            raise self._error(f"its tensor of {role} has shape {shape}, but its weights imply {shapes[0]}")

    def _error(self, problem: str) -> StartupError:
        return StartupError(f"Cannot read {self._name} as a {self._quantization.method} layer: {problem}")


def unpack_bits(packed: Tensor, bits: int, wanted: range) -> Tensor:
    """Each row is a stream of unsigned fields, lowest bits first. Gives the `wanted` ones, as bytes."""
    count, size = 8 // math.gcd(8, bits), bits // math.gcd(8, bits)  # so many fields fill so many bytes
    data = packed.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    data = data[:, wanted.start // count * size : -(-wanted.stop // count) * size]
    data = torch.nn.functional.pad(data, (0, -data.shape[1] % size)).unflatten(1, (-1, size))
    fields = []
    for byte, shift in (divmod(i * bits, 8) for i in range(count)):
        field = data[..., byte] >> shift
        fields.append((field | data[..., byte + 1] << 8 - shift if shift + bits > 8 else field) & 2**bits - 1)
    return torch.stack(fields, -1).flatten(1)[:, wanted.start % count :][:, : len(wanted)]


def _unpack_awq(packed: Tensor, wanted: range) -> Tensor:
    """From [n, words] to [wanted, n]. A word holds four even outputs, and then the four odd ones."""
    words = packed[:, wanted.start // 8 : -(-wanted.stop // 8)].T.contiguous()
    shifts = torch.tensor([0, 16, 4, 20, 8, 24, 12, 28], dtype=torch.int32)
    return (words[:, None] >> shifts[:, None] & 15).flatten(0, 1)[wanted.start % 8 :][: len(wanted)]
