"""Shares the event loop when more requests arrive than it can start at once."""

import asyncio
from collections import deque
from collections.abc import Callable

REQUESTS_PER_ITERATION = 4
CROWD = 16  # new connections in one iteration; more are then waiting to be accepted, and a probe may be among them
GATHER_S = 0.1  # the longest that a request waits because it has come before its Retry-After


class Turnstile:
    """Starts only a few requests in each iteration of the event loop, so that probes and streams go on between them.

    It also gathers the requests of clients that were told to wait and did not. A refusal costs far less among others
    than when it wakes the router by itself, and a client that retries at once cannot take a core from the model.
    """

    def __init__(self) -> None:
        self._num_accepted = 0  # connections, since requests were last started
        self._waiting: deque[Callable[[], None]] = deque()
        self._early: list[Callable[[], None]] = []

    def count_connection(self) -> None:
        self._num_accepted += 1

    def enter(self, start: Callable[[], None], is_early: bool = False) -> None:
        """Has `start` called once the requests that came earlier have been started."""
        if is_early:
            if not self._early:
                asyncio.get_running_loop().call_later(GATHER_S, self._let_early_ones_enter)
            self._early.append(start)
            return
        if not self._waiting:
            asyncio.get_running_loop().call_soon(self._start_some)
        self._waiting.append(start)

    def _let_early_ones_enter(self) -> None:
        for start in self._early:
            self.enter(start)
        self._early.clear()

    def _start_some(self) -> None:
        loop = asyncio.get_running_loop()
        count = 1 if self._num_accepted >= CROWD else REQUESTS_PER_ITERATION
        self._num_accepted = 0
        for _ in range(min(count, len(self._waiting))):
            loop.call_soon(self._waiting.popleft())
        if self._waiting:
            loop.call_soon(self._start_some)
