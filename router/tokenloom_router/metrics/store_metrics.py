"""The metrics of stored responses, which are read at each scrape."""

from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from tokenloom_router.serving.response_store import ResponseStore


class StoreMetrics:
    """A Prometheus collector."""

    def __init__(self, store: ResponseStore) -> None:
        self._store = store

    def collect(self) -> Iterator[Metric]:
        store = self._store
        yield GaugeMetricFamily("tokenloom_stored_responses", "Responses that are stored", store.num_responses)
        yield GaugeMetricFamily("tokenloom_stored_response_bytes", "The memory that they take", store.num_bytes)
        yield CounterMetricFamily(
            "tokenloom_evicted_responses", "Stored responses that went for want of room", store.num_evicted
        )
