"""The metrics whose names begin with `tokenloom_model_`. Each has series for every listed model."""

from collections.abc import Iterator, Mapping
from typing import get_args

from prometheus_client import Metric

from tokenloom_router.metrics.histogram import Histogram
from tokenloom_router.metrics.model_monitor import ModelMonitor
from tokenloom_router.metrics.replica_loads import SHARD_TOTALS, Reading
from tokenloom_router.metrics.request_metrics import Outcome
from tokenloom_router.serving.listed_model import ListedModel
from tokenloom_router.serving.residency import State

UNAVAILABLE = "unavailable"  # the outcome of a request that its model's failure, or a timeout, kept from the queue
UNLOAD_REASONS = ("idle", "memory", "admin", "failure")  # a model that is removed has no series left


class ModelMetrics:
    """The families of one scrape. Every known value of a label has its series from the start, or a rate misses one."""

    def __init__(self) -> None:
        self._families: dict[str, Metric] = {}

    def __iter__(self) -> Iterator[Metric]:
        return iter(self._families.values())

    def add(self, listed: ListedModel, monitor: ModelMonitor, reading: Reading) -> None:
        model = {"model_name": monitor.name}
        self._add_residency(model, listed, monitor)
        self._add_requests(model, monitor)
        if listed.served:  # most lines are a histogram's, and most of a long list of models may never be used
            self._add_histograms(model, monitor)
        self._gauge("queue_room", "Requests that would still be let in", model, reading.queue_room)
        for state, count in ("up", reading.num_up), ("down", reading.num_down):
            self._gauge("replicas", "Shard groups, by whether they answered", model | {"state": state}, count)
        for name, meaning in SHARD_TOTALS.items():
            self._counter(name, meaning, model, monitor.replicas.totals[name])

    def _add_residency(self, model: dict[str, str], listed: ListedModel, monitor: ModelMonitor) -> None:
        for state in get_args(State):
            self._gauge("state", "1 for the state that it is in", model | {"state": state}, int(listed.state == state))
        self._gauge("open_requests", "Requests that keep it loaded", model, listed.num_open)
        self._gauge("waiting_requests", "Requests that wait for it to load", model, listed.num_waiting)
        self._gauge("memory_bytes", "Its share of the budget, or 0 if unsized", model, listed.facts.memory_bytes or 0)
        for outcome in ("ok", "failed"):
            self._counter("loads", "Starts of its shards", model | {"outcome": outcome}, monitor.loads[outcome])
        for reason in UNLOAD_REASONS:
            self._counter("unloads", "Stops of its shards", model | {"reason": reason}, monitor.unloads[reason])

    def _add_requests(self, model: dict[str, str], monitor: ModelMonitor) -> None:
        for outcome in (*get_args(Outcome), UNAVAILABLE):
            self._counter("requests", "Requests that ended", model | {"outcome": outcome}, monitor.requests[outcome])
        for kind in ("prompt", "cached_prompt", "generated"):
            self._counter(f"{kind}_tokens", f"{kind} tokens", model, monitor.tokens[kind])
        self._counter("output_tokens", "Generated tokens, as they arrive", model, monitor.token_times.num_tokens)

    def _add_histograms(self, model: dict[str, str], monitor: ModelMonitor) -> None:
        times = monitor.token_times
        self._histogram("load_seconds", "Time that a load took", model, monitor.load_durations)
        self._histogram("request_seconds", "Time that a finished request took", model, monitor.request_durations)
        self._histogram("time_to_first_token_seconds", "Time to first token", model, times.first_token)
        self._histogram("time_between_tokens_seconds", "Time between tokens", model, times.between_tokens)

    def _gauge(self, name: str, meaning: str, labels: dict[str, str], value: float) -> None:
        family = self._family(name, meaning, "gauge")
        family.add_sample(family.name, labels, value)

    def _counter(self, name: str, meaning: str, labels: dict[str, str], value: float) -> None:
        family = self._family(name, meaning, "counter")
        family.add_sample(f"{family.name}_total", labels, value)

    def _histogram(self, name: str, meaning: str, labels: Mapping[str, str], histogram: Histogram) -> None:
        histogram.export(self._family(name, meaning, "histogram"), labels)

    def _family(self, name: str, meaning: str, kind: str) -> Metric:
        if name not in self._families:
            self._families[name] = Metric(f"tokenloom_model_{name}", meaning, kind)
        return self._families[name]
