"""The Triton kernels behind the interface, and the padded steps that CUDA graphs replay."""

import bisect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from tokenloom_shard.hardware.device import Device, Gpu
from tokenloom_shard.kernels import tiles
from tokenloom_shard.kernels.batch import Batch, BatchBuffer
from tokenloom_shard.kernels.kv_cache import LayerCache
from tokenloom_shard.kernels.operands import Attention, Experts, Gate, LowRank, Weight
from tokenloom_shard.kernels.reference import Kernels
from tokenloom_shard.kernels.triton import attention as paged
from tokenloom_shard.kernels.triton import experts as mixture
from tokenloom_shard.kernels.triton import matmul, ranks, rows, sample

GRAPH_TOKENS = [1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512]  # past these, launching hides behind the work
BUSY_PROGRAMS = 1024  # enough to fill a card several times over
# In a step up to this size, as every step with drafts is, attention has room to split all the short chunks.
# A larger one has spare rows for half as many tokens, since a row can take a megabyte.
ALL_SPLIT_TOKENS = 256


class TritonKernels(Kernels):
    name = "triton"
    batch_invariant = True
    overlaps = True
    tile_limits = tuple(tiles.TILES)

    def __init__(self, dtype: torch.dtype, device: Device) -> None:
        super().__init__(dtype, device)
        self.activation_dtype = dtype
        self._shared_bytes = device.shared_bytes if isinstance(device, Gpu) else tiles.LARGE_SHARED_BYTES
        self._fits_largest_tile = self._shared_bytes >= tiles.LARGE_SHARED_BYTES and dtype != torch.float32
        self._depth = 128 // dtype.itemsize  # the inputs that a matmul takes at once

    def compile(self, forward: Callable[[Batch], Tensor], buffer: BatchBuffer) -> Callable[[], Tensor]:
        """A small step, prompt chunks included, is padded to the next size that has a graph."""
        max_tokens, max_sequences = len(buffer.whole.token_ids), len(buffer.whole.query_starts) - 1
        sizes = sorted({min(size, max_tokens) for size in GRAPH_TOKENS})
        graphs = {  # the largest first, so that the others fit into its memory
            (size, adapts): self.device.capture(
                partial(forward, buffer.view(size, min(size, max_sequences), size, adapts))
            )
            for size in reversed(sizes)
            for adapts in sorted({False, buffer.whole.may_adapt}, reverse=True)  # a step without any pays nothing
        }

        def run() -> Tensor:
            counts = buffer.counts
            if counts.tokens > sizes[-1]:
                return forward(buffer.trimmed())
            return graphs[sizes[bisect.bisect_left(sizes, counts.tokens)], counts.adapted > 0]()[: counts.outputs]

        return run

    def interleave(self, both: Tensor) -> Tensor:
        return torch.stack(both.to(self.device.torch).chunk(2), 1).flatten(0, 1)

    def embed(self, ids: Tensor, weight: Weight, first_id: int, scale: float = 1) -> Tensor:
        if weight.coding:
            return super().embed(ids, weight, first_id, scale)
        y, shape = ids.new_empty((len(ids), weight.inputs), dtype=torch.float32), _row_shape(weight.inputs)
        self.launch(rows.embed, (len(ids),), ids, weight.data, y, first_id, weight.outputs, float(scale), **shape)
        return y

    def norm(self, x: Tensor, update: Tensor | None, weight: Tensor, epsilon: float, scale: float = 1) -> Tensor:
        y = torch.empty_like(x, dtype=self.dtype)
        self.launch(rows.norm, (len(x),), x, update, weight, y, epsilon, float(scale), **_row_shape(x.shape[1]))
        return y

    def layer_norm(self, x: Tensor, update: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        y = torch.empty_like(x, dtype=self.dtype)
        self.launch(rows.layer_norm, (len(x),), x, update, weight, y, epsilon, **_row_shape(x.shape[1]))
        return y

    def linear(self, x: Tensor, weight: Weight, low_rank: LowRank | None = None) -> Tensor:
        return self._multiply(x, weight, self.dtype, "", low_rank)

    def logits(self, x: Tensor, weight: Weight, cap: float = 0) -> Tensor:
        return self._multiply(x, weight, torch.float32, cap=cap)

    def gated(self, x: Tensor, weight: Weight, low_rank: LowRank | None = None, gate: Gate = "silu") -> Tensor:
        return self._multiply(x, weight, self.dtype, f"{gate} gate", low_rank)

    def experts(self, x: Tensor, experts: Experts, live_rows: Tensor | None = None) -> Tensor:
        count, turns = experts.router.outputs, experts.num_chosen
        if live_rows is None:
            live_rows = x.new_full((), len(x), dtype=torch.int32)
        scores = self.logits(x, experts.router)
        chosen, places, sources = (x.new_empty(len(x) * turns, dtype=torch.int32) for _ in range(3))
        shares = scores.new_empty(len(chosen))
        spans = chosen.new_empty((count, 2))
        routing = (scores, live_rows, chosen, shares, turns, experts.normalizes)
        self.launch(mixture.route, (len(x),), *routing, **_row_shape(count))
        self.launch(mixture.sort_choices, (count,), chosen, len(chosen), spans, places, sources, turns)
        inner = self._multiply_experts(x, sources, spans, experts.gate_up, f"{experts.gate} gate")
        results = self._multiply_experts(inner, None, spans, experts.down, "")
        y = torch.empty_like(x)
        grid = (len(x), cdiv(x.shape[1], mixture.MIX_BLOCK.value))
        self.launch(mixture.mix, grid, results, live_rows, places, shares, y, x.shape[1], turns)
        return y

    def gelu(self, x: Tensor, weight: Weight) -> Tensor:
        return self._multiply(x, weight, self.dtype, "gelu")

    def attend(self, qkv: Tensor, cache: LayerCache, batch: Batch, attention: Attention) -> Tensor:
        a = attention
        tokens, sequences, group = len(qkv), len(batch.query_starts) - 1, a.heads // a.kv_heads
        dim = max(16, next_power_of_2(a.head_dim))
        row_bytes = dim * self.dtype.itemsize
        tile_rows = max(tiles.attention_rows(row_bytes, self._shared_bytes), next_power_of_2(group))
        shape = {"HEADS": a.heads, "KV_HEADS": a.kv_heads, "DIM": a.head_dim, "PADDED_DIM": dim}
        paging = (cache.frames, batch.page_tables, batch.table_starts[cache.group])
        strides = (cache.frames_per_page, cache.frame_offset)
        arguments: tuple[object, ...] = (
            qkv,
            *paging,
            *strides,
            a.head_norm,
            float(a.epsilon),
            a.rotary if a.rotary.numel() else None,
        )
        arguments += (a.axes, batch.position_ids, batch.height_ids, batch.width_ids)
        arguments += (batch.sequence_indices, batch.positions, a.rotary.shape[1] // 2)
        self.launch(paged.rotate_and_store, (tokens, a.kv_heads), *arguments, GROUP=next_power_of_2(group), **shape)

        segments = paged.count_segments(len(a.rotary))
        spare_rows = tokens if tokens <= ALL_SPLIT_TOKENS else ALL_SPLIT_TOKENS // 2
        partial_rows = min(tokens, sequences + spare_rows)
        y = qkv.new_empty((tokens, a.heads * a.head_dim))
        partials = qkv.new_empty((partial_rows, a.heads, segments, dim), dtype=torch.float32)
        totals = partials.new_empty((partial_rows, a.heads, segments, 2))
        arguments = (y, partials, totals, batch.positions, batch.last_visible, batch.query_starts)
        arguments += (sequences, spare_rows, segments)
        shape |= {"ROWS": tile_rows, "WINDOW": a.window, "num_warps": 4 if dim <= 128 else 8}
        num_tiles = tokens // (tile_rows // group) + sequences
        lanes = min(segments, max(4, BUSY_PROGRAMS // (num_tiles * a.kv_heads)))  # share a split chunk's segments
        self.launch(
            paged.attend,
            (num_tiles, a.kv_heads, lanes),
            *(qkv, *paging, *strides, a.bias, len(a.rotary), a.scale * math.log2(math.e)),
            *arguments,
            CAP=a.cap * math.log2(math.e),
            KEYS=min(64, max(16, 8192 // row_bytes)),
            num_stages=5 if row_bytes <= 512 else 2,  # the page table takes two; with fewer, loads would not overlap
            **shape,
        )
        self.launch(paged.merge_segments, (num_tiles, a.kv_heads), *arguments, **shape)
        return y

    def add_in_order(self, parts: Tensor, total: Tensor) -> None:
        self.launch(ranks.add_in_order, (cdiv(len(total), ranks.BLOCK.value),), parts, total, len(total), len(parts))

    def logsumexp(self, logits: Tensor) -> Tensor:
        y = logits.new_empty(len(logits))
        self.launch(sample.logsumexp, (len(logits),), logits, y, logits.shape[1], num_warps=16)
        return y

    def draw(self, logits: Tensor, settings: Tensor) -> tuple[Tensor, Tensor]:
        ids, floors = logits.new_empty(len(logits), dtype=torch.int64), logits.new_empty(len(logits))
        histograms = ids.new_empty((len(logits), sample.BINS.value))
        arguments = (logits, settings, histograms, ids, floors, logits.shape[1])
        self.launch(sample.draw, (len(logits),), *arguments, num_warps=16)
        return ids, floors

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **options: object) -> None:
        assert all(argument.is_contiguous() for argument in arguments if isinstance(argument, Tensor))
        if all(grid):  # left to choose, the compiler could fuse a multiply and an add in one kernel and not in its twin
            kernel[grid](*arguments, enable_fp_fusion=False, **options)

    def _multiply(
        self,
        x: Tensor,
        weight: Weight,
        dtype: torch.dtype,
        activation: str = "",
        low_rank: LowRank | None = None,
        cap: float = 0,
    ) -> Tensor:
        num_rows, columns = len(x), len(weight.data)
        y = x.new_empty((num_rows, weight.outputs), dtype=dtype)
        finishing = (*self._narrow(x, low_rank), weight.bias, y, weight.outputs, float(cap), activation)
        x = _in_stored_order(x, weight)
        inputs = x.shape[1]
        part_inputs = tiles.inputs_per_part(inputs, columns)
        # A program that takes parts in turn holds two sums.
        tile = tiles.choose_tile(num_rows, columns, self._fits_largest_tile and part_inputs is None)
        programs = cdiv(num_rows, tile.ROWS) * cdiv(columns, tile.COLUMNS)
        operands = (x, weight.data, inputs, part_inputs, num_rows, columns)
        options = self._loop_options(inputs, weight, tile)
        if part_inputs is None or num_rows > tiles.MOST_ROWS_SIDE_BY_SIDE:
            self.launch(matmul.multiply, (programs,), *operands, *finishing, **options)
            return y
        parts = cdiv(inputs, part_inputs)
        partials = x.new_empty((parts, num_rows, columns), dtype=torch.float32)
        self.launch(matmul.multiply_part, (programs, parts), *operands, partials, **options)
        grid = (cdiv(num_rows, 16), cdiv(columns, 64))
        self.launch(matmul.add_parts, grid, partials, parts, num_rows, columns, *finishing, ROWS=16, COLUMNS=64)
        return y

    def _narrow(self, x: Tensor, low_rank: LowRank | None) -> tuple[object, ...]:
        """Run the first half of the adapters. Gives the arguments with which a matmul adds the second."""
        if not low_rank:
            return (None,) * 5
        max_rank = low_rank.max_rank
        adapting = (x.new_empty((len(x), max_rank)), low_rank.pool, low_rank.table, low_rank.slots)
        grid = (cdiv(len(x), matmul.NARROW.value), len(low_rank.table), max_rank // matmul.NARROW.value)
        self.launch(matmul.narrow, grid, x, *adapting, len(x), x.shape[1], max_rank, DEPTH=2 * self._depth)
        return (*adapting, max_rank)

    def _multiply_experts(
        self, x: Tensor, sources: Tensor | None, spans: Tensor, weight: Weight, activation: str
    ) -> Tensor:
        """Give a row for each choice, sorted by expert. `sources` names its row of `x`, unless `x` is sorted too."""
        num_experts, columns, _ = weight.data.shape
        choices = len(x if sources is None else sources)
        y = x.new_empty((choices, weight.outputs))
        x = _in_stored_order(x, weight)
        tile = tiles.choose_tile(choices / num_experts, columns, self._fits_largest_tile)
        num_tiles = tiles.most_expert_tiles(choices, num_experts, tile.ROWS)
        self.launch(
            mixture.multiply_experts,
            (num_tiles * cdiv(columns, tile.COLUMNS),),
            *(x, sources, spans, weight.data, x.shape[1], num_tiles, columns, y, weight.outputs),
            EXPERTS=num_experts,
            PADDED_EXPERTS=next_power_of_2(num_experts),
            ACTIVATION=activation,
            **self._loop_options(x.shape[1], weight, tile),
        )
        return y

    def _loop_options(self, inputs: int, weight: Weight, tile: tiles.Tile) -> dict[str, object]:
        coding = weight.coding
        return {
            "DEPTH": self._depth,
            "IS_RAGGED": inputs % self._depth != 0,
            "BITS": coding.bits if coding else 0,
            "BLOCK": coding.block if coding else 0,
            **tile._asdict(),
        }


def _in_stored_order(x: Tensor, weight: Weight) -> Tensor:
    """Some quantised weights keep their inputs in another order."""
    order = weight.coding.order if weight.coding else None
    return x if order is None else x.index_select(1, order)


def _row_shape(width: int) -> dict[str, int]:
    padded = next_power_of_2(width)
    return {"WIDTH": width, "PADDED": padded, "num_warps": max(1, min(16, padded // 512))}
