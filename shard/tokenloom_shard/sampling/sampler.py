"""From logits to tokens, without waiting for the device."""

import math
from array import array

import numpy as np
import torch
from torch import Tensor

from tokenloom_proto.rules import GREEDY_BELOW
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.guidance.guide import apply_guides
from tokenloom_shard.kernels.reference import WEIGHT_ONE, Kernels
from tokenloom_shard.sampling.logprobs import Later, entropy, score
from tokenloom_shard.sampling.penalties import apply_penalties
from tokenloom_shard.scheduler.sequence import Draw, Sequence


class DrawSettings:
    """What a request says of its draws, read once."""

    def __init__(self, request: pb.Sequence) -> None:
        sampling = request.sampling
        self.is_greedy = sampling.temperature < GREEDY_BELOW
        self.is_typical = 0 < sampling.typical_p < 1 and not self.is_greedy
        self.ask = request.logprobs if request.HasField("logprobs") else None
        self.state = _mix(sampling.seed)
        filters = (sampling.temperature, sampling.top_k, sampling.top_p or 1, sampling.min_p)
        self.filters = array("d", (0, 0, 1, 0) if self.is_greedy else filters)


def sample(kernels: Kernels, logits: Tensor, draws: list[Draw], is_scored: bool = True) -> tuple[Tensor, Later]:
    """Draw a token per row, overwriting `logits`. Gives their ids on the device too."""
    upload, values, asks, typical_rows = kernels.device.upload, array("d"), {}, []
    for row, draw in enumerate(draws):
        own = draw.sequence.draw_settings or _read_settings(draw.sequence)
        values += own.filters
        values.append(0 if own.is_greedy else (_mix(own.state + draw.position) >> 11) / 2**53)
        if own.ask is not None and is_scored:
            asks[row] = own.ask
        if own.is_typical:
            typical_rows.append(row)
    settings = upload(torch.from_numpy(np.ndarray((len(draws), 5), np.float64, values)))
    if asks:
        rows = upload(torch.from_numpy(np.array(list(asks))))
        kept = logits.index_select(0, rows)

    def keep(stage: int, floors: Tensor | None = None) -> None:
        """Rows that are scored at this stage take the logits as they are now."""
        if late := [(place, row) for place, row in enumerate(asks) if asks[row].stage == stage]:
            places, late_rows = upload(torch.tensor(late)).unbind(1)
            current, temperatures = logits[late_rows], settings[late_rows, :1].float()
            if floors is not None:
                current.masked_fill_(current < floors[late_rows, None], -math.inf)
            current -= current.amax(1, keepdim=True)
            kept[places] = current.div_(temperatures + (temperatures == 0))

    apply_guides(kernels.device, logits, [draw.sequence for draw in draws])
    apply_penalties(kernels.device, logits, draws)
    if asks:
        keep(pb.LOGPROB_STAGE_SCALED)
    ids, floors = kernels.draw(logits, settings)
    for row in typical_rows:
        _keep_typical(logits[row], floors[row], draws[row].sequence.request.sampling)
        unfiltered = upload(torch.tensor([[values[5 * row], 0, 1, 0, values[5 * row + 4]]], dtype=torch.float64))
        ids[row : row + 1] = kernels.draw(logits[row : row + 1], unfiltered)[0].where(ids[row] >= 0, -1)
    wait = kernels.device.download([ids])
    scores: Later = list
    if asks:
        keep(pb.LOGPROB_STAGE_SAMPLED, floors)
        scores = score(kernels, kept, ids.index_select(0, rows).clamp_(min=0), list(asks.values()), has_entropy=True)

    def read() -> list[pb.Token | None]:
        tokens = [pb.Token(id=id_) if id_ >= 0 else None for id_ in wait()[0].tolist()]
        for row, token in zip(asks, scores(), strict=True):
            tokens[row] = tokens[row] and token
        return tokens

    return ids, read


def _keep_typical(logits: Tensor, floor: Tensor, sampling: pb.Sampling) -> None:
    """Of what the other filters left, keep the tokens whose surprise is nearest the entropy, up to a mass."""
    logits.masked_fill_(logits < floor, -math.inf)
    logprobs = (logits.double() / sampling.temperature).log_softmax(0)
    distances = (logprobs + entropy(logprobs)).abs()
    bits, order = distances.view(torch.int64).sort()  # none is negative, and a CPU sorts integers five times as fast
    ordered = bits.view(torch.float64)
    totals = (logprobs.exp() * WEIGHT_ONE).long()[order].cumsum(0).double()
    last = (totals < sampling.typical_p * totals[-1]).sum(0, keepdim=True).clamp(max=len(logits) - 1)
    logits.masked_fill_(distances > ordered[last], -math.inf)


def _read_settings(sequence: Sequence) -> DrawSettings:
    settings = sequence.draw_settings = DrawSettings(sequence.request)
    return settings


def _mix(x: int) -> int:
    """SplitMix64's output for the state `x`."""
    x = (x + 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31
