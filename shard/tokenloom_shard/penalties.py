"""Changes to single logits: bias, penalties, and the ban on stopping early. All are read off the sequence's tokens."""

import math
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from tokenloom_shard.device import Device
from tokenloom_shard.sequence import Sequence

Amounts = tuple[ArrayLike, ArrayLike]  # token ids without repeats, and an amount for each or one for all


def apply_penalties(device: Device, logits: Tensor, sequences: list[Sequence]) -> None:
    for find, change in _RULES:
        found = [(row, *entry) for row, sequence in enumerate(sequences) if (entry := find(sequence))]
        if found:
            rows, ids, amounts = (
                device.upload(torch.from_numpy(np.concatenate(column)))
                for column in zip(*(np.broadcast_arrays(*entry) for entry in found), strict=True)
            )
            where = (rows, ids.long())
            logits[where] = change(logits[where], amounts.float())


def _repetition(sequence: Sequence) -> Amounts | None:
    penalty = sequence.request.sampling.repetition_penalty
    return None if penalty in (0, 1) else (np.unique(sequence.tokens), penalty)


def _frequency_and_presence(sequence: Sequence) -> Amounts | None:
    sampling = sequence.request.sampling
    if not (sampling.frequency_penalty or sampling.presence_penalty):
        return None
    ids, counts = np.unique(sequence.tokens[sequence.num_prompt :], return_counts=True)
    return ids, counts * sampling.frequency_penalty + sampling.presence_penalty


def _early_stops(sequence: Sequence) -> Amounts | None:
    is_early = sequence.num_generated < sequence.request.stopping.min_new_tokens
    return (list(sequence.stop_reasons), -math.inf) if is_early else None


_RULES: list[tuple[Callable[[Sequence], Amounts | None], Callable[[Tensor, Tensor], Tensor]]] = [
    (lambda sequence: sequence.bias, torch.add),
    (_repetition, lambda logits, penalty: torch.where(logits > 0, logits / penalty, logits * penalty)),
    (_frequency_and_presence, torch.sub),
    (_early_stops, torch.add),
]
