"""Spreads out long work on the gRPC thread, which also delivers every stream's tokens and shares the engine's GIL."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from tokenloom_proto.rotation import Path, RotatingSemaphore, Rotation

SLICE_S = 0.01
WRITES_PER_PASS = 4


class Pacer:
    """Runs the callers' pieces of work in rotation, and follows each slice of work with a rest that is as long."""

    def __init__(self) -> None:
        self._lock = RotatingSemaphore(1)
        self._worked_s = 0.0  # CPU time since the last rest
        self._last_piece_at = 0.0

    @contextlib.asynccontextmanager
    async def piece(self, caller: Path) -> AsyncIterator[None]:
        """Enter this around one piece of work, which must not await anything."""
        async with self._lock.held_by(caller):
            rested_s = time.monotonic() - self._last_piece_at
            self._worked_s = max(0.0, self._worked_s - rested_s)
            if self._worked_s > SLICE_S:
                await asyncio.sleep(self._worked_s)
                self._worked_s = 0.0
            started = time.thread_time()
            try:
                yield
            finally:
                self._worked_s += time.thread_time() - started
                self._last_piece_at = time.monotonic()


class WritePacer:
    """Lets only a few of direct callers' messages be written in each pass of the event loop, in rotation.

    gRPC accepts a method's calls in the order of their arrival, and only one in a pass. So short passes shorten a
    newcomer's wait behind a burst of calls, and its tokens never wait behind another caller's.
    """

    def __init__(self) -> None:
        self._num_writes = 0  # in this pass
        self._waiters = Rotation[asyncio.Future[None]]()

    async def wait(self, caller: Path) -> None:
        """Call this before each write."""
        if self._num_writes < WRITES_PER_PASS:
            self._count_write()
        else:
            turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
            self._waiters.add(caller, turn)
            await turn

    def _count_write(self) -> None:
        if not self._num_writes:
            asyncio.get_running_loop().call_soon(self._begin_pass)
        self._num_writes += 1

    def _begin_pass(self) -> None:
        self._num_writes = 0
        while self._num_writes < WRITES_PER_PASS and (turn := self._waiters.take()):
            if not turn.cancelled():
                turn.set_result(None)
                self._count_write()
