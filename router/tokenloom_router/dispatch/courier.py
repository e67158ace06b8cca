"""Shares the event loop when outputs arrive faster than they can be written to their clients."""

import asyncio
import time

from tokenloom_router.dispatch.ticket import Deliver, Delivery

SHORTEST_HOLD_S = 0.002
LONGEST_HOLD_S = 0.01


class Courier:
    """Hands outputs to their readers in rounds, in the order in which they came.

    After a round that kept the event loop busy, it holds the next for as long again. A router that falls behind thus
    reads several steps, and then wakes each stream once and writes to it once.
    """

    def __init__(self) -> None:
        self._held: list[tuple[Deliver, Delivery]] = []
        self._is_round_due = False

    def send(self, deliver: Deliver, delivery: Delivery) -> None:
        self._held.append((deliver, delivery))
        if not self._is_round_due:
            self._is_round_due = True
            asyncio.get_running_loop().call_soon(self._run_round)

    def _run_round(self) -> None:
        if not self._held:
            self._is_round_due = False
            return
        started_at = time.monotonic()
        held = self._held
        self._held = []
        for deliver, delivery in held:
            deliver(delivery)
        # This runs after the tasks that were just woken, so their work counts as the round's.
        asyncio.get_running_loop().call_soon(self._schedule_round, started_at)

    def _schedule_round(self, last_started_at: float) -> None:
        took_s = time.monotonic() - last_started_at
        if took_s < SHORTEST_HOLD_S:
            self._run_round()
        else:
            asyncio.get_running_loop().call_later(min(took_s, LONGEST_HOLD_S), self._run_round)
