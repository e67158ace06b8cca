"""Spreads out long work on the gRPC thread, which also delivers every stream's tokens and shares the engine's GIL."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from tokenloom_shard.rotation import Path, RotatingLock

SLICE_S = 0.01


class Pacer:
    """Runs the callers' pieces of work in rotation, and follows each slice of work with a rest that is as long."""

    def __init__(self) -> None:
        self._lock = RotatingLock()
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
