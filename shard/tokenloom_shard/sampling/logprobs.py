"""Logprobs, without waiting for the device.

Whatever sums over the vocabulary is a kernel, or sees one row at a time. The rest is exact, so the same in any batch.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.kernels.reference import Kernels

BLOCK = 128  # logits

Later = Callable[[], list[pb.Token | None]]  # waits for the device; None stands for a row whose logits are broken


def score(kernels: Kernels, logits: Tensor, ids: Tensor, asks: list[pb.Logprobs], has_entropy: bool = False) -> Later:
    """The logprob of one token per row, and whatever else that row's entry in `asks` wants."""
    totals, chosen = kernels.logsumexp(logits)[:, None], logits.gather(1, ids[:, None])
    top_ids, ranks = _likeliest(logits, max(ask.top for ask in asks)), (logits > chosen).sum(1) + 1
    others = top_ids
    if width := max(len(ask.token_ids) for ask in asks):
        listed = torch.tensor([[*ask.token_ids, *[0] * (width - len(ask.token_ids))] for ask in asks])
        others = torch.cat([top_ids, kernels.device.upload(listed)], 1)
    entropies = logits.new_zeros(len(logits))
    for row in (row for row, ask in enumerate(asks) if has_entropy and ask.entropy):
        entropies[row] = entropy(logits[row].double().log_softmax(0))
    columns = [ids, (chosen - totals)[:, 0], ranks, entropies, top_ids, logits.gather(1, others) - totals]
    wait = kernels.device.download(columns)
    return lambda: list(map(_token, asks, *(column.tolist() for column in wait())))


def entropy(logprobs: Tensor) -> Tensor:
    return -(logprobs.exp() * logprobs).nansum()


def _token(ask: pb.Logprobs, *row: Any) -> pb.Token | None:
    id_, logprob, rank, row_entropy, top_ids, others = row
    count = ask.top - others[: ask.top].count(-math.inf)
    token = pb.Token(id=id_, logprob=logprob, rank=rank, entropy=row_entropy)
    token.top_ids.extend(top_ids[:count])
    token.top_logprobs.extend(others[:count])
    token.token_logprobs.extend(others[len(top_ids) :][: len(ask.token_ids)])
    return None if math.isnan(logprob) else token


def _likeliest(logits: Tensor, top: int) -> Tensor:
    """They lie within as many blocks, those with the highest peaks, so the others need no sorting."""
    if not top:
        return logits.new_empty((len(logits), 0), dtype=torch.int64)
    if logits.shape[1] < max(32, 2 * top) * BLOCK:
        return _highest(logits, top)
    blocks = functional.pad(logits, (0, -logits.shape[1] % BLOCK), value=-math.inf).unflatten(1, (-1, BLOCK))
    best = _highest(blocks.amax(2), top).sort().values
    places = _highest(blocks.gather(1, best[:, :, None].expand(-1, -1, BLOCK)).flatten(1), top)
    return best.gather(1, places // BLOCK) * BLOCK + places % BLOCK


def _highest(logits: Tensor, top: int) -> Tensor:
    """Ties go to the lower id. Left to `topk`, their order would depend on the largest `top` in the batch."""
    bits = (logits + 0).view(torch.int32)  # no negative zeros
    keys = (bits ^ (bits >> 31 & 0x7FFFFFFF)).long()  # integers that sort as the floats do
    keys <<= 32
    keys -= torch.arange(logits.shape[1], device=logits.device)
    return keys.topk(top).indices
