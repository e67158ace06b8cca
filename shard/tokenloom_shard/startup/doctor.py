"""The part of `tokenloom doctor` that needs torch. It prints the plan of a start, and what a dry run makes of it."""

import logging
from collections.abc import Callable
from pathlib import Path

import torch
from pydantic import validate_call

from tokenloom_proto.pages import PAGE_SIZE
from tokenloom_shard.checkpoint.config import FallbackConfig, ModelConfig, NetworkConfig
from tokenloom_shard.checkpoint.reader import choose_dtype
from tokenloom_shard.hardware.device import Device
from tokenloom_shard.hardware.memory import gigabytes
from tokenloom_shard.hardware.ranks import Placement, TensorParallelGroup
from tokenloom_shard.kernels import cases
from tokenloom_shard.kernels.reference import Kernels
from tokenloom_shard.kernels.selection import available_kernels, checked_kernels, choose_kernels
from tokenloom_shard.model.blueprint import Blueprint
from tokenloom_shard.settings import ShardSettings
from tokenloom_shard.startup import dry_run
from tokenloom_shard.startup.environment import keep_out_hub_code, open_device, warn_of_old_card
from tokenloom_shard.startup.plan import LoadPlan, task_of


def say(label: str, text: str) -> None:
    print(f"{label:10}{text}", flush=True)


@validate_call
def main(folder: Path | None, settings: ShardSettings, placement: Placement, on_ready: Callable[[], None]) -> None:
    logging.getLogger("tokenloom_shard").setLevel(logging.WARNING)
    keep_out_hub_code(settings)
    device = open_device(settings, placement)
    _report_devices(device)
    if folder:
        plan = dry_run.plan_without_weights(folder, settings, placement, device)
        if isinstance(plan.config, ModelConfig):
            _report_native(plan, plan.config)
        else:
            _report_fallback(plan, plan.config)
    else:
        dtype = choose_dtype(settings.dtype, torch.bfloat16, device)
        attend = cases.Attend(heads=4, kv_heads=2, head_dim=64, cache_dtype=settings.kv_cache_dtype)
        _report_kernels(settings, dtype, device, [attend])
    on_ready()


def _report_native(plan: LoadPlan, config: ModelConfig) -> None:
    attends = Blueprint(config, 0, plan.placement.size).mixing_cases()
    kernels = _report_kernels(plan.settings, plan.dtype, plan.device, attends)
    say("Path", f"tokenloom's own {'encoder' if config.is_encoder else 'decoder'}; the task is {task_of(config)}")
    _report_weights(plan)
    spare_bytes = plan.check_weights_fit()
    dry_run.check_tensors(plan, config)
    needs = dry_run.native_cache_needs(plan, config, kernels)
    dry_run.check_settings(plan, config, kernels, has_paged_cache=True)
    _report_cache(plan, config, needs, spare_bytes)


def _report_fallback(plan: LoadPlan, config: FallbackConfig) -> None:
    _report_kernels(plan.settings, plan.dtype, plan.device, [])
    say("Path", f"transformers, since {config.reason}")
    _report_weights(plan)
    spare_bytes = plan.check_weights_fit()

    from tokenloom_shard.startup.fallback import guess_fallback  # transformers takes seconds to import

    way, network = guess_fallback(plan)
    say("", f"It will probably run {way}")
    dry_run.check_settings(plan, network.config, network.kernels, has_paged_cache=bool(network.cache_specs))
    _report_cache(plan, network.config, dry_run.CacheNeeds([network.page_bytes], network.cache_layout()), spare_bytes)


def _report_devices(device: Device) -> None:
    say("Device", device.kind if torch.cuda.is_available() else f"{device.kind}, as torch sees no GPU")
    for index in range(torch.cuda.device_count()):
        free, total = torch.cuda.mem_get_info(index)
        say(f"GPU {index}", f"{torch.cuda.get_device_name(index)}, {gigabytes(free)} free of {gigabytes(total)}")


def _report_kernels(settings: ShardSettings, dtype: torch.dtype, device: Device, attends: list[cases.Case]) -> Kernels:
    """Run the start-up check on the usual shapes and these attentions, and give the kernels that a start would use."""
    warn_of_old_card(device, dtype)
    available = available_kernels(device)
    wanted = available[0] if settings.kernels == "auto" else settings.kernels
    chosen = choose_kernels(settings.kernels, dtype, device)
    kernels = checked_kernels(chosen, [*cases.usual_cases(), *attends], TensorParallelGroup(Placement(), device))
    if wanted == "torch":
        verdict = "which are slow"
    elif kernels.name == "torch":
        verdict = f"since the {wanted} kernels FAIL the start-up check"
    elif kernels.batch_invariant:
        verdict = "which pass the start-up check"
    else:
        verdict = "which pass the start-up check but VARY WITH THE BATCH"
    say("Kernels", f"{kernels.name} in {str(dtype).removeprefix('torch.')}, {verdict}. Here: {', '.join(available)}")
    return kernels


def _report_weights(plan: LoadPlan) -> None:
    text = f"{gigabytes(sum(plan.weight_bytes))} in memory"
    if plan.placement.size > 1:
        text += f", at most {gigabytes(max(plan.weight_bytes))} in each of {plan.placement.size} shards"
    say("Weights", text)


def _report_cache(plan: LoadPlan, config: NetworkConfig, needs: dry_run.CacheNeeds, spare_bytes: int) -> None:
    limits, fitting_pages = dry_run.estimate_limits(plan, config, needs, spare_bytes)
    tokens = "tokens" if config.kv_cache_dtype == "auto" else f"tokens in {config.kv_cache_dtype}"
    say("Cache", f"{limits.num_pages * PAGE_SIZE:,} {tokens}; there is room for about {fitting_pages * PAGE_SIZE:,}")
    if limits.state_pages:
        state_tokens = limits.state_pages * PAGE_SIZE
        say("State", f"{state_tokens:,} of those for each running sequence; up to {limits.max_batch_size} in a step")
    say("Context", f"{limits.max_total_tokens:,} tokens")
