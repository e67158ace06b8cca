"""Shares the event loop when more requests arrive than it can start at once."""

import asyncio
from collections import deque
from collections.abc import Callable

REQUESTS_PER_TURN = 4
CROWD = 16  # connections in one turn; more are then waiting to be accepted, and a probe may be among them


class Turnstile:
    """Spreads a burst of requests over many short turns of the loop, so that probes and streams go on between them."""

    def __init__(self) -> None:
        self.num_accepted = 0  # since the last turn
        self._waiting: deque[Callable[[], None]] = deque()

    def enter(self, start: Callable[[], None]) -> None:
        if not self._waiting:
            asyncio.get_running_loop().call_soon(self._turn)
        self._waiting.append(start)

    def _turn(self) -> None:
        loop = asyncio.get_running_loop()
        count = 1 if self.num_accepted >= CROWD else REQUESTS_PER_TURN
        self.num_accepted = 0
        for _ in range(min(count, len(self._waiting))):
            loop.call_soon(self._waiting.popleft())
        if self._waiting:
            loop.call_soon(self._turn)
