"""Logprobs of chosen tokens, and of their likeliest rivals.

Whatever sums over the vocabulary is a kernel, or sees one row at a time. The rest is exact, so the same in any batch.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.kernels.reference import Kernels

BLOCK = 128  # logits
FEWEST_BLOCKS = 32  # a vocabulary with fewer is searched whole

# Waits for the device, and gives a token for each row. None stands for a row whose logits are broken.
PendingTokens = Callable[[], list[pb.Token | None]]


class _Row(NamedTuple):
    id: int
    logprob: float
    rank: int
    entropy: float
    top_ids: list[int]  # as many as the row that asks for most
    other_logprobs: list[float]  # of `top_ids`, and then of the tokens that the row lists


def score(
    kernels: Kernels, logits: Tensor, ids: Tensor, asked: list[pb.Logprobs], has_entropy: bool = False
) -> PendingTokens:
    """Compute the logprob of one token in each row, and whatever else that row's entry in `asked` wants."""
    totals = kernels.logsumexp(logits)[:, None]
    chosen = logits.gather(1, ids[:, None])
    top_ids = _likeliest(logits, max(ask.top for ask in asked))
    ranks = (logits > chosen).sum(1) + 1

    other_ids = top_ids
    if most_listed := max(len(ask.token_ids) for ask in asked):
        listed = torch.tensor([[*ask.token_ids, *[0] * (most_listed - len(ask.token_ids))] for ask in asked])
        other_ids = torch.cat([top_ids, kernels.device.upload(listed)], 1)

    entropies = logits.new_zeros(len(logits))
    for row, ask in enumerate(asked):
        if has_entropy and ask.entropy:
            entropies[row] = entropy(logits[row].double().log_softmax(0))

    columns = [ids, (chosen - totals)[:, 0], ranks, entropies, top_ids, logits.gather(1, other_ids) - totals]
    wait_for_columns = kernels.device.download(columns)

    def wait() -> list[pb.Token | None]:
        rows = map(_Row, *(column.tolist() for column in wait_for_columns()))
        return list(map(_to_token, rows, asked))

    return wait


def entropy(logprobs: Tensor) -> Tensor:
    return -(logprobs.exp() * logprobs).nansum()


def _to_token(row: _Row, ask: pb.Logprobs) -> pb.Token | None:
    if math.isnan(row.logprob):
        return None
    num_banned = row.other_logprobs[: ask.top].count(-math.inf)
    num_top = ask.top - num_banned
    first_listed = len(row.top_ids)
    token = pb.Token(id=row.id, logprob=row.logprob, rank=row.rank, entropy=row.entropy)
    token.top_ids.extend(row.top_ids[:num_top])
    token.top_logprobs.extend(row.other_logprobs[:num_top])
    token.token_logprobs.extend(row.other_logprobs[first_listed : first_listed + len(ask.token_ids)])
    return token


def _likeliest(logits: Tensor, count: int) -> Tensor:
    """Give the ids of each row's `count` highest logits.

    They lie within as many blocks, those with the highest peaks, so the other blocks need no sorting.
    """
    if not count:
        return logits.new_empty((len(logits), 0), dtype=torch.int64)
    if logits.shape[1] < max(FEWEST_BLOCKS, 2 * count) * BLOCK:
        return _highest(logits, count)
    blocks = functional.pad(logits, (0, -logits.shape[1] % BLOCK), value=-math.inf).unflatten(1, (-1, BLOCK))
    best_blocks = _highest(blocks.amax(2), count).sort().values
    candidates = blocks.gather(1, best_blocks[:, :, None].expand(-1, -1, BLOCK)).flatten(1)
    indices = _highest(candidates, count)
    return best_blocks.gather(1, indices // BLOCK) * BLOCK + indices % BLOCK


def _highest(logits: Tensor, count: int) -> Tensor:
    """Give the indices that `topk` would, but with ties going to the lower one.

    Left to `topk`, the order of ties would depend on the largest `count` in the batch.
    """
    bits = (logits + 0).view(torch.int32)  # no negative zeros
    keys = (bits ^ (bits >> 31 & 0x7FFFFFFF)).long()  # integers that sort as the floats do
    keys <<= 32
    keys -= torch.arange(logits.shape[1], device=logits.device)
    return keys.topk(count).indices
