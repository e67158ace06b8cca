"""Gives a network its weights: from the cache of packed ones, or else by packing them on all cores."""

import threading
from collections.abc import Callable

from tokenloom_shard.checkpoint.config import ModelConfig
from tokenloom_shard.hardware import machine, numa
from tokenloom_shard.hardware.device import Gpu
from tokenloom_shard.hardware.ranks import TensorParallelGroup
from tokenloom_shard.kernels.reference import Kernels
from tokenloom_shard.model.blueprint import Blueprint
from tokenloom_shard.model.native import NativeNetwork
from tokenloom_shard.settings import ShardSettings
from tokenloom_shard.startup import sizing
from tokenloom_shard.startup.plan import LoadPlan, network_class
from tokenloom_shard.weight_cache.folder import CacheEntry, WeightCache
from tokenloom_shard.weight_cache.key import entry_key
from tokenloom_shard.weight_cache.packed import PackedWeights
from tokenloom_text.cache_root import cache_folder

TEMPORARY_BYTES_PER_WEIGHT = 12  # while a matmul is packed; the most is for expanding one and quantising it again
TEMPORARY_SHARE = 0.5  # of the memory that the weights will leave free


def open_weight_cache(settings: ShardSettings) -> WeightCache | None:
    if not settings.weight_cache_gb:
        return None
    most_bytes = int(settings.weight_cache_gb * 1e9)
    if settings.weight_cache_dir:
        return WeightCache(settings.weight_cache_dir.expanduser(), most_bytes)
    return WeightCache(cache_folder("weights"), most_bytes, needs_local_disk=True)


def load_weights(
    plan: LoadPlan, config: ModelConfig, kernels: Kernels, group: TensorParallelGroup, cache: WeightCache | None
) -> tuple[NativeNetwork, Callable[[], None]]:
    """Give the network, and a function that starts saving its weights in the background if the cache lacks them."""

    def build(packed: PackedWeights | None, num_threads: int) -> NativeNetwork:
        context = sizing.context_length(config, plan.settings)
        return network_class(config)(config, plan.checkpoint, kernels, group, context, packed, num_threads)

    if isinstance(plan.device, Gpu):
        return build(None, 1), _save_nothing
    if cache is None:
        return build(None, _packing_threads(plan, config)), _save_nothing

    key = _key(plan, config, kernels)
    has_replicas = plan.placement.num_groups > 1  # which are to share one copy
    if found := cache.find(key, plan.num_threads, may_copy=not has_replicas):
        network = build(found, 1)
        network.cache_entry = CacheEntry(cache, key, is_source=True)
        return network, _save_nothing

    packed = PackedWeights()
    network = build(packed, _packing_threads(plan, config))
    if _key(plan, config, kernels) != key:  # the files changed while they were read
        return network, _save_nothing
    entry = CacheEntry(cache, key, is_source=False)
    network.cache_entry = entry
    arguments = [key, packed, group.size, lambda: not network.is_updated and not entry.is_doubted.is_set()]
    return network, threading.Thread(target=cache.store, args=arguments, name="weight cache", daemon=True).start


def _save_nothing() -> None:
    pass


def _key(plan: LoadPlan, config: ModelConfig, kernels: Kernels) -> str:
    checkpoint = plan.checkpoint
    choices = [config, checkpoint.bits, kernels.name, kernels.dtype, plan.placement.rank, plan.placement.size]
    choices.append(numa.own_nodes())  # a mapped file lies in one node's memory, so each node gets its own
    return entry_key(checkpoint.folder, checkpoint.files, checkpoint.opened_ns, choices)


def _packing_threads(plan: LoadPlan, config: ModelConfig) -> int:
    """Give as many as there are cores, unless their temporaries would crowd the memory."""
    sublayers = Blueprint(config, plan.placement.rank, plan.placement.size).sublayers()
    most_weights = max((sublayer.most_packed_at_once for sublayer in sublayers), default=0)
    neighbours = plan.placement.neighbours
    free_bytes = plan.device.free_bytes()
    if plan.placement.memory_bytes:
        free_bytes = min(
            free_bytes, len(neighbours) * machine.share_left(plan.placement.memory_bytes // len(neighbours))
        )
    room = TEMPORARY_SHARE * (free_bytes - sum(plan.weight_bytes[rank] for rank in neighbours)) / len(neighbours)
    fitting = int(room / max(1, TEMPORARY_BYTES_PER_WEIGHT * most_weights))
    return max(1, min(plan.num_threads, fitting))
