"""The Triton kernels behind the interface, and the padded steps that CUDA graphs replay."""

import bisect
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from tokenloom_shard.batch import Batch, BatchBuffer
from tokenloom_shard.device import Device, Gpu
from tokenloom_shard.kernels.reference import Attention, Experts, Gate, Kernels, LowRank, Weight
from tokenloom_shard.kernels.triton import attention as paged
from tokenloom_shard.kernels.triton import experts as mixture
from tokenloom_shard.kernels.triton import matmul, rows, sample

GRAPH_TOKENS = [1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512]  # past these, launching hides behind the work
BUSY_PROGRAMS = 1024  # enough to fill a card several times over
LARGE_SHARED_BYTES = 160 * 2**10  # data-centre cards have more per block; others have 99 KiB


class Tile(NamedTuple):
    ROWS: int
    COLUMNS: int
    UNROLL: int
    num_warps: int
    num_stages: int


# By the most rows that each is for. Few rows are bound by memory, and want many narrow tiles with deep pipelines.
TILES = {
    16: Tile(16, 32, 4, 4, 4),
    128: Tile(64, 32, 2, 4, 4),
    256: Tile(64, 128, 1, 4, 4),
    1024: Tile(128, 128, 1, 8, 3),
    math.inf: Tile(128, 256, 1, 8, 3),
}


class TritonKernels(Kernels):
    name = "triton"
    batch_invariant = True
    overlaps = True

    def __init__(self, dtype: torch.dtype, device: Device) -> None:
        super().__init__(dtype, device)
        self.activation_dtype = dtype
        self.shared_bytes = LARGE_SHARED_BYTES
        if isinstance(device, Gpu):
            self.shared_bytes = getattr(torch.cuda.get_device_properties(), "shared_memory_per_block_optin", 0)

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

    def experts(self, x: Tensor, experts: Experts) -> Tensor:
        """The choices are sorted by expert on the device, so no shape depends on them and a graph can hold this."""
        scores, turns, count = self.logits(x, experts.router), experts.num_chosen, experts.router.outputs
        chosen, shares = x.new_empty((len(x), turns), dtype=torch.int64), torch.empty_like(scores)
        options = {"TURNS": turns, "NORMALIZES": experts.normalizes}
        self.launch(mixture.route, (len(x),), scores, chosen, shares, **options, **_row_shape(count))
        ordered, order = chosen.view(-1).sort()
        starts = torch.searchsorted(ordered, torch.arange(count + 1, device=x.device), out_int32=True)
        inner = self._multiply(x[order // turns], experts.gate_up, self.dtype, f"{experts.gate} gate", starts=starts)
        results, y = self._multiply(inner, experts.down, self.dtype, starts=starts), torch.empty_like(x)
        places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
        self.launch(
            mixture.mix, (len(x),), results, places, shares.gather(1, chosen), y, turns, **_row_shape(x.shape[1])
        )
        return y

    def gelu(self, x: Tensor, weight: Weight) -> Tensor:
        return self._multiply(x, weight, self.dtype, "gelu")

    def attend(self, qkv: Tensor, cache: Tensor, batch: Batch, attention: Attention) -> Tensor:
        a = attention
        tokens, sequences, group = len(qkv), len(batch.query_starts) - 1, a.heads // a.kv_heads
        dim, tile_rows = max(16, next_power_of_2(a.head_dim)), max(64, next_power_of_2(group))
        shape = {"HEADS": a.heads, "KV_HEADS": a.kv_heads, "DIM": a.head_dim, "PADDED_DIM": dim}
        arguments: tuple[object, ...] = (
            qkv,
            cache,
            a.head_norm,
            float(a.epsilon),
            a.rotary if a.rotary.numel() else None,
        )
        arguments += (a.axes, batch.places, batch.heights, batch.widths, batch.slots, a.rotary.shape[1] // 2)
        self.launch(paged.rotate_and_store, (tokens, a.kv_heads), *arguments, GROUP=next_power_of_2(group), **shape)

        segments = paged.count_segments(len(a.rotary))
        y = qkv.new_empty((tokens, a.heads * a.head_dim))
        partials = qkv.new_empty((sequences, a.heads, segments, dim), dtype=torch.float32)
        totals = partials.new_empty((sequences, a.heads, segments, 2))
        arguments = (y, partials, totals, batch.positions, batch.query_starts)
        shape |= {"WINDOW": a.window, "SEGMENTS": segments}
        tiles = tokens // (tile_rows // group) + sequences
        row_bytes = dim * self.dtype.itemsize
        self.launch(
            paged.attend,
            (tiles, a.kv_heads, min(segments, max(4, BUSY_PROGRAMS // (tiles * a.kv_heads)))),
            *(qkv, cache, a.bias, batch.horizons, batch.page_starts, batch.pages, sequences),
            *(a.scale * math.log2(math.e), *arguments),
            CAP=a.cap * math.log2(math.e),
            CONTEXT=0 if a.bias is None else len(a.rotary),
            ROWS=tile_rows,
            KEYS=min(64, max(16, 8192 // row_bytes)),
            num_warps=4 if dim <= 128 else 8,
            num_stages=5 if row_bytes <= 512 else 2,  # the page table takes two; with fewer, loads would not overlap
            **shape,
        )
        del shape["KV_HEADS"]
        self.launch(paged.merge_segments, (sequences, a.heads), *arguments, num_warps=1, **shape)
        return y

    def logsumexp(self, logits: Tensor) -> Tensor:
        y = logits.new_empty(len(logits))
        self.launch(sample.logsumexp, (len(logits),), logits, y, logits.shape[1], num_warps=16)
        return y

    def draw(self, logits: Tensor, settings: Tensor) -> tuple[Tensor, Tensor]:
        ids, floors = logits.new_empty(len(logits), dtype=torch.int64), logits.new_empty(len(logits))
        self.launch(sample.draw, (len(logits),), logits, settings, ids, floors, logits.shape[1], num_warps=16)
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
        starts: Tensor | None = None,
    ) -> Tensor:
        columns, num_experts = weight.data.shape[-2], 0 if starts is None else len(weight.data)
        tile = next(tile for most, tile in TILES.items() if len(x) / max(1, num_experts) <= most)
        if tile is TILES[128] and columns >= 128 * 128:  # wide tiles fill the card too, and read x less often
            tile = TILES[256]
        if self.shared_bytes < LARGE_SHARED_BYTES or self.dtype == torch.float32:
            tile = tile._replace(COLUMNS=min(tile.COLUMNS, 128))
        y = x.new_empty((len(x), weight.outputs), dtype=dtype)
        depth = 128 // self.dtype.itemsize
        adapting: tuple[Tensor | None, ...] = (None,) * 4
        if low_rank:
            adapting = (x.new_empty((len(x), low_rank.max_rank)), low_rank.pool, low_rank.table, low_rank.slots)
            grid = (cdiv(len(x), matmul.NARROW.value), len(low_rank.table), low_rank.max_rank // matmul.NARROW.value)
            self.launch(matmul.narrow, grid, x, *adapting, len(x), weight.inputs, low_rank.max_rank, DEPTH=2 * depth)
        coding = weight.coding
        x = x if not coding or coding.order is None else x.index_select(1, coding.order)
        self.launch(
            matmul.multiply,
            ((cdiv(len(x), tile.ROWS) + num_experts) * cdiv(columns, tile.COLUMNS),),
            *(x, weight.data, weight.bias, y, len(x), columns, x.shape[1], weight.outputs),
            *(*adapting, low_rank.max_rank if low_rank else 0, starts, num_experts, float(cap)),
            DEPTH=depth,
            IS_RAGGED=x.shape[1] % depth != 0,
            BITS=coding.bits if coding else 0,
            BLOCK=coding.block if coding else 0,
            ACTIVATION=activation,
            **tile._asdict(),
        )
        return y


def _row_shape(width: int) -> dict[str, int]:
    padded = next_power_of_2(width)
    return {"WIDTH": width, "PADDED": padded, "num_warps": max(1, min(16, padded // 512))}
