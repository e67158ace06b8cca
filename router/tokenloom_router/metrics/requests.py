"""What is logged, counted and traced about each HTTP request and each call. Never its text."""

import logging
import secrets
from collections.abc import Awaitable, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenloom_proto import tracing
from tokenloom_proto.errors import GenerationFailed, InvalidRequest, Overloaded, TokenloomError
from tokenloom_router.dispatch.queue import Queue
from tokenloom_router.metrics.token_times import SECONDS
from tokenloom_router.request import Request, Tag
from tokenloom_router.serving.submission import Submission
from tokenloom_router.settings import RouterSettings

log = logging.getLogger(__name__)

MAX_LABEL_SETS = 1000  # further ones are counted as "other"
TOKENS = [2**i for i in range(19)]
METHODS = ("GET", "HEAD", "OPTIONS", "POST", "PUT", "DELETE")
REFUSALS = {400: "validation", 413: "validation", 422: "validation", 429: "overloaded"}
OUTCOME = "tokenloom.outcome"


class Observer:
    def __init__(self, settings: RouterSettings, queue: Queue) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        registry = self.registry = CollectorRegistry()
        self._settings = settings
        self._label_sets: set[tuple[str, ...]] = set()
        # TGI's counters have no `_total`, which the library would add to a Counter.
        self._count = Gauge("tgi_request_count", "Requests", registry=registry)
        self._success = Gauge("tgi_request_success", "Requests that finished", registry=registry)
        self._failure = Gauge("tgi_request_failure", "Requests that did not", ["err"], registry=registry)
        for failure in ("validation", "overloaded", "generation", "dropped"):  # or a rate would miss the first
            self._failure.labels(failure)
        room = Gauge("tokenloom_queue_room", "Sequences that would still be let in", registry=registry)
        room.set_function(lambda: max(0, queue.room))
        self._replies = Counter("tokenloom_http_requests", "HTTP requests", ["route", "status"], registry=registry)

        def histogram(name: str, buckets: Sequence[float]) -> Histogram:
            return Histogram(f"tgi_request_{name}", name.replace("_", " "), buckets=buckets, registry=registry)

        phases = ("validation", "queue", "inference", "mean_time_per_token")
        self._seconds = {"total": histogram("duration", SECONDS)} | {
            p: histogram(f"{p}_duration", SECONDS) for p in phases
        }
        self._lengths = [histogram(name, TOKENS) for name in ("input_length", "generated_tokens")]
        self._max_new_tokens = histogram("max_new_tokens", TOKENS)
        self._tokens = [
            Counter(f"tokenloom_{kind}_tokens", f"{kind} tokens", settings.custom_labels, registry=registry)
            for kind in ("prompt", "generated", "cached_prompt")
        ]

    def refused(self, requests: Sequence[Request], error: TokenloomError) -> None:
        for request in requests[:1]:
            self._record(request.tag, _failure(error))

    def ended(self, call: Submission) -> None:
        is_dropped = any(choice.finish == "abort" for choice in call.choices)
        outcome = _failure(call.error) if call.error else "dropped" if is_dropped else ""
        seconds = call.seconds()
        counted = [choice for choice in call.choices if choice.request.tag.is_counted]
        for choice in counted:
            counts = (len(choice.prompt_ids), choice.num_tokens, choice.cached_tokens)
            labels = self._labels(choice.request.tag)
            for count, lengths in zip(counts, self._lengths, strict=False):
                lengths.observe(count)
            for count, tokens in zip(counts, self._tokens, strict=True):
                (tokens.labels(*labels) if labels else tokens).inc(count)
            if most := choice.request.stopping.max_new_tokens or choice.request.default_max_new_tokens:
                self._max_new_tokens.observe(most)
        seconds["mean_time_per_token"] = seconds["inference"] / max(1, *(c.num_tokens for c in call.choices))
        if counted and not outcome:
            for phase, value in seconds.items():
                self._seconds[phase].observe(value)
        prompt, new = sum(len(c.prompt_ids) for c in call.choices), sum(c.num_tokens for c in call.choices)
        if isinstance(call.error, GenerationFailed):
            log.warning(f"A request failed: {call.error}")
        tag, span = call.choices[0].request.tag, call.span
        self._record(tag, outcome, prompt_tokens=prompt, generated_tokens=new, seconds=round(seconds["total"], 3))

        span.error = type(call.error).__name__ if call.error else ""
        span.attributes |= {"gen_ai.usage.input_tokens": prompt, "gen_ai.usage.output_tokens": new}
        span.attributes |= {"gen_ai.response.id": tag.id, "tokenloom.sequences": len(call.choices)}
        span.add_phase("validation", call.received_at, call.validated_at)
        span.add_phase("queue", call.validated_at, call.validated_at + seconds["queue"])
        span.end()

    def answered(self, method: str, route: str, status: int, span: tracing.Span) -> None:
        self._replies.labels(route, status).inc()
        if method in ("POST", "PUT") and status in REFUSALS and OUTCOME not in span.attributes:  # before any call
            self._record(Tag(id=span.carrier[tracing.REQUEST_ID]), REFUSALS[status])
        span.name, span.error = f"{method} {route}", str(status) if status >= 500 else ""
        span.attributes |= {"http.request.method": method, "http.route": route, "http.response.status_code": status}
        span.end()

    def _record(self, tag: Tag, failure: str, **figures: float) -> None:
        outcome = failure or "ok"
        if span := tracing.current.get():
            span.attributes[OUTCOME] = outcome
        if tag.is_counted:
            self._count.inc()
            (self._failure.labels(failure) if failure else self._success).inc()
        if tag.is_logged and self._settings.log_requests:
            conversation = f" conversation_id={tag.conversation_id!a}" if tag.conversation_id else ""
            details = " tokens={prompt_tokens}+{generated_tokens} seconds={seconds:.3f}" if figures else ""
            fields = {"id": tag.id, "conversation_id": tag.conversation_id, "outcome": outcome, **figures}
            log.info(f"Request id={tag.id!a}{conversation} outcome={outcome}{details.format(**figures)}", extra=fields)

    def _labels(self, tag: Tag) -> tuple[str, ...]:
        values = tuple(tag.labels.get(name, "") for name in self._settings.custom_labels)
        if len(self._label_sets) < MAX_LABEL_SETS:
            self._label_sets.add(values)
        return values if values in self._label_sets else ("other",) * len(values)


def _failure(error: TokenloomError) -> str:
    if isinstance(error, Overloaded):
        return "overloaded"
    return "validation" if isinstance(error, InvalidRequest) else "generation"


class Observed:
    """Middleware that gives each request an id and a span."""

    def __init__(self, app: ASGIApp, observer: Observer) -> None:
        self._app, self._observer = app, observer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        parent = {tracing.REQUEST_ID: secrets.token_hex(16)} | tracing.carrier_of(Headers(scope=scope))
        method = scope["method"] if scope["method"] in METHODS else "_OTHER"
        is_poll = method in METHODS[:3] and "traceparent" not in parent  # probes and scrapes would bury the rest
        tracing.current.set(span := tracing.Span("" if is_poll else method, parent, "SERVER"))
        header, status = (tracing.REQUEST_ID.encode(), parent[tracing.REQUEST_ID].encode()), 499  # the client left

        def send_with_id(message: Message) -> Awaitable[None]:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*(old for old in message.get("headers", ()) if old[0] != header[0]), header]
            return send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception:
            status = 500
            raise
        finally:
            self._observer.answered(method, getattr(scope.get("endpoint"), "path", "other"), status, span)
