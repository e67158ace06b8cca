"""Shares the event loop when more requests arrive than it can start at once."""

import asyncio
from collections import deque
from collections.abc import Callable

REQUESTS_PER_ITERATION = 4
CROWD = 16  # new connections in one iteration; more are then waiting to be accepted, and a probe may be among them


class Turnstile:
    """Starts only a few requests in each iteration of the event loop, so that probes and streams go on between them."""

    def __init__(self) -> None:
        self._num_accepted = 0  # connections, since requests were last started
        self._waiting: deque[Callable[[], None]] = deque()

    def count_connection(self) -> None:
        self._num_accepted += 1

    def enter(self, start: Callable[[], None]) -> None:
        """Has `start` called once the requests that came earlier have been started."""
        if not self._waiting:
            asyncio.get_running_loop().call_soon(self._start_some)
        self._waiting.append(start)

    def _start_some(self) -> None:
        loop = asyncio.get_running_loop()
        count = 1 if self._num_accepted >= CROWD else REQUESTS_PER_ITERATION
        self._num_accepted = 0
        for _ in range(min(count, len(self._waiting))):
            loop.call_soon(self._waiting.popleft())
        if self._waiting:
            loop.call_soon(self._start_some)
