"""Shares the event loop when outputs arrive faster than they can be written to their clients."""

import asyncio
import time
from collections.abc import Callable

from tokenloom_router.dispatch.ticket import Delivery

SHORTEST_HOLD_S, LONGEST_HOLD_S = 0.002, 0.01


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
