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
from tokenloom_shard.device import Device
from tokenloom_shard.guidance.grammars import Constraint, Grammars
from tokenloom_shard.guidance.processors import Processor, Processors, describe
from tokenloom_shard.settings import DIRECT_PRIORITIES

if TYPE_CHECKING:
    from tokenloom_shard.sequence import Sequence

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
    """A sequence whose guide fails gets the cause as its `fault`, and logits from which nothing can be drawn."""
    masks = {}
    for row, sequence in enumerate(sequences):
        if not (guide := sequence.guide):
            continue
        tokens, first = sequence.tokens, sequence.num_prompt
        reason, words = pb.FINISH_REASON_FAILED, "The logit processor failed"
        try:
            if guide.processor and (new := guide.processor(logits[row], tokens[:first], tokens[first:])) is not None:
                logits[row] = new
            if guide.constraint:
                reason, words = pb.FINISH_REASON_INVALID, "`grammar` cannot be enforced"
                masks[row] = guide.constraint.mask(tokens, first)
        except Exception as error:  # the operator's code can fail in any way
            sequence.fault, logits[row] = (reason, f"{words}: {describe(error)}"), math.nan
    if masks:
        packed = device.upload(torch.from_numpy(np.stack(list(masks.values()))))
        bans = functional.embedding(packed.int(), device.upload(_BANS)).flatten(1)[:, : logits.shape[1]]
        logits.index_add_(0, device.upload(torch.tensor(list(masks))), bans)
