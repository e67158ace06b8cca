"""Prepares a sequence's grammar and processor off the step loop, and applies them within it."""

import math
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tokenloom_proto import rules
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.guidance.grammars import Constraint, Grammars
from tokenloom_shard.guidance.masks import advance_constraints
from tokenloom_shard.guidance.processors import Processor, Processors, describe
from tokenloom_shard.hardware.device import Device
from tokenloom_shard.settings import DIRECT_PRIORITIES

if TYPE_CHECKING:
    from tokenloom_shard.scheduler.sequence import Sequence

WORKERS = 4
STACK_BYTES = 256 * 2**20  # llguidance recurses along a grammar's references; what is not used takes no memory

# For each byte of a mask, what to add to its eight logits.
_BANS = torch.where(torch.arange(256)[:, None] >> torch.arange(8) & 1 == 1, 0, -math.inf)


@dataclass(frozen=True)
class Guide:
    constraint: Constraint | None
    processor: Processor | None


class Guides:
    def __init__(self, folder: Path, info: pb.InfoResponse) -> None:
        self.grammars = Grammars(folder, info.vocab_size, info.eos_token_ids)
        self.processors = Processors()
        self._info = info
        self._workers = ThreadPoolExecutor(WORKERS)
        self._direct_worker = ThreadPoolExecutor(1)  # so that a router's grammars never wait for a direct caller's
        self._lock = threading.Lock()

    def prepare(self, asked: pb.Sequence | pb.PrepareRequest, is_direct: bool = False) -> Future[Guide]:
        """Any thread may call this. The future's error is `InvalidRequest`."""
        is_direct |= isinstance(asked, pb.Sequence) and asked.priority in DIRECT_PRIORITIES
        with self._lock:
            usual = threading.stack_size(STACK_BYTES)  # for a worker that starts now
            try:
                return (self._direct_worker if is_direct else self._workers).submit(self._prepare, asked)
            finally:
                threading.stack_size(usual)

    def _prepare(self, asked: pb.Sequence | pb.PrepareRequest) -> Guide:
        rules.check_preparable(asked, self._info)
        generated = asked.generated_ids if isinstance(asked, pb.Sequence) else []
        return Guide(
            self.grammars.start(asked.grammar, generated) if asked.HasField("grammar") else None,
            self.processors.start(asked.processor) if asked.HasField("processor") else None,
        )


def apply_guides(device: Device, logits: Tensor, sequences: "list[Sequence]") -> None:
    """A sequence whose guide fails, or is late, gets logits from which nothing can be drawn."""
    guided = [
        (row, sequence, sequence.guide)
        for row, sequence in enumerate(sequences)
        if sequence.guide and sequence.num_pending  # with none pending the draw is void, and no processor may see it
    ]
    if not guided:
        return
    advance_constraints({sequence: guide.constraint for _, sequence, guide in guided if guide.constraint})
    masks = {}
    for row, sequence, guide in guided:
        if not sequence.is_late:
            sequence.fault = _process(guide.processor, logits[row], sequence) if guide.processor else None
            if guide.constraint and guide.constraint.problem and not sequence.fault:
                sequence.fault = (pb.FINISH_REASON_INVALID, f"`grammar` cannot be enforced: {guide.constraint.problem}")
        if sequence.is_late or sequence.fault:
            logits[row].fill_(math.nan)
        elif guide.constraint:
            masks[row] = guide.constraint.bits
    if masks:
        packed = device.upload(torch.from_numpy(np.stack(list(masks.values()))))
        bans = functional.embedding(packed.int(), device.upload(_BANS)).flatten(1)[:, : logits.shape[1]]
        logits.index_add_(0, device.upload(torch.tensor(list(masks))), bans)


def _process(processor: Processor, logits: Tensor, sequence: "Sequence") -> tuple[pb.FinishReason, str] | None:
    """Let the processor change one row of logits, and return its fault if it fails."""
    tokens, first = sequence.tokens, sequence.num_prompt
    try:
        if (new := processor(logits, tokens[:first], tokens[first:])) is not None:
            logits[:] = new
    except Exception as error:  # the operator's code can fail in any way
        return pb.FINISH_REASON_FAILED, f"The logit processor failed: {describe(error)}"
    return None
