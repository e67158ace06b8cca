"""Lets callers alternate at work that is done one piece at a time, so that one's backlog does not hold up another."""

import asyncio
import contextlib
import threading
from collections import OrderedDict, deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Generic, TypeVar

T = TypeVar("T")
Path = tuple[str, str]  # an owner, and one of its connections


class Rotation(Generic[T]):
    """A queue in which owners alternate, and so do each owner's connections. A connection's items keep their order."""

    def __init__(self) -> None:
        self._owners: OrderedDict[str, OrderedDict[str, deque[T]]] = OrderedDict()

    def add(self, path: Path, item: T) -> None:
        owner, client = path
        clients = self._owners.setdefault(owner, OrderedDict())
        clients.setdefault(client, deque()).append(item)

    def take(self) -> T | None:
        if not self._owners:
            return None
        owner, clients = self._owners.popitem(last=False)
        client, items = clients.popitem(last=False)
        item = items.popleft()
        if items:
            clients[client] = items
        if clients:
            self._owners[owner] = clients
        return item


class RotatingWorker:
    """One thread, which runs callers' jobs in rotation. Any thread may submit one."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._lock = threading.Lock()
        self._jobs = Rotation[Callable[[], None]]()

    def submit(self, path: Path, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            self._jobs.add(path, partial(_run, work, future))
        self._thread.submit(self._run_next)
        return future

    def _run_next(self) -> None:
        with self._lock:
            job = self._jobs.take()
        assert job  # this runs once for each job
        job()


class RotatingSemaphore:
    """A semaphore for asyncio, whose slots go in rotation to those who wait for one."""

    def __init__(self, num_slots: int) -> None:
        self._num_free = num_slots
        self._waiters = Rotation[asyncio.Future[None]]()

    @contextlib.asynccontextmanager
    async def held_by(self, path: Path) -> AsyncIterator[None]:
        await self.acquire(path)
        try:
            yield
        finally:
            self.release()

    async def acquire(self, path: Path) -> None:
        if self._num_free:
            self._num_free -= 1
            return
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiters.add(path, turn)
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():  # a slot had just been passed to it
                self.release()
            raise

    def release(self) -> None:
        while turn := self._waiters.take():
            if not turn.cancelled():
                turn.set_result(None)
                return
        self._num_free += 1


def _run(work: Callable[[], T], future: Future[T]) -> None:
    if not future.set_running_or_notify_cancel():
        return
    try:
        future.set_result(work())
    except BaseException as error:  # a panic in a Rust library is no Exception
        future.set_exception(error)
