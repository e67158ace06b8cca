"""Reads what a server's audit has counted."""

from collections import Counter

from prometheus_client.parser import text_string_to_metric_families

PREFIX = "tokenloom_audit"


def audit_counts(metrics: str) -> Counter[str]:
    """Give each outcome's count, and also `backlog`, `restarts` and `weight_checks`, from the text of /metrics."""
    lines = "\n".join(line for line in metrics.splitlines() if line.startswith(PREFIX))
    counts: Counter[str] = Counter()
    for family in text_string_to_metric_families(lines):
        for sample in family.samples:
            name = sample.name.removeprefix(f"{PREFIX}_").removesuffix("_total")
            counts[sample.labels.get("outcome", name)] += int(sample.value)
    return counts
