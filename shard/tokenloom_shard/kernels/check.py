"""Runs each fast kernel beside its torch version, on this device. Compilers and drivers differ from those we tested."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from tokenloom_shard.batch import Batch
from tokenloom_shard.kernels.codes import quantize
from tokenloom_shard.kernels.reference import Attention, Experts, Gate, Kernels, LowRank, Weight, padded
from tokenloom_shard.pages import PAGE_SIZE, pages_for

TOLERANCE = {torch.float32: 1e-4, torch.float16: 6e-3, torch.bfloat16: 5e-2}
WIDTH = 192
GPU_INPUTS = 2112  # enough for every tile's pipeline to fill; less serves a CPU, and starts sooner
GPU_VOCABULARY = 10_000
ROW_COUNTS = (1025, 257, 129, 17, 1)  # each takes another tile
CONTEXT = 270  # more than one block of keys


class Mismatch(Exception):
    pass


# A case gives a kernel's results for the same last row, computed in batches of different sizes. The largest is first.
Case = Callable[[Kernels], list[Tensor]]


def check_kernels(fast: Kernels, attentions: list[Attention], extras: Collection[str] = ()) -> bool:
    """Raise `Mismatch` if a kernel is wrong. Otherwise say whether a row's bits were the same in every batch."""
    exact, tolerance, is_invariant = Kernels(torch.float32, fast.device), TOLERANCE[fast.dtype], True
    for name, case in cases(fast, attentions, extras):
        try:
            results = case(fast)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # compilers raise many kinds
            raise Mismatch(f"`{name}` failed: {error}") from error
        expected = case(exact)[0].float()
        for result in results:
            if not torch.allclose(result.float(), expected[-len(result) :], rtol=tolerance, atol=tolerance):
                raise Mismatch(f"`{name}` is off by {(result - expected[-len(result) :]).abs().max():.3g}")
            is_invariant &= torch.equal(result, results[0][-len(result) :])
    return is_invariant


def attend_in_chunks(
    kernels: Kernels, attention: Attention, qkv: Tensor, sizes: int | list[int], both_ways: range = range(0)
) -> list[Tensor]:
    """One sequence, on pages that are out of order and start full of NaN."""
    cache, results = kernels.new_cache(attention, pages_for(len(qkv))).fill_(math.nan), []
    positions = torch.arange(len(qkv), dtype=torch.int32, device=qkv.device)
    pages, horizons = positions[: len(cache)].flip(0), positions.clone()
    horizons[both_ways.start : both_ways.stop] = both_ways.stop - 1
    for span in positions.split(sizes):
        starts = {"counts": [len(span), 1], "query_starts": [0, len(span)], "page_starts": [0, len(pages)]}
        fields = dict.fromkeys(Batch.__dataclass_fields__, span.clone()) | {"heights": span // 3, "widths": span % 7}
        fields |= {name: span.new_tensor(values) for name, values in starts.items()}
        fields |= {"slots": pages[span // PAGE_SIZE] * PAGE_SIZE + span % PAGE_SIZE, "horizons": horizons[span]}
        batch = Batch(**fields | {"pages": pages})  # type: ignore[arg-type]
        results.append(kernels.attend(qkv[span].to(kernels.activation_dtype), cache, batch, attention))
    return results


def low_rank_of(kernels: Kernels, adapters: list[tuple[Tensor, Tensor, bool]], slots: Tensor) -> LowRank:
    pool, table = kernels.pack_low_rank(adapters)
    return LowRank(pool, table.to(slots.device), padded(int(table[:, 2].max())), slots, slots.new_ones(()))


def cases(fast: Kernels, attentions: list[Attention], extras: Collection[str]) -> Iterator[tuple[str, Case]]:
    generator, device = torch.Generator().manual_seed(0), fast.device.torch

    def random(*shape: int, scale: float = 1) -> Tensor:
        return (torch.randn(shape, generator=generator) * scale).to(fast.dtype).to(device, torch.float32)

    inputs, vocabulary = (GPU_INPUTS, GPU_VOCABULARY) if device.type == "cuda" else (WIDTH, WIDTH)
    x, weight, bias = random(ROW_COUNTS[0], inputs), random(WIDTH, inputs, scale=inputs**-0.5), random(WIDTH)
    logits = random(5, vocabulary, scale=3)
    ids = torch.tensor([0, 5, 77, WIDTH + 4, 9999], dtype=torch.int32, device=device)
    filters = [[0, 0, 1, 0, 0], [1, 0, 1, 0, 0.3], [0.7, 9, 1, 0, 0.6], [1, 0, 0.8, 0, 0.9], [2, 50, 0.9, 0.4, 0.5]]
    settings = torch.tensor(filters, dtype=torch.float64, device=device)
    is_encoder = "encoder" in extras
    gate: Gate = "gelu" if "gelu gate" in extras else "silu"

    def products(run: Callable[..., Tensor], k: Kernels, packed: Weight) -> list[Tensor]:
        return [run(x[-rows:].to(k.activation_dtype), packed) for rows in ROW_COUNTS]

    def adapted(k: Kernels, is_gated: bool) -> list[Tensor]:
        packed = k.pack_gated(weight) if is_gated else k.pack(weight)
        adapters = [(weight[:rank], x[:WIDTH, :rank] / rank, is_gated) for rank in (3, 40, 0)]
        whole = low_rank_of(
            k, adapters, (torch.arange(len(x), 0, -1, dtype=torch.int32, device=device) // 3 + 2) % 4 - 1
        )
        run, all_x = partial(k.gated, gate=gate) if is_gated else k.linear, x.to(k.activation_dtype)
        return [run(all_x[-rows:], packed, replace(whole, slots=whole.slots[-rows:].clone())) for rows in ROW_COUNTS]

    def norm(k: Kernels, rows: int) -> Tensor:
        residual, (run, gains) = x[-rows:].clone(), (k.layer_norm, x[:2]) if is_encoder else (k.norm, x[0])
        normed = run(residual, weight[-rows:].to(k.activation_dtype), gains, 1e-5)
        return torch.cat([residual, normed.float()], 1)

    def mixed(k: Kernels) -> list[Tensor]:
        gate_up = k.pack_experts((weight.roll(i, 0) for i in range(5)), 5, True)
        down = k.pack_experts((weight.T[:, i : i + WIDTH // 2] for i in range(5)), 5, False)
        router = k.pack(torch.eye(5, inputs))  # exact in any type, so that rounding changes no choice
        experts = Experts(router, gate_up, down, gate, 2, False)
        return [k.experts(x[-rows:].to(k.activation_dtype), experts) for rows in ROW_COUNTS[1::3]]

    def attend(k: Kernels, attention: Attention, qkv: Tensor) -> list[Tensor]:
        splits = ([CONTEXT],) if is_encoder else ([CONTEXT], [CONTEXT - 7, 7], [CONTEXT - 1, 1])
        both_ways = range(CONTEXT) if is_encoder else range(20, 90)
        return [attend_in_chunks(k, attention, qkv, sizes, both_ways)[-1] for sizes in splits]

    yield "embed", lambda k: [k.embed(ids, k.pack(weight), 5, 1.5)]
    yield "norm", lambda k: [norm(k, 9), norm(k, 1)]
    if "post norm" in extras:
        yield "post norm", lambda k: [k.norm(x[-rows:].to(k.activation_dtype), None, x[0], 1e-5) for rows in (9, 1)]
    yield "linear", lambda k: products(k.linear, k, k.pack(weight))
    cap = 2 if "capped logits" in extras else 0
    yield "logits", lambda k: products(partial(k.logits, cap=cap), k, k.pack(weight, bias))
    if is_encoder:
        yield "gelu", lambda k: products(k.gelu, k, k.pack(weight, bias))
    else:
        yield "gated", lambda k: products(partial(k.gated, gate=gate), k, k.pack_gated(weight))
    if "adapters" in extras:
        yield "linear with adapters", lambda k: adapted(k, False)
        yield "gated with adapters", lambda k: adapted(k, True)
    for bits in (bits for bits in (4, 8) if f"int{bits}" in extras):
        coded = quantize(weight.cpu(), bits)
        yield f"int{bits} linear", lambda k, coded=coded: products(k.linear, k, k.pack(coded))  # type: ignore[misc]
    if "experts" in extras:
        yield "experts", mixed
    for a in attentions:
        qkv = random(CONTEXT, (a.heads + 2 * a.kv_heads) * a.head_dim)
        a = replace(a, scale=a.head_dim**-0.5, bias=None if a.bias is None else random(*a.bias.shape))
        a = replace(a, head_norm=None if a.head_norm is None else 1 + random(2, a.head_dim, scale=0.1))
        yield "attend", partial(attend, attention=a, qkv=qkv)
    yield "logsumexp", lambda k: [k.logsumexp(logits), k.logsumexp(logits[-1:])]
    yield "draw", lambda k: [logits.gather(1, k.draw(logits, settings)[0][:, None])]
