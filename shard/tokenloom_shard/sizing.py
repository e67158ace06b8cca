"""How long a context and how large a cache fit into memory."""

import gc

import torch

from tokenloom_proto.errors import StartupError
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard import machine
from tokenloom_shard.device import Device, Gpu
from tokenloom_shard.group import Placement
from tokenloom_shard.model.checkpoint import Checkpoint
from tokenloom_shard.model.config import Foreign, ModelConfig, Outline
from tokenloom_shard.model.native import NativeNetwork
from tokenloom_shard.model.network import Network
from tokenloom_shard.model.split import split
from tokenloom_shard.pages import PAGE_SIZE, pages_for
from tokenloom_shard.runner import Runner
from tokenloom_shard.settings import ShardSettings
from tokenloom_shard.speculation.model import ModelDrafter
from tokenloom_shard.speculation.speculator import STEP_TOKENS
from tokenloom_shard.warm_up import warm_up

WORKING_BYTES = 256 * 2**20  # for activations and logits; on a GPU they are measured later
CPU_CACHE_SHARE = 0.5  # of free memory; the prefix cache fills it in time, and a CPU host has other work
PREFILL_TOKENS = {"cpu": 256, "cuda": 4096}  # enough to keep the arithmetic busy; more only delays decoding sequences
POOLING_TOKENS = {"cpu": 1024, "cuda": 16384}
MAX_STREAM_SEQUENCES = 4096
MAX_TOP_LOGPROBS = 100


def context_length(config: Outline, settings: ShardSettings) -> int:
    context = config.max_position_embeddings - config.first_position
    if settings.max_total_tokens and settings.max_total_tokens > context:
        raise StartupError(f"--max-total-tokens {settings.max_total_tokens} is above the model's context of {context}")
    return settings.max_total_tokens or min(context, config.usual_context or context)


def weight_bytes(
    config: ModelConfig | Foreign, checkpoint: Checkpoint, dtype: torch.dtype, num_ranks: int
) -> list[int]:
    """For each rank."""
    if isinstance(config, Foreign):
        return [checkpoint.num_parameters * dtype.itemsize]
    each = checkpoint.bytes_per_weight(dtype, num_ranks)
    return [round(share.num_parameters(config) * each) for share in split(config, num_ranks)]


def check_weights_fit(weight_bytes: list[int], placement: Placement, device: Device) -> int:
    """Call before any rank loads. Gives the bytes that will be left. A host's CPU ranks share its memory."""
    ours = [weight_bytes[rank] for rank in ([placement.rank] if isinstance(device, Gpu) else placement.neighbours)]
    needed, free = sum(ours) + len(ours) * WORKING_BYTES, device.free_bytes()
    if placement.memory_bytes is not None and not isinstance(device, Gpu):
        free = min(free, machine.share_left(placement.memory_bytes))
    if needed > free:
        where = "" if placement.memory_bytes is None else " for each replica"
        if isinstance(device, Gpu):
            where = f" on {device.torch}; try more shards"
        raise StartupError(
            f"Not enough memory: the model needs {gigabytes(needed)}, and {gigabytes(free)} is free{where}"
        )
    return free - needed


def choose_limits(
    network: Network, settings: ShardSettings, spare_bytes: int, draft: NativeNetwork | None = None
) -> pb.Limits:
    """The same on every rank. A draft model has a page of its own beside each of the network's."""
    context, device, group = context_length(network.config, settings), network.kernels.device, network.group
    usual_tokens = (POOLING_TOKENS if network.config.recipe else PREFILL_TOKENS)[device.torch.type]
    step_tokens = settings.max_batch_prefill_tokens or usual_tokens
    limits = pb.Limits(
        max_total_tokens=context,
        max_batch_size=settings.max_batch_size,
        max_batch_prefill_tokens=step_tokens if network.config.is_causal else max(step_tokens, context),
        max_stream_sequences=max(MAX_STREAM_SEQUENCES, 2 * settings.max_batch_size),
        max_top_logprobs=min(MAX_TOP_LOGPROBS, network.config.vocab_size),
        page_size=PAGE_SIZE,
        num_pages=1,
        max_batch_adapters=len(network.slots.serials) if network.slots else 0,
    )
    our_page_bytes = network.page_bytes + (draft.page_bytes if draft else 0)
    if isinstance(device, Gpu):
        spare_bytes = _measure_spare_bytes(network, draft, limits, device, settings)
        usual = fitting = min(group.collect(spare_bytes // our_page_bytes))
    else:
        page_bytes = group.collect(our_page_bytes)
        fitting = min(group.collect(spare_bytes // sum(page_bytes[rank] for rank in group.neighbours)))
        usual = int(fitting * CPU_CACHE_SHARE)

    least = pages_for(settings.max_total_tokens or 1)
    limits.num_pages = max(least, min(usual, settings.max_batch_size * pages_for(context)))
    if settings.max_batch_total_tokens:
        if pages_for(settings.max_batch_total_tokens) < least:
            raise StartupError("--max-batch-total-tokens must be at least --max-total-tokens")
        limits.num_pages = min(pages_for(settings.max_batch_total_tokens), 2**31 // PAGE_SIZE)
    capacity = limits.num_pages * PAGE_SIZE
    if limits.num_pages > fitting:
        raise StartupError(
            f"Not enough memory: the cache needs {capacity} tokens, and {fitting * PAGE_SIZE} fit beside the model"
        )
    limits.max_total_tokens = min(context, capacity)
    limits.max_batch_prefill_tokens = min(limits.max_batch_prefill_tokens, capacity)
    return limits


def gigabytes(num_bytes: int) -> str:
    return f"{num_bytes / 1e9:.2f} GB"


def _measure_spare_bytes(
    network: Network, draft: NativeNetwork | None, limits: pb.Limits, gpu: Gpu, settings: ShardSettings
) -> int:
    """Graphs hold the cache's address, so they are captured once with a cache of one page, to learn their size."""
    network.group.collect(0)  # ranks may finish loading further apart than an exchange would wait
    gpu.forget_graphs()
    trial = Runner(network, limits)
    warm_up(trial, limits, STEP_TOKENS["cuda"] * bool(settings.most_drafts))
    drafter = draft and ModelDrafter(draft, network, limits)
    network.group.collect(0)  # ranks that share a card have all taken theirs
    spare = gpu.spare_bytes(settings.cuda_memory_fraction)
    network.group.collect(0)
    del trial, drafter
    gc.collect()
    gpu.forget_graphs()
    return spare
