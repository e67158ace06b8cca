"""The Triton kernels behind the interface, and the padded steps that CUDA graphs replay."""

import bisect
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from triton import KernelInterface, cdiv, next_power_of_2

from tokenloom_shard.hardware.device import Device, Gpu
from tokenloom_shard.kernels import gpu_attention, tiles
from tokenloom_shard.kernels.batch import Batch, BatchBuffer
from tokenloom_shard.kernels.kv_cache import LayerCache
from tokenloom_shard.kernels.operands import Attention, Experts, Gate, LowRank, Weight
from tokenloom_shard.kernels.reference import Kernels
from tokenloom_shard.kernels.triton import experts as mixture
from tokenloom_shard.kernels.triton import matmul, ranks, rows, sample

GRAPH_TOKENS = [1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512]  # past these, launching hides behind the work
DEPTH_BYTES = 128  # of each row, that a matmul takes at once
ADDING_ROWS = 16  # the tile in which a matmul's parts are added
ADDING_COLUMNS = 64
NUMBERS_PER_WARP = 512  # where a program takes one row
MOST_WARPS = 16
_NO_ADAPTERS: dict[str, object] = dict.fromkeys(["narrowed", "pool", "table", "slots", "max_rank"])


class TritonKernels(Kernels):
    """The kernels for a GPU. Activations are in `dtype`, and a launch returns before its work is done."""

    name = "triton"
    batch_invariant = True
    overlaps = True
    tile_limits = tuple(tiles.TILES)

    def __init__(self, dtype: torch.dtype, device: Device) -> None:
        super().__init__(dtype, device)
        self.activation_dtype = dtype
        self._shared_bytes = device.shared_bytes if isinstance(device, Gpu) else tiles.LARGE_SHARED_BYTES
        self._fits_largest_tile = self._shared_bytes >= tiles.LARGE_SHARED_BYTES and dtype != torch.float32
        self._depth = DEPTH_BYTES // dtype.itemsize

    def compile(self, forward: Callable[[Batch], Tensor], buffer: BatchBuffer) -> Callable[[], Tensor]:
        """Capture graphs. A small step, prompt chunks included, is then padded to the next size that has one."""
        most_tokens = len(buffer.whole.token_ids)
        most_sequences = len(buffer.whole.query_starts) - 1
        sizes = sorted({min(size, most_tokens) for size in GRAPH_TOKENS})
        # A step without adapters has graphs of its own, and so pays nothing for them.
        kinds = (True, False) if buffer.whole.may_adapt else (False,)
        graphs = {}
        for size in reversed(sizes):  # the largest first, so that the others fit into its memory
            for may_adapt in kinds:
                batch = buffer.view(tokens=size, sequences=min(size, most_sequences), outputs=size, may_adapt=may_adapt)
                graphs[size, may_adapt] = self.device.capture(partial(forward, batch))

        def run() -> Tensor:
            counts = buffer.counts
            if counts.tokens > sizes[-1]:
                return forward(buffer.trimmed())
            size = sizes[bisect.bisect_left(sizes, counts.tokens)]
            replay = graphs[size, counts.adapted > 0]
            return replay()[: counts.outputs]

        return run

    def interleave(self, both: Tensor) -> Tensor:
        return torch.stack(both.to(self.device.torch).chunk(2), 1).flatten(0, 1)

    def embed(self, ids: Tensor, weight: Weight, first_id: int, scale: float = 1) -> Tensor:
        if weight.coding:
            return super().embed(ids, weight, first_id, scale)
        y = ids.new_empty((len(ids), weight.inputs), dtype=torch.float32)
        self.launch(
            rows.embed,
            (len(ids),),
            ids=ids,
            table=weight.data,
            y=y,
            first_id=first_id,
            num_ids=weight.outputs,
            scale=float(scale),
            **_row_shape(weight.inputs),
        )
        return y

    def norm(self, x: Tensor, update: Tensor | None, weight: Tensor, epsilon: float, scale: float = 1) -> Tensor:
        y = torch.empty_like(x, dtype=self.dtype)
        shape = _row_shape(x.shape[1])
        self.launch(
            rows.norm, (len(x),), x=x, update=update, weight=weight, y=y, epsilon=epsilon, factor=float(scale), **shape
        )
        return y

    def layer_norm(self, x: Tensor, update: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        y = torch.empty_like(x, dtype=self.dtype)
        shape = _row_shape(x.shape[1])
        self.launch(rows.layer_norm, (len(x),), x=x, update=update, weight=weight, y=y, epsilon=epsilon, **shape)
        return y

    def linear(self, x: Tensor, weight: Weight, low_rank: LowRank | None = None) -> Tensor:
        return self._matmul(x, weight, self.dtype, low_rank=low_rank)

    def logits(self, x: Tensor, weight: Weight, cap: float = 0) -> Tensor:
        return self._matmul(x, weight, torch.float32, cap=cap)

    def gated(self, x: Tensor, weight: Weight, low_rank: LowRank | None = None, gate: Gate = "silu") -> Tensor:
        return self._matmul(x, weight, self.dtype, activation=f"{gate} gate", low_rank=low_rank)

    def gelu(self, x: Tensor, weight: Weight) -> Tensor:
        return self._matmul(x, weight, self.dtype, activation="gelu")

    def experts(self, x: Tensor, experts: Experts, live_rows: Tensor | None = None) -> Tensor:
        if live_rows is None:
            live_rows = x.new_full((), len(x), dtype=torch.int32)
        chosen, shares = self._route(x, experts, live_rows)
        spans = chosen.new_empty((experts.router.outputs, 2))
        places = torch.empty_like(chosen)
        sources = torch.empty_like(chosen)
        self.launch(
            mixture.sort_choices,
            (len(spans),),
            chosen=chosen,
            num_choices=len(chosen),
            spans=spans,
            places=places,
            sources=sources,
            NUM_CHOSEN=experts.num_chosen,
        )
        inner = self._matmul_experts(x, sources, spans, experts.gate_up, activation=f"{experts.gate} gate")
        results = self._matmul_experts(inner, None, spans, experts.down)
        y = torch.empty_like(x)
        self.launch(
            mixture.mix,
            (len(x), cdiv(x.shape[1], mixture.MIX_BLOCK.value)),
            results=results,
            live_rows=live_rows,
            places=places,
            shares=shares,
            y=y,
            width=x.shape[1],
            NUM_CHOSEN=experts.num_chosen,
        )
        return y

    def attend(self, qkv: Tensor, cache: LayerCache, batch: Batch, attention: Attention) -> Tensor:
        gpu_attention.rotate_and_store(self.launch, qkv, cache, batch, attention)
        return gpu_attention.attend(self.launch, qkv, cache, batch, attention, self._shared_bytes)

    def add_in_order(self, parts: Tensor, total: Tensor) -> None:
        grid = (cdiv(len(total), ranks.BLOCK.value),)
        self.launch(ranks.add_in_order, grid, parts=parts, y=total, count=len(total), RANKS=len(parts))

    def logsumexp(self, logits: Tensor) -> Tensor:
        y = logits.new_empty(len(logits))
        self.launch(sample.logsumexp, (len(logits),), logits=logits, y=y, count=logits.shape[1], num_warps=MOST_WARPS)
        return y

    def draw(self, logits: Tensor, settings: Tensor) -> tuple[Tensor, Tensor]:
        ids = logits.new_empty(len(logits), dtype=torch.int64)
        floors = logits.new_empty(len(logits))
        self.launch(
            sample.draw,
            (len(logits),),
            logits=logits,
            settings=settings,
            histograms=ids.new_empty((len(logits), sample.BINS.value)),
            ids=ids,
            floors=floors,
            count=logits.shape[1],
            num_warps=MOST_WARPS,
        )
        return ids, floors

    def launch(self, kernel: KernelInterface, grid: tuple[int, ...], **arguments: object) -> None:
        assert all(argument.is_contiguous() for argument in arguments.values() if isinstance(argument, Tensor))
        if all(grid):
            # Left to choose, the compiler could fuse a multiply and an add in one kernel and not in its twin.
            kernel[grid](enable_fp_fusion=False, **arguments)

    def _matmul(
        self,
        x: Tensor,
        weight: Weight,
        dtype: torch.dtype,
        activation: str = "",
        low_rank: LowRank | None = None,
        cap: float = 0,
    ) -> Tensor:
        num_rows = len(x)
        num_columns = len(weight.data)
        y = x.new_empty((num_rows, weight.outputs), dtype=dtype)
        sizes = {"num_rows": num_rows, "num_columns": num_columns}
        finishing = {
            **(self._narrow(x, low_rank) if low_rank else _NO_ADAPTERS),
            "bias": weight.bias,
            "y": y,
            "num_outputs": weight.outputs,
            "CAP": float(cap),
            "ACTIVATION": activation,
        }

        x = _in_stored_order(x, weight)
        part_inputs = tiles.inputs_per_part(x.shape[1], num_columns)
        # A program that takes one part after another holds two sums, and so has no room for the largest tile.
        tile = tiles.choose_tile(num_rows, num_columns, self._fits_largest_tile and part_inputs is None)
        num_programs = cdiv(num_rows, tile.ROWS) * cdiv(num_columns, tile.COLUMNS)
        summing = {"part_inputs": part_inputs, **self._summing_arguments(x, weight, tile)}
        if part_inputs is None or num_rows > tiles.MOST_ROWS_SIDE_BY_SIDE:
            self.launch(matmul.multiply, (num_programs,), **sizes, **summing, **finishing)
            return y

        num_parts = cdiv(x.shape[1], part_inputs)
        partials = x.new_empty((num_parts, num_rows, num_columns), dtype=torch.float32)
        self.launch(matmul.multiply_part, (num_programs, num_parts), partials=partials, **sizes, **summing)
        self.launch(
            matmul.add_parts,
            (cdiv(num_rows, ADDING_ROWS), cdiv(num_columns, ADDING_COLUMNS)),
            partials=partials,
            num_parts=num_parts,
            **sizes,
            **finishing,
            ROWS=ADDING_ROWS,
            COLUMNS=ADDING_COLUMNS,
        )
        return y

    def _narrow(self, x: Tensor, low_rank: LowRank) -> dict[str, object]:
        """Multiply by the adapters' A, and give the arguments with which a matmul goes on with their B."""
        arguments: dict[str, object] = {
            "narrowed": x.new_empty((len(x), low_rank.max_rank)),
            "pool": low_rank.pool,
            "table": low_rank.table,
            "slots": low_rank.slots,
            "max_rank": low_rank.max_rank,
        }
        side = matmul.NARROW.value
        grid = (cdiv(len(x), side), len(low_rank.table), low_rank.max_rank // side)
        self.launch(
            matmul.narrow, grid, x=x, num_rows=len(x), num_inputs=x.shape[1], DEPTH=2 * self._depth, **arguments
        )
        return arguments

    def _route(self, x: Tensor, experts: Experts, live_rows: Tensor) -> tuple[Tensor, Tensor]:
        """Give each row's experts and their shares, row after row."""
        scores = self.logits(x, experts.router)
        chosen = x.new_empty(len(x) * experts.num_chosen, dtype=torch.int32)
        shares = scores.new_empty(len(chosen))
        self.launch(
            mixture.route,
            (len(x),),
            scores=scores,
            live_rows=live_rows,
            chosen=chosen,
            shares=shares,
            NUM_CHOSEN=experts.num_chosen,
            NORMALIZES=experts.normalizes,
            **_row_shape(experts.router.outputs),
        )
        return chosen, shares

    def _matmul_experts(
        self, x: Tensor, sources: Tensor | None, spans: Tensor, weight: Weight, activation: str = ""
    ) -> Tensor:
        """Give a row for each choice, sorted by expert. `sources` names its row of `x`, unless `x` is sorted too."""
        num_experts, num_columns, _ = weight.data.shape
        num_choices = len(x if sources is None else sources)
        y = x.new_empty((num_choices, weight.outputs))
        tile = tiles.choose_tile(num_choices / num_experts, num_columns, self._fits_largest_tile)
        num_tiles = tiles.most_expert_tiles(num_choices, num_experts, tile.ROWS)
        self.launch(
            mixture.multiply_experts,
            (num_tiles * cdiv(num_columns, tile.COLUMNS),),
            sources=sources,
            spans=spans,
            num_tiles=num_tiles,
            num_columns=num_columns,
            y=y,
            num_outputs=weight.outputs,
            EXPERTS=num_experts,
            PADDED_EXPERTS=next_power_of_2(num_experts),
            ACTIVATION=activation,
            **self._summing_arguments(_in_stored_order(x, weight), weight, tile),
        )
        return y

    def _summing_arguments(self, x: Tensor, weight: Weight, tile: tiles.Tile) -> dict[str, object]:
        """Give what every matmul's loop over the inputs needs."""
        coding = weight.coding
        return {
            "x": x,
            "weight": weight.data,
            "num_inputs": x.shape[1],
            "DEPTH": self._depth,
            "IS_RAGGED": x.shape[1] % self._depth != 0,
            "BITS": coding.bits if coding else 0,
            "BLOCK": coding.block if coding else 0,
            **tile._asdict(),
        }


def _in_stored_order(x: Tensor, weight: Weight) -> Tensor:
    """Reorder the inputs for a quantised weight that keeps them in another order."""
    order = weight.coding.order if weight.coding else None
    return x if order is None else x.index_select(1, order)


def _row_shape(width: int) -> dict[str, int]:
    """Give the constants of a kernel that has one program for each row."""
    padded = next_power_of_2(width)
    return {"WIDTH": width, "PADDED": padded, "num_warps": max(1, min(MOST_WARPS, padded // NUMBERS_PER_WARP))}
