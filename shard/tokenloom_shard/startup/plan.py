"""Decides what a start will load, from `config.json` and the headers of the weight files alone.

`loading.py` carries a plan out. `dry_run.py` only tries it, for `tokenloom doctor` and the check before a download.
"""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from tokenloom_proto.errors import StartupError
from tokenloom_shard.checkpoint.config import FallbackConfig, ModelConfig, NetworkConfig, read_config
from tokenloom_shard.checkpoint.reader import Checkpoint, choose_dtype
from tokenloom_shard.hardware import machine
from tokenloom_shard.hardware.device import Device
from tokenloom_shard.hardware.ranks import Placement
from tokenloom_shard.kernels.reference import Kernels
from tokenloom_shard.model.decoder import Decoder
from tokenloom_shard.model.encoder import Encoder
from tokenloom_shard.model.native import NativeNetwork
from tokenloom_shard.settings import ShardSettings
from tokenloom_shard.speculation.compatibility import draft_config
from tokenloom_shard.startup import sizing, weight_sizes
from tokenloom_shard.startup.prediction import settle_head

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadPlan:
    """Describes how one rank will load one model. Making it reads no weight and contacts no other rank."""

    settings: ShardSettings
    placement: Placement
    device: Device
    checkpoint: Checkpoint
    config: ModelConfig | FallbackConfig  # its type says whether our code or that of transformers runs the model
    dtype: torch.dtype
    weight_bytes: list[int]  # what each rank of the group will hold
    num_threads: int  # of this rank; those on one host share its cores equally

    def check_weights_fit(self, draft: "LoadPlan | None" = None) -> int:
        """Refuse a model that is too large for the memory that is free now, and give the bytes that it will leave."""
        weight_bytes = list(self.weight_bytes)
        if draft:
            weight_bytes[0] += draft.weight_bytes[0]
        return sizing.check_weights_fit(weight_bytes, self.placement, self.device)


def plan_load(checkpoint: Checkpoint, settings: ShardSettings, placement: Placement, device: Device) -> LoadPlan:
    assert checkpoint.bits == settings.bits
    config = read_config(checkpoint.folder, settings.task, settings.pooling, settings.model_impl)
    settings, config, warning = settle_head(settings, config, checkpoint)
    if warning and placement.rank == 0:
        log.warning(warning)
    if isinstance(config, ModelConfig):
        config = _with_cache_dtype(config, settings, placement)
    dtype = choose_dtype(settings.dtype, checkpoint.dtype, device)
    cores = settings.num_threads or machine.usable_cores()
    return LoadPlan(
        settings=settings,
        placement=placement,
        device=device,
        checkpoint=checkpoint,
        config=config,
        dtype=dtype,
        weight_bytes=weight_sizes.weight_bytes(config, checkpoint, dtype, placement.size),
        num_threads=max(1, cores // len(placement.neighbours)),
    )


def _with_cache_dtype(config: ModelConfig, settings: ShardSettings, placement: Placement) -> ModelConfig:
    """A model that reads its input both ways keeps nothing between steps, so 8 bits would only cost it precision."""
    if config.is_causal:
        return config.model_copy(update={"kv_cache_dtype": settings.kv_cache_dtype})
    if settings.kv_cache_dtype != "auto" and placement.rank == 0:
        log.warning("--kv-cache-dtype has no effect here: this model keeps no keys or values between steps")
    return config


def plan_draft(target: LoadPlan) -> LoadPlan | None:
    """Plan the draft model, if this rank is to have one. Rank 0 runs it alone, in the target model's types."""
    settings = target.settings
    if not settings.most_drafts or not settings.draft_model or target.placement.rank != 0:
        return None
    folder = Path(settings.draft_model)
    config = _with_cache_dtype(draft_config(folder), settings, target.placement)
    checkpoint = Checkpoint(folder, bits=settings.bits)
    weight_bytes = weight_sizes.weight_bytes(config, checkpoint, target.dtype, num_ranks=1)
    return replace(target, placement=Placement(), checkpoint=checkpoint, config=config, weight_bytes=weight_bytes)


def network_class(config: ModelConfig) -> type[NativeNetwork]:
    return Encoder if config.is_encoder else Decoder


def task_of(config: NetworkConfig) -> str:
    """Give the model's task, as --task names it."""
    return config.pooling.task if config.pooling else "generate"


def check_features(plan: LoadPlan, config: NetworkConfig, kernels: Kernels, has_paged_cache: bool) -> None:
    """Refuse settings that ask for what the model cannot do.

    This is a step of its own because the config and the cache of a fallback model are known only once it is built.
    """
    settings = plan.settings
    if settings.role != "both" and (config.pooling or not has_paged_cache):
        raise StartupError(f"--role {settings.role} needs a model that generates with the paged cache")
    if settings.kv_cache_dtype != "auto" and not has_paged_cache:
        raise StartupError(
            f"--kv-cache-dtype {settings.kv_cache_dtype} needs the paged cache, and this model keeps its own"
        )
    if not settings.most_drafts:
        return
    if config.pooling:
        raise StartupError(f"--speculate needs a model that generates, and this one's task is {config.pooling.task}")
    if not has_paged_cache:
        raise StartupError(
            "--speculate needs the paged cache: this model keeps its own, which cannot take a draft back"
        )
    if not kernels.batch_invariant and plan.placement.rank == 0:
        log.warning("This model's last bits vary with the batch here, so they also vary with the drafts")
