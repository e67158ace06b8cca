"""How fast tokens reach the router. Each one is timed, so plain sums stand in for the library's locked histograms."""

import time
from bisect import bisect_left

SECONDS = [float(f"{10 ** (i / 6):.2g}") for i in range(-18, 18)]  # 1 ms to 680 s


class Durations:
    def __init__(self) -> None:
        self.counts = [0] * (len(SECONDS) + 1)  # by bucket
        self.sum = 0.0

    def add(self, seconds: float, count: int) -> None:
        """`count` equal ones, which together took `seconds`."""
        self.counts[bisect_left(SECONDS, seconds / count)] += count
        self.sum += seconds


class Totals:
    def __init__(self) -> None:
        self.first_token, self.between_tokens = Durations(), Durations()
        self.tokens = self.outputs = 0


TOTALS = Totals()  # of this process


class Pace:
    """Of one sequence."""

    __slots__ = ("_durations", "_since")

    def __init__(self, received_at: float) -> None:
        self._durations, self._since = TOTALS.first_token, received_at

    def add(self, count: int, pauses: bool) -> None:
        """An output of `count` tokens has come. A wait for a slow reader is not the server's, and is left out."""
        now = time.monotonic()
        if self._since:
            self._durations.add(now - self._since, 1 if self._durations is TOTALS.first_token else count)
        self._durations, self._since = TOTALS.between_tokens, 0 if pauses else now
        TOTALS.tokens += count
        TOTALS.outputs += 1
