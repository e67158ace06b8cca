"""What the start-up check runs: each kernel that a model uses, on random numbers.

Triton compiles a kernel anew for each set of constants, and by whether each size is a multiple of 16. So a case keeps
all of a model's shape that could choose another binary, and shrinks only the rest.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from tokenloom_shard.kernels import codes, tiles
from tokenloom_shard.kernels.batch import FIELD_SIZES, Batch, Counts
from tokenloom_shard.kernels.codes import Coded
from tokenloom_shard.kernels.kv_cache import LayerCache
from tokenloom_shard.kernels.operands import Attention, Experts, Gate, LowRank, Weight, padded
from tokenloom_shard.kernels.reference import Kernels
from tokenloom_shard.scheduler.pages import PAGE_SIZE, pages_for

CODED_TOLERANCE = 1e-3  # for quantised weights the C kernels round their inputs to 16-bit integers, even in float32

# Gives a kernel's results for the same last rows, computed in batches of different sizes. The largest comes first.
Run = Callable[[Kernels], Iterator[Tensor]]


@dataclass(frozen=True)
class Sizes:
    """How large the cases are on one kind of device."""

    matrix: int  # a side of a weight
    experts: int  # the width of a mixture's input
    expert_inner: int
    vocabulary: int
    context: int
    window: float  # a longer one is cut to this, so that the context has pages behind it
    companions: int  # other sequences in an attention's batch


SIZES = {
    # Just over one block of everything, so that a start takes no noticeable time.
    "cpu": Sizes(matrix=128, experts=128, expert_inner=128, vocabulary=128, context=270, window=100, companions=2),
    # Enough to fill every pipeline, to give a lane several segments, and to search for a tile in several blocks.
    "cuda": Sizes(
        matrix=tiles.ALIKE_FROM,
        experts=1024,
        expert_inner=256,
        vocabulary=10_240,
        context=1100,
        window=math.inf,  # a window is a constant of the binary
        companions=300,
    ),
}


def warm_up_sizes(kernels: Kernels, most_rows: int, sharers: float = 1) -> list[int]:
    """Give a number of rows for each tile that a step can use, the largest first.

    `sharers` is the number of weights among which the rows are divided, as they are among experts.
    """
    firsts = [1, *(int(limit * sharers) + 1 for limit in kernels.tile_limits)]
    return [rows for rows in reversed(firsts) if rows <= most_rows]


@dataclass(frozen=True)
class WeightShape:
    outputs: int  # of a gated layer: after the gate
    inputs: int
    has_bias: bool = False
    bits: int = 0  # of its codes; 0 if it is not quantised
    block: int = 0

    @classmethod
    def of(cls, weight: Weight) -> "WeightShape":
        has_bias = weight.bias is not None
        if coding := weight.coding:
            return cls(weight.outputs, coding.depth, has_bias, coding.bits, coding.block)
        return cls(weight.outputs, weight.inputs, has_bias)


class Inputs:
    """Makes the cases' numbers. They are exact in the type of the kernels under test."""

    def __init__(self, kernels: Kernels, most_rows: int) -> None:
        self.device = kernels.device.torch
        self.sizes = SIZES[kernels.device.kind]
        self._kernels = kernels
        self._most_rows = most_rows
        self._generator = torch.Generator().manual_seed(0)

    def row_counts(self, columns: int, sharers: float = 1) -> list[int]:
        """Give the batch sizes at which to check a weight that has so many columns in the real model."""
        most_rows = self._most_rows
        if columns >= tiles.WIDE_COLUMNS:  # once shrunk, it takes more rows to reach the same tiles
            most_rows = max(most_rows, math.ceil(tiles.WIDE_TILE_ROWS * sharers))
        return warm_up_sizes(self._kernels, most_rows, sharers)

    def random(self, *shape: int, scale: float = 1) -> Tensor:
        values = torch.randn(shape, generator=self._generator).to(self.device) * scale
        return values.to(self._kernels.dtype).float()

    def weight(self, rows: int, inputs: int, like: WeightShape) -> Tensor | Coded:
        """Give a weight that is quantised as `like` is, and keeps a row's results near 1."""
        if not like.bits:
            return self.random(rows, inputs, scale=inputs**-0.5)
        levels = 2**like.bits
        values = torch.randint(levels, (rows, inputs), generator=self._generator, dtype=torch.uint8)
        scales = torch.rand(rows, -(-inputs // like.block), generator=self._generator) * 4 / levels * inputs**-0.5
        zeros = torch.full_like(scales, levels // 2)
        return codes.encode(values, scales, zeros, torch.arange(inputs) // like.block, like.bits)


class Case(ABC):
    """One use of a kernel. Cases are values, so a model's many like layers make one."""

    @abstractmethod
    def prepare(self, inputs: Inputs) -> Run: ...

    def tolerance(self, usual: float) -> float:
        """Give the error that is allowed, if `usual` is what the kernels' type calls for."""
        return usual


@dataclass(frozen=True)
class Embed(Case):
    table: WeightShape

    def prepare(self, inputs: Inputs) -> Run:
        table = inputs.weight(40, self.table.inputs, self.table)
        ids = torch.tensor([0, 5, 37, 44, 45, 9999], dtype=torch.int32, device=inputs.device)

        def run(k: Kernels) -> Iterator[Tensor]:
            yield k.embed(ids, k.pack(table), 5, 1.5)

        return run


@dataclass(frozen=True)
class Norm(Case):
    width: int
    # "first" adds embeddings, which are float32. "post" adds nothing, and takes a matmul's result.
    kind: Literal["usual", "first", "post", "layer"] = "usual"

    def prepare(self, inputs: Inputs) -> Run:
        x, updates, gains = inputs.random(9, self.width), inputs.random(9, self.width), inputs.random(2, self.width)

        def run(k: Kernels) -> Iterator[Tensor]:
            for rows in (9, 1):
                residual = x[-rows:].clone()
                update = updates[-rows:].clone() if self.kind == "first" else _last_rows(k, updates, rows)
                if self.kind == "post":
                    normed = k.norm(update, None, gains[0], 1e-5)
                elif self.kind == "layer":
                    normed = k.layer_norm(residual, update, gains, 1e-5)
                else:
                    normed = k.norm(residual, update, gains[0], 1e-5)
                yield torch.cat([residual, normed.float()], 1)

        return run


@dataclass(frozen=True)
class Matmul(Case):
    weight: WeightShape
    operation: Literal["linear", "logits", "gated", "gelu"] = "linear"
    gate: Gate = "silu"
    cap: float = 0
    has_adapters: bool = False

    def prepare(self, inputs: Inputs) -> Run:
        is_gated = self.operation == "gated"
        halves = 2 if is_gated else 1
        columns = halves * _shrink(self.weight.outputs, inputs.sizes.matrix // halves)
        width = _shrink(self.weight.inputs, inputs.sizes.matrix)
        row_counts = inputs.row_counts(halves * self.weight.outputs)
        x = inputs.random(row_counts[0], width)
        weight = inputs.weight(columns, width, self.weight)
        bias = inputs.random(columns) if self.weight.has_bias else None
        adapters = [
            (inputs.random(rank, width, scale=width**-0.5), inputs.random(columns, rank, scale=0.1), is_gated)
            for rank in ((3, 40, 0) if self.has_adapters else ())
        ]
        # Runs of three rows take each adapter and none in turn. The last row has one.
        slots = (torch.arange(len(x), 0, -1, dtype=torch.int32, device=inputs.device) // 3 + 2) % 4 - 1

        def run(k: Kernels) -> Iterator[Tensor]:
            packed = k.pack(weight, bias, is_gated)
            for rows in row_counts:
                low_rank = low_rank_of(k, adapters, slots[-rows:].clone()) if adapters else None
                yield self._multiply(k, _last_rows(k, x, rows), packed, low_rank)

        return run

    def tolerance(self, usual: float) -> float:
        return max(usual, CODED_TOLERANCE) if self.weight.bits else usual

    def _multiply(self, k: Kernels, x: Tensor, weight: Weight, low_rank: LowRank | None) -> Tensor:
        match self.operation:
            case "linear":
                return k.linear(x, weight, low_rank)
            case "logits":
                return k.logits(x, weight, self.cap)
            case "gated":
                return k.gated(x, weight, low_rank, self.gate)
            case "gelu":
                return k.gelu(x, weight)


@dataclass(frozen=True)
class Mixture(Case):
    count: int
    gate_up: WeightShape
    down: WeightShape
    gate: Gate
    num_chosen: int
    normalizes: bool

    @classmethod
    def of(cls, experts: Experts) -> "Mixture":
        shapes = WeightShape.of(experts.gate_up), WeightShape.of(experts.down)
        return cls(experts.router.outputs, *shapes, experts.gate, experts.num_chosen, experts.normalizes)

    def prepare(self, inputs: Inputs) -> Run:
        width = _shrink(self.down.outputs, inputs.sizes.experts)
        inner = _shrink(self.gate_up.outputs, inputs.sizes.expert_inner)
        row_counts = inputs.row_counts(2 * self.gate_up.outputs, self.count / self.num_chosen)
        x = inputs.random(row_counts[0], width)
        gate_up = inputs.weight(2 * inner, width, self.gate_up)
        down = inputs.weight(width, inner, self.down)
        router = torch.eye(self.count, width)  # exact in any type, so that rounding changes no choice

        def run(k: Kernels) -> Iterator[Tensor]:
            gate_ups = k.pack_experts(_rolled(gate_up, self.count), self.count, is_gated=True)
            downs = k.pack_experts(_rolled(down, self.count), self.count, is_gated=False)
            experts = Experts(k.pack(router), gate_ups, downs, self.gate, self.num_chosen, self.normalizes)
            for rows in row_counts:
                yield k.experts(_last_rows(k, x, rows), experts)

        return run

    def tolerance(self, usual: float) -> float:
        return max(usual, CODED_TOLERANCE) if self.gate_up.bits or self.down.bits else usual


@dataclass(frozen=True)
class Attend(Case):
    heads: int
    kv_heads: int
    head_dim: int
    window: int = 0
    rotated: int = 0  # dimensions
    cap: float = 0
    has_bias: bool = False
    has_head_norm: bool = False
    has_axes: bool = False
    is_causal: bool = True

    @classmethod
    def of(cls, a: Attention, is_causal: bool = True) -> "Attend":
        has_parts = (a.bias is not None, a.head_norm is not None, a.axes is not None)
        return cls(a.heads, a.kv_heads, a.head_dim, a.window, a.rotary.shape[1], a.cap, *has_parts, is_causal)

    def prepare(self, inputs: Inputs) -> Run:
        context = inputs.sizes.context
        angles = inputs.random(context, self.rotated // 2)
        axes = torch.arange(self.rotated // 2, dtype=torch.int32, device=inputs.device) % 3
        attention = Attention(
            self.heads,
            self.kv_heads,
            self.head_dim,
            scale=self.head_dim**-0.5,
            window=int(min(self.window, inputs.sizes.window)),
            rotary=torch.cat([angles.cos(), angles.sin()], 1),
            bias=inputs.random(self.heads, 2 * context) if self.has_bias else None,
            cap=self.cap,
            head_norm=1 + inputs.random(2, self.head_dim, scale=0.1) if self.has_head_norm else None,
            epsilon=1e-6,
            axes=axes if self.has_axes else None,
        )
        qkv = inputs.random(context, (self.heads + 2 * self.kv_heads) * self.head_dim)
        both_ways = range(20, 90) if self.is_causal else range(context)
        companions = inputs.sizes.companions

        def run(k: Kernels) -> Iterator[Tensor]:
            yield attend_in_chunks(k, attention, qkv, context, both_ways)[-1]
            if self.is_causal:
                *_, short, single = attend_in_chunks(
                    k, attention, qkv, [context - 8, 7, 1], both_ways, companions, is_strided=True
                )
                yield torch.cat([short, single])
            else:
                yield attend_in_chunks(k, attention, qkv, context, both_ways, companions, is_strided=True)[-1]

        return run


@dataclass(frozen=True)
class RankSum(Case):
    ranks: int
    width: int
    is_float32: bool

    def prepare(self, inputs: Inputs) -> Run:
        parts = inputs.random(self.ranks, 16, self.width)

        def run(k: Kernels) -> Iterator[Tensor]:
            for rows in (16, 1):
                ours = parts[:, -rows:].flatten(1).to(torch.float32 if self.is_float32 else k.activation_dtype)
                total = ours.new_empty(rows * self.width)
                k.add_in_order(ours.contiguous(), total)
                yield total.view(rows, -1)

        return run


@dataclass(frozen=True)
class Logsumexp(Case):
    vocabulary: int

    def prepare(self, inputs: Inputs) -> Run:
        logits = inputs.random(5, _shrink(self.vocabulary, inputs.sizes.vocabulary), scale=3)
        return lambda k: (k.logsumexp(logits[-rows:]) for rows in (5, 1))


@dataclass(frozen=True)
class Draw(Case):
    vocabulary: int

    def prepare(self, inputs: Inputs) -> Run:
        filters = [  # as `Kernels.draw` takes them
            [0, 0, 1, 0, 0],
            [1, 0, 1, 0, 0.3],
            [3, 9, 1, 0, 0.6],
            [2, 600, 1, 0, 0.7],
            [2, 0, 0.95, 0, 0.9],
            [4, 50, 0.9, 0.1, 0.5],
        ]
        settings = torch.tensor(filters, dtype=torch.float64, device=inputs.device)
        # They are spread widely, so that few tokens matter, and the rounding of a weight is unlikely to change a draw.
        logits = inputs.random(len(filters), _shrink(self.vocabulary, inputs.sizes.vocabulary), scale=10)

        def run(k: Kernels) -> Iterator[Tensor]:
            ids, floors = k.draw(logits, settings)
            num_kept = (logits >= floors[:, None]).sum(1)
            yield torch.stack([ids, num_kept], 1)

        return run

    def tolerance(self, usual: float) -> float:
        return 0


def usual_cases() -> list[Case]:
    """Give cases like a small decoder's, for when there are no weights to go by."""
    square = WeightShape(192, 192)
    matmuls = [Matmul(square), Matmul(square, "gated"), Matmul(replace(square, has_bias=True), "logits")]
    return [Embed(square), Norm(192), *matmuls, Logsumexp(10_000), Draw(10_000)]


def attend_in_chunks(
    kernels: Kernels,
    attention: Attention,
    qkv: Tensor,
    sizes: int | list[int],
    both_ways: range = range(0),
    companions: int = 0,
    is_strided: bool = False,
) -> list[Tensor]:
    """Attend one sequence chunk by chunk, on frames that are out of order and start full of NaN.

    In each batch, `companions` sequences of one token come before it. They are all alike, and share a page.

    With `is_strided`, the layer is in a second group and has one of each page's three frames. Its page table omits the
    pages behind the window, whose frames become NaN again. All entries that it should not read name a frame of NaN.
    """
    num_pages = pages_for(len(qkv))
    frames = kernels.new_cache(attention, num_pages + 2).fill_(math.nan)
    cache = LayerCache(frames, group=1, frames_per_page=3, frame_offset=1) if is_strided else LayerCache(frames)
    stride = cache.frames_per_page
    table = torch.zeros(num_pages + 1, stride, dtype=torch.int32)  # the last page is the companions'
    table[:, cache.frame_offset] = torch.arange(num_pages + 1, 0, -1)

    last_visible = torch.arange(len(qkv))
    last_visible[both_ways.start : both_ways.stop] = both_ways.stop - 1
    zeros = torch.zeros(companions, dtype=torch.int64)
    results = []
    for chunk in torch.arange(len(qkv)).split(sizes):
        first_page = 0
        if is_strided and attention.window:
            first_page = max(0, int(chunk[0]) + 1 - attention.window) // PAGE_SIZE
            frames[num_pages + 2 - first_page :] = math.nan
            table[:first_page] = 0
        table_starts = torch.zeros(cache.group + 1, companions + 1, dtype=torch.int32)
        table_starts[cache.group, :-1] = (num_pages - first_page) * stride
        table_starts[cache.group, -1] = -first_page * stride

        positions = torch.cat([zeros, chunk])
        # A field that is not named below gets the positions, which is right for it or is not read by attention.
        fields = dict.fromkeys([*FIELD_SIZES, "embeddings"], positions) | {
            "counts": torch.tensor(Counts(tokens=len(positions), sequences=companions + 1)),
            "sequence_indices": torch.arange(len(positions)).clamp(max=companions),
            "height_ids": positions // 3,
            "width_ids": positions % 7,
            "last_visible": torch.cat([zeros, last_visible[chunk]]),
            "query_starts": torch.tensor([*range(companions + 1), len(positions)]),
            "table_starts": table_starts,
            "page_tables": table.flatten(),
        }
        fields = {name: values.to(qkv.device, torch.int32) for name, values in fields.items()}
        fields["page_tables"] = fields["page_tables"][first_page * stride :]
        batch = Batch(**fields, may_adapt=False)
        rows = qkv[batch.positions].to(kernels.activation_dtype)
        results.append(kernels.attend(rows, cache, batch, attention)[companions:])
    return results


def low_rank_of(kernels: Kernels, adapters: list[tuple[Tensor, Tensor, bool]], slots: Tensor) -> LowRank:
    pool, table = kernels.pack_low_rank(adapters)
    return LowRank(pool, table.to(slots.device), padded(int(table[:, 2].max())), slots, slots.new_ones(()))


def _shrink(width: int, to: int) -> int:
    """Cut a width down to about `to`. Its remainder is kept, since that decides on masks and on alignment."""
    return min(width, to + width % tiles.PART_MULTIPLE)


def _last_rows(kernels: Kernels, x: Tensor, count: int) -> Tensor:
    """They are copied, so that they are aligned as a step's activations are."""
    return x[-count:].to(kernels.activation_dtype, copy=True)


def _rolled(weight: Tensor | Coded, count: int) -> Iterator[Tensor | Coded]:
    """Give so many different weights for the price of one."""
    for shift in range(count):
        yield replace(weight, words=weight.words.roll(shift, 0)) if isinstance(weight, Coded) else weight.roll(shift, 0)
