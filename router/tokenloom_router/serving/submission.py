"""All the sequences of one HTTP request, as one stream of events."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from functools import partial

from tokenloom_proto import tracing
from tokenloom_proto.errors import GenerationFailed, Overloaded, TimedOut, TokenloomError
from tokenloom_router.dispatch.queue import Queue
from tokenloom_router.dispatch.ticket import Delivery, Ticket
from tokenloom_router.metrics.token_times import Pace
from tokenloom_router.request import ValidRequest
from tokenloom_router.serving.choice import Choice, Event
from tokenloom_router.settings import RouterSettings
from tokenloom_text.tokenizer import Tokenizer

MAX_TRACED_SEQUENCES = 16  # of one call
SLICE_S = 0.01  # a call that has more than this to read lets others run in between
REST_S = 0.002  # for so long, since one turn of the event loop takes in only one of a shard's messages


def time_left(settings: RouterSettings, received_at: float) -> float | None:
    return settings.request_timeout and received_at + settings.request_timeout - time.monotonic()


def timed_out(settings: RouterSettings) -> TimedOut:
    return TimedOut(f"The request was not finished within the --request-timeout of {settings.request_timeout:g} s")


class Submission:
    """Whoever makes one must close it."""

    def __init__(
        self,
        requests: list[ValidRequest],
        tokenizer: Tokenizer,
        queue: Queue,
        settings: RouterSettings,
        received_at: float,
    ) -> None:
        queue.check_room()
        samples = [(valid, sample) for valid in requests for sample in range(valid.request.n)]
        self.choices = [Choice(index, valid, sample, tokenizer) for index, (valid, sample) in enumerate(samples)]
        self.error: TokenloomError | None = None
        self.received_at, self.validated_at = received_at, time.monotonic()
        parent = tracing.current_carrier()
        self.span = tracing.Span("call" if "traceparent" in parent else "", parent, at=received_at)
        self._queue = queue
        self._unfed = deque(self.choices)
        self._tickets: dict[Choice, Ticket] = {}
        self._inbox: deque[tuple[Choice, Delivery | None]] = deque()  # None aborts
        self._has_mail = asyncio.Event()
        self._feed()
        self._first_ticket = self._tickets[self.choices[0]]
        limits = [(settings.queue_timeout, self._end_wait), (time_left(settings, received_at), self._time_out)]
        self._timers = [asyncio.get_running_loop().call_later(s, end, settings) for s, end in limits if s is not None]

    async def __aiter__(self) -> AsyncIterator[list[Event]]:
        """Everything that has arrived comes at once, so a router that falls behind does less work per token."""
        while self._tickets:
            await self._has_mail.wait()
            events: list[Event] = []
            deadline = time.monotonic() + SLICE_S
            try:
                while self._inbox and time.monotonic() < deadline:
                    events += self._read(*self._inbox.popleft())
                self._feed()
            except TokenloomError as error:
                self.error = error
                self.close()
                yield events
                raise
            is_behind = bool(self._inbox)
            if not is_behind:
                self._has_mail.clear()
            if events:
                yield events
            if is_behind:
                await asyncio.sleep(REST_S)

    async def finished(self) -> list[Choice]:
        async for _ in self:
            pass
        return self.choices

    def seconds(self) -> dict[str, float]:
        """Spent so far, in all and in each phase."""
        now = time.monotonic()
        sent_at = self._first_ticket.sent_at or now
        return {
            "total": now - self.received_at,
            "validation": self.validated_at - self.received_at,
            "queue": sent_at - self.validated_at,
            "inference": now - sent_at,
        }

    def abort(self, is_meant: Callable[[Choice], bool]) -> None:
        for choice in filter(is_meant, self.choices):
            self._end(
                choice, None if choice.request.tag.survives_abort else GenerationFailed("The request was aborted")
            )

    def close(self) -> None:
        for timer in self._timers:
            timer.cancel()
        while self._tickets:
            self._queue.remove(self._tickets.popitem()[1])
        for choice in self.choices:
            choice.finish = choice.finish or "abort"

    def _end_wait(self, settings: RouterSettings) -> None:
        if not any(t.outputs for t in self._tickets.values()) and not any(c.finish for c in self.choices):
            for choice in self.choices:
                self._end(choice, Overloaded(f"Model is overloaded: no token came within {settings.queue_timeout:g} s"))

    def _time_out(self, settings: RouterSettings) -> None:
        for choice in self.choices:
            self._end(choice, timed_out(settings))

    def _end(self, choice: Choice, error: TokenloomError | None) -> None:
        self._deliver(choice, error)
        if choice in self._tickets:  # at once, even if the client has stopped reading
            self._queue.remove(self._tickets[choice])

    def _read(self, choice: Choice, delivery: Delivery | None) -> list[Event]:
        if choice.finish:
            return []
        if isinstance(delivery, TokenloomError):
            raise delivery
        if not choice.fingerprint and delivery is not None:
            fingerprints = self._tickets[choice].fingerprint
            assert fingerprints
            choice.fingerprint, _ = fingerprints
        events = [choice.abort()] if delivery is None else choice.add(delivery)
        if not (events and events[-1].finish):
            self._queue.mark_read(self._tickets[choice], choice.num_tokens)
        elif choice in self._tickets:
            self._queue.remove(self._tickets.pop(choice))
        return events

    def _feed(self) -> None:
        """A large call goes in bit by bit, leaves half of the queue to others, and always keeps one place."""
        share = max(1, self._queue.capacity // 2)
        while self._unfed and (not self._tickets or (self._queue.room > 0 and len(self._tickets) < share)):
            choice = self._unfed.popleft()
            if not choice.finish:
                deliver, sequence = partial(self._deliver, choice), choice.sequence()
                if self.span.name and choice.index < MAX_TRACED_SEQUENCES:
                    tracing.write_trace(self.span.carrier, sequence.trace)
                self._tickets[choice] = self._queue.add(sequence, choice.request.route, deliver, choice.bulk)
                self._tickets[choice].pace = Pace(self.received_at) if choice.request.tag.is_counted else None

    def _deliver(self, choice: Choice, delivery: Delivery | None) -> None:
        self._inbox.append((choice, delivery))
        self._has_mail.set()
