"""Changes to single logits: bias, the watermark, penalties and bans. All are read off the sequence's tokens."""

import math
from array import array
from collections.abc import Callable, Iterable

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from tokenloom_shard.device import Device
from tokenloom_shard.sequence import Draw

WATERMARK_KEY = 15485863  # the published one, which detectors expect

# Token ids, and an amount for each or one for all. An id that repeats is changed once.
Amounts = tuple[ArrayLike, ArrayLike]


class Tally:
    """How often each token has come, kept up as a sequence grows."""

    def __init__(self, num_read: int) -> None:
        self.num_read = num_read
        self.ids, self.counts = array("i"), array("i")
        self._places: dict[int, int] = {}

    def add(self, tokens: Iterable[int], amount: int = 1) -> None:
        for token in tokens:
            if (place := self._places.setdefault(token, len(self.ids))) == len(self.ids):
                self.ids.append(token)
                self.counts.append(0)
            self.counts[place] += amount


def apply_penalties(device: Device, logits: Tensor, draws: list[Draw]) -> None:
    rows_to_change = [(row, draw) for row, draw in enumerate(draws) if not draw.sequence.is_plain]
    for find, change in _RULES if rows_to_change else []:
        found = [(row, *entry) for row, draw in rows_to_change if (entry := find(draw))]
        if found:
            rows, ids, amounts = (
                device.upload(torch.from_numpy(np.concatenate(column)))
                for column in zip(*(np.broadcast_arrays(*entry) for entry in found), strict=True)
            )
            where = (rows, ids.long())
            logits[where] = change(logits[where], amounts.float())
    for row, (sequence, _) in rows_to_change:
        if allowed := sequence.request.sampling.allowed_token_ids:
            ids = device.upload(torch.tensor(list(allowed)))
            kept = logits[row, ids]
            logits[row].fill_(-math.inf).index_copy_(0, ids, kept)


def _counted(draw: Draw, with_prompt: bool) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """The tokens that have come before the draw, and how often."""
    sequence = draw.sequence
    if not (tally := sequence.tallies.get(with_prompt)):
        tally = sequence.tallies[with_prompt] = Tally(sequence.num_prompt)
        tally.add(sequence.real_prompt if with_prompt else ())
    tally.add(sequence.tokens[tally.num_read :] + draw.drafts)
    ids, counts, tally.num_read = np.array(tally.ids), np.array(tally.counts), len(sequence.tokens)
    tally.add(draw.drafts, -1)
    return ids[counts > 0], counts[counts > 0]


def _watermark(draw: Draw) -> Amounts | None:
    watermark, size = draw.sequence.request.sampling.watermark, draw.sequence.vocab_size
    if not watermark.delta:
        return None
    order = torch.randperm(size, generator=torch.Generator().manual_seed(WATERMARK_KEY * draw.last(1)[0]))
    return order[: int(size * watermark.gamma)].numpy(), watermark.delta


def _repetition(draw: Draw) -> Amounts | None:
    sequence = draw.sequence
    penalty, window = sequence.request.sampling.repetition_penalty, sequence.request.sampling.repeat_last_n
    if penalty in (0, 1):
        return None
    if not window:
        return _counted(draw, with_prompt=True)[0], penalty
    generated = draw.last(min(window, draw.position - sequence.num_prompt))
    return (sequence.real_prompt[-window:] + generated)[-window:], penalty


def _share(draw: Draw) -> Amounts | None:
    if not (penalty := draw.sequence.request.sampling.share_penalty):
        return None
    ids, counts = _counted(draw, with_prompt=True)
    return ids, counts / draw.position * penalty


def _bad_words(draw: Draw) -> Amounts | None:
    if not (words := draw.sequence.bad_words):
        return None
    return list(set().union(*(lasts.get(tuple(draw.last(length)), ()) for length, lasts in words.items()))), -math.inf


def _frequency_and_presence(draw: Draw) -> Amounts | None:
    sampling = draw.sequence.request.sampling
    if not (sampling.frequency_penalty or sampling.presence_penalty):
        return None
    ids, counts = _counted(draw, with_prompt=False)
    return ids, counts * sampling.frequency_penalty + sampling.presence_penalty


def _early_stops(draw: Draw) -> Amounts | None:
    sequence = draw.sequence
    if sequence.guide and sequence.guide.constraint and sequence.guide.constraint.is_complete:
        return None
    is_early = draw.position - sequence.num_prompt < sequence.request.stopping.min_new_tokens
    banned = list(sequence.stop_reasons) if is_early else sequence.shunned
    return (banned, -math.inf) if banned else None


_RULES: list[tuple[Callable[[Draw], Amounts | None], Callable[[Tensor, Tensor], Tensor]]] = [
    (lambda draw: draw.sequence.bias, torch.add),
    (_watermark, torch.add),
    (_repetition, lambda logits, penalty: torch.where(logits > 0, logits / penalty, logits * penalty)),
    (_frequency_and_presence, torch.sub),
    (_share, torch.sub),
    (_bad_words, torch.add),
    (_early_stops, torch.add),
]
