"""Drafts with the checkpoint's own prediction head, which draws as the sequence itself does."""

from collections import defaultdict
from dataclasses import dataclass, field

import torch

from tokenloom_shard.runner.head_runner import HeadRow
from tokenloom_shard.runner.runner import Runner
from tokenloom_shard.scheduler.sequence import Sequence
from tokenloom_shard.speculation.acceptance import HIGHEST_COST, AcceptanceRate
from tokenloom_shard.speculation.drafts import Drafts, draw_guesses
from tokenloom_shard.speculation.speculator import Drafter


@dataclass
class GuessRecord:
    """What has become of one sequence's guesses."""

    rate: AcceptanceRate = field(default_factory=AcceptanceRate)
    drafts: Drafts | None = None  # the last ones, until they have been learnt from
    start: int = 0  # the position of the first of those


class HeadDrafter(Drafter):
    """Runs the head once for each draft, each time on its own last state. The runner keeps the head's cache.

    It starts from the state at which the model drew a sequence's last token. So a sequence that had no draw in the last
    step, since it was paused or came from a prefill group, goes one step without drafts.
    """

    def __init__(self, runner: Runner, cost: float = 0) -> None:
        """`cost` is that of one guess, as a share of one of the model's steps."""
        assert runner.head
        self._runner = runner
        self._head = runner.head
        self._cost = min(cost, HIGHEST_COST)
        self._records: defaultdict[Sequence, GuessRecord] = defaultdict(GuessRecord)

    def num_likely(self, sequence: Sequence, most: int, least_chance: float) -> int:
        record = self._records[sequence]
        tokens = sequence.transcript.tokens
        if record.drafts:
            record.rate.record(record.drafts, tokens[record.start : record.start + len(record.drafts.tokens)])
            record.drafts = None
        return record.rate.num_likely(len(tokens), most, least_chance + self._cost)

    def draft(self, wanted: dict[Sequence, Drafts]) -> None:
        """Each round predicts one draft of every sequence. One that was forced needs no draw, but must be read."""
        state_rows = {}
        for sequence, drafts in wanted.items():
            row = self._head.drawn_row(sequence.transcript)
            if row is not None:
                state_rows[sequence] = row
                self._records[sequence].drafts = drafts
                self._records[sequence].start = len(sequence.transcript.tokens)

        states = self._head.drawn_states
        index = 0  # of the draft that this round predicts
        while state_rows:
            drawing = {sequence: wanted[sequence] for sequence in state_rows if len(wanted[sequence].tokens) == index}
            sequences = [*drawing, *(sequence for sequence in state_rows if sequence not in drawing)]
            chosen = self._runner.kernels.device.upload(torch.tensor([state_rows[each] for each in sequences]))
            rows = [_row_before(sequence, wanted[sequence], index) for sequence in sequences]
            logits, states = self._runner.guess(rows, states[chosen], len(drawing))
            if logits is not None:
                draw_guesses(self._runner.kernels, self._runner.sampler, logits, drawing)
            index += 1
            state_rows = {
                sequence: row
                for row, sequence in enumerate(sequences)
                if wanted[sequence].wants_guess and len(wanted[sequence].tokens) >= index
            }

    def forget(self, sequence: Sequence) -> None:
        self._records.pop(sequence, None)


def _row_before(sequence: Sequence, drafts: Drafts, index: int) -> HeadRow:
    """Give the row that predicts a draft. It lies two positions before it, and is given the token in between."""
    assert sequence.allocation
    tokens = sequence.transcript.tokens
    between = drafts.tokens[index - 1] if index else tokens[-1]
    return HeadRow(sequence.transcript, sequence.allocation.tables, len(tokens) + index - 2, between)
