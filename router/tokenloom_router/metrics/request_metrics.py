"""The counters and histograms of requests, most of them under TGI's names."""

from collections.abc import Mapping, Sequence
from typing import Literal

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from tokenloom_router.metrics.histogram import SECONDS_BUCKETS
from tokenloom_router.request import Tag
from tokenloom_router.serving.choice import Choice

MAX_LABEL_SETS = 1000  # further ones are counted as "other"
TOKEN_BUCKETS = [2**i for i in range(19)]
FAILURES = ("validation", "overloaded", "generation", "dropped")

Outcome = Literal["ok", "validation", "overloaded", "generation", "dropped"]


class RequestMetrics:
    """Counts requests as they end. Clients choose the values of custom labels, so it bounds their combinations."""

    def __init__(self, registry: CollectorRegistry, custom_labels: Sequence[str]) -> None:
        def histogram(name: str, buckets: Sequence[float]) -> Histogram:
            return Histogram(f"tgi_request_{name}", name.replace("_", " "), buckets=buckets, registry=registry)

        def token_counter(kind: str) -> Counter:
            return Counter(f"tokenloom_{kind}_tokens", f"{kind} tokens", custom_labels, registry=registry)

        self._custom_labels = custom_labels
        self._label_sets: set[tuple[str, ...]] = set()

        # TGI's counters have no `_total`, which the library would add to a Counter.
        self._count = Gauge("tgi_request_count", "Requests", registry=registry)
        self._success = Gauge("tgi_request_success", "Requests that finished", registry=registry)
        self._failure = Gauge("tgi_request_failure", "Requests that did not", ["err"], registry=registry)
        for failure in FAILURES:  # each starts at 0, or a rate would miss the first
            self._failure.labels(failure)
        self._replies = Counter("tokenloom_http_requests", "HTTP requests", ["route", "status"], registry=registry)

        self._durations = {"total": histogram("duration", SECONDS_BUCKETS)}
        for phase in ("validation", "queue", "inference", "mean_time_per_token"):
            self._durations[phase] = histogram(f"{phase}_duration", SECONDS_BUCKETS)
        self._prompt_lengths = histogram("input_length", TOKEN_BUCKETS)
        self._generated_lengths = histogram("generated_tokens", TOKEN_BUCKETS)
        self._max_new_tokens = histogram("max_new_tokens", TOKEN_BUCKETS)
        self._prompt_tokens = token_counter("prompt")
        self._generated_tokens = token_counter("generated")
        self._cached_tokens = token_counter("cached_prompt")

    def count_reply(self, route: str, status: int) -> None:
        self._replies.labels(route, status).inc()

    def count_outcome(self, outcome: Outcome) -> None:
        self._count.inc()
        if outcome == "ok":
            self._success.inc()
        else:
            self._failure.labels(outcome).inc()

    def count_durations(self, seconds: Mapping[str, float]) -> None:
        for phase, value in seconds.items():
            self._durations[phase].observe(value)

    def count_tokens(self, choice: Choice) -> None:
        request = choice.request
        self._prompt_lengths.observe(len(choice.prompt_ids))
        self._generated_lengths.observe(choice.num_tokens)
        if max_new_tokens := request.stopping.max_new_tokens or request.default_max_new_tokens:
            self._max_new_tokens.observe(max_new_tokens)
        labels = self._label_values(request.tag)
        _add(self._prompt_tokens, labels, len(choice.prompt_ids))
        _add(self._generated_tokens, labels, choice.num_tokens)
        _add(self._cached_tokens, labels, choice.cached_tokens)

    def _label_values(self, tag: Tag) -> tuple[str, ...]:
        values = tuple(tag.labels.get(name, "") for name in self._custom_labels)
        if len(self._label_sets) < MAX_LABEL_SETS:
            self._label_sets.add(values)
        return values if values in self._label_sets else ("other",) * len(values)


def _add(counter: Counter, labels: tuple[str, ...], count: int) -> None:
    labelled = counter.labels(*labels) if labels else counter
    labelled.inc(count)
