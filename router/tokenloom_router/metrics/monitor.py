"""The server's metrics as a whole: its totals, and those of each model."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Iterator

from prometheus_client import CollectorRegistry, Metric, disable_created_metrics, generate_latest

from tokenloom_proto import tracing
from tokenloom_router.http.report import Report
from tokenloom_router.listing import Launcher, Listing
from tokenloom_router.metrics.audit_metrics import AuditMetrics
from tokenloom_router.metrics.budget_metrics import BudgetMetrics
from tokenloom_router.metrics.key_usage import Account, KeyUsage
from tokenloom_router.metrics.load_metrics import server_load_metrics, vllm_metrics
from tokenloom_router.metrics.model_metrics import UNAVAILABLE, ModelMetrics
from tokenloom_router.metrics.model_monitor import MODEL_ATTRIBUTE, ModelMonitor
from tokenloom_router.metrics.outcomes import OUTCOME_ATTRIBUTE, Outcomes
from tokenloom_router.metrics.request_log import UNKNOWN_ROUTE, RequestLog
from tokenloom_router.metrics.request_metrics import Outcome, RequestMetrics
from tokenloom_router.metrics.store_metrics import StoreMetrics
from tokenloom_router.metrics.token_times import TokenTimes
from tokenloom_router.metrics.vllm_requests import VllmFamilies
from tokenloom_router.request import Tag
from tokenloom_router.serving.listed_model import ListedModel
from tokenloom_router.serving.server import Server
from tokenloom_router.settings import RouterSettings

REFUSALS: dict[int, Outcome] = {400: "validation", 413: "validation", 422: "validation", 429: "overloaded"}
UNAVAILABLE_STATUSES = (503, 504)


class Monitor:
    """Owns the server's Prometheus registry, and makes the `Observer` of each model.

    A request gets one outcome: from its model's observer, or, if it never reached a queue, from `answered`.
    """

    def __init__(self, settings: RouterSettings) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = CollectorRegistry()
        self._requests = RequestMetrics(self._registry, settings.custom_labels)
        self._outcomes = Outcomes(self._requests)
        self.request_log = RequestLog(settings)
        self._usage = KeyUsage()
        self._token_times = TokenTimes()
        self._shard_totals = Counter[str]()
        self._models: Iterable[ListedModel] = ()
        self._budget: BudgetMetrics | None = None
        self._registry.register(self._token_times)
        self._registry.register(self._usage)
        self._registry.register(self)

    def observer_for(self, listing: Listing) -> ModelMonitor:
        return ModelMonitor(listing, self._outcomes, self._token_times, self._shard_totals, self._usage)

    def watch(self, server: Server, launcher: Launcher) -> None:
        """Reports, from now on, the models that the server lists at each scrape, its store, and the budget."""
        self._models = server.models
        self._budget = BudgetMetrics(launcher)
        self._registry.register(self._budget)
        self._registry.register(StoreMetrics(server.responses))
        self._registry.register(AuditMetrics(server.models))

    async def scrape(self) -> bytes:
        """Returns all metrics, in Prometheus' text format. It loads no model, and counts as no use of one."""
        refreshes = [_monitor_of(listed).replicas.refresh() for listed in self._models]
        if self._budget:
            refreshes.append(self._budget.refresh())
        await asyncio.gather(*refreshes)
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """Gives the metrics that are read from the models."""
        by_model = ModelMetrics()
        of_vllm = VllmFamilies()
        readings = {}
        for listed in self._models:
            monitor = _monitor_of(listed)
            readings[monitor.name] = monitor.replicas.read()
            by_model.add(listed, monitor, readings[monitor.name])
            if listed.served:
                context_length = listed.served.last_info.limits.max_total_tokens
                totals = monitor.replicas.totals
                of_vllm.add(monitor.name, monitor.vllm_requests, monitor.token_times, totals, context_length)
        yield from server_load_metrics(list(readings.values()), self._shard_totals)
        yield from vllm_metrics(readings)
        yield from of_vllm
        yield from by_model

    def answered(self, report: Report, path: str, span: tracing.Span) -> None:
        """Notes that an HTTP request is over, logs it, and ends its span."""
        line = report.line
        method = line.method or ""
        route = line.route or UNKNOWN_ROUTE
        status = int(line.status)
        self._requests.count_reply(route, status)
        if method in ("POST", "PUT") and OUTCOME_ATTRIBUTE not in span.attributes:
            self._count_early_refusal(status, span)
        if line.key and (line.model or line.outcome != "ok"):
            self._usage.count_request(Account(line.key, line.model or "", "http"), line.outcome)
        line.id = line.id or span.carrier[tracing.REQUEST_ID]
        self.request_log.write(report, path)
        span.name = f"{method} {route}"
        span.error = str(status) if status >= 500 else ""
        span.attributes |= {"http.request.method": method, "http.route": route, "http.response.status_code": status}
        span.end()

    def _count_early_refusal(self, status: int, span: tracing.Span) -> None:
        if status in REFUSALS:
            self._outcomes.refused(Tag(id=span.carrier[tracing.REQUEST_ID]), REFUSALS[status])
        elif status not in UNAVAILABLE_STATUSES:
            return
        for monitor in map(_monitor_of, self._models):
            if monitor.name == span.attributes.get(MODEL_ATTRIBUTE):
                monitor.requests[REFUSALS.get(status, UNAVAILABLE)] += 1


def _monitor_of(listed: ListedModel) -> ModelMonitor:
    assert isinstance(listed.observer, ModelMonitor)
    return listed.observer
