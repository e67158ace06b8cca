"""From logits to tokens and logprobs, without waiting for the device.

Whatever sums over the vocabulary is a kernel. The rest is exact, and so the same in any batch.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from tokenloom_proto.rules import GREEDY_BELOW
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.kernels.reference import Kernels
from tokenloom_shard.penalties import apply_penalties
from tokenloom_shard.sequence import Sequence

Later = Callable[[], list[pb.Token | None]]  # waits for the device; None stands for a row whose logits are broken


def score(kernels: Kernels, logits: Tensor, ids: Tensor, tops: list[int]) -> Later:
    """The logprob of one token per row, and of as many of the likeliest as `tops` says."""
    totals, chosen = kernels.logsumexp(logits)[:, None], logits.gather(1, ids[:, None])
    top_ids, ranks = _likeliest(logits, max(tops)), (logits > chosen).sum(1) + 1
    wait = kernels.device.download([ids, (chosen - totals)[:, 0], ranks, top_ids, logits.gather(1, top_ids) - totals])

    def token(top: int, id_: int, logprob: float, rank: int, ids: list[int], logprobs: list[float]) -> pb.Token | None:
        count = min(top, len(logprobs) - logprobs.count(-math.inf))
        scored = pb.Token(id=id_, logprob=logprob, rank=rank, top_ids=ids[:count], top_logprobs=logprobs[:count])
        return None if math.isnan(logprob) else scored

    return lambda: list(map(token, tops, *(column.tolist() for column in wait())))


def sample(kernels: Kernels, logits: Tensor, sequences: list[Sequence]) -> tuple[Tensor, Later]:
    """Draw a token per row, overwriting `logits`. Gives their ids on the device too."""
    upload, options = kernels.device.upload, [sequence.request.logprobs for sequence in sequences]
    scored = [row for row, sequence in enumerate(sequences) if sequence.request.HasField("logprobs")]
    if scored:
        rows = upload(torch.tensor(scored))
        kept = logits[rows]

    apply_penalties(kernels.device, logits, sequences)
    settings = upload(torch.from_numpy(np.array(list(map(_draw_settings, sequences)), dtype=np.float64)))
    ids, floors = kernels.draw(logits, settings)
    wait = kernels.device.download([ids])

    if late := [(i, row) for i, row in enumerate(scored) if options[row].stage == pb.LOGPROB_STAGE_SAMPLED]:
        places, late_rows = upload(torch.tensor(late)).unbind(1)
        filtered, temperatures = logits[late_rows], settings[late_rows, :1].float()
        filtered.masked_fill_(filtered < floors[late_rows, None], -math.inf)
        filtered -= filtered.amax(1, keepdim=True)
        kept[places] = filtered.div_(temperatures + (temperatures == 0))
    scores = score(kernels, kept, ids[rows].clamp(min=0), [options[row].top for row in scored]) if scored else list

    def read() -> list[pb.Token | None]:
        tokens = [pb.Token(id=id_) if id_ >= 0 else None for id_ in wait()[0].tolist()]
        for row, token in zip(scored, scores(), strict=True):
            tokens[row] = tokens[row] and token
        return tokens

    return ids, read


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
