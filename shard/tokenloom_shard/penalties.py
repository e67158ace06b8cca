"""Changes to single logits: bias, the watermark, penalties and bans. All are read off the sequence's tokens."""

import math
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from tokenloom_shard.device import Device
from tokenloom_shard.sequence import Sequence

WATERMARK_KEY = 15485863  # the published one, which detectors expect

Amounts = tuple[ArrayLike, ArrayLike]  # token ids without repeats, and an amount for each or one for all


def apply_penalties(device: Device, logits: Tensor, sequences: list[Sequence]) -> None:
    rows_to_change = [(row, sequence) for row, sequence in enumerate(sequences) if not sequence.is_plain]
    for find, change in _RULES if rows_to_change else []:
        found = [(row, *entry) for row, sequence in rows_to_change if (entry := find(sequence))]
        if found:
            rows, ids, amounts = (
                device.upload(torch.from_numpy(np.concatenate(column)))
                for column in zip(*(np.broadcast_arrays(*entry) for entry in found), strict=True)
            )
            where = (rows, ids.long())
            logits[where] = change(logits[where], amounts.float())
    for row, sequence in rows_to_change:
        if allowed := sequence.request.sampling.allowed_token_ids:
            ids = device.upload(torch.tensor(list(allowed)))
            kept = logits[row, ids]
            logits[row].fill_(-math.inf).index_copy_(0, ids, kept)


def _watermark(sequence: Sequence) -> Amounts | None:
    watermark = sequence.request.sampling.watermark
    if not watermark.delta:
        return None
    order = torch.randperm(
        sequence.vocab_size, generator=torch.Generator().manual_seed(WATERMARK_KEY * sequence.tokens[-1])
    )
    return order[: int(sequence.vocab_size * watermark.gamma)].numpy(), watermark.delta


def _repetition(sequence: Sequence) -> Amounts | None:
    penalty, window = sequence.request.sampling.repetition_penalty, sequence.request.sampling.repeat_last_n
    return None if penalty in (0, 1) else (np.unique(sequence.real_tokens()[-window:]), penalty)


def _share(sequence: Sequence) -> Amounts | None:
    if not (penalty := sequence.request.sampling.share_penalty):
        return None
    ids, counts = np.unique(sequence.real_tokens(), return_counts=True)
    return ids, counts / len(sequence.tokens) * penalty


def _bad_words(sequence: Sequence) -> Amounts | None:
    if not sequence.bad_words:
        return None
    tokens = sequence.tokens
    endings = (lasts.get(tuple(tokens[len(tokens) - length :]), ()) for length, lasts in sequence.bad_words.items())
    return list(set().union(*endings)), -math.inf


def _frequency_and_presence(sequence: Sequence) -> Amounts | None:
    sampling = sequence.request.sampling
    if not (sampling.frequency_penalty or sampling.presence_penalty):
        return None
    ids, counts = np.unique(sequence.tokens[sequence.num_prompt :], return_counts=True)
    return ids, counts * sampling.frequency_penalty + sampling.presence_penalty


def _early_stops(sequence: Sequence) -> Amounts | None:
    if sequence.guide and sequence.guide.constraint and sequence.guide.constraint.is_complete:
        return None
    is_early = sequence.num_generated < sequence.request.stopping.min_new_tokens
    banned = list(sequence.stop_reasons) if is_early else sequence.shunned
    return (banned, -math.inf) if banned else None


_RULES: list[tuple[Callable[[Sequence], Amounts | None], Callable[[Tensor, Tensor], Tensor]]] = [
    (lambda sequence: sequence.bias, torch.add),
    (_watermark, torch.add),
    (_repetition, lambda logits, penalty: torch.where(logits > 0, logits / penalty, logits * penalty)),
    (_frequency_and_presence, torch.sub),
    (_share, torch.sub),
    (_bad_words, torch.add),
    (_early_stops, torch.add),
]
