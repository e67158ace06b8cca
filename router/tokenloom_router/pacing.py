"""Two ways to share the event loop when there is more work than it can do at once."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

from tokenloom_router.ticket import Delivery

REQUESTS_PER_TURN = 4
CROWD = 16  # connections in one turn; more are then waiting to be accepted, and a probe may be among them
SHORTEST_HOLD_S, LONGEST_HOLD_S = 0.002, 0.01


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


class Courier:
    """Hands outputs to their calls. After a round that kept the loop busy, it holds the next for as long again.

    A router that falls behind thus reads several steps, and then wakes each stream once and writes to it once.
    """

    def __init__(self) -> None:
        self._held: list[tuple[Callable[[Delivery], None], Delivery]] = []
        self._is_busy = False

    def send(self, deliver: Callable[[Delivery], None], delivery: Delivery) -> None:
        self._held.append((deliver, delivery))
        if not self._is_busy:
            self._is_busy = True
            asyncio.get_running_loop().call_soon(self._round)

    def _round(self) -> None:
        start = time.monotonic()
        held, self._held = self._held, []
        self._is_busy = bool(held)
        for deliver, delivery in held:
            deliver(delivery)
        if held:
            asyncio.get_running_loop().call_soon(self._hold, start)  # after the tasks that were just woken

    def _hold(self, start: float) -> None:
        if (took_s := time.monotonic() - start) < SHORTEST_HOLD_S:
            self._round()
        else:
            asyncio.get_running_loop().call_later(min(took_s, LONGEST_HOLD_S), self._round)
