"""How fast tokens reach the router."""

import time
from bisect import bisect_left
from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, SummaryMetricFamily

from tokenloom_router.metrics.histogram import SECONDS_BUCKETS, Histogram

# The bounds of these two are vLLM's.
VLLM_FIRST_TOKEN_BUCKETS = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560),
)
VLLM_GAP_BUCKETS = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)


class TokenTimes:
    """The sums that `SequenceTimer`s add to. The server's are a Prometheus collector."""

    def __init__(self) -> None:
        self.first_token = Histogram()
        self.between_tokens = Histogram()
        self.num_tokens = 0
        self.num_outputs = 0

    def collect(self) -> Iterator[Metric]:
        yield CounterMetricFamily("tokenloom_output_tokens", "Generated tokens, as they arrive", self.num_tokens)
        yield SummaryMetricFamily(
            "tgi_request_skipped_tokens",
            "Tokens of a step past the first",
            count_value=self.num_outputs,
            sum_value=self.num_tokens - self.num_outputs,
        )
        for name, histogram in ("to_first_token", self.first_token), ("between_tokens", self.between_tokens):
            meaning = "Time " + name.replace("_", " ")
            yield histogram.export(Metric(f"tokenloom_time_{name}_seconds", meaning, "histogram"))


class ModelTokenTimes(TokenTimes):
    """One model's sums, with those that only vLLM's metrics need."""

    def __init__(self) -> None:
        super().__init__()
        self.vllm_first_token = Histogram(VLLM_FIRST_TOKEN_BUCKETS)
        self.between_outputs = Histogram(VLLM_GAP_BUCKETS)  # one value for an output, however many tokens it has
        self.num_prompt_tokens = 0
        self.num_cached_tokens = 0


class SequenceTimer:
    """Times one sequence's first token, and the gaps between its later ones."""

    __slots__ = ("_is_paused", "_model", "_received_at", "_times", "first_token_at", "last_token_at", "scheduled_at")

    def __init__(self, model: ModelTokenTimes, server: TokenTimes, received_at: float) -> None:
        self.scheduled_at = 0.0
        self.first_token_at = 0.0
        self.last_token_at = 0.0
        self._model = model
        self._times = (model, server)
        self._received_at = received_at
        self._is_paused = False

    def begin(self, scheduled_at: float, num_prompt_tokens: int, num_cached_tokens: int) -> None:
        self.last_token_at = time.monotonic()
        self.scheduled_at = min(scheduled_at, self.last_token_at)
        self._model.num_prompt_tokens += num_prompt_tokens
        self._model.num_cached_tokens += num_cached_tokens

    def add(self, count: int, pauses: bool) -> None:
        """Notes an output of `count` tokens. A wait for a slow reader is not the server's, and is left out."""
        now = time.monotonic()
        if not self.first_token_at:
            self._add_first_token(now)
        elif not self._is_paused:
            # This runs for each token, so it spells out `Histogram.add`, and searches our buckets only once.
            gap_s = now - self.last_token_at
            bucket = bisect_left(SECONDS_BUCKETS, gap_s / count)
            for times in self._times:
                between_tokens = times.between_tokens
                between_tokens.counts[bucket] += count
                between_tokens.sum += gap_s
            between_outputs = self._model.between_outputs
            between_outputs.counts[bisect_left(VLLM_GAP_BUCKETS, gap_s)] += 1
            between_outputs.sum += gap_s
        for times in self._times:
            times.num_tokens += count
            times.num_outputs += 1
        self.last_token_at = now
        self._is_paused = pauses

    def _add_first_token(self, now: float) -> None:
        self.first_token_at = now
        for times in self._times:
            times.first_token.add(now - self._received_at)
        self._model.vllm_first_token.add(now - self._received_at)
