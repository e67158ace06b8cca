"""Carries out a `LoadPlan`: reads the weights, checks the kernels, divides memory and builds one rank's engine."""

import logging
from dataclasses import replace

import torch

from tokenloom_proto.pages import PAGE_SIZE
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.adapters.slots import AdapterSlots
from tokenloom_shard.checkpoint.config import ModelConfig
from tokenloom_shard.checkpoint.reader import Checkpoint
from tokenloom_shard.engine.engine import Engine
from tokenloom_shard.engine.fingerprint import fingerprint
from tokenloom_shard.guidance.preparation import GuideFactory
from tokenloom_shard.hardware.device import Gpu
from tokenloom_shard.hardware.memory import gigabytes
from tokenloom_shard.hardware.ranks import Placement, TensorParallelGroup
from tokenloom_shard.kernels import cases
from tokenloom_shard.kernels.reference import Kernels
from tokenloom_shard.kernels.selection import choose_kernels, pass_check
from tokenloom_shard.model.native import NativeNetwork
from tokenloom_shard.model.network import Network
from tokenloom_shard.runner.runner import Runner
from tokenloom_shard.runner.warm_up import warm_up
from tokenloom_shard.scheduler.cache_layout import most_step_tokens
from tokenloom_shard.settings import ShardSettings
from tokenloom_shard.speculation.compatibility import check_vocabulary
from tokenloom_shard.speculation.draft_model import ModelDrafter
from tokenloom_shard.speculation.head import HeadDrafter
from tokenloom_shard.speculation.ngrams import NgramDrafter
from tokenloom_shard.speculation.speculator import Drafter, Speculator
from tokenloom_shard.startup import sizing
from tokenloom_shard.startup.disk_cache import open_page_store
from tokenloom_shard.startup.environment import open_device, warn_of_old_card
from tokenloom_shard.startup.plan import LoadPlan, check_features, plan_draft, plan_load, task_of
from tokenloom_shard.startup.weights import load_weights
from tokenloom_shard.weight_cache.folder import WeightCache
from tokenloom_text.tokenizer import eos_token_ids

log = logging.getLogger(__name__)

SAME_ON_ALL_RANKS = [
    "task",
    "pooling",
    "max_loras",
    "max_lora_rank",
    "max_total_tokens",
    "quantize",
    "kv_cache_dtype",
    "prediction_head",
    "weight_checksums",
    "max_batch_size",
    "max_batch_prefill_tokens",
    "max_batch_total_tokens",
]
TASKS = {
    "generate": [pb.TASK_GENERATE],
    "embed": [pb.TASK_EMBED, pb.TASK_TOKEN_EMBED],
    "classify": [pb.TASK_CLASSIFY],
    "token_classify": [pb.TASK_TOKEN_CLASSIFY],
}


def load_engine(
    model_id: str,
    checkpoint: Checkpoint,
    settings: ShardSettings,
    placement: Placement,
    media_bytes: int = 0,
    cache: WeightCache | None = None,
) -> Engine:
    """Every rank of the group calls this at once. `media_bytes` of a GPU are to stay free for the media encoder."""
    plan = plan_load(checkpoint, settings, placement, open_device(settings, placement))
    settings = plan.settings
    _log_plan(plan)
    draft_plan = plan_draft(plan)
    spare_bytes = plan.check_weights_fit(draft_plan)

    group = _join_group(plan)
    network = _load_network(plan, group, cache)
    check_features(plan, network.config, network.kernels, has_paged_cache=bool(network.cache_specs))
    draft = _load_draft(draft_plan, plan, network, cache) if draft_plan else None

    for each in filter(None, (network, draft)):
        each.most_drafts = settings.most_drafts
    limits = sizing.choose_limits(network, settings, spare_bytes, draft, media_bytes, placement.cache_bytes)
    _make_adapter_slots(network, settings, limits.max_batch_adapters)
    info = _describe(model_id, plan, network, limits)
    draft_cost = draft_plan.weight_bytes[0] / plan.weight_bytes[0] if draft_plan else 0
    engine = _build_engine(plan, info, network, draft, draft_cost)
    _log_loaded(plan, network, info)
    return engine


def _join_group(plan: LoadPlan) -> TensorParallelGroup:
    """Meet the other ranks, and refuse to go on unless they all have the same plan."""
    group = TensorParallelGroup(plan.placement, plan.device)
    facts: dict[str, object] = {"dtype": plan.dtype}
    for name in SAME_ON_ALL_RANKS:
        facts[f"--{name.replace('_', '-')}"] = getattr(plan.settings, name)
    facts["--speculate"] = plan.settings.most_drafts
    facts["the model's size"] = sum(plan.weight_bytes)
    facts["device"] = plan.device.kind
    group.check_same(facts)
    return group


def _load_network(plan: LoadPlan, group: TensorParallelGroup, cache: WeightCache | None) -> Network:
    torch.set_num_threads(plan.num_threads)  # for packing the weights
    if isinstance(plan.config, ModelConfig):
        network = _load_native(plan, plan.config, group, cache)
        network.kernels.use_threads(plan.num_threads)
        return network

    from tokenloom_shard.startup.fallback import load_fallback  # transformers takes seconds to import

    log.info(f"Loading with transformers, since {plan.config.reason}")
    return load_fallback(plan, group)


def _load_draft(plan: LoadPlan, target_plan: LoadPlan, target: Network, cache: WeightCache | None) -> NativeNetwork:
    """Load the draft model, which takes no adapters and needs no longer a context than its target has."""
    config = plan.config
    assert isinstance(config, ModelConfig)
    check_vocabulary(plan.checkpoint.folder, config, target_plan.checkpoint.folder, target.config)
    context = min(sizing.context_length(target.config, plan.settings), config.max_position_embeddings)
    settings = plan.settings.model_copy(update={"max_total_tokens": context, "max_loras": 0})
    alone = TensorParallelGroup(plan.placement, plan.device)
    return _load_native(replace(plan, settings=settings), config, alone, cache)


def _load_native(
    plan: LoadPlan, config: ModelConfig, group: TensorParallelGroup, cache: WeightCache | None
) -> NativeNetwork:
    """Load the weights, and then check the kernels, since the weights' shapes and codes decide which will run."""
    # On a CPU the weights get an arena of their own, which is freed if they must be packed again for torch.
    kernels = choose_kernels(plan.settings.kernels, plan.dtype, plan.device.scratch())
    if isinstance(plan.device, Gpu):  # a missing compiler should not cost minutes of loading
        pass_check(kernels, [cases.Norm(config.hidden_size)], 1, group)
    if group.rank == 0:
        _log_native(config)
    network, start_saving = load_weights(plan, config, kernels, group, cache)
    if _kernels_pass_check(network, plan):
        start_saving()
        return network

    # Only a CPU gets here. The weights are packed for the kernels that failed, so they are freed and read again.
    del network, kernels, start_saving
    unread = Checkpoint(plan.checkpoint.folder, bits=plan.checkpoint.bits)
    network, _ = load_weights(replace(plan, checkpoint=unread), config, Kernels(plan.dtype, plan.device), group, None)
    return network


def _kernels_pass_check(network: NativeNetwork, plan: LoadPlan) -> bool:
    """Compare every use that the network makes of a kernel with plain torch, up to the size of the largest step."""
    limits = sizing.step_limits(network.config, plan.settings, plan.device)
    most_rows = most_step_tokens(limits)
    used = network.kernel_cases(has_adapters=sizing.wanted_slots(network, plan.settings) > 0)
    return pass_check(network.kernels, used, most_rows, network.group)


def _make_adapter_slots(network: Network, settings: ShardSettings, count: int) -> None:
    if count:
        network.slots = AdapterSlots(network.sites(), network.kernels, count, settings.max_lora_rank)
        log.info(f"Slots for adapters: {count}, in up to {gigabytes(network.slots.pool.nbytes)}")
    if count < sizing.wanted_slots(network, settings):
        log.warning(
            f"Slots for adapters: {count}, as no more fit beside the cache. "
            "For more, lower --max-lora-rank, or set --max-loras and accept a smaller cache"
        )


def _describe(model_id: str, plan: LoadPlan, network: Network, limits: pb.Limits) -> pb.InfoResponse:
    """Give what the `Info` call will say of the model."""
    config = network.config
    info = pb.InfoResponse(
        model_id=model_id,
        tasks=TASKS[task_of(config)],
        dtype=str(plan.dtype).removeprefix("torch."),
        device=plan.device.kind,
        kernels=network.kernels.name,
        num_shards=network.group.size,
        fingerprint=fingerprint(network),
        batch_invariant=network.kernels.batch_invariant,
        vocab_size=config.vocab_size,
        limits=limits,
        hidden_size=config.hidden_size,
        num_deepstack_layers=config.num_deepstack_layers,
        model_impl=network.impl,
        role=plan.settings.role,
        encoder_decoder=config.is_encoder_decoder,
        has_checksums=plan.settings.weight_checksums,
    )
    if config.pooling:
        info.labels.extend(config.pooling.labels)
        if network.pooling_head:
            info.pooled_size = network.pooling_head[-1].weight.outputs
        else:
            info.pooled_size = config.hidden_size * len(config.pooling.pooling_mode)
    elif network.group.rank == 0:
        info.eos_token_ids.extend(id_ for id_ in eos_token_ids(plan.checkpoint.folder) if 0 <= id_ < config.vocab_size)
    return info


def _build_engine(
    plan: LoadPlan, info: pb.InfoResponse, network: Network, draft: NativeNetwork | None, draft_cost: float
) -> Engine:
    """Allocate the KV cache, warm a GPU up, and put the engine together.

    `draft_cost` is that of one of the draft model's steps, as a share of one of the network's.
    """
    settings = plan.settings
    limits = info.limits
    runner = Runner(network, limits)
    speculator = None
    if settings.most_drafts and network.group.rank == 0:
        drafter: Drafter
        if draft:
            drafter = ModelDrafter(draft, runner, limits, draft_cost, settings.prefix_caching)
            source = str(settings.draft_model)
        elif runner.head:
            drafter = HeadDrafter(runner, runner.head.cost)
            source = "the model's prediction head"
        else:
            drafter = NgramDrafter()
            source = "n-grams"
        speculator = Speculator(drafter, settings.most_drafts, limits, plan.device.kind)
        log.info(f"Drafting up to {settings.most_drafts} tokens from {source}")
    if isinstance(plan.device, Gpu):  # if memory is short after all, better now than later
        warm_up(runner, limits, sizing.most_draft_rows(settings))

    guides = GuideFactory(plan.checkpoint.folder, info)
    info.processors.extend(sorted(guides.processors.factories))
    store = open_page_store(settings, network, info.fingerprint)
    return Engine(info, runner, guides, speculator, settings.prefix_caching, store)


def _log_plan(plan: LoadPlan) -> None:
    warn_of_old_card(plan.device, plan.dtype)
    quantized_layers = plan.checkpoint.describe_quantized(isinstance(plan.config, ModelConfig))
    if quantized_layers and plan.placement.rank == 0:
        log.info(quantized_layers)


def _log_native(config: ModelConfig) -> None:
    log.info(f"tokenloom's own {'encoder' if config.is_encoder else 'decoder'} runs this {config.model_type}")
    if config.unused_keys and not config.is_encoder:
        keys = ", ".join(config.unused_keys)
        log.warning(f"These keys of config.json have no effect on a {config.model_type}: {keys}")


def _log_loaded(plan: LoadPlan, network: Network, info: pb.InfoResponse) -> None:
    group = network.group
    pooling = network.config.pooling
    if pooling and group.rank == 0:
        how = f", by {' and '.join(pooling.pooling_mode)} pooling" if pooling.task == "embed" else ""
        log.info(f"The task is {pooling.task}{how}")
    threads = "1 thread" if plan.num_threads == 1 else f"{plan.num_threads} threads"
    num_pages = info.limits.num_pages
    state_tokens = info.limits.state_pages * PAGE_SIZE
    states = f", of which each running sequence's recurrent state takes {state_tokens}" if state_tokens else ""
    cache = "cache" if network.config.kv_cache_dtype == "auto" else f"{network.config.kv_cache_dtype} cache"
    log.info(
        f"Rank {group.rank} of {group.size} is loaded: {gigabytes(plan.weight_bytes[group.rank])} of weights on "
        f"{plan.device.torch}, {info.dtype}, {info.kernels} kernels, {threads}, context of "
        f"{info.limits.max_total_tokens} tokens, {cache} of up to {num_pages * PAGE_SIZE} "
        f"({gigabytes(num_pages * network.page_bytes)}){states}"
    )
