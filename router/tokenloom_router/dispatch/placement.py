"""Which replicas a sequence may go to, and whether its prefill is split from its decode."""

from typing import NamedTuple

from tokenloom_proto import rules
from tokenloom_router.dispatch.replica import Replica
from tokenloom_router.dispatch.ticket import Ticket


class Destinations(NamedTuple):
    """The replicas that may take a sequence's next run. If there are none, the sequence cannot go on."""

    replicas: list[Replica]
    is_split: bool = False  # they are prefill groups, which hand the sequence on after its first token


def find_destinations(ticket: Ticket, replicas: list[Replica], may_split: bool) -> Destinations:
    """A new sequence starts on a prefill group if one can hand it on. Any other goes where it can finish."""
    if ticket.fingerprints:
        adapter = ticket.sequence.adapter
        replicas = [replica for replica in replicas if replica.fingerprints(adapter) == ticket.fingerprints]
    finishers = _finishers(replicas, ticket.hint.replica)

    is_new = not ticket.run_ids
    is_split_by_client = bool(ticket.sequence.transfer.room)
    if not is_new or is_split_by_client or not may_split:
        return Destinations(finishers)

    prefillers = _prefillers(replicas, finishers)
    if not prefillers:
        return Destinations(finishers)
    max_new_tokens = rules.max_new_tokens(ticket.prompt_part, prefillers[0].info.limits)
    return Destinations(prefillers, is_split=max_new_tokens > 1)  # a prefill group draws the first token itself


def _finishers(replicas: list[Replica], wanted_address: str) -> list[Replica]:
    """Returns the replicas that may run a sequence to its end. Prefill groups do so only if there is no other kind."""
    finishers = [replica for replica in replicas if not replica.is_prefill] or replicas
    wanted = [replica for replica in finishers if replica.address == wanted_address]
    return wanted or finishers


def _prefillers(replicas: list[Replica], finishers: list[Replica]) -> list[Replica]:
    """Returns the prefill groups whose pages one of the finishers can take over."""
    prefillers = [replica for replica in replicas if replica.is_prefill]
    if not prefillers:
        return []
    fingerprints = {replica.info.fingerprint for replica in finishers if not replica.is_prefill}
    return [replica for replica in prefillers if replica.info.fingerprint in fingerprints]
