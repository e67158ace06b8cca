"""The operations of a model in plain torch. This is what they mean; faster kernels override them and must agree."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom_shard.batch import Batch, BatchBuffer
from tokenloom_shard.device import Device
from tokenloom_shard.pages import PAGE_SIZE, pages_for

MAX_SCORES = 2**24  # that attention holds at once
WEIGHT_ONE = 2.0**40  # the likeliest token's weight in a draw; weights are integers, so that their sums are exact
RANK_MULTIPLE = 8  # keeps rows aligned

Features = tuple[int, range]  # how many there are, and which of them are this rank's


@dataclass(frozen=True)
class Weight:
    """A linear layer, laid out as the kernels that packed it want."""

    data: Tensor
    bias: Tensor | None
    outputs: int  # of a gated layer: after the gate
    inputs: int


@dataclass(frozen=True)
class Site:
    """Linear layers that run as one product."""

    modules: dict[str, Features]  # their outputs, by name
    inputs: Features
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
    window: int  # keys that a query sees, its own included; 0: all
    rotary: Tensor  # [positions, head_dim] in float32: the cosines, then the sines. With no columns: none
    is_causal: bool = True  # if not, a sequence must come whole
    bias: Tensor | None = None  # [heads, 2 * positions] in float32: added to scores, by key - query + positions


class Kernels:
    """Weights and the cache are in `dtype`. The residual stream and logits are float32."""

    name = "torch"
    batch_invariant = False  # torch picks its summing order by the shape
    overlaps = False  # whether a step runs behind the caller's back, so that the next can be prepared meanwhile
    activation_dtype = torch.float32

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

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Weight:
        """`weight` is [outputs, inputs]."""
        data = self.device.allocate(weight.shape, self.dtype).copy_(weight)
        return Weight(data, None if bias is None else bias.to(data, copy=True), *weight.shape)

    def pack_gated(self, weight: Tensor, bias: Tensor | None = None) -> Weight:
        """`weight` is the gate's rows, then the up projection's."""
        packed = self.pack(weight, bias)
        return Weight(packed.data, packed.bias, packed.outputs // 2, packed.inputs)

    def pack_low_rank(self, factors: list[tuple[Tensor, Tensor, bool]]) -> tuple[Tensor, Tensor]:
        """An adapter's data and its row of each `LowRank.table`, from each site's A, B and whether it is gated."""
        parts, ranks = [], [len(down) + -len(down) % RANK_MULTIPLE for down, _, _ in factors]
        for (down, up, is_gated), rank in zip(factors, ranks, strict=True):
            down, up = functional.pad(down, (0, 0, 0, rank - len(down))), functional.pad(up, (0, rank - len(down)))
            pair = [self.pack(down).data, (self.pack_gated if is_gated else self.pack)(up).data] if rank else [down, up]
            parts += [part.flatten().to(self.device.torch, self.dtype) for part in pair]
        starts = torch.tensor([0, *itertools.accumulate(map(len, parts[:-1]))]).view(-1, 2)
        return torch.cat(parts), torch.cat([starts, torch.tensor(ranks)[:, None]], 1)

    def page_shape(self, attention: Attention) -> tuple[int, ...]:
        return (attention.kv_heads, 2, PAGE_SIZE, attention.head_dim)

    def new_cache(self, attention: Attention, num_pages: int) -> Tensor:
        """One layer's pages. They may hold anything, and take memory only once they are written."""
        return self.device.allocate((num_pages, *self.page_shape(attention)), self.dtype)

    def embed(self, ids: Tensor, weight: Weight, first_id: int) -> Tensor:
        """The weight's rows are the ids from `first_id` on. Other ids give zeros."""
        rows = (ids - first_id).clamp(0, weight.outputs - 1)
        return weight.data[rows].float().where((rows == ids - first_id)[:, None], 0)

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x[rows]

    def norm(self, x: Tensor, update: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """Add `update` to `x` in place, and return the RMS norm of the sum."""
        x += update
        return functional.rms_norm(x, weight.shape, weight, epsilon)

    def layer_norm(self, x: Tensor, update: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """Replace `x` with the layer norm of `x + update`, and return that. `weight` is the gains, then the biases."""
        return x.copy_(functional.layer_norm(x + update, weight.shape[1:], weight[0], weight[1], epsilon))

    def linear(self, x: Tensor, weight: Weight, low_rank: LowRank | None = None) -> Tensor:
        x = x.to(self.dtype)
        y = functional.linear(x, weight.data, weight.bias).float()
        for slot, (first, second, rank) in enumerate(low_rank.table.tolist() if low_rank else []):
            if low_rank and rank and (rows := low_rank.slots == slot).any():
                down = low_rank.pool[first:second].view(rank, -1)
                y[rows] += x[rows] @ down.T @ low_rank.pool[second:][: y.shape[1] * rank].view(-1, rank).T
        return y

    def logits(self, x: Tensor, weight: Weight) -> Tensor:
        """`linear`, but always giving float32."""
        return self.linear(x, weight)

    def gated(self, x: Tensor, weight: Weight, low_rank: LowRank | None = None) -> Tensor:
        gate, up = self.linear(x, weight, low_rank).chunk(2, dim=1)
        return functional.silu(gate) * up

    def gelu(self, x: Tensor, weight: Weight) -> Tensor:
        return functional.gelu(self.linear(x, weight))

    def attend(self, qkv: Tensor, cache: Tensor, batch: Batch, attention: Attention) -> Tensor:
        """Rotate queries and keys, store keys and values, and attend over the cache. May overwrite `qkv`."""
        heads = qkv.unflatten(1, (-1, attention.head_dim))
        queries, keys, values = heads.split([attention.heads, attention.kv_heads, attention.kv_heads], dim=1)
        if attention.rotary.numel():
            rotary = attention.rotary[batch.positions, None]
            queries, keys = _rotate(queries, rotary), _rotate(keys, rotary)
        cache[batch.slots // PAGE_SIZE, :, :, batch.slots % PAGE_SIZE] = torch.stack([keys, values], 2).to(cache.dtype)

        attended = torch.empty_like(queries)
        spans = itertools.pairwise(batch.query_starts.tolist())
        for (start, end), first_page in zip(spans, batch.page_starts.tolist(), strict=False):
            length = int(batch.positions[end - 1]) + 1
            pages = cache[batch.pages[first_page : first_page + pages_for(length)]]
            keys, values = pages.permute(2, 1, 0, 3, 4).flatten(2, 3)[:, None, :, :length].float()
            size = max(1, MAX_SCORES // (length * attention.heads))
            for rows in (slice(first, min(first + size, end)) for first in range(start, end, size)):
                distance = batch.positions[rows, None] - torch.arange(length, device=qkv.device)
                visible = ((distance >= 0) | (not attention.is_causal)) & (distance < (attention.window or length))
                if attention.bias is not None:
                    visible = attention.bias[:, len(attention.rotary) - distance].where(visible, -math.inf)
                attended[rows] = functional.scaled_dot_product_attention(
                    queries[None, rows].transpose(1, 2), keys, values, visible, scale=attention.scale, enable_gqa=True
                )[0].transpose(0, 1)
        return attended.flatten(1)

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


def _rotate(heads: Tensor, rotary: Tensor) -> Tensor:
    (low, high), (cos, sin) = heads.chunk(2, dim=-1), rotary.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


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
