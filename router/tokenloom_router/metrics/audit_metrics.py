"""The metrics of the self-audit, which are read at each scrape."""

from collections.abc import Iterable, Iterator
from typing import get_args

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from tokenloom_router.audit.counts import AuditCounts, Outcome
from tokenloom_router.audit.verdict import Cause
from tokenloom_router.serving.listed_model import ListedModel


class AuditMetrics:
    """A Prometheus collector. Only models with an --audit-rate have series, and they have all from the start."""

    def __init__(self, models: Iterable[ListedModel]) -> None:
        self._models = models

    def collect(self) -> Iterator[Metric]:
        audited = [listed for listed in self._models if listed.listing.settings.audit_rate]
        if not audited:
            return
        audits = CounterMetricFamily(
            "tokenloom_audits", "Answers picked for an audit", labels=["model_name", "outcome"]
        )
        restarts = CounterMetricFamily(
            "tokenloom_audit_restarts", "Replicas that were found wrong", labels=["model_name", "cause"]
        )
        checks = CounterMetricFamily(
            "tokenloom_audit_weight_checks", "Regular checks of a replica's weights", labels=["model_name"]
        )
        backlog = GaugeMetricFamily("tokenloom_audit_backlog", "Answers that wait for an audit", labels=["model_name"])
        for listed in audited:
            name = listed.names[0]
            auditor = listed.served.auditor if listed.served else None
            counts = auditor.counts if auditor else AuditCounts()
            for outcome in get_args(Outcome):
                audits.add_metric([name, outcome], counts.outcomes[outcome])
            for cause in get_args(Cause):
                restarts.add_metric([name, cause], counts.restarts[cause])
            checks.add_metric([name], counts.weight_checks)
            backlog.add_metric([name], len(auditor.backlog) if auditor else 0)
        yield from (audits, restarts, checks, backlog)
