"""Picks the answers to audit, works through them in the background, and acts on what is found."""

import asyncio
import logging
import random

from tokenloom_proto.errors import StartupError, TokenloomError, Unavailable
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.audit.counts import AuditCounts, Outcome
from tokenloom_router.audit.inquiry import Inquiry, Mismatch
from tokenloom_router.audit.record import Backlog, Record, make_record
from tokenloom_router.audit.restarts import Restarts
from tokenloom_router.audit.weight_checks import WeightChecks
from tokenloom_router.dispatch.fleet import Fleet
from tokenloom_router.dispatch.synchronizer import Synchronizer
from tokenloom_router.dispatch.ticket import Ticket
from tokenloom_router.settings import RouterSettings

log = logging.getLogger(__name__)

RECHECK_S = 0.5  # an audit that has become pointless ends so soon, and holds up no adapter that is to be unloaded
MAX_LOGGED_ID = 100  # characters


class Auditor:
    """Owns one model's backlog and counts, and runs as many audits at a time as it has replicas.

    Its passes go to the shards on streams of their own. So they take no place in the queue, count as no request, and
    keep no model loaded.
    """

    def __init__(self, settings: RouterSettings, fleet: Fleet, synchronizer: Synchronizer) -> None:
        self.counts = AuditCounts()
        self.backlog = Backlog()
        self._settings = settings
        self._rate = settings.audit_rate
        self._fleet = fleet
        self._synchronizer = synchronizer
        self._restarts = Restarts(fleet, self.counts)
        self._weight_checks = WeightChecks(self._rate, fleet, self._restarts, self.counts)
        self._num_running = 0
        self._has_work = asyncio.Event()

    # What a submission calls.

    def pick(self, ticket: Ticket) -> None:
        """Decides whether to audit a sequence that has yet to be queued. Its client sees no difference."""
        if not self._rate or random.random() >= self._rate:
            return
        if ticket.sequence.transfer.room:  # half of it is another server's work
            return
        ticket.is_audited = True
        if not ticket.prompt_part.HasField("pooling"):
            ticket.sequence.raw_logprobs = True
        self._has_work.set()  # for the checksums, since a replica with broken weights may finish no answer

    def take(self, request_id: str, ticket: Ticket, tokens: list[pb.Token], pooled: bytes) -> None:
        """Keeps the finished answer of a sequence that was picked."""
        if record := make_record(request_id, ticket, tokens, pooled):
            self.counts.outcomes["dropped"] += self.backlog.add(record)
            self._has_work.set()
        else:
            self.counts.outcomes["skipped"] += 1

    # Its life.

    async def run(self, addresses: list[str]) -> None:
        """Audits until it is cancelled. It runs once for each load of a model that has a rate."""
        if not self._settings.admin_key and not all(address.startswith("unix:") for address in addresses):
            raise StartupError("--audit-rate needs the shards' --admin-key, without which none can be restarted")
        await self._fleet.has_started.wait()
        self._warn_of_gaps()
        try:
            async with asyncio.TaskGroup() as tasks:
                while True:
                    await self._has_work.wait()
                    self._has_work.clear()
                    self._weight_checks.begin_those_due(tasks)
                    while self.backlog and self._num_running < max(1, len(self._fleet.serving)):
                        self._num_running += 1
                        tasks.create_task(self._audit(self.backlog.pop(), tasks))
        finally:
            self.counts.outcomes["skipped"] += len(self.backlog) + self._num_running
            self.backlog = Backlog()
            self._num_running = 0

    def _warn_of_gaps(self) -> None:
        for replica in self._fleet.serving:
            if not replica.info.batch_invariant:
                log.warning(f"The audit compares no answer of the shard at {replica.address}: not batch_invariant")
            if not replica.info.has_checksums:
                log.warning(f"The audit cannot check the weights of the shard at {replica.address}: no checksums")

    # One audit.

    async def _audit(self, record: Record, tasks: asyncio.TaskGroup) -> None:
        outcome: Outcome = "skipped"
        try:
            mismatch = await self._inquire(record)
            outcome = self._act_on(mismatch, record, tasks) if mismatch else "matched"
        except TokenloomError as error:
            log.debug(f"The audit has skipped an answer. {error}")
        except Exception:
            log.exception("An audit has failed")  # which must not end the model
        self.counts.outcomes[outcome] += 1
        self._num_running -= 1
        self._has_work.set()

    async def _inquire(self, record: Record) -> Mismatch | None:
        self._require_current(record)
        inquiry = asyncio.create_task(Inquiry(record, self._fleet).run())
        try:
            while not inquiry.done():
                await asyncio.wait([inquiry], timeout=RECHECK_S)
                if not inquiry.done() or not inquiry.exception():
                    self._require_current(record)
            return inquiry.result()
        finally:
            inquiry.cancel()

    def _require_current(self, record: Record) -> None:
        """Raises if anything has happened, since the answer began, by which healthy replicas could differ on it."""
        adapter = record.sequence.adapter
        is_withdrawn = bool(adapter) and adapter not in self._synchronizer.adapters
        if is_withdrawn or record.begun_at <= self._synchronizer.changed_at(adapter):
            raise Unavailable("Its weights or its adapter have been changed")
        if record.begun_at <= self._restarts.settled_at:
            raise Unavailable("It may rest on pages of a replica that has been found wrong")

    def _act_on(self, mismatch: Mismatch, record: Record, tasks: asyncio.TaskGroup) -> Outcome:
        event = _describe(mismatch, record)
        if not mismatch.wrong:
            log.error(f"{event} It is undecided which is wrong, so nothing is restarted")
            return "undecided"
        log.error(f"{event} Wrong: {', '.join(f'{one} ({cause})' for one, cause in mismatch.wrong.items())}")
        for witness, cause in mismatch.wrong.items():
            self._restarts.begin(witness, cause, tasks)
        if mismatch.evidence.damaged:
            self._weight_checks.begin_all(tasks)
        return "wrong"


def _describe(mismatch: Mismatch, record: Record) -> str:
    """Says where the bits differ, and nothing of the tokens or their values."""
    authors = " and ".join(map(str, mismatch.evidence.authors))
    unit = "pooled number" if record.is_pooled else "token"
    return (
        f"The audit has found a mismatch in request {record.request_id[:MAX_LOGGED_ID]!r}, from {unit} "
        f"{mismatch.index} on: {authors} answered, and {mismatch.checker} scored it again."
    )
