"""All the sequences of one HTTP request, as one stream of events."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from functools import partial

from tokenloom_proto.errors import TokenloomError
from tokenloom_router.choice import Choice, Event
from tokenloom_router.queue import Delivery, Queue, Ticket
from tokenloom_router.request import ValidRequest
from tokenloom_text.tokenizer import Tokenizer


class Call:
    """Whoever makes one must close it."""

    def __init__(self, requests: list[ValidRequest], tokenizer: Tokenizer, queue: Queue) -> None:
        queue.check_room()
        samples = [(valid, sample) for valid in requests for sample in range(valid.request.n)]
        self.choices = [Choice(index, valid, sample, tokenizer) for index, (valid, sample) in enumerate(samples)]
        self._queue = queue
        self._unfed = deque(self.choices)
        self._tickets: dict[Choice, Ticket] = {}
        self._inbox: list[tuple[Choice, Delivery]] = []
        self._has_mail = asyncio.Event()
        self._feed()

    async def __aiter__(self) -> AsyncIterator[list[Event]]:
        """Everything that has arrived comes at once, so a router that falls behind does less work per token."""
        while self._tickets:
            await self._has_mail.wait()
            self._has_mail.clear()
            inbox, self._inbox, events = self._inbox, [], []
            try:
                for choice, delivery in inbox:
                    events += self._read(choice, delivery)
                self._feed()
            except TokenloomError:
                self.close()
                yield events
                raise
            if events:
                yield events

    async def finished(self) -> list[Choice]:
        async for _ in self:
            pass
        return self.choices

    def close(self) -> None:
        while self._tickets:
            self._queue.remove(self._tickets.popitem()[1])

    def _read(self, choice: Choice, delivery: Delivery) -> list[Event]:
        if choice.finish:
            return []
        if isinstance(delivery, TokenloomError):
            raise delivery
        events = choice.add(delivery)
        if events and events[-1].finish:
            self._queue.remove(self._tickets.pop(choice))
        else:
            self._queue.mark_read(self._tickets[choice], choice.num_tokens)
        return events

    def _feed(self) -> None:
        """A large call goes in bit by bit, and leaves half of the queue to others."""
        while self._unfed and self._queue.room > 0 and len(self._tickets) < max(1, self._queue.capacity // 2):
            choice = self._unfed.popleft()
            self._tickets[choice] = self._queue.add(choice.sequence(), partial(self._deliver, choice))

    def _deliver(self, choice: Choice, delivery: Delivery) -> None:
        self._inbox.append((choice, delivery))
        self._has_mail.set()
