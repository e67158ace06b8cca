"""Builds one rank's engine from a model folder and the settings."""

import logging
import os
from pathlib import Path

import torch

from tokenloom_proto.errors import StartupError
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.adapters.slots import AdapterSlots
from tokenloom_shard.checkpoint.config import ModelConfig, read_config
from tokenloom_shard.checkpoint.reader import Checkpoint, choose_dtype
from tokenloom_shard.engine.engine import Engine
from tokenloom_shard.engine.reload import fingerprint
from tokenloom_shard.guidance.guide import Guides
from tokenloom_shard.hardware import machine
from tokenloom_shard.hardware.device import Device, Gpu
from tokenloom_shard.hardware.ranks import Group, Placement
from tokenloom_shard.kernels import cases
from tokenloom_shard.kernels.reference import Kernels
from tokenloom_shard.kernels.selection import choose_kernels, pass_check
from tokenloom_shard.model.decoder import Decoder
from tokenloom_shard.model.encoder import Encoder
from tokenloom_shard.model.native import NativeNetwork
from tokenloom_shard.model.network import Network
from tokenloom_shard.runner.runner import Runner
from tokenloom_shard.runner.warm_up import warm_up
from tokenloom_shard.scheduler.pages import PAGE_SIZE
from tokenloom_shard.scheduler.planner import Planner
from tokenloom_shard.settings import ShardSettings
from tokenloom_shard.speculation.compatibility import check_can_speculate, check_vocabulary, draft_config
from tokenloom_shard.speculation.draft_model import ModelDrafter
from tokenloom_shard.speculation.ngrams import NgramDrafter
from tokenloom_shard.speculation.speculator import STEP_TOKENS, Speculator
from tokenloom_shard.startup import sizing
from tokenloom_text.tokenizer import eos_token_ids

log = logging.getLogger(__name__)

SAME_ON_ALL_RANKS = ["task", "pooling", "max_loras", "max_lora_rank", "max_total_tokens", "quantize"]
SAME_ON_ALL_RANKS += ["max_batch_size", "max_batch_prefill_tokens", "max_batch_total_tokens"]
TASKS = {
    "generate": [pb.TASK_GENERATE],
    "embed": [pb.TASK_EMBED, pb.TASK_TOKEN_EMBED],
    "classify": [pb.TASK_CLASSIFY],
    "token_classify": [pb.TASK_TOKEN_CLASSIFY],
}


def keep_out_hub_code(settings: ShardSettings) -> None:
    """Call before transformers is imported."""
    os.environ["USE_HUB_KERNELS"] = "0"  # or transformers would download code and run it,
    if not settings.trust_remote_code:
        os.environ["HF_HUB_OFFLINE"] = "1"  # for some models whatever that says


def open_device(settings: ShardSettings, placement: Placement) -> Device:
    if settings.device == "cuda" or (settings.device == "auto" and torch.cuda.is_available()):
        return Gpu(placement.neighbours.index(placement.rank), len(placement.neighbours))
    return Device()


def warn_of_old_card(device: Device, dtype: torch.dtype) -> None:
    if device.has_bfloat16:
        return
    if dtype == torch.float16:
        log.warning(
            f"The {device.name} has no bfloat16, so the model runs in float16. "
            "If its numbers overflow float16, as Gemma's do, use --dtype float32"
        )
    log.warning(f"Prompts will be slow on the {device.name}: Triton uses tensor cores only on cards of sm_80 or later")


def check_role(network: Network, settings: ShardSettings) -> None:
    if settings.role != "both" and (not network.cache_specs or network.config.pooling):
        raise StartupError(f"--role {settings.role} needs a model that generates with the paged cache")


def load_engine(
    model_id: str, checkpoint: Checkpoint, settings: ShardSettings, placement: Placement, tower_bytes: int = 0
) -> Engine:
    """Every rank of the group calls this at once. `tower_bytes` of a GPU are to stay free for reading media."""
    config = read_config(checkpoint.folder, settings.task, settings.pooling, settings.model_impl)
    device = open_device(settings, placement)
    dtype = choose_dtype(settings.dtype, checkpoint.dtype, device)
    warn_of_old_card(device, dtype)
    assert checkpoint.bits == settings.bits
    if placement.rank == 0 and (fate := checkpoint.describe_quantized(isinstance(config, ModelConfig))):
        log.info(fate)
    weight_bytes = sizing.weight_bytes(config, checkpoint, dtype, placement.size)
    drafts, draft_bytes = None, 0  # rank 0 runs the draft model alone
    if settings.most_drafts and settings.draft_model and placement.rank == 0:
        drafts = draft_config(Path(settings.draft_model))
        draft_checkpoint = Checkpoint(Path(settings.draft_model), bits=settings.bits)
        (draft_bytes,) = sizing.weight_bytes(drafts, draft_checkpoint, dtype, 1)
    spare_bytes = sizing.check_weights_fit([weight_bytes[0] + draft_bytes, *weight_bytes[1:]], placement, device)
    group = Group(placement, device)
    flags = {f"--{name.replace('_', '-')}": getattr(settings, name) for name in SAME_ON_ALL_RANKS}
    flags["--speculate"] = settings.most_drafts
    group.check_same({"dtype": dtype, **flags, "the model's size": sum(weight_bytes), "device": device.kind})

    threads = max(1, (settings.num_threads or machine.usable_cores()) // len(placement.neighbours))
    torch.set_num_threads(threads)  # for packing
    if isinstance(config, ModelConfig):
        network: Network = _load_native(config, checkpoint, settings, dtype, device, group)
        network.kernels.use_threads(threads)
    else:
        from tokenloom_shard.startup.fallback import load_fallback  # transformers takes seconds to import

        log.info(f"Loading with transformers, since {config.reason}")
        network = load_fallback(checkpoint, settings, dtype, device, group)
    check_role(network, settings)
    kernels, outline = network.kernels, network.config
    draft = speculator = None
    if settings.most_drafts:
        check_can_speculate(network)
    if drafts:
        check_vocabulary(draft_checkpoint.folder, drafts, checkpoint.folder, outline)
        context = min(sizing.context_length(outline, settings), drafts.max_position_embeddings)
        plain = settings.model_copy(update={"max_total_tokens": context, "max_loras": 0})
        draft = _load_native(drafts, draft_checkpoint, plain, dtype, device, Group(Placement(), device))
    limits = sizing.choose_limits(network, settings, spare_bytes, draft, tower_bytes)
    _make_slots(network, settings, limits.max_batch_adapters)
    runner = Runner(network, limits)
    if settings.most_drafts and group.rank == 0:
        drafter = ModelDrafter(draft, network, limits, draft_bytes / weight_bytes[0]) if draft else NgramDrafter()
        speculator = Speculator(drafter, settings.most_drafts, limits, device.kind)
        log.info(f"Drafting up to {settings.most_drafts} tokens from {settings.draft_model or 'n-grams'}")
    if isinstance(device, Gpu):  # if memory is short after all, better now than later
        warm_up(runner, limits, STEP_TOKENS["cuda"] * bool(settings.most_drafts))

    info = pb.InfoResponse(
        model_id=model_id,
        tasks=TASKS[outline.pooling.task if outline.pooling else "generate"],
        dtype=str(dtype).removeprefix("torch."),
        device=device.kind,
        kernels=kernels.name,
        num_shards=group.size,
        fingerprint=fingerprint(network),
        batch_invariant=kernels.batch_invariant,
        vocab_size=outline.vocab_size,
        eos_token_ids=_eos_ids(checkpoint.folder, outline.vocab_size)
        if group.rank == 0 and not outline.pooling
        else [],
        limits=limits,
        hidden_size=outline.hidden_size,
        model_impl=network.impl,
        role=settings.role,
        encoder_decoder=outline.is_encoder_decoder,
    )
    if pooling_config := outline.pooling:
        head, whole = network.pooling_head, outline.hidden_size * len(pooling_config.pooling_mode)
        info.pooled_size = head[-1].weight.outputs if head else whole
        info.labels.extend(pooling_config.labels)
        if group.rank == 0:
            how = f", by {' and '.join(pooling_config.pooling_mode)} pooling" * (pooling_config.task == "embed")
            log.info(f"The task is {pooling_config.task}{how}")
    log.info(
        f"Rank {group.rank} of {group.size} is loaded: {sizing.gigabytes(weight_bytes[group.rank])} of weights on "
        f"{device.torch}, {info.dtype}, {kernels.name} kernels, {threads} thread{'s' * (threads > 1)}, context of "
        f"{limits.max_total_tokens} tokens, cache of up to {limits.num_pages * PAGE_SIZE} "
        f"({sizing.gigabytes(limits.num_pages * network.page_bytes)})"
    )
    guides = Guides(checkpoint.folder, info)
    info.processors.extend(sorted(guides.processors.factories))
    return Engine(info, Planner(limits, settings.prefix_caching and outline.is_causal), runner, guides, speculator)


def _load_native(
    config: ModelConfig,
    checkpoint: Checkpoint,
    settings: ShardSettings,
    dtype: torch.dtype,
    device: Device,
    group: Group,
) -> NativeNetwork:
    """Load the weights, and then check the kernels, since the weights' shapes and codes decide which will run."""
    network_class = Encoder if config.is_encoder else Decoder
    context = sizing.context_length(config, settings)
    # On a CPU the weights get an arena of their own, which is freed if they must be packed again for torch.
    kernels = choose_kernels(settings.kernels, dtype, device.scratch())
    if isinstance(device, Gpu):  # a missing compiler should not cost minutes of loading
        pass_check(kernels, [cases.Norm(config.hidden_size)], 1, group)
    if group.rank == 0:
        log.info(f"tokenloom's own {'encoder' if config.is_encoder else 'decoder'} runs this {config.model_type}")
    if config.unused_keys and not config.is_encoder and group.rank == 0:
        log.warning(
            f"These keys of config.json have no effect on a {config.model_type}: {', '.join(config.unused_keys)}"
        )
    network = network_class(config, checkpoint, kernels, group, context)

    limits = sizing.step_limits(network, settings)
    used = network.kernel_cases(has_adapters=sizing.wanted_slots(network, settings) > 0)
    most_rows = limits.max_batch_prefill_tokens + limits.max_batch_size
    if pass_check(kernels, used, most_rows, group):
        return network

    # Only a CPU gets here. The weights are packed for the kernels that failed, so they are freed and read again.
    del network, used, kernels
    unread = Checkpoint(checkpoint.folder, bits=checkpoint.bits)
    return network_class(config, unread, Kernels(dtype, device), group, context)


def _make_slots(network: Network, settings: ShardSettings, count: int) -> None:
    if count:
        network.slots = AdapterSlots(network.sites(), network.kernels, count, settings.max_lora_rank)
        log.info(f"Slots for adapters: {count}, in up to {sizing.gigabytes(network.slots.pool.nbytes)}")
    if count < sizing.wanted_slots(network, settings):
        log.warning(
            f"Slots for adapters: {count}, as no more fit beside the cache. "
            "For more, lower --max-lora-rank, or set --max-loras and accept a smaller cache"
        )


def _eos_ids(folder: Path, vocab_size: int) -> list[int]:
    return [id_ for id_ in eos_token_ids(folder) if 0 <= id_ < vocab_size]
