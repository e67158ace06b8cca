"""The operations of a model in plain torch. This is what they mean; faster kernels override them and must agree."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom_proto.pages import PAGE_SIZE
from tokenloom_shard.hardware.device import Device
from tokenloom_shard.kernels.batch import Batch, BatchBuffer
from tokenloom_shard.kernels.codes import Coded, decode
from tokenloom_shard.kernels.kv_cache import LayerCache
from tokenloom_shard.kernels.operands import Attention, Experts, Gate, LowRank, Weight
from tokenloom_shard.kernels.reference_attention import attend

WEIGHT_ONE = 2.0**40  # the likeliest token's weight in a draw; weights are integers, so that their sums are exact
LORA_RANK_MULTIPLE = 8  # keeps the rows of an adapter's B aligned


class Kernels:
    """The interface that models are written against, and its implementation in plain torch.

    An instance decides how weights and the KV cache lie in memory, so it can use only what its own kind has packed.
    Weights and the cache are in `dtype`. The residual stream and logits are float32.
    """

    name = "torch"
    # Whether a row's bits are the same in any batch. Torch picks its order of summing by the shape.
    batch_invariant = False
    overlaps = False  # whether a step runs behind the caller's back, so that the next can be prepared meanwhile
    activation_dtype = torch.float32
    tile_limits: tuple[int, ...] = (16, 128, 256)  # past each of these numbers of rows, a matmul may run other code

    def __init__(self, dtype: torch.dtype, device: Device) -> None:
        self.dtype = dtype
        self.device = device

    # Running a forward pass

    def use_threads(self, count: int) -> None:
        torch.set_num_threads(count)

    def compile(self, forward: Callable[[Batch], Tensor], buffer: BatchBuffer) -> Callable[[], Tensor]:
        """Give a function that runs `forward` on whatever `buffer` then holds. Its result lasts until the next call."""
        return lambda: forward(buffer.trimmed())

    def apply(self, change: Callable[[Tensor], None], x: Tensor) -> None:
        """Within a forward pass, have Python change `x` in place, at every step even if the pass is recorded."""
        change(x)

    # Packing weights, and laying out the KV cache

    def lay_out(self, weight: Tensor) -> Tensor:
        """Reorder a weight of [outputs, inputs] as these kernels want it in memory."""
        return weight

    def compress(self, laid_out: Tensor) -> Tensor:
        """Give the form in which to keep a weight that is not quantised. Nothing is lost."""
        return laid_out.to(self.dtype)

    def interleave(self, both: Tensor) -> Tensor:
        """Reorder the gate's rows, followed by the up projection's, as these kernels want a gated layer's outputs."""
        return both

    def pack(self, weight: Tensor | Coded, bias: Tensor | None = None, is_gated: bool = False) -> Weight:
        """Put a weight of [outputs, inputs] on the device, ready for these kernels.

        A gated weight is the gate's rows, then the up projection's.
        """
        packed = self.pack_experts([weight], 1, is_gated)
        if bias is not None:
            bias = self._pack_bias(self.interleave(bias) if is_gated else bias)
        return replace(packed, data=packed.data[0], bias=bias)

    def pack_experts(self, weights: Iterable[Tensor | Coded], count: int, is_gated: bool) -> Weight:
        """Pack `count` weights of one shape and one coding into one tensor, holding only one of them at a time."""
        for index, weight in enumerate(weights):
            coding = weight.coding if isinstance(weight, Coded) else None
            rows = weight.words if isinstance(weight, Coded) else weight
            laid_out = self.lay_out(self.interleave(rows) if is_gated else rows)
            if not coding:
                laid_out = self.compress(laid_out)
            if index == 0:
                data = self.device.allocate((count, *laid_out.shape), laid_out.dtype)
            data[index] = laid_out
        if coding and coding.order is not None:
            coding = replace(coding, order=coding.order.to(self.device.torch))
        outputs = len(rows) // 2 if is_gated else len(rows)
        inputs = coding.inputs if coding else rows.shape[1]
        return Weight(data, None, outputs, inputs, coding)

    def pack_low_rank(self, factors: list[tuple[Tensor, Tensor, bool]]) -> tuple[Tensor, Tensor]:
        """Give an adapter's data and its row of each `LowRank.table`, from each site's A, B and whether it is gated."""
        parts = []
        ranks = []
        for down, up, is_gated in factors:
            missing = -len(down) % LORA_RANK_MULTIPLE
            down = functional.pad(down, (0, 0, 0, missing))
            up = functional.pad(up, (0, missing))
            rank = len(down)
            if rank:
                down = self.lay_out(down)
                up = self.lay_out(self.interleave(up) if is_gated else up)
            parts += [part.flatten().to(self.device.torch, self.dtype) for part in (down, up)]
            ranks.append(rank)
        starts = torch.tensor([0, *itertools.accumulate(map(len, parts[:-1]))]).view(-1, 2)
        return torch.cat(parts), torch.cat([starts, torch.tensor(ranks)[:, None]], 1)

    def page_shape(self, attention: Attention) -> tuple[int, ...]:
        """Give the shape of a frame: one layer's keys and values for one page of tokens."""
        return (attention.kv_heads, 2, PAGE_SIZE, attention.head_dim)

    def new_cache(self, attention: Attention, num_pages: int) -> Tensor:
        """Allocate so many frames. They may hold anything, and on a CPU take memory only once they are written."""
        return self.device.allocate((num_pages, *self.page_shape(attention)), self.dtype)

    def _pack_bias(self, bias: Tensor) -> Tensor:
        return bias.to(self.device.torch, self.dtype, copy=True)

    # The operations

    def embed(self, ids: Tensor, weight: Weight, first_id: int, scale: float = 1) -> Tensor:
        """Look up each id in a weight whose rows are the ids from `first_id` on. Other ids give zeros."""
        rows = (ids - first_id).clamp(0, weight.outputs - 1)
        values = decode(weight.data[rows], weight.coding) if weight.coding else weight.data[rows].float()
        is_ours = rows == ids - first_id
        return values.where(is_ours[:, None], 0) * scale

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x[rows]

    def norm(self, x: Tensor, update: Tensor | None, weight: Tensor, epsilon: float, scale: float = 1) -> Tensor:
        """Add `update` times `scale` to `x` in place, and return the RMS norm of the sum."""
        if update is not None:
            x += update * scale
        return functional.rms_norm(x, weight.shape, weight, epsilon)

    def layer_norm(self, x: Tensor, update: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """Replace `x` with the layer norm of `x + update`, and return that. `weight` is the gains, then the biases."""
        return x.copy_(functional.layer_norm(x + update, weight.shape[1:], weight[0], weight[1], epsilon))

    def linear(self, x: Tensor, weight: Weight, low_rank: LowRank | None = None) -> Tensor:
        x = x.to(self.dtype)
        data = decode(weight.data, weight.coding).to(self.dtype) if weight.coding else weight.data
        y = functional.linear(x, data, weight.bias).float()
        if low_rank:
            _add_adapters(y, x, low_rank)
        return y

    def logits(self, x: Tensor, weight: Weight, cap: float = 0) -> Tensor:
        """Do what `linear` does, but always give float32, and apply a soft cap unless it is 0."""
        y = self.linear(x, weight)
        return (y / cap).tanh() * cap if cap else y

    def gated(self, x: Tensor, weight: Weight, low_rank: LowRank | None = None, gate: Gate = "silu") -> Tensor:
        gates, up = self.linear(x, weight, low_rank).chunk(2, dim=1)
        activated = functional.silu(gates) if gate == "silu" else functional.gelu(gates, approximate="tanh")
        return activated * up

    def gelu(self, x: Tensor, weight: Weight) -> Tensor:
        return functional.gelu(self.linear(x, weight))

    def experts(self, x: Tensor, experts: Experts, live_rows: Tensor | None = None) -> Tensor:
        """Send each row through the experts that the router scores highest, weighted by the softmax of the scores.

        `live_rows` is an int32 on the device. The rows from there on are padding, whose results nobody reads.
        """
        scores = self.logits(x, experts.router)
        chosen = scores.argsort(dim=1, descending=True, stable=True)[:, : experts.num_chosen]
        shares = scores.softmax(1).gather(1, chosen)
        if experts.normalizes:
            shares = shares / shares.sum(1, keepdim=True)
        y = torch.zeros_like(x)
        for expert in chosen.unique().tolist():
            rows, choices = torch.where(chosen == expert)
            gate_up = replace(experts.gate_up, data=experts.gate_up.data[expert])
            down = replace(experts.down, data=experts.down.data[expert])
            inner = self.gated(x[rows], gate_up, None, experts.gate)
            y[rows] += shares[rows, choices, None] * self.linear(inner, down)
        return y

    def attend(self, qkv: Tensor, cache: LayerCache, batch: Batch, attention: Attention) -> Tensor:
        """Norm and rotate queries and keys, store keys and values, and attend over the cache. May overwrite `qkv`."""
        return attend(qkv, cache, batch, attention)

    def add_in_order(self, parts: Tensor, total: Tensor) -> None:
        """Write the sum of the rows of `parts` to `total`. They are added from first to last, in float32."""
        running = parts[0].to(torch.float32, copy=True)
        for part in parts[1:]:
            running += part
        total.copy_(running)

    def logsumexp(self, logits: Tensor) -> Tensor:
        return logits.logsumexp(1)

    def draw(self, logits: Tensor, settings: Tensor) -> tuple[Tensor, Tensor]:
        """Give each row's token, or -1 if its largest logit is not finite, and the lowest logit that the filters kept.

        `settings` is float64 [rows, 5]: temperature (0: greedy), top_k (0: off), top_p, min_p, and a number in [0, 1).
        """
        peak, tokens = logits.max(1)
        floors = torch.full_like(peak, -math.inf)
        is_finite = peak.isfinite()
        is_sampled = is_finite & (settings[:, 0] > 0)
        for row in is_sampled.nonzero()[:, 0].tolist():
            tokens[row], floors[row] = _draw_row(logits[row], *settings[row].tolist())
        return tokens.where(is_finite, -1), floors


def _add_adapters(y: Tensor, x: Tensor, low_rank: LowRank) -> None:
    for slot, (down_start, up_start, rank) in enumerate(low_rank.table.tolist()):
        if not rank:
            continue
        rows = low_rank.slots == slot
        if rows.any():
            down = low_rank.pool[down_start:up_start].view(rank, -1)
            up = low_rank.pool[up_start : up_start + y.shape[1] * rank].view(-1, rank)
            y[rows] += x[rows] @ down.T @ up.T


def _draw_row(
    logits: Tensor, temperature: float, top_k: float, top_p: float, min_p: float, uniform: float
) -> tuple[int, float]:
    peak = float(logits.max())
    weights = (((logits - peak) / temperature).exp() * WEIGHT_ONE).long()

    floor = -math.inf
    if 0 < top_k < len(logits):
        floor = float(logits.topk(int(top_k)).values[-1])
    if top_p < 1:
        ordered, order = logits.sort(descending=True)
        wanted = math.ceil(top_p * int(weights[logits >= floor].sum()))
        last_kept = torch.searchsorted(weights[order].cumsum(0), wanted)
        floor = max(floor, float(ordered[last_kept]))
    if min_p:
        floor = max(floor, peak + temperature * math.log(min_p))

    running_totals = weights.where(logits >= floor, 0).cumsum(0)
    total = int(running_totals[-1])
    point = min(int(uniform * total), total - 1)
    return int(torch.searchsorted(running_totals, point, right=True)), floor
