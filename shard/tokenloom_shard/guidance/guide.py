"""Applies sequences' grammars, logit processors and thinking budgets to a step's logits."""

import math
from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.guidance.grammars import Constraint, Mask
from tokenloom_shard.guidance.masks import MaskRequest, advance_constraints
from tokenloom_shard.guidance.processors import Processor, describe
from tokenloom_shard.guidance.thinking import ThinkingBudget
from tokenloom_shard.hardware.device import Device
from tokenloom_shard.scheduler.chunk import NO_TOKENS
from tokenloom_shard.scheduler.transcript import PromptLayout

# For each value of a mask's byte, what to add to its eight logits.
_BITS_OF_BYTES = (torch.arange(256)[:, None] >> torch.arange(8)) & 1
_BANS = torch.where(_BITS_OF_BYTES == 1, 0, -math.inf)


@dataclass
class Guide:
    """One sequence's grammar, logit processor and thinking budget. Only this module and a `Lookahead` change it."""

    constraint: Constraint | None
    processor: Processor | None
    budget: ThinkingBudget | None = None
    fault: pb.Finish | None = None  # why it failed at the last draw
    draft_masks: list[Mask] = field(default_factory=list)  # the one that follows each of its latest drafts
    looks_ahead_from: int = 0  # it gets no drafts until its reply has this many tokens

    def mask_after(self, num_drafts: int) -> Mask | None:
        """Give the mask that follows its tokens and so many of its drafts, or None if it has no grammar."""
        if self.constraint is None:
            return None
        return self.draft_masks[num_drafts - 1] if num_drafts else self.constraint.next_mask

    @property
    def is_late(self) -> bool:
        """Whether its mask was not ready for the last draw."""
        return self.constraint is not None and self.constraint.advancing is not None


class GuidedRow(NamedTuple):
    row: int  # of the logits
    guide: Guide
    tokens: "array[int]"
    layout: PromptLayout
    drafts: "array[int]" = NO_TOKENS  # that lie between the tokens and this draw


def apply_guides(device: Device, logits: Tensor, guided: list[GuidedRow]) -> None:
    """Change the rows in place. One whose guide fails, or is late, gets logits from which nothing can be drawn."""
    if not guided:
        return
    first_rows = [entry for entry in guided if not entry.drafts]  # a draft came with its mask
    advance_constraints([_mask_request(each.guide.constraint, each) for each in first_rows if each.guide.constraint])
    masks = {}
    for entry in guided:
        guide = entry.guide
        if not guide.is_late:
            guide.fault = _run_processor(logits, entry) or _grammar_fault(guide)
        if guide.is_late or guide.fault:
            logits[entry.row].fill_(math.nan)
        elif mask := guide.mask_after(len(entry.drafts)):
            masks[entry.row] = mask.bits
    if masks:
        packed = device.upload(torch.from_numpy(np.stack(list(masks.values()))))
        bans = functional.embedding(packed.int(), device.upload(_BANS)).flatten(1)[:, : logits.shape[1]]
        logits.index_add_(0, device.upload(torch.tensor(list(masks))), bans)


def enforce_budgets(logits: Tensor, guided: list[GuidedRow]) -> None:
    """Leave only the next token of the reasoning's end in each row that has spent its budget. It overrules bans."""
    for row, guide, tokens, layout, drafts in guided:
        if not guide.budget or guide.is_late or guide.fault:
            continue
        guide.budget.read(tokens, layout.num_prompt)
        token = guide.budget.due_token(drafts)
        if token is None:
            continue
        mask = guide.mask_after(len(drafts))
        if mask is None or mask.allows(token):
            logits[row].fill_(-math.inf)
            logits[row, token].fill_(0)


def _mask_request(constraint: Constraint, entry: GuidedRow) -> MaskRequest:
    last = len(entry.tokens) - 1
    unread = entry.tokens[entry.layout.num_prompt + constraint.num_read :]
    return MaskRequest(constraint, unread, may_be_late=entry.layout.last_cut(last) == last)


def _run_processor(logits: Tensor, entry: GuidedRow) -> pb.Finish | None:
    """Let the processor, if there is one, change its row of logits. Give its fault if it fails."""
    processor = entry.guide.processor
    if processor is None:
        return None
    num_prompt = entry.layout.num_prompt
    row = logits[entry.row]
    try:
        new_row = processor(row, entry.tokens[:num_prompt], entry.tokens[num_prompt:])
        if new_row is not None:
            row[:] = new_row
    except Exception as error:  # the operator's code can fail in any way
        return pb.Finish(reason=pb.FINISH_REASON_FAILED, message=f"The logit processor failed: {describe(error)}")
    return None


def _grammar_fault(guide: Guide) -> pb.Finish | None:
    if not guide.constraint or not guide.constraint.problem:
        return None
    message = f"`grammar` cannot be enforced: {guide.constraint.problem}"
    return pb.Finish(reason=pb.FINISH_REASON_INVALID, message=message)
