"""The part of `tokenloom doctor` that needs torch. It decides as `loading.py` does, but reads no weights."""

import logging
from collections.abc import Callable
from pathlib import Path

import torch
from pydantic import validate_call

from tokenloom_shard.checkpoint.config import ModelConfig
from tokenloom_shard.checkpoint.reader import choose_dtype
from tokenloom_shard.hardware.device import Device
from tokenloom_shard.hardware.ranks import Group, Placement
from tokenloom_shard.kernels import cases
from tokenloom_shard.kernels.reference import Kernels
from tokenloom_shard.kernels.selection import available_kernels, checked_kernels, choose_kernels
from tokenloom_shard.scheduler.pages import PAGE_SIZE
from tokenloom_shard.settings import ShardSettings
from tokenloom_shard.startup import sizing
from tokenloom_shard.startup.loading import keep_out_hub_code, open_device, warn_of_old_card
from tokenloom_shard.startup.preflight import Trial


def say(label: str, text: str) -> None:
    print(f"{label:10}{text}", flush=True)


@validate_call
def main(folder: Path | None, settings: ShardSettings, placement: Placement, on_ready: Callable[[], None]) -> None:
    logging.getLogger("tokenloom_shard").setLevel(logging.WARNING)
    keep_out_hub_code(settings)
    device = open_device(settings, placement)
    say("Device", f"{device.kind}{', as torch sees no GPU' * (not torch.cuda.is_available())}")
    for index in range(torch.cuda.device_count()):
        free, total = map(sizing.gigabytes, torch.cuda.mem_get_info(index))
        say(f"GPU {index}", f"{torch.cuda.get_device_name(index)}, {free} free of {total}")
    if folder:
        _check_model(folder, settings, placement, device)
    else:
        dtype = choose_dtype(settings.dtype, torch.bfloat16, device)
        _check_kernels(settings, dtype, device, [cases.Attend(heads=4, kv_heads=2, head_dim=64)])
    on_ready()


def _check_kernels(settings: ShardSettings, dtype: torch.dtype, device: Device, attends: list[cases.Attend]) -> Kernels:
    warn_of_old_card(device, dtype)
    available = available_kernels(device)
    wanted = available[0] if settings.kernels == "auto" else settings.kernels
    chosen = choose_kernels(settings.kernels, dtype, device)
    kernels = checked_kernels(chosen, [*cases.usual_cases(), *attends], Group(Placement(), device))
    if kernels.name == "torch":
        verdict = "which are slow" if wanted == "torch" else f"since the {wanted} kernels FAIL the start-up check"
    else:
        verdict = "which pass the start-up check" + " but VARY WITH THE BATCH" * (not kernels.batch_invariant)
    say("Kernels", f"{kernels.name} in {str(dtype).removeprefix('torch.')}, {verdict}. Here: {', '.join(available)}")
    return kernels


def _check_model(folder: Path, settings: ShardSettings, placement: Placement, device: Device) -> None:
    trial = Trial(folder, settings, placement, device)
    config = trial.config
    if isinstance(config, ModelConfig):
        attends = [cases.Attend.of(attention, config.is_causal) for attention in trial.attentions(config, rank=0)]
        kernels = _check_kernels(settings, trial.dtype, device, attends)
        task = config.pooling.task if config.pooling else "generate"
        say("Path", f"tokenloom's own {'encoder' if config.is_encoder else 'decoder'}; the task is {task}")
    else:
        _check_kernels(settings, trial.dtype, device, [])
        say("Path", f"transformers, since {config.reason}")

    weights = f"{sizing.gigabytes(sum(trial.weight_bytes))} in memory"
    if placement.size > 1:
        weights += f", at most {sizing.gigabytes(max(trial.weight_bytes))} in each of {placement.size} shards"
    say("Weights", weights)
    spare_bytes = sizing.check_weights_fit(trial.weight_bytes, placement, device)
    if isinstance(config, ModelConfig):
        trial.check_tensors(config)
        networks = trial.networks(config, kernels)
    else:
        from tokenloom_shard.startup.fallback import guess_fallback  # transformers takes seconds to import

        way, fallback = guess_fallback(trial.checkpoint, settings, Kernels(trial.dtype, Device()), trial.group)
        say("", f"It will probably run {way}")
        networks = [fallback]

    limits, room = trial.fit_cache(networks, spare_bytes)
    say("Cache", f"{limits.num_pages * PAGE_SIZE:,} tokens; there is room for about {room * PAGE_SIZE:,}")
    say("Context", f"{limits.max_total_tokens:,} tokens")
