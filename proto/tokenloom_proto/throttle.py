"""Holds a request's sequences to their key's tokens a minute, in the router and on a shard's gRPC ports."""

import asyncio
from collections.abc import Callable
from functools import partial

from tokenloom_proto.key_limits import Meter

LONGEST_WAIT_S = 1  # before looking again, since another request may give tokens back, or the limit may be raised


class Throttle:
    """Lets a sequence run on only once its key has paid. Until then it pauses, as if its reader were slow.

    Sequences go by their index in the meter. Tokens that have been generated are never held back.
    """

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._retries: dict[int, Callable[[], None]] = {}  # of the sequences that are held, in the order of their turns
        self._timer: asyncio.TimerHandle | None = None

    def advance(self, index: int, num_generated: int, let_run: Callable[[], None]) -> None:
        """Calls `let_run` now, or else when the key has tokens again. It replaces the sequence's earlier one."""
        wait_s = self._meter.advance(index, num_generated)
        if not wait_s:
            self._retries.pop(index, None)
            let_run()
            return
        self._retries[index] = partial(self.advance, index, num_generated, let_run)
        if not self._timer:
            self._timer = asyncio.get_running_loop().call_later(min(wait_s, LONGEST_WAIT_S), self._try_again)

    def finish(self, index: int, num_generated: int) -> None:
        self._retries.pop(index, None)
        self._meter.finish(index, num_generated)

    def close(self, is_refused: bool) -> None:
        if self._timer:
            self._timer.cancel()
        self._retries.clear()
        self._meter.close(is_refused)

    def _try_again(self) -> None:
        self._timer = None
        for retry in list(self._retries.values()):
            retry()
