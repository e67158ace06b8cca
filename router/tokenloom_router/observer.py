"""What is logged and counted about each call. Never its text."""

import logging
from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from tokenloom_proto.errors import InvalidRequest, Overloaded, TokenloomError
from tokenloom_router.call import Call
from tokenloom_router.queue import Queue
from tokenloom_router.request import Request, Tag
from tokenloom_router.settings import RouterSettings

log = logging.getLogger(__name__)

MAX_LABEL_SETS = 1000  # further ones are counted as "other"
SECONDS = [0.001 * 2**i for i in range(20)]
TOKENS = [2**i for i in range(19)]


class Observer:
    def __init__(self, settings: RouterSettings, queue: Queue) -> None:
        registry = self.registry = CollectorRegistry()
        self._settings = settings
        self._label_sets: set[tuple[str, ...]] = set()
        # TGI's counters have no `_total`, which the library would add to a Counter.
        self._count = Gauge("tgi_request_count", "Requests", registry=registry)
        self._success = Gauge("tgi_request_success", "Requests that finished", registry=registry)
        self._failure = Gauge("tgi_request_failure", "Requests that did not", ["err"], registry=registry)
        waiting = Gauge("tgi_queue_size", "Sequences waiting in the router", registry=registry)
        waiting.set_function(lambda: queue.num_waiting)
        running = Gauge("tgi_batch_current_size", "Sequences on the shard", registry=registry)
        running.set_function(lambda: len(queue.tickets) - queue.num_waiting)

        def histogram(name: str, buckets: Sequence[float]) -> Histogram:
            return Histogram(f"tgi_request_{name}", name.replace("_", " "), buckets=buckets, registry=registry)

        phases = ("validation", "queue", "inference", "mean_time_per_token")
        self._seconds = {"total": histogram("duration", SECONDS)} | {
            p: histogram(f"{p}_duration", SECONDS) for p in phases
        }
        self._lengths = [histogram(name, TOKENS) for name in ("input_length", "generated_tokens")]
        self._tokens = [
            Counter(f"tokenloom_{kind}_tokens", f"{kind} tokens", settings.custom_labels, registry=registry)
            for kind in ("prompt", "generated")
        ]

    def refused(self, requests: Sequence[Request], error: TokenloomError) -> None:
        kind = "overloaded" if isinstance(error, Overloaded) else "validation"
        for request in requests[:1]:
            self._record(request.tag, kind if isinstance(error, Overloaded | InvalidRequest) else "generation", "")

    def ended(self, call: Call) -> None:
        is_dropped = any(choice.finish == "abort" for choice in call.choices)
        outcome, seconds = "generation" if call.error else "dropped" if is_dropped else "", call.seconds()
        counted = [choice for choice in call.choices if choice.request.tag.is_counted]
        for choice in counted:
            counts, labels = (len(choice.prompt_ids), choice.num_tokens), self._labels(choice.request.tag)
            for count, lengths, tokens in zip(counts, self._lengths, self._tokens, strict=True):
                lengths.observe(count)
                (tokens.labels(*labels) if labels else tokens).inc(count)
        seconds["mean_time_per_token"] = seconds["inference"] / max(1, *(c.num_tokens for c in call.choices))
        for phase, value in seconds.items() if counted and not outcome else []:
            self._seconds[phase].observe(value)
        prompt, new = sum(len(c.prompt_ids) for c in call.choices), sum(c.num_tokens for c in call.choices)
        self._record(call.choices[0].request.tag, outcome, f" tokens={prompt}+{new} seconds={seconds['total']:.3f}")

    def _record(self, tag: Tag, failure: str, details: str) -> None:
        if tag.is_counted:
            self._count.inc()
            (self._failure.labels(failure) if failure else self._success).inc()
        if tag.is_logged and self._settings.log_requests:
            conversation = f" conversation_id={tag.conversation_id!a}" if tag.conversation_id else ""
            log.info(f"Request id={tag.id!a}{conversation} outcome={failure or 'ok'}{details}")

    def _labels(self, tag: Tag) -> tuple[str, ...]:
        values = tuple(tag.labels.get(name, "") for name in self._settings.custom_labels)
        if len(self._label_sets) < MAX_LABEL_SETS:
            self._label_sets.add(values)
        return values if values in self._label_sets else ("other",) * len(values)
