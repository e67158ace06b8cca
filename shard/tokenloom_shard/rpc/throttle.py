"""Holds a direct request to its key's tokens a minute, by raising its allowances only as far as they are paid for."""

import asyncio
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tokenloom_proto.allowances import ALLOWANCE_TOKENS, raised_allowance
from tokenloom_proto.key_limits import Meter
from tokenloom_proto.v1 import shard_pb2 as pb

LONGEST_WAIT_S = 1  # before the meter is asked again, since the operator may raise the limit meanwhile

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
    def allowance(self) -> int:
        return int(min(self.asked, self.paid))


class Throttle:
    """Owns the allowances that the engine has for one request's sequences, and the meter that pays for them."""

    def __init__(self, meter: Meter, sequences: Sequence[pb.Sequence], allow: Allow) -> None:
        """This lowers each sequence's allowance to the first lead, which the meter has paid for."""
        self._meter = meter
        self._allow = allow
        self._leads: dict[int, _Lead] = {}  # of the unfinished sequences, by id
        self._retry: asyncio.TimerHandle | None = None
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
        self._pay_ahead(lead)
        return lead.allowance

    def count(self, id_: int, num_tokens: int) -> None:
        self._leads[id_].num_generated += num_tokens
        self._renew(id_)

    def finish(self, id_: int) -> None:
        if lead := self._leads.pop(id_, None):  # one that was refused has none
            self._meter.finish(lead.index, lead.num_generated - lead.num_resumed)

    def close(self, is_refused: bool) -> None:
        if self._retry:
            self._retry.cancel()
        for id_ in list(self._leads):
            self.finish(id_)
        self._meter.close(is_refused)

    def _renew(self, id_: int) -> None:
        lead = self._leads[id_]
        before = lead.allowance
        self._pay_ahead(lead)
        if lead.allowance > before:
            self._allow({id_: lead.allowance})

    def _pay_ahead(self, lead: _Lead) -> None:
        """Pay for a new lead if one is due. If the key has no tokens left, try again once it has."""
        raised = raised_allowance(lead.paid, lead.num_generated)
        if raised is None or lead.asked <= lead.paid:
            return
        wait_s = self._meter.advance(lead.index, lead.num_generated - lead.num_resumed)
        if not wait_s:
            lead.paid = raised
        elif not self._retry:
            self._retry = asyncio.get_running_loop().call_later(min(wait_s, LONGEST_WAIT_S), self._renew_all)

    def _renew_all(self) -> None:
        self._retry = None
        for id_ in self._leads:
            self._renew(id_)
