"""The part of `tokenloom doctor` that needs torch. It decides as `loading.py` does, but reads no weights."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch
from pydantic import validate_call

from tokenloom_shard import sizing
from tokenloom_shard.device import Device, Gpu
from tokenloom_shard.group import Group, Placement
from tokenloom_shard.kernels import cases
from tokenloom_shard.kernels.choice import available_kernels, checked_kernels, choose_kernels
from tokenloom_shard.kernels.reference import Attention, Kernels
from tokenloom_shard.loading import keep_out_hub_code, open_device, warn_of_old_card
from tokenloom_shard.model.checkpoint import Checkpoint, Stored, choose_dtype
from tokenloom_shard.model.config import ModelConfig, Outline, read_config
from tokenloom_shard.model.native import attentions_for
from tokenloom_shard.model.network import Network
from tokenloom_shard.pages import PAGE_SIZE
from tokenloom_shard.settings import ShardSettings
from tokenloom_shard.speculation.fitness import check_can_speculate, check_vocabulary, draft_config


class Unloaded(Network):
    """Enough of a network to size its cache."""

    def __init__(self, config: Outline, kernels: Kernels, group: Group, attentions: list[Attention]) -> None:
        self.config, self.kernels, self.group, self.attentions = config, kernels, group, attentions

    def compile(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError

    prepare = compile


class Alike(Group):
    """Stands in for ranks that all answer as this one does."""

    def collect(self, number: int) -> list[int]:
        return [number] * self.size


class Weightless(Checkpoint):
    """Gives transformers tensors of the right shapes that take no memory."""

    given_dtype = torch.float32

    def state_dict(self, is_wanted: Callable[[str], bool] = bool) -> dict[str, Stored]:
        shapes = {name: shape for _, shape, _, name in self._headers.values()}
        zero = torch.zeros((), dtype=self.given_dtype)
        return {name: Stored(zero.expand(shapes[name]).detach) for name in super().state_dict(is_wanted)}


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
    config, checkpoint = read_config(folder, settings.task, settings.pooling, settings.model_impl), Weightless(folder)
    checkpoint.bits = settings.bits
    dtype, group = choose_dtype(settings.dtype, checkpoint.dtype, device), Alike(placement, device)
    if isinstance(config, ModelConfig):
        ranks = [Alike(Placement(rank, group.size), device) for rank in range(group.size)]
        layers = [attentions_for(config, rank, device, PAGE_SIZE) for rank in ranks]
        kernels = _check_kernels(settings, dtype, device, [cases.Attend.of(a, config.is_causal) for a in layers[0]])
        task = config.recipe.task if config.recipe else "generate"
        say("Path", f"tokenloom's own {'encoder' if config.is_encoder else 'decoder'}; the task is {task}")
    else:
        _check_kernels(settings, dtype, device, [])
        say("Path", f"transformers, since {config.reason}")

    weight_bytes = sizing.weight_bytes(config, checkpoint, dtype, group.size)
    shares = f", at most {sizing.gigabytes(max(weight_bytes))} in each of {group.size} shards" * (group.size > 1)
    say("Weights", f"{sizing.gigabytes(sum(weight_bytes))} in memory{shares}")
    spare_bytes = sizing.check_weights_fit(weight_bytes, placement, device)
    networks: list[Network]
    if isinstance(config, ModelConfig):
        networks = [Unloaded(config, kernels, group, own if config.is_causal else own[:1]) for own in layers]
    else:
        from tokenloom_shard.fallback.loader import guess_fallback  # transformers takes seconds to import

        checkpoint.given_dtype = dtype
        way, fallback = guess_fallback(checkpoint, settings, Kernels(dtype, Device()), group)
        say("", f"It will probably run {way}")
        networks = [fallback]

    network, page_bytes = networks[0], [each.page_bytes for each in networks]
    if settings.most_drafts:
        check_can_speculate(network)
        if draft := settings.draft_model:
            check_vocabulary(Path(draft), draft_config(Path(draft)), folder, network.config)
    room = spare_bytes // sum(page_bytes)  # in pages
    if isinstance(device, Gpu):  # a start measures its largest step, which takes weights; so this counts as on a CPU
        spare_bytes = device.spare_bytes(settings.cuda_memory_fraction) - max(weight_bytes) - sizing.WORKING_BYTES
        room = max(0, spare_bytes) // max(page_bytes)
        tokens = min(room * PAGE_SIZE, settings.max_batch_size * sizing.context_length(network.config, settings))
        settings = settings.model_copy(update={"max_batch_total_tokens": settings.max_batch_total_tokens or tokens})
        network.kernels.device = Device()
    limits = sizing.choose_limits(network, settings, room * group.size * network.page_bytes)
    say("Cache", f"{limits.num_pages * PAGE_SIZE:,} tokens; there is room for about {room * PAGE_SIZE:,}")
    say("Context", f"{limits.max_total_tokens:,} tokens")
