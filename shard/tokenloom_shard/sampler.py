"""From logits to tokens and logprobs. Whatever sums over the vocabulary is a kernel; the rest is exact."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tokenloom_proto.rules import GREEDY_BELOW
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.kernels.reference import Kernels
from tokenloom_shard.penalties import apply_penalties
from tokenloom_shard.sequence import Sequence


@dataclass(frozen=True)
class Scores:
    """Logprobs of one token per row, and of the likeliest ones."""

    ids: Tensor
    logprobs: Tensor
    ranks: Tensor
    top_ids: Tensor  # [rows, top]
    top_logprobs: Tensor

    def tokens(self) -> list[pb.Token]:
        columns = (self.ids, self.logprobs, self.ranks, self.top_ids, self.top_logprobs)
        tokens = []
        for id_, logprob, rank, top_ids, top in zip(*(column.tolist() for column in columns), strict=True):
            count = len(top) - top.count(-math.inf)
            tokens.append(
                pb.Token(id=id_, logprob=logprob, rank=rank, top_ids=top_ids[:count], top_logprobs=top[:count])
            )
        return tokens


def score(kernels: Kernels, logits: Tensor, ids: Tensor, top: int) -> Scores:
    totals, chosen = kernels.logsumexp(logits)[:, None], logits.gather(1, ids[:, None])
    top_ids = _likeliest(logits, top)
    ranks = (logits > chosen).sum(1) + 1
    return Scores(ids, (chosen - totals)[:, 0], ranks, top_ids, logits.gather(1, top_ids) - totals)


def sample(kernels: Kernels, logits: Tensor, sequences: list[Sequence]) -> Callable[[], list[pb.Token | None]]:
    """Draw a token per row, overwriting `logits`. The result is read later; None stands for logits that are broken."""
    requests = [sequence.request for sequence in sequences]
    scored = [row for row, request in enumerate(requests) if request.HasField("logprobs")]
    kept = logits[scored] if scored else logits

    apply_penalties(logits, sequences)
    settings = [_draw_settings(sequence) for sequence in sequences]
    ids, floors = kernels.draw(logits, torch.from_numpy(np.array(settings, dtype=np.float64)))

    for i, row in enumerate(scored):
        if requests[row].logprobs.stage == pb.LOGPROB_STAGE_SAMPLED:
            filtered = logits[row].masked_fill(logits[row] < floors[row], -math.inf)
            kept[i] = (filtered - filtered.max()) / (settings[row][0] or 1)
    tops = [requests[row].logprobs.top for row in scored]
    scores = score(kernels, kept, ids[scored].clamp(min=0), max(tops)) if scored else None

    def read() -> list[pb.Token | None]:
        tokens = [pb.Token(id=id_) if id_ >= 0 else None for id_ in ids.tolist()]
        for row, top, token in zip(scored, tops, scores.tokens() if scores else [], strict=True):
            del token.top_ids[top:], token.top_logprobs[top:]
            tokens[row] = tokens[row] and token
        return tokens

    return read


def _draw_settings(sequence: Sequence) -> tuple[float, ...]:
    sampling = sequence.request.sampling
    if sampling.temperature < GREEDY_BELOW:
        return (0, 0, 1, 0, 0)
    uniform = (_mix(_mix(sampling.seed) + len(sequence.tokens)) >> 11) / 2**53
    return (sampling.temperature, sampling.top_k, sampling.top_p or 1, sampling.min_p, uniform)


def _mix(x: int) -> int:
    """SplitMix64's output for the state `x`."""
    x = (x + 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def _likeliest(logits: Tensor, top: int) -> Tensor:
    """Ties go to the lower id. Left to `topk`, their order would depend on the largest `top` in the batch."""
    if not top:
        return logits.new_empty((len(logits), 0), dtype=torch.int64)
    bits = logits.view(torch.int32)
    keys = (bits ^ (bits >> 31 & 0x7FFFFFFF)).long()  # integers that sort as the floats do
    keys <<= 32
    keys -= torch.arange(logits.shape[1], device=logits.device)
    return keys.topk(top).indices
