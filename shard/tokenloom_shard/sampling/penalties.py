"""Changes to single logits: bias, the watermark, penalties and bans. All are read off the sequence's tokens."""

import itertools
import math
from array import array
from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from tokenloom_shard.hardware.device import Device
from tokenloom_shard.scheduler.sequence import NO_TOKENS, Draw

WATERMARK_KEY = 15485863  # the published one, which detectors expect

# Token ids, and an amount for each or one for all. An id that repeats is changed once.
Amounts = tuple["array[int]", ArrayLike]


class Tally:
    """How often each token has come, kept up as a sequence grows."""

    def __init__(self, tokens: Iterable[int], num_read: int) -> None:
        counts = Counter(tokens)
        self._num_read = num_read
        self._ids, self._counts = array("i", counts), array("d", counts.values())
        self._places = dict(zip(counts, itertools.count()))

    def before(self, draw: Draw) -> "tuple[array[int], array[float]]":
        tokens = draw.sequence.tokens
        _count(tokens[self._num_read :], self._ids, self._counts, self._places, self._places)
        ids, counts, self._num_read = self._ids[:], self._counts[:], len(tokens)
        _count(draw.drafts, ids, counts, self._places, {})
        return ids, counts


def _count(
    tokens: Iterable[int], ids: "array[int]", counts: "array[float]", known: dict[int, int], new: dict[int, int]
) -> None:
    for token in tokens:
        if (place := known[token] if token in known else new.setdefault(token, len(ids))) == len(ids):
            ids.append(token)
            counts.append(0)
        counts[place] += 1


def apply_penalties(device: Device, logits: Tensor, draws: list[Draw]) -> None:
    rows_to_change = [(row, draw) for row, draw in enumerate(draws) if not draw.sequence.is_plain]
    for find, change in _RULES if rows_to_change else []:
        found = [(row, *entry) for row, draw in rows_to_change if (entry := find(draw)) and entry[0]]
        if found:
            rows, id_lists, amounts = zip(*found, strict=True)
            sizes = list(map(len, id_lists))
            each = np.array(amounts).repeat(sizes) if isinstance(amounts[0], float) else np.concatenate(amounts)
            places = np.array([np.array(rows).repeat(sizes), np.frombuffer(b"".join(id_lists), np.int32)])
            where = device.upload(torch.from_numpy(places)).unbind()
            logits[where] = change(logits[where], device.upload(torch.from_numpy(each.astype(np.float32))))
    for row, (sequence, _) in rows_to_change:
        if sequence.lists.allowed:
            ids = device.upload(torch.frombuffer(sequence.lists.allowed, dtype=torch.int64))
            kept = logits[row, ids]
            logits[row].fill_(-math.inf).index_copy_(0, ids, kept)


def _counted(draw: Draw, with_prompt: bool) -> "tuple[array[int], array[float]]":
    """The tokens that have come before the draw, and how often."""
    sequence = draw.sequence
    if with_prompt not in sequence.tallies:
        sequence.tallies[with_prompt] = Tally(sequence.real_prompt if with_prompt else (), sequence.num_prompt)
    tally: Tally = sequence.tallies[with_prompt]
    return tally.before(draw)


def _watermark(draw: Draw) -> Amounts | None:
    watermark, size = draw.sequence.request.sampling.watermark, draw.sequence.vocab_size
    if not watermark.delta:
        return None
    order = torch.randperm(size, generator=torch.Generator().manual_seed(WATERMARK_KEY * draw.last(1)[0]))
    return array("i", order[: int(size * watermark.gamma)].int().numpy().tobytes()), watermark.delta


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
    return ids, np.frombuffer(counts) / draw.position * penalty


def _bad_words(draw: Draw) -> Amounts | None:
    if not (words := draw.sequence.lists.bad_words):
        return None
    banned = array("i")
    for length, lasts in words.items():
        banned += lasts.get(draw.last(length).tobytes(), NO_TOKENS)
    return banned, -math.inf


def _frequency_and_presence(draw: Draw) -> Amounts | None:
    sampling = draw.sequence.request.sampling
    if not (sampling.frequency_penalty or sampling.presence_penalty):
        return None
    ids, counts = _counted(draw, with_prompt=False)
    return ids, np.frombuffer(counts) * sampling.frequency_penalty + sampling.presence_penalty


def _early_stops(draw: Draw) -> Amounts | None:
    sequence = draw.sequence
    if sequence.guide and sequence.guide.constraint and sequence.guide.constraint.is_complete:
        return None
    is_early = draw.position - sequence.num_prompt < sequence.request.stopping.min_new_tokens
    banned = sequence.lists.stop_ids if is_early else array("i", sequence.shunned)
    return (banned, -math.inf) if banned else None


_RULES: list[tuple[Callable[[Draw], Amounts | None], Callable[[Tensor, Tensor], Tensor]]] = [
    (lambda draw: draw.sequence.lists.bias, torch.add),
    (_watermark, torch.add),
    (_repetition, lambda logits, penalty: torch.where(logits > 0, logits / penalty, logits * penalty)),
    (_frequency_and_presence, torch.sub),
    (_share, torch.sub),
    (_bad_words, torch.add),
    (_early_stops, torch.add),
]
