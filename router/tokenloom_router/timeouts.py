"""The operator's limits on how long a call may wait, and take."""

import asyncio
import time
from collections.abc import Sequence

from tokenloom_proto.errors import Overloaded, TimedOut, TokenloomError
from tokenloom_router.call import Call
from tokenloom_router.settings import RouterSettings


def time_left(limit_s: float | None, received_at: float) -> float | None:
    return limit_s and received_at + limit_s - time.monotonic()


def timed_out(settings: RouterSettings) -> TimedOut:
    return TimedOut(f"The request was not finished within the --request-timeout of {settings.request_timeout:g} s")


class TimedCall(Call):
    _timers: Sequence[asyncio.TimerHandle] = ()

    def start_timers(self, settings: RouterSettings) -> None:
        def end_wait() -> None:
            if not any(t.outputs for t in self._tickets.values()) and not any(c.finish for c in self.choices):
                self._expire(Overloaded(f"Model is overloaded: no token came within {settings.queue_timeout:g} s"))

        limits = [
            (settings.queue_timeout, end_wait),
            (time_left(settings.request_timeout, self.received_at), lambda: self._expire(timed_out(settings))),
        ]
        self._timers = [asyncio.get_running_loop().call_later(s, end) for s, end in limits if s is not None]

    def close(self) -> None:
        for timer in self._timers:
            timer.cancel()
        super().close()

    def _expire(self, error: TokenloomError) -> None:
        for choice in self.choices:
            self._deliver(choice, error)
        for ticket in self._tickets.values():  # at once, even if the client has stopped reading
            self._queue.remove(ticket)
