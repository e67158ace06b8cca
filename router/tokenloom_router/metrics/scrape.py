"""The metrics that are read at each scrape: from the queue, the shards, and the pace of tokens."""

import asyncio
import contextlib
import itertools
import time
from collections import Counter
from collections.abc import Iterator

from cachetools import LRUCache
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, SummaryMetricFamily

from tokenloom_proto.errors import TokenloomError
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.dispatch.fleet import Fleet, total_load
from tokenloom_router.dispatch.queue import Queue
from tokenloom_router.dispatch.replica import Replica
from tokenloom_router.metrics.token_times import SECONDS, TOTALS

ASK_S = 0.5  # the longest that a shard may hold up a scrape
SHARD_TOTALS = {  # fields of Load; each is exported as tokenloom_NAME_total
    "steps": "Model steps",
    "computed_tokens": "Tokens that the model has read",
    "prefix_hit_tokens": "Tokens that the prefix cache has spared it",
    "preemptions": "Times that a sequence gave up its pages",
    "adapter_swaps": "Copies of an adapter into a slot",
    "drafted_tokens": "Draft tokens that were verified",
    "accepted_tokens": "Draft tokens that were accepted",
}


class Readings:
    """A collector. Refresh it before each scrape."""

    def __init__(self, model_name: str, fleet: Fleet, queue: Queue) -> None:
        self._model_name, self._fleet, self._queue = model_name, fleet, queue
        self._last = LRUCache[tuple[str, str], pb.Load](4096)  # by address and instance
        self._totals = Counter[str]()  # they grow by differences, and so outlast a shard
        self._answers: dict[Replica, pb.Load] = {}

    async def refresh(self) -> None:
        async def ask(replica: Replica) -> None:
            with contextlib.suppress(TokenloomError):
                info = await replica.ask_info(ASK_S)
                before = self._last.get(key := (replica.address, info.instance), pb.Load())
                for name in SHARD_TOTALS:  # the answers to two scrapes may overtake each other
                    setattr(info.load, name, max(getattr(info.load, name), getattr(before, name)))
                    self._totals[name] += getattr(info.load, name) - getattr(before, name)
                answers[replica] = self._last[key] = info.load

        answers: dict[Replica, pb.Load] = {}
        await asyncio.gather(*(ask(replica) for replica in self._fleet.replicas if replica.is_serving))
        self._answers = answers

    def collect(self) -> Iterator[Metric]:
        yield from self._gauges()
        for name, meaning in SHARD_TOTALS.items():
            yield CounterMetricFamily(f"tokenloom_{name}", meaning, self._totals[name])
        yield CounterMetricFamily("tokenloom_output_tokens", "Generated tokens, as they arrive", TOTALS.tokens)
        extra = TOTALS.tokens - TOTALS.outputs
        yield SummaryMetricFamily(
            "tgi_request_skipped_tokens", "Tokens of a step past the first", TOTALS.outputs, extra
        )
        for name, durations in ("to_first_token", TOTALS.first_token), ("between_tokens", TOTALS.between_tokens):
            buckets = list(zip([*map(str, SECONDS), "+Inf"], itertools.accumulate(durations.counts), strict=True))
            meaning = f"Time {name.replace('_', ' ')}"
            yield HistogramMetricFamily(f"tokenloom_time_{name}_seconds", meaning, buckets, durations.sum)

    def _gauges(self) -> Iterator[Metric]:
        serving = [replica for replica in self._fleet.replicas if replica.is_serving]
        limits = serving[0].info.limits if serving else pb.Limits()
        pages = sum(replica.info.limits.num_pages for replica in serving)
        held = total_load(self._last.get((one.address, one.info.instance), pb.Load()) for one in serving)
        usage, load = held["used_pages"] / max(1, pages), total_load(self._answers.values())
        tickets = [one for one in self._queue.tickets if not (one.outputs and one.outputs[-1].finish.reason)]
        running = load["running_sequences"]
        # A shard that is stuck does not count what it was sent since.
        waiting = max(self._queue.num_waiting + load["waiting_sequences"], len(tickets) - running)

        for name, meaning, value in [
            ("tgi_queue_size", "Sequences that wait", waiting),
            ("tgi_batch_current_size", "Sequences that run", running),
            ("tgi_batch_current_max_tokens", "Tokens that their pages hold", held["used_pages"] * limits.page_size),
        ]:
            yield GaugeMetricFamily(name, meaning, value)
        states = {"used": held["used_pages"], "cached": held["cached_pages"]}
        states["free"] = pages - sum(states.values())
        yield _by_state("tokenloom_cache_pages", "Pages of the cache", states)
        states = {"up": len(self._answers), "down": max(0, len(self._fleet.replicas) - len(self._answers))}
        yield _by_state("tokenloom_replicas", "Shard groups, by whether they answered", states)

        sizes = {"block_size": str(limits.page_size), "num_gpu_blocks": str(pages)}
        yield self._vllm("num_requests_waiting", "Sequences that wait", waiting)
        yield self._vllm("num_requests_running", "Sequences that run", running)
        yield self._vllm("kv_cache_usage_perc", "The share of pages in use", usage)
        yield self._vllm("gpu_cache_usage_perc", "The share of pages in use", usage)
        yield self._vllm("cache_config_info", "The size of the cache", 1, **sizes)
        started = {one.sequence.adapter for one in tickets if one.outputs} - {""}
        queued = {one.sequence.adapter for one in tickets} - started - {""}
        yield self._vllm(
            "lora_requests_info",
            "The adapters in use, and the time now",
            time.time(),
            max_lora=str(limits.max_batch_adapters),
            running_lora_adapters=",".join(sorted(started)[:64]),
            waiting_lora_adapters=",".join(sorted(queued)[:64]),
        )

    def _vllm(self, name: str, meaning: str, value: float, **labels: str) -> Metric:
        gauge = GaugeMetricFamily(f"vllm:{name}", meaning, labels=["model_name", *labels])
        gauge.add_metric([self._model_name, *labels.values()], value)
        return gauge


def _by_state(name: str, meaning: str, values: dict[str, int]) -> Metric:
    gauge = GaugeMetricFamily(name, meaning, labels=["state"])
    for state, value in values.items():
        gauge.add_metric([state], value)
    return gauge
