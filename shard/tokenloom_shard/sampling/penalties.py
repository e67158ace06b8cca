"""Changes to single logits: bias, the watermark, penalties and bans.

Each is a `Rule` in `RULES`, which finds the tokens to change from the sequence's settings and its tokens so far.
"""

import math
from array import array
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from tokenloom_shard.hardware.device import Device
from tokenloom_shard.sampling.state import Draw
from tokenloom_shard.scheduler.chunk import NO_TOKENS

WATERMARK_KEY = 15485863  # the published one, which detectors expect

# Token ids, and either an amount for each or one float for all. An id that repeats is changed once.
Amounts = tuple["array[int]", ArrayLike]


class Rule(NamedTuple):
    find: Callable[[Draw], Amounts | None]  # gives None if the draw's request does not use the rule
    change: Callable[[Tensor, Tensor], Tensor]  # from those tokens' logits and their amounts to their new logits


def apply_penalties(device: Device, logits: Tensor, draws: list[Draw]) -> None:
    """Apply the rules in order, in place. `logits` has a row for each draw."""
    penalised = {row: draw for row, draw in enumerate(draws) if draw.state.has_penalties}
    if not penalised:
        return
    for rule in RULES:
        _apply_rule(device, logits, rule, penalised)
    for row, draw in penalised.items():
        if allowed := draw.state.lists.allowed:
            ids = device.upload(torch.frombuffer(allowed, dtype=torch.int64))
            kept = logits[row, ids]
            logits[row].fill_(-math.inf).index_copy_(0, ids, kept)


def _apply_rule(device: Device, logits: Tensor, rule: Rule, draws: dict[int, Draw]) -> None:
    """Change all rows in one operation on the device."""
    found = {}
    for row, draw in draws.items():
        entry = rule.find(draw)
        if entry and entry[0]:
            found[row] = entry
    if not found:
        return

    id_lists, amounts = zip(*found.values(), strict=True)
    sizes = [len(ids) for ids in id_lists]
    rows = np.array(list(found)).repeat(sizes)
    columns = np.frombuffer(b"".join(id_lists), np.int32)
    has_one_amount_a_row = isinstance(amounts[0], float)
    each_amount = np.array(amounts).repeat(sizes) if has_one_amount_a_row else np.concatenate(amounts)
    where = device.upload(torch.from_numpy(np.array([rows, columns]))).unbind()
    logits[where] = rule.change(logits[where], device.upload(torch.from_numpy(each_amount.astype(np.float32))))


def _logit_bias(draw: Draw) -> Amounts | None:
    return draw.state.lists.bias


def _watermark(draw: Draw) -> Amounts | None:
    """Favour a share of the vocabulary, chosen by the last token."""
    watermark = draw.state.settings.watermark
    if not watermark.delta:
        return None
    vocab_size = draw.state.vocab_size
    generator = torch.Generator().manual_seed(WATERMARK_KEY * draw.last_tokens(1)[0])
    favoured = torch.randperm(vocab_size, generator=generator)[: int(vocab_size * watermark.gamma)]
    return array("i", favoured.int().numpy().tobytes()), watermark.delta


def _repetition(draw: Draw) -> Amounts | None:
    state = draw.state
    penalty = state.settings.repetition_penalty
    if penalty in (0, 1):
        return None
    window = state.settings.repeat_last_n
    if not window:
        return state.tally_with_prompt.count(state.tokens, draw.drafts).ids, penalty
    generated = draw.last_tokens(min(window, draw.num_generated))
    return (state.text_prompt[-window:] + generated)[-window:], penalty


def _frequency_and_presence(draw: Draw) -> Amounts | None:
    state = draw.state
    settings = state.settings
    if not (settings.frequency_penalty or settings.presence_penalty):
        return None
    ids, counts = state.tally_of_reply.count(state.tokens, draw.drafts)
    return ids, np.frombuffer(counts) * settings.frequency_penalty + settings.presence_penalty


def _share_of_text(draw: Draw) -> Amounts | None:
    """Penalise each token by its share of all tokens so far, which is TGI's frequency penalty."""
    state = draw.state
    penalty = state.settings.share_penalty
    if not penalty:
        return None
    ids, counts = state.tally_with_prompt.count(state.tokens, draw.drafts)
    return ids, np.frombuffer(counts) / draw.position * penalty


def _bad_words(draw: Draw) -> Amounts | None:
    """Ban each token that would complete a bad word."""
    bad_words = draw.state.lists.bad_words
    if not bad_words:
        return None
    banned = array("i")
    for length, last_tokens_by_start in bad_words.items():
        banned += last_tokens_by_start.get(draw.last_tokens(length).tobytes(), NO_TOKENS)
    return banned, -math.inf


def _early_stops(draw: Draw) -> Amounts | None:
    """Ban the tokens that would end the sequence too soon, unless its grammar allows nothing else."""
    state = draw.state
    mask = state.guide.mask_after(len(draw.drafts)) if state.guide else None
    if mask and mask.is_complete:
        return None
    is_early = draw.num_generated < state.min_new_tokens
    return (state.lists.stop_ids if is_early else state.banned_eos), -math.inf


def _make_less_likely(logits: Tensor, penalty: Tensor) -> Tensor:
    return torch.where(logits > 0, logits / penalty, logits * penalty)


RULES = [
    Rule(_logit_bias, torch.add),
    Rule(_watermark, torch.add),
    Rule(_repetition, _make_less_likely),
    Rule(_frequency_and_presence, torch.sub),
    Rule(_share_of_text, torch.sub),
    Rule(_bad_words, torch.add),
    Rule(_early_stops, torch.add),
]
