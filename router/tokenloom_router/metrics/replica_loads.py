"""Asks one model's replicas for their load, and keeps counters that outlast them."""

import asyncio
from collections import Counter
from dataclasses import dataclass

from cachetools import LRUCache

from tokenloom_proto.errors import TokenloomError
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.dispatch.fleet import Fleet, total_load
from tokenloom_router.dispatch.queue import Queue
from tokenloom_router.dispatch.replica import Replica
from tokenloom_router.metrics.key_usage import MAX_INSTANCES, DirectUsage

ASK_TIMEOUT_S = 0.5  # the longest that a shard may hold up a scrape
SHARD_TOTALS = {  # fields of Load; each is exported as tokenloom_NAME_total
    "steps": "Model steps",
    "computed_tokens": "Tokens that the model has read",
    "prefix_hit_tokens": "Tokens that the prefix cache has spared it",
    "preemptions": "Times that a sequence gave up its pages",
    "adapter_swaps": "Copies of an adapter into a slot",
    "drafted_tokens": "Draft tokens that were verified",
    "accepted_tokens": "Draft tokens that were accepted",
    "disk_hit_tokens": "Tokens that were read from the prefix cache on disk",
    "disk_written_bytes": "Bytes that were written to it",
    "disk_damaged_entries": "Its entries that were found damaged",
    "disk_failures": "Its writes that failed, and waits for it that were given up",
}


@dataclass(frozen=True, kw_only=True)
class Reading:
    """One model's load at a scrape."""

    num_running: int
    num_waiting: int
    queue_room: int
    num_up: int  # replicas that answered
    num_down: int
    page_size: int
    num_pages: int
    num_used_pages: int
    num_cached_pages: int
    max_adapters: int
    running_adapters: set[str]
    waiting_adapters: set[str]

    @property
    def num_free_pages(self) -> int:
        return self.num_pages - self.num_used_pages - self.num_cached_pages


class ReplicaLoads:
    """Owns one model's shard counters. Collecting cannot wait for a shard, so `refresh` must come before `read`."""

    def __init__(self, queue_capacity: int, server_totals: Counter[str], direct_usage: DirectUsage) -> None:
        self._direct_usage = direct_usage
        self.totals = Counter[str]()  # they grow by differences, and so outlast a shard
        self._server_totals = server_totals  # which outlast the model too
        self._fleet = Fleet()  # these two stand in for the model's own until it is first used
        self._queue = Queue(queue_capacity)
        self._last_loads = LRUCache[tuple[str, str], pb.Load](MAX_INSTANCES)  # by address and instance
        self._answers: list[pb.Load] = []  # of the replicas that answered the last `refresh`

    def watch(self, fleet: Fleet, queue: Queue) -> None:
        self._fleet = fleet
        self._queue = queue

    async def refresh(self) -> None:
        loads = await asyncio.gather(*map(self._ask, self._connected()))
        self._answers = [load for load in loads if load is not None]

    def read(self) -> Reading:
        """A replica that has not answered this scrape is taken to hold the pages that it last did."""
        replicas = self._connected()
        limits = replicas[0].info.limits if replicas else pb.Limits()
        instances = [(replica.address, replica.info.instance) for replica in replicas]
        last_known = total_load(self._last_loads.get(instance, pb.Load()) for instance in instances)

        answered = total_load(self._answers)
        unfinished = [ticket for ticket in self._queue.tickets if not ticket.is_finished]
        num_running = answered["running_sequences"]
        num_waiting = len(self._queue.waiting) + answered["waiting_sequences"]
        running_adapters = {ticket.sequence.adapter for ticket in unfinished if ticket.has_output}
        return Reading(
            num_running=num_running,
            num_waiting=max(num_waiting, len(unfinished) - num_running),  # a stuck shard does not count what came since
            queue_room=self._queue.places.room,
            num_up=len(self._answers),
            num_down=max(0, len(self._fleet.replicas) - len(self._answers)),
            page_size=limits.page_size,
            num_pages=sum(replica.info.limits.num_pages for replica in replicas),
            num_used_pages=last_known["used_pages"],
            num_cached_pages=last_known["cached_pages"],
            max_adapters=limits.max_batch_adapters,
            running_adapters=running_adapters,
            waiting_adapters={ticket.sequence.adapter for ticket in unfinished} - running_adapters,
        )

    def _connected(self) -> list[Replica]:
        """Returns the replicas that serve, and those that are leaving but still do work."""
        return [replica for replica in self._fleet.replicas if replica.is_serving]

    async def _ask(self, replica: Replica) -> pb.Load | None:
        """Returns a replica's load if it answers, and adds to the totals what it has done since it last did."""
        try:
            info = await replica.client.ask_info(ASK_TIMEOUT_S)
        except TokenloomError:
            return None
        instance = (replica.address, info.instance)
        last_load = self._last_loads.get(instance, pb.Load())
        for name in SHARD_TOTALS:
            before = getattr(last_load, name)
            now = max(getattr(info.load, name), before)  # the answers to two scrapes may overtake each other
            setattr(info.load, name, now)
            self.totals[name] += now - before
            self._server_totals[name] += now - before
        self._last_loads[instance] = info.load
        self._direct_usage.follow(info.instance, info.key_usage)
        return info.load
