"""A direct request's allowances: each is the lower of what the caller has asked for and what its key has paid for."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from tokenloom_proto.allowances import ALLOWANCE_TOKENS, raised_allowance
from tokenloom_proto.key_limits import Meter
from tokenloom_proto.throttle import Throttle
from tokenloom_proto.v1 import shard_pb2 as pb

Allow = Callable[[Mapping[int, int]], None]  # raises allowances in the engine, by id


@dataclass
class _Lead:
    """How far one sequence may go. Like an allowance, each count includes the tokens that it was resumed with."""

    index: int  # in the meter
    num_resumed: int
    num_generated: int
    asked: float  # the caller's own allowance
    paid: int

    @property
    def num_new(self) -> int:
        return self.num_generated - self.num_resumed

    @property
    def allowance(self) -> int:
        return int(min(self.asked, self.paid))


class PaidAllowances:
    """Owns the allowances that the engine has for one request's sequences, if its key has a limit on tokens."""

    def __init__(self, meter: Meter, sequences: Sequence[pb.Sequence], allow: Allow) -> None:
        """This lowers each sequence's allowance to the first lead, which the meter has paid for."""
        self._throttle = Throttle(meter)
        self._allow = allow
        self._leads: dict[int, _Lead] = {}  # of the unfinished sequences, by id
        for index, sequence in enumerate(sequences):
            num_resumed = len(sequence.generated_ids)
            asked = sequence.allowance if sequence.HasField("allowance") else math.inf
            lead = _Lead(index, num_resumed, num_resumed, asked, paid=num_resumed + ALLOWANCE_TOKENS)
            self._leads[sequence.id] = lead
            sequence.allowance = lead.allowance

    def ask(self, id_: int, allowance: int) -> int:
        """Take the caller's new allowance, and give the one that the engine may have now."""
        lead = self._leads[id_]
        lead.asked = max(lead.asked, allowance)
        self._renew(id_)
        return lead.allowance

    def count(self, id_: int, num_tokens: int) -> None:
        self._leads[id_].num_generated += num_tokens
        self._renew(id_)

    def finish(self, id_: int) -> None:
        if lead := self._leads.pop(id_, None):  # one that was refused has none
            self._throttle.finish(lead.index, lead.num_new)

    def close(self, is_refused: bool) -> None:
        for id_ in list(self._leads):
            self.finish(id_)
        self._throttle.close(is_refused)

    def _renew(self, id_: int) -> None:
        """Have a new lead paid for, if one is due and the caller wants it."""
        lead = self._leads[id_]
        raised = raised_allowance(lead.paid, lead.num_generated)
        if raised and lead.asked > lead.paid:
            self._throttle.advance(lead.index, lead.num_new, partial(self._on_paid, id_, raised))

    def _on_paid(self, id_: int, paid: int) -> None:
        lead = self._leads[id_]
        lead.paid = paid
        self._allow({id_: lead.allowance})
