"""The metrics of queues and replicas. TGI's and our own are the server's totals, and vLLM's are by model."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from tokenloom_router.metrics.replica_loads import SHARD_TOTALS, Reading

MAX_LISTED_ADAPTERS = 64


def server_load_metrics(readings: list[Reading], shard_totals: Counter[str]) -> Iterator[Metric]:
    """Gives sums over the models. These have never had a model's label, and queries may count on one series."""

    def total(field: str) -> int:
        return sum(getattr(reading, field) for reading in readings)

    num_tokens = sum(reading.num_used_pages * reading.page_size for reading in readings)
    yield GaugeMetricFamily("tokenloom_queue_room", "Requests that would still be let in", total("queue_room"))
    yield GaugeMetricFamily("tgi_queue_size", "Sequences that wait", total("num_waiting"))
    yield GaugeMetricFamily("tgi_batch_current_size", "Sequences that run", total("num_running"))
    yield GaugeMetricFamily("tgi_batch_current_max_tokens", "Tokens that their pages hold", num_tokens)
    pages = {"used": total("num_used_pages"), "cached": total("num_cached_pages"), "free": total("num_free_pages")}
    yield _by_state("tokenloom_cache_pages", "Pages of the cache", pages)
    replicas = {"up": total("num_up"), "down": total("num_down")}
    yield _by_state("tokenloom_replicas", "Shard groups, by whether they answered", replicas)
    for name, meaning in SHARD_TOTALS.items():
        yield CounterMetricFamily(f"tokenloom_{name}", meaning, shard_totals[name])


def vllm_metrics(readings: Mapping[str, Reading]) -> list[Metric]:
    """Gives a series for each model, by its name."""

    def gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"vllm:{name}", meaning, labels=["model_name", *labels])

    waiting = gauge("num_requests_waiting", "Sequences that wait")
    running = gauge("num_requests_running", "Sequences that run")
    usages = [gauge(name, "The share of pages in use") for name in ("kv_cache_usage_perc", "gpu_cache_usage_perc")]
    cache = gauge("cache_config_info", "The size of the cache", "block_size", "num_gpu_blocks")
    adapter_labels = ("max_lora", "running_lora_adapters", "waiting_lora_adapters")
    adapters = gauge("lora_requests_info", "The adapters in use, and the time now", *adapter_labels)
    for model, reading in readings.items():
        waiting.add_metric([model], reading.num_waiting)
        running.add_metric([model], reading.num_running)
        for usage in usages:
            usage.add_metric([model], reading.num_used_pages / max(1, reading.num_pages))
        cache.add_metric([model, str(reading.page_size), str(reading.num_pages)], 1)
        in_use = [_list_adapters(reading.running_adapters), _list_adapters(reading.waiting_adapters)]
        adapters.add_metric([model, str(reading.max_adapters), *in_use], time.time())
    return [waiting, running, *usages, cache, adapters]


def _list_adapters(names: Iterable[str]) -> str:
    listed = sorted(name for name in names if name)  # the base model's is empty
    return ",".join(listed[:MAX_LISTED_ADAPTERS])


def _by_state(name: str, meaning: str, values: Mapping[str, int]) -> Metric:
    gauge = GaugeMetricFamily(name, meaning, labels=["state"])
    for state, value in values.items():
        gauge.add_metric([state], value)
    return gauge
