"""vLLM's histograms and counters of requests, with its names, labels and buckets. Its request is our sequence."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from prometheus_client import Metric

from tokenloom_router.metrics.histogram import Histogram
from tokenloom_router.metrics.token_times import VLLM_GAP_BUCKETS, ModelTokenTimes
from tokenloom_router.serving.choice import Choice
from tokenloom_router.serving.submission import Submission

LATENCY_BUCKETS = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
LENGTH_BUCKETS = tuple(digit * 10**power for power in range(8) for digit in (1, 2, 5))  # shown up to the context
HISTOGRAMS = {
    "e2e_request_latency_seconds": (LATENCY_BUCKETS, "From a request's arrival to a sequence's last token"),
    "request_queue_time_seconds": (LATENCY_BUCKETS, "The wait for a sequence's first step"),
    "request_prefill_time_seconds": (LATENCY_BUCKETS, "From its first step to its first token"),
    "request_decode_time_seconds": (LATENCY_BUCKETS, "From its first token to its last"),
    "request_inference_time_seconds": (LATENCY_BUCKETS, "From its first step to its last token"),
    "request_time_per_output_token_seconds": (VLLM_GAP_BUCKETS, "Its mean time for a token after the first"),
    "request_prompt_tokens": (LENGTH_BUCKETS, "Its prompt's tokens"),
    "request_prefill_kv_computed_tokens": (LENGTH_BUCKETS, "Those of them that were not cached"),
    "request_generation_tokens": (LENGTH_BUCKETS, "Its generated tokens"),
    "request_params_max_tokens": (LENGTH_BUCKETS, "The most tokens that it asked for"),
    "request_max_num_generation_tokens": (LENGTH_BUCKETS, "The tokens of a prompt's longest sample"),
    "request_params_n": ((1, 2, 5, 10, 20), "A prompt's samples"),
}
SHARD_COUNTERS = {  # our name for each
    "num_preemptions": "preemptions",
    "spec_decode_num_draft_tokens": "drafted_tokens",
    "spec_decode_num_accepted_tokens": "accepted_tokens",
}
FINISHED_REASONS = ("stop", "length", "abort", "error")


class VllmRequests:
    """Counts one model's sequences as their requests end."""

    def __init__(self) -> None:
        self.finished = Counter[str]()
        self.histograms = {name: Histogram(bounds) for name, (bounds, _) in HISTOGRAMS.items()}

    def add(self, submission: Submission) -> None:
        lengths_by_prompt = defaultdict[int, list[int]](list)  # by the index of its first sample
        for choice in submission.choices:
            if not choice.request.tag.is_counted:
                continue
            if choice.finish == "abort":
                self.finished["error" if submission.error else "abort"] += 1
                continue
            self.finished["length" if choice.finish == "length" and not choice.request.pooling else "stop"] += 1
            self._add_times(submission, choice)
            self._add_lengths(choice)
            lengths_by_prompt[choice.index - choice.sample].append(choice.num_tokens)
        for lengths in lengths_by_prompt.values():
            self.histograms["request_params_n"].add(len(lengths))
            self.histograms["request_max_num_generation_tokens"].add(max(lengths))

    def _add_times(self, submission: Submission, choice: Choice) -> None:
        timer = submission.token_timers[choice]
        first_token_at = timer.first_token_at or timer.last_token_at
        decode_s = timer.last_token_at - first_token_at
        histograms = self.histograms
        histograms["e2e_request_latency_seconds"].add(timer.last_token_at - submission.received_at)
        histograms["request_queue_time_seconds"].add(timer.scheduled_at - submission.validated_at)
        histograms["request_prefill_time_seconds"].add(first_token_at - timer.scheduled_at)
        histograms["request_decode_time_seconds"].add(decode_s)
        histograms["request_inference_time_seconds"].add(timer.last_token_at - timer.scheduled_at)
        histograms["request_time_per_output_token_seconds"].add(decode_s / max(1, choice.num_tokens - 1))

    def _add_lengths(self, choice: Choice) -> None:
        histograms = self.histograms
        histograms["request_prompt_tokens"].add(len(choice.prompt_ids))
        histograms["request_prefill_kv_computed_tokens"].add(len(choice.prompt_ids) - choice.cached_tokens)
        histograms["request_generation_tokens"].add(choice.num_tokens)
        if max_tokens := choice.request.stopping.max_new_tokens or choice.request.default_max_new_tokens:
            histograms["request_params_max_tokens"].add(max_tokens)


class VllmFamilies:
    """The families of one scrape. vLLM numbers its replicas in `engine`; here a model's are added up as number 0."""

    def __init__(self) -> None:
        self._families: dict[str, Metric] = {}

    def __iter__(self) -> Iterator[Metric]:
        return iter(self._families.values())

    def add(
        self, model: str, requests: VllmRequests, times: ModelTokenTimes, totals: Counter[str], max_total_tokens: int
    ) -> None:
        labels = {"model_name": model, "engine": "0"}
        for name in ("prompt_tokens", "prefix_cache_queries"):
            self._counter(name, "Prompt tokens, cached or not", labels, times.num_prompt_tokens)
        for name in ("prompt_tokens_cached", "prefix_cache_hits"):
            self._counter(name, "Prompt tokens that were cached", labels, times.num_cached_tokens)
        self._counter("generation_tokens", "Generated tokens", labels, times.num_tokens)
        for reason in FINISHED_REASONS:
            by_reason = labels | {"finished_reason": reason}
            self._counter("request_success", "Sequences that have ended", by_reason, requests.finished[reason])
        for name, ours in SHARD_COUNTERS.items():
            self._counter(name, f"The same as tokenloom_model_{ours}_total", labels, totals[ours])

        for name, (bounds, meaning) in HISTOGRAMS.items():
            max_bound = max_total_tokens if bounds is LENGTH_BUCKETS else bounds[-1]
            requests.histograms[name].export(self._family(name, meaning, "histogram"), labels, max_bound)
        first_token = self._family("time_to_first_token_seconds", "Time to first token", "histogram")
        times.vllm_first_token.export(first_token, labels)
        for name in ("inter_token_latency_seconds", "time_per_output_token_seconds"):  # the second is its older name
            times.between_outputs.export(self._family(name, "Time between a sequence's outputs", "histogram"), labels)
        steps = Histogram(bounds=())  # the shards report only the totals
        steps.counts[0] = totals["steps"]
        steps.sum = totals["computed_tokens"]
        steps.export(self._family("iteration_tokens_total", "Tokens in a step", "histogram"), labels)

    def _counter(self, name: str, meaning: str, labels: dict[str, str], value: float) -> None:
        family = self._family(name, meaning, "counter")
        family.add_sample(f"{family.name}_total", labels, value)

    def _family(self, name: str, meaning: str, kind: str) -> Metric:
        if name not in self._families:
            self._families[name] = Metric(f"vllm:{name}", meaning, kind)
        return self._families[name]
