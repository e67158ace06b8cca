"""A histogram of plain sums. Each token is timed, and the library's histograms take a lock for each value."""

import itertools
import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence

from prometheus_client import Metric

SECONDS_BUCKETS = [float(f"{10 ** (i / 6):.2g}") for i in range(-18, 18)]  # six to a decade, from 1 ms to 680 s


class Histogram:
    __slots__ = ("bounds", "counts", "sum")

    def __init__(self, bounds: Sequence[float] = SECONDS_BUCKETS) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)  # by bucket, not cumulative
        self.sum = 0.0

    def add(self, total: float, count: int = 1) -> None:
        """Adds `count` equal values, whose sum is `total`."""
        self.counts[bisect_left(self.bounds, total / count)] += count
        self.sum += total

    def export(self, family: Metric, labels: Mapping[str, str] = {}, max_bound: float = math.inf) -> Metric:
        """Adds its series to a family, which it returns. Buckets above `max_bound` are left out."""
        for bound, count in zip(self.bounds, itertools.accumulate(self.counts), strict=False):
            if bound <= max_bound:
                family.add_sample(f"{family.name}_bucket", {**labels, "le": str(float(bound))}, count)
        family.add_sample(f"{family.name}_bucket", {**labels, "le": "+Inf"}, sum(self.counts))
        family.add_sample(f"{family.name}_count", dict(labels), sum(self.counts))
        family.add_sample(f"{family.name}_sum", dict(labels), self.sum)
        return family
