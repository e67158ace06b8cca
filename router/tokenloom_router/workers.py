"""Runs a request's computing off the event loop, so that it can be cancelled and long jobs never hold up short ones.

A job starts in the first of four tiers, and moves down as it uses CPU time. Each tier runs only a few jobs at once,
so a job waits only behind others of its own size, and there keys take turns. Waiting for a disk or the network belongs
in `asyncio.to_thread`.

The first tier is wider, because a slot takes three iterations of the event loop to change hands, however short its job.
With few slots, a loop that is busy with streams would prepare too few requests to keep their keys' shares in use.
"""

import asyncio
import bisect
import contextvars
import functools
import os
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import ParamSpec, TypeVar

from tokenloom_proto.rotation import RotatingSemaphore

TIER_ENDS_S = (0.002, 0.02, 0.5)  # the CPU time at which a job leaves each tier but the last
_HALF_THE_CORES = (os.cpu_count() or 1) // 2
TIER_SLOTS = (24, 4, min(8, max(2, _HALF_THE_CORES)), 1)  # how many jobs each tier runs at once
NUM_SHORT_TIERS = 2
OVERSTAY_S = 0.2  # a job that never gives way runs on after this, but without its slot in a short tier
MAX_THREADS = 4096  # a job that waits for a lower tier keeps its thread

P = ParamSpec("P")
T = TypeVar("T")

_threads = ThreadPoolExecutor(MAX_THREADS, "worker")
_current_job: contextvars.ContextVar["_Job | None"] = contextvars.ContextVar("job", default=None)
_current_key_name = contextvars.ContextVar("key_name", default="")


async def off_loop(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Calls the function on a thread. If the caller is cancelled, the function ends at its next `give_way`.

    A single call into C or Rust that keeps the GIL still stops the event loop, so make each such call a short one.
    """
    job = _Job()
    await job.enter(0)
    work = functools.partial(function, *args, **kwargs)
    context = contextvars.copy_context()
    try:
        return await job.loop.run_in_executor(_threads, context.run, job.run, work)
    finally:
        job.end()


def work_for(key_name: str) -> None:
    """Has the jobs of this task, and of the tasks that it starts, wait in this key's line."""
    _current_key_name.set(key_name)


def give_way(expected_s: float = 0) -> None:
    """Lets shorter jobs go first, and ends a job that was cancelled. Outside `off_loop` it does nothing.

    Call it in every long loop. Before a step that cannot be interrupted, pass the CPU time that the step may take.
    """
    job = _current_job.get()
    if job is None:
        return
    if job.is_over:
        raise asyncio.CancelledError
    used_s = time.thread_time() - job.started_at
    tier = bisect.bisect(TIER_ENDS_S, used_s + expected_s)
    if tier > job.tier:
        asyncio.run_coroutine_threadsafe(job.enter(tier), job.loop).result()


def giving_way(items: Iterable[T]) -> Iterator[T]:
    """Yields the items, with a `give_way` before each."""
    for item in items:
        give_way()
        yield item


@functools.cache
def _tiers(loop: asyncio.AbstractEventLoop) -> list[RotatingSemaphore]:
    return [RotatingSemaphore(count) for count in TIER_SLOTS]


class _Job:
    """One call of `off_loop`. It holds a slot of at most one tier at a time.

    `run` is called on the job's thread, and all other methods on the event loop.
    """

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.tier = 0
        self.started_at = 0.0  # on its thread's CPU clock
        self.is_over = False  # its caller no longer waits
        self._is_running = False
        self._key_name = _current_key_name.get()
        self._slot: RotatingSemaphore | None = None
        self._overstay: asyncio.TimerHandle | None = None
        self._waiter: asyncio.Task[None] | None = None

    def run(self, work: Callable[[], T]) -> T:
        self._is_running = True
        try:
            self.started_at = time.thread_time()
            _current_job.set(self)
            if self.is_over:
                raise asyncio.CancelledError
            return work()
        finally:
            self._is_running = False
            if self.is_over:
                self.loop.call_soon_threadsafe(self._leave)

    async def enter(self, tier: int) -> None:
        """Gives up its slot, and waits for one in this tier."""
        self._leave()
        if self.is_over:
            raise asyncio.CancelledError
        self.tier = tier
        slot = _tiers(self.loop)[tier]
        self._waiter = asyncio.current_task()
        try:
            await slot.acquire((self._key_name, ""))  # a key's connections share one line
        finally:
            self._waiter = None
        self._slot = slot
        if tier < NUM_SHORT_TIERS:
            self._overstay = self.loop.call_later(OVERSTAY_S, self._leave)

    def end(self) -> None:
        """A long job keeps its slot until its thread stops, so that leaving is no way to run more of them at once."""
        self.is_over = True
        if self._waiter:
            self._waiter.cancel()
        if self.tier < NUM_SHORT_TIERS or not self._is_running:
            self._leave()

    def _leave(self) -> None:
        if self._overstay:
            self._overstay.cancel()
            self._overstay = None
        if self._slot:
            self._slot.release()
            self._slot = None
