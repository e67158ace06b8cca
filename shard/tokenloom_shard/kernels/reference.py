"""The operations of a model in plain torch. This is what they mean; faster kernels override them and must agree."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom_shard.hardware.device import Device
from tokenloom_shard.kernels.batch import Batch, BatchBuffer
from tokenloom_shard.kernels.codes import Coded, Coding, decode
from tokenloom_shard.kernels.kv_cache import LayerCache
from tokenloom_shard.scheduler.pages import PAGE_SIZE, pages_for

MAX_SCORES = 2**24  # that attention holds at once
WEIGHT_ONE = 2.0**40  # the likeliest token's weight in a draw; weights are integers, so that their sums are exact
RANK_MULTIPLE = 8  # keeps rows aligned

Features = tuple[int, *tuple[range, ...]]  # how many there are, and which of them are this rank's
Gate = Literal["silu", "gelu"]  # the GELU of gates is the approximation by tanh


@dataclass(frozen=True)
class Weight:
    """A linear layer, laid out as the kernels that packed it want."""

    data: Tensor
    bias: Tensor | None
    outputs: int  # of a gated layer: after the gate
    inputs: int
    coding: Coding | None = None  # if `data` is quantised


@dataclass(frozen=True)
class Experts:
    """Gated MLPs, of which each row takes a few. The data of `gate_up` and `down` has one more dimension, for them."""

    router: Weight
    gate_up: Weight
    down: Weight
    gate: Gate
    num_chosen: int
    normalizes: bool  # whether the chosen ones' weights add up to 1


@dataclass(frozen=True)
class Site:
    """Linear layers that run as one product."""

    modules: dict[str, Features]  # their outputs, by name
    inputs: tuple[int, range]
    is_gated: bool = False


@dataclass(frozen=True)
class LowRank:
    """What adapters add to one product, before its activation: x * A.T * B.T, by each row's own A and B."""

    pool: Tensor  # flat; every slot's A and B, packed as weights are
    table: Tensor  # int64 [slots, 3]: where A starts in the pool, where B does, and their rank, which may be 0
    max_rank: int
    slots: Tensor  # int32 [rows]; -1: no adapter
    count: Tensor  # int32; 0 if no row of the step has one


def padded(size: int) -> int:
    """At least as much as any kernels pad a weight's side to."""
    return size + -size % 32


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int  # keys up to its own that a query sees, that one included; 0: all
    rotary: Tensor  # [places, rotated dimensions] in float32: the cosines, then the sines. With no columns: none
    bias: Tensor | None = None  # [heads, 2 * places] in float32: added to scores, by key - query + places
    cap: float = 0  # scores become cap * tanh(scores / cap); 0: off
    head_norm: Tensor | None = None  # [2, head_dim] in float32: the gains of an RMS norm of each query, and of each key
    epsilon: float = 0  # of that norm
    axes: Tensor | None = None  # int32 [rotated dimensions / 2]: which of the batch's three ids turns each pair


class Kernels:
    """Weights and the cache are in `dtype`. The residual stream and logits are float32."""

    name = "torch"
    batch_invariant = False  # torch picks its summing order by the shape
    overlaps = False  # whether a step runs behind the caller's back, so that the next can be prepared meanwhile
    activation_dtype = torch.float32
    tile_limits: tuple[int, ...] = (16, 128, 256)  # past each of these numbers of rows, a matmul may run other code

    def __init__(self, dtype: torch.dtype, device: Device) -> None:
        self.dtype = dtype
        self.device = device

    def use_threads(self, count: int) -> None:
        torch.set_num_threads(count)

    def compile(self, forward: Callable[[Batch], Tensor], buffer: BatchBuffer) -> Callable[[], Tensor]:
        """A function that runs `forward` on whatever `buffer` then holds. Its result lasts until the next call."""
        return lambda: forward(buffer.trimmed())

    def apply(self, change: Callable[[Tensor], None], x: Tensor) -> None:
        """Within a forward pass, have Python change `x` in place."""
        change(x)

    def lay_out(self, weight: Tensor) -> Tensor:
        """From [outputs, inputs] to the order in memory that these kernels want."""
        return weight

    def compress(self, laid_out: Tensor) -> Tensor:
        """The form in which to keep a weight that is not quantised. Nothing is lost."""
        return laid_out.to(self.dtype)

    def interleave(self, both: Tensor) -> Tensor:
        """From the gate's rows and then the up projection's, to the order of outputs that these kernels want."""
        return both

    def pack(self, weight: Tensor | Coded, bias: Tensor | None = None, is_gated: bool = False) -> Weight:
        """`weight` is [outputs, inputs]."""
        packed = self.pack_experts([weight], 1, is_gated)
        bias = None if bias is None else self._pack_bias(self.interleave(bias) if is_gated else bias)
        return replace(packed, data=packed.data[0], bias=bias)

    def pack_gated(self, weight: Tensor | Coded, bias: Tensor | None = None) -> Weight:
        """`weight` is the gate's rows, then the up projection's."""
        return self.pack(weight, bias, is_gated=True)

    def pack_experts(self, weights: Iterable[Tensor | Coded], count: int, is_gated: bool) -> Weight:
        """All have one shape and one coding."""
        for index, weight in enumerate(weights):
            rows, coding = (weight.words, weight.coding) if isinstance(weight, Coded) else (weight, None)
            laid_out = self.lay_out(self.interleave(rows) if is_gated else rows)
            laid_out = laid_out if coding else self.compress(laid_out)
            if not index:
                data = self.device.allocate((count, *laid_out.shape), laid_out.dtype)
            data[index] = laid_out
        if coding and coding.order is not None:
            coding = replace(coding, order=coding.order.to(self.device.torch))
        return Weight(data, None, len(rows) // (1 + is_gated), coding.inputs if coding else rows.shape[1], coding)

    def pack_low_rank(self, factors: list[tuple[Tensor, Tensor, bool]]) -> tuple[Tensor, Tensor]:
        """An adapter's data and its row of each `LowRank.table`, from each site's A, B and whether it is gated."""
        parts, ranks = [], [len(down) + -len(down) % RANK_MULTIPLE for down, _, _ in factors]
        for (down, up, is_gated), rank in zip(factors, ranks, strict=True):
            down, up = functional.pad(down, (0, 0, 0, rank - len(down))), functional.pad(up, (0, rank - len(down)))
            pair = map(self.lay_out, [down, self.interleave(up) if is_gated else up]) if rank else [down, up]
            parts += [part.flatten().to(self.device.torch, self.dtype) for part in pair]
        starts = torch.tensor([0, *itertools.accumulate(map(len, parts[:-1]))]).view(-1, 2)
        return torch.cat(parts), torch.cat([starts, torch.tensor(ranks)[:, None]], 1)

    def page_shape(self, attention: Attention) -> tuple[int, ...]:
        return (attention.kv_heads, 2, PAGE_SIZE, attention.head_dim)

    def new_cache(self, attention: Attention, num_pages: int) -> Tensor:
        """One layer's pages. They may hold anything, and take memory only once they are written."""
        return self.device.allocate((num_pages, *self.page_shape(attention)), self.dtype)

    def embed(self, ids: Tensor, weight: Weight, first_id: int, scale: float = 1) -> Tensor:
        """The weight's rows are the ids from `first_id` on. Other ids give zeros."""
        rows = (ids - first_id).clamp(0, weight.outputs - 1)
        values = decode(weight.data[rows], weight.coding) if weight.coding else weight.data[rows].float()
        return values.where((rows == ids - first_id)[:, None], 0) * scale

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
        x, data = x.to(self.dtype), decode(weight.data, weight.coding).to(self.dtype) if weight.coding else weight.data
        y = functional.linear(x, data, weight.bias).float()
        for slot, (first, second, rank) in enumerate(low_rank.table.tolist() if low_rank else []):
            if low_rank and rank and (rows := low_rank.slots == slot).any():
                down = low_rank.pool[first:second].view(rank, -1)
                y[rows] += x[rows] @ down.T @ low_rank.pool[second:][: y.shape[1] * rank].view(-1, rank).T
        return y

    def logits(self, x: Tensor, weight: Weight, cap: float = 0) -> Tensor:
        """`linear`, but always giving float32, and perhaps with a soft cap."""
        return _capped(self.linear(x, weight), cap)

    def gated(self, x: Tensor, weight: Weight, low_rank: LowRank | None = None, gate: Gate = "silu") -> Tensor:
        gates, up = self.linear(x, weight, low_rank).chunk(2, dim=1)
        return (functional.silu(gates) if gate == "silu" else functional.gelu(gates, approximate="tanh")) * up

    def experts(self, x: Tensor, experts: Experts, live_rows: Tensor | None = None) -> Tensor:
        """Each row goes through the experts that the router scores highest, weighted by the softmax of the scores.

        `live_rows` is an int32 on the device. The rows from there on are padding, whose results nobody reads.
        """
        scores = self.logits(x, experts.router)
        chosen = scores.argsort(dim=1, descending=True, stable=True)[:, : experts.num_chosen]
        shares = scores.softmax(1).gather(1, chosen)
        shares, y = shares / shares.sum(1, True) if experts.normalizes else shares, torch.zeros_like(x)
        for index in chosen.unique().tolist():
            rows, turns = torch.where(chosen == index)
            gate_up, down = (replace(w, data=w.data[index]) for w in (experts.gate_up, experts.down))
            y[rows] += shares[rows, turns, None] * self.linear(self.gated(x[rows], gate_up, None, experts.gate), down)
        return y

    def gelu(self, x: Tensor, weight: Weight) -> Tensor:
        return functional.gelu(self.linear(x, weight))

    def attend(self, qkv: Tensor, cache: LayerCache, batch: Batch, attention: Attention) -> Tensor:
        """Norm and rotate queries and keys, store keys and values, and attend over the cache. May overwrite `qkv`."""
        a, heads = attention, qkv.unflatten(1, (-1, attention.head_dim))
        queries, keys, values = heads.split([a.heads, a.kv_heads, a.kv_heads], dim=1)
        if a.head_norm is not None:
            queries = functional.rms_norm(queries, [a.head_dim], a.head_norm[0], a.epsilon)
            keys = functional.rms_norm(keys, [a.head_dim], a.head_norm[1], a.epsilon)
        if a.rotary.numel():
            rotary = a.rotary[batch.position_ids]
            if a.axes is not None:
                places = torch.stack([batch.position_ids, batch.height_ids, batch.width_ids], 1)
                rotary = a.rotary.gather(0, places[:, a.axes.repeat(2)].long())
            queries, keys = _rotate(queries, rotary[:, None]), _rotate(keys, rotary[:, None])
        frames = _frames_of(cache, batch, batch.sequence_indices, batch.positions // PAGE_SIZE)
        cache.frames[frames, :, :, batch.positions % PAGE_SIZE] = torch.stack([keys, values], 2).to(cache.frames.dtype)

        attended = torch.empty_like(queries)
        for sequence, (start, end) in enumerate(itertools.pairwise(batch.query_starts.tolist())):
            length = int(batch.positions[end - 1]) + 1
            first_page = max(0, int(batch.positions[start]) + 1 - a.window) // PAGE_SIZE if a.window else 0
            held = torch.arange(first_page, pages_for(length), device=qkv.device)
            pages = cache.frames[_frames_of(cache, batch, sequence, held)]
            if first_page:  # zeros stand in for the pages behind the window
                pages = torch.cat([pages.new_zeros(first_page, *pages.shape[1:]), pages])
            keys, values = pages.permute(2, 1, 0, 3, 4).flatten(2, 3)[:, :, None, :length].float()
            size, all_keys = max(1, MAX_SCORES // (length * a.heads)), torch.arange(length, device=qkv.device)
            for rows in (slice(first, min(first + size, end)) for first in range(start, end, size)):
                distance = batch.positions[rows, None] - all_keys
                scores = queries[rows].transpose(0, 1).unflatten(0, (a.kv_heads, -1)) @ keys.mT * a.scale
                scores = _capped(scores, a.cap)
                if a.bias is not None:
                    scores += a.bias[:, len(a.rotary) - distance].view_as(scores)
                visible = (all_keys <= batch.last_visible[rows, None]) & (distance < (a.window or length))
                attended[rows] = (scores.where(visible, -math.inf).softmax(3) @ values).flatten(0, 1).transpose(0, 1)
        return attended.flatten(1)

    def add_in_order(self, parts: Tensor, total: Tensor) -> None:
        """Write the sum of the rows of `parts` to `total`. They are added from first to last, in float32."""
        running = parts[0].to(torch.float32, copy=True)
        for part in parts[1:]:
            running += part
        total.copy_(running)

    def logsumexp(self, logits: Tensor) -> Tensor:
        return logits.logsumexp(1)

    def draw(self, logits: Tensor, settings: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's token, or -1 if its largest logit is not finite, and the lowest logit that the filters kept.

        `settings` is float64 [rows, 5]: temperature (0: greedy), top_k (0: off), top_p, min_p, and a number in [0, 1).
        """
        peak, tokens = logits.max(1)
        floors = torch.full_like(peak, -math.inf)
        finite = peak.isfinite()
        for row in (finite & (settings[:, 0] > 0)).nonzero()[:, 0].tolist():
            tokens[row], floors[row] = _draw_row(logits[row], *settings[row].tolist())
        return tokens.where(finite, -1), floors

    def _pack_bias(self, bias: Tensor) -> Tensor:
        return bias.to(self.device.torch, self.dtype, copy=True)


def _frames_of(cache: LayerCache, batch: Batch, sequences: Tensor | int, pages: Tensor) -> Tensor:
    starts = batch.table_starts[cache.group, sequences]
    return batch.page_tables[starts + pages * cache.frames_per_page + cache.frame_offset]


def _capped(x: Tensor, cap: float) -> Tensor:
    return (x / cap).tanh() * cap if cap else x


def _rotate(heads: Tensor, rotary: Tensor) -> Tensor:
    cos, sin = rotary.chunk(2, dim=-1)
    low, high, rest = heads.tensor_split([cos.shape[-1], rotary.shape[-1]], dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)


def _draw_row(
    logits: Tensor, temperature: float, top_k: float, top_p: float, min_p: float, uniform: float
) -> tuple[int, float]:
    peak, floor = float(logits.max()), -math.inf
    weights = (((logits - peak) / temperature).exp() * WEIGHT_ONE).long()
    if 0 < top_k < len(logits):
        floor = float(logits.topk(int(top_k)).values[-1])
    if top_p < 1:
        ordered, order = logits.sort(descending=True)
        wanted = math.ceil(top_p * int(weights[logits >= floor].sum()))
        floor = max(floor, float(ordered[torch.searchsorted(weights[order].cumsum(0), wanted)]))
    if min_p:
        floor = max(floor, peak + temperature * math.log(min_p))
    totals = (weights * (logits >= floor)).cumsum(0)
    point = min(int(uniform * int(totals[-1])), int(totals[-1]) - 1)
    return int(torch.searchsorted(totals, point, right=True)), floor
