"""The regular check of each replica's weights against their checksums."""

import asyncio
import logging
import math
import time
from weakref import WeakKeyDictionary

from tokenloom_proto.errors import TokenloomError
from tokenloom_router.audit.counts import AuditCounts
from tokenloom_router.audit.restarts import Restarts
from tokenloom_router.audit.witness import Witness
from tokenloom_router.dispatch.fleet import Fleet
from tokenloom_router.dispatch.replica import Replica

log = logging.getLogger(__name__)

SHORTEST_PAUSE_S = 1


class WeightChecks:
    """Finds what no comparison can: a lone replica agrees with itself, and so do replicas that map one damaged file.

    A replica is being checked for at most the audit's rate of the time.
    """

    def __init__(self, rate: float, fleet: Fleet, restarts: Restarts, counts: AuditCounts) -> None:
        self._rate = rate
        self._fleet = fleet
        self._restarts = restarts
        self._counts = counts
        self._due_at: WeakKeyDictionary[Replica, float] = WeakKeyDictionary()  # infinite during a check

    def begin_those_due(self, tasks: asyncio.TaskGroup) -> None:
        now = time.monotonic()
        for replica in self._fleet.serving:
            if replica.info.has_checksums and self._due_at.get(replica, now) <= now:
                self._due_at[replica] = math.inf
                tasks.create_task(self._check(Witness.of(replica), tasks))

    def begin_all(self, tasks: asyncio.TaskGroup) -> None:
        """Is for when one replica's weights are damaged, since others may map the same memory."""
        for replica, due_at in list(self._due_at.items()):
            if due_at != math.inf:
                del self._due_at[replica]
        self.begin_those_due(tasks)

    async def _check(self, witness: Witness, tasks: asyncio.TaskGroup) -> None:
        started_at = time.monotonic()
        pause_s: float = SHORTEST_PAUSE_S
        try:
            damage = await witness.find_damage()
            pause_s = max(pause_s, (time.monotonic() - started_at) / self._rate)
        except TokenloomError as error:
            log.debug(f"Cannot check the weights of the shard at {witness}. {error}")
            return
        finally:
            self._due_at[witness.replica] = time.monotonic() + pause_s
        self._counts.weight_checks += 1
        if damage:
            log.error(f"The audit has found damage in the shard at {witness}: {', '.join(damage)}")
            self._restarts.begin(witness, "weights", tasks)
            self.begin_all(tasks)
