"""Lets a task wait for a condition on state that plain callbacks change."""

import asyncio
from collections.abc import Callable


class Notifier:
    """A condition variable without a lock: unlike `asyncio.Condition`, it can be notified outside a coroutine."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        """Has every waiter check its condition again, in the event loop's next iteration."""
        self._event.set()
        self._event.clear()

    async def wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._event.wait()
