"""Takes a replica that is wrong out of service, and has it restarted."""

import asyncio
import contextlib
import logging
import math
import time
from functools import partial

from tokenloom_proto.errors import InvalidRequest, TokenloomError, Unavailable
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.audit.counts import AuditCounts
from tokenloom_router.audit.verdict import Cause
from tokenloom_router.audit.witness import Witness
from tokenloom_router.dispatch.fleet import Fleet

log = logging.getLogger(__name__)

RESTART_TIMEOUT_S = 3600  # it first reads all its packed weights from disk
RETRY_S = 5
FORGETTING_S = 2  # replicas that share a prefix cache on disk have forgotten their prefixes so long after its removal
EXPLANATIONS: dict[Cause, str] = {
    "weights": "its weights no longer have their checksums",
    "inconsistent": "it has computed two results for the same tokens",
    "outvoted": "other replicas agree on another result",
}


class Restarts:
    """Owns the restarts that are under way.

    A wrong replica's pages may have reached healthy ones, by disk or by a transfer. So no answer counts against
    anybody if it began before those had forgotten them.
    """

    def __init__(self, fleet: Fleet, counts: AuditCounts) -> None:
        self._fleet = fleet
        self._counts = counts
        self._num_under_way = 0
        self._settled_at = -math.inf

    @property
    def settled_at(self) -> float:
        """The time from which no replica holds a page of one that was found wrong."""
        return math.inf if self._num_under_way else self._settled_at

    def begin(self, witness: Witness, cause: Cause, tasks: asyncio.TaskGroup) -> None:
        """Its open sequences move on at once. It never serves again before it has restarted, even if that fails."""
        replica = witness.replica
        if replica.info.instance != witness.instance or replica.is_condemned:
            return
        log.error(f"The audit restarts the shard at {witness}: {EXPLANATIONS[cause]}")
        self._counts.restarts[cause] += 1
        self._num_under_way += 1
        replica.condemn()
        tasks.create_task(self._restart(witness, cause)).add_done_callback(self._on_ended)

    def _on_ended(self, _: asyncio.Task[None]) -> None:
        self._num_under_way -= 1
        self._settled_at = time.monotonic() + FORGETTING_S

    async def _restart(self, witness: Witness, cause: Cause) -> None:
        was_prefill = witness.replica.is_prefill
        try:
            await _ask_to_restart(witness, cause)
        except TokenloomError as error:
            log.error(f"Cannot restart the shard at {witness}, which gets no requests until somebody does. {error}")
        if was_prefill:  # the decode groups keep the pages that it gave them
            with contextlib.suppress(TokenloomError):
                await self._fleet.flush_cache()


async def _ask_to_restart(witness: Witness, cause: Cause) -> None:
    request = pb.RestartRequest(instance=witness.instance, reason=EXPLANATIONS[cause])
    ask = partial(witness.replica.client.ask, "Restart", request, RESTART_TIMEOUT_S)
    with contextlib.suppress(InvalidRequest):  # it has restarted already
        try:
            response = await ask()
        except Unavailable:  # only the connection may have been lost
            await asyncio.sleep(RETRY_S)
            response = await ask()
        for finding in response.findings:
            log.warning(f"The shard at {witness} has verified its caches on disk: {finding}")
