"""All the sequences of one HTTP request, as one stream of events."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable
from functools import partial

from tokenloom_proto import tracing
from tokenloom_proto.errors import GenerationFailed, Overloaded, TimedOut, TokenloomError, Unavailable
from tokenloom_proto.key_limits import Meter
from tokenloom_proto.throttle import Throttle
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.audit.auditor import Auditor
from tokenloom_router.dispatch.dispatcher import Dispatcher
from tokenloom_router.dispatch.places import Place
from tokenloom_router.dispatch.ticket import Delivery, Ticket, TokenTimer, holder_of
from tokenloom_router.request import Sender
from tokenloom_router.serving.choice import Choice, Event
from tokenloom_router.settings import RouterSettings

MAX_TRACED_SEQUENCES = 16  # of one submission
SLICE_S = 0.01  # a submission that has more than this to read lets others run in between
REST_S = 0.002  # for so long, since one iteration of the event loop takes in only one of a shard's messages


def time_left(settings: RouterSettings, received_at: float) -> float | None:
    """Returns the seconds until a request's --request-timeout, or None if there is none."""
    if settings.request_timeout is None:
        return None
    return received_at + settings.request_timeout - time.monotonic()


def timed_out(settings: RouterSettings) -> TimedOut:
    return TimedOut(f"The request was not finished within the --request-timeout of {settings.request_timeout:g} s")


class Submission:
    """Feeds a request's choices to the dispatcher, turns what comes back into events, and keeps the timeouts.

    It owns the request's place, and a ticket for each choice that is under way. Outputs wait in an inbox until the
    dialect iterates, so a slow client pauses its own sequences and no others. An error in one choice ends them all. It
    must be closed in the end.
    """

    def __init__(
        self,
        choices: list[Choice],
        dispatcher: Dispatcher,
        settings: RouterSettings,
        *,
        sender: Sender,
        place: Place,
        meter: Meter | None,
        auditor: Auditor,
        received_at: float,
        waited_s: float,
        time_tokens: Callable[[Choice, float], TokenTimer],
        on_choice_finished: Callable[[], None],
    ) -> None:
        self.choices = choices
        self.sender = sender
        self.error: TokenloomError | None = None
        self.received_at = received_at
        self.validated_at = time.monotonic()
        self.token_timers: dict[Choice, TokenTimer] = {}  # of the choices that have been queued
        parent = tracing.current_carrier()
        self.span = tracing.Span("call" if "traceparent" in parent else "", parent, at=received_at)

        self._waited_s = waited_s  # for the model to load
        self._dispatcher = dispatcher
        self._throttle = Throttle(meter) if meter else None
        self._auditor = auditor
        self._settings = settings
        self._time_tokens = time_tokens
        self._on_choice_finished = on_choice_finished
        self._place = place
        self._share = pb.Share(
            owner=sender.name,
            request=place.number,
            crosses_priority=sender.crosses_priority,
            num_sequences=len(choices),
        )
        self._unended = set(choices)
        self._unfed = deque(choices)
        self._tickets: dict[Choice, Ticket] = {}
        self._inbox: deque[tuple[Choice, Delivery | None]] = deque()  # None aborts the choice
        self._has_mail = asyncio.Event()
        self._feed()
        self._first_ticket = self._tickets[choices[0]]
        self._timers = self._start_timers()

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
        """Reads all events, and returns the choices, which have collected them."""
        async for _ in self:
            pass
        return self.choices

    def seconds(self) -> dict[str, float]:
        """Returns the time spent so far, in all and in each phase."""
        now = time.monotonic()
        sent_at = self._first_ticket.first_sent_at or now
        return {
            "total": now - self.received_at,
            "validation": self.validated_at - self.received_at - self._waited_s,
            "queue": sent_at - self.validated_at + self._waited_s,
            "inference": now - sent_at,
        }

    def abort(self, choices: Iterable[Choice]) -> None:
        """Ends some of its choices, with an error unless their dialect can report an abort in a reply."""
        for choice in choices:
            error = None if choice.request.tag.survives_abort else GenerationFailed("The request was aborted")
            self._end(choice, error)

    def close(self) -> None:
        for timer in self._timers:
            timer.cancel()
        if self._throttle:
            self._throttle.close(is_refused=isinstance(self.error, Overloaded | Unavailable))
        while self._tickets:
            _, ticket = self._tickets.popitem()
            self._dispatcher.remove(ticket)
        self._place.release()
        for choice in self.choices:
            choice.drop()
        self._on_choice_finished()

    def _feed(self) -> None:
        """Queues further choices.

        A large submission goes in bit by bit and takes at most half of the queue, but always has one ticket.
        """
        while self._unfed:
            if self._tickets and not self._has_room_for(self._unfed[0]):
                return
            choice = self._unfed.popleft()
            if not choice.finish:
                ticket = self._make_ticket(choice)
                self._tickets[choice] = ticket
                self._auditor.pick(ticket)
                self._dispatcher.add(ticket)

    def _has_room_for(self, choice: Choice) -> bool:
        queue = self._dispatcher.queue
        if len(self._tickets) >= queue.capacity // 2:
            return False
        return queue.has_room_for(holder_of(self._share, choice.request.priority))

    def _make_ticket(self, choice: Choice) -> Ticket:
        sequence = choice.own_fields()
        sequence.share.CopyFrom(self._share)
        if self.span.name and choice.index < MAX_TRACED_SEQUENCES:
            tracing.write_trace(self.span.carrier, sequence.trace)
        sequence.reports_wait = True
        timer = self._time_tokens(choice, self.received_at)
        self.token_timers[choice] = timer
        deliver = partial(self._deliver, choice)
        return Ticket(sequence, deliver, shared=choice.shared_parts, hint=choice.request.hint, timer=timer)

    def _deliver(self, choice: Choice, delivery: Delivery | None) -> None:
        self._inbox.append((choice, delivery))
        self._has_mail.set()

    def _read(self, choice: Choice, delivery: Delivery | None) -> list[Event]:
        if choice.finish:
            return []
        if isinstance(delivery, TokenloomError):
            raise delivery
        if delivery is None:
            event = choice.abort()
            self._on_finished(choice)
            return [event]

        ticket = self._tickets[choice]
        assert ticket.fingerprints
        events = choice.add(delivery, ticket.fingerprints.model)
        if choice.finish:
            if ticket.is_audited:
                self._auditor.take(choice.id, ticket, choice.tokens, bytes(choice.pooled))
            self._on_finished(choice)
        elif self._throttle:
            let_run = partial(self._dispatcher.mark_read, ticket, choice.num_tokens)
            self._throttle.advance(choice.index, choice.num_tokens, let_run)
        else:
            self._dispatcher.mark_read(ticket, choice.num_tokens)
        return events

    def _on_finished(self, choice: Choice) -> None:
        if self._throttle:
            self._throttle.finish(choice.index, choice.num_tokens)
        if ticket := self._tickets.pop(choice, None):  # one that was aborted before it was fed has none
            self._dispatcher.remove(ticket)
        self._note_ended(choice)
        self._on_choice_finished()

    def _note_ended(self, choice: Choice) -> None:
        self._unended.discard(choice)
        if not self._unended:
            self._place.release()

    def _end(self, choice: Choice, error: TokenloomError | None) -> None:
        self._deliver(choice, error)
        if ticket := self._tickets.get(choice):  # its room is freed at once, even if the client has stopped reading
            self._dispatcher.remove(ticket)
        self._note_ended(choice)

    def _start_timers(self) -> list[asyncio.TimerHandle]:
        """The wait for the model's load counts toward --queue-timeout."""
        loop = asyncio.get_running_loop()
        timers = []
        if self._settings.queue_timeout is not None:
            timers.append(loop.call_later(self._settings.queue_timeout - self._waited_s, self._on_queue_timeout))
        left_s = time_left(self._settings, self.received_at)
        if left_s is not None:
            timers.append(loop.call_later(left_s, self._on_request_timeout))
        return timers

    def _on_queue_timeout(self) -> None:
        has_output = any(ticket.has_output for ticket in self._tickets.values())
        if has_output or any(choice.finish for choice in self.choices):
            return
        problem = f"Model is overloaded: no token came within {self._settings.queue_timeout:g} s"
        for choice in self.choices:
            self._end(choice, Overloaded(problem))

    def _on_request_timeout(self) -> None:
        for choice in self.choices:
            self._end(choice, timed_out(self._settings))
