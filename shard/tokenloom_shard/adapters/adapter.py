"""Reads one rank's part of an adapter from PEFT's files, and packs it for the kernels in use."""

from dataclasses import dataclass
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from tokenloom_proto.errors import StartupError
from tokenloom_shard.adapters.config import LoraConfig, read_lora_config
from tokenloom_shard.adapters.site import Site
from tokenloom_shard.checkpoint.reader import Checkpoint
from tokenloom_shard.checkpoint.split import RankSlice
from tokenloom_shard.kernels.reference import Kernels
from tokenloom_text.storage import ADAPTER_WEIGHTS


@dataclass(eq=False)
class Adapter:
    """One rank's part of a LoRA adapter, on the host. It is copied into a slot as it is."""

    data: Tensor  # flat: the A and B of every site
    table: Tensor  # [sites, 3], as in `LowRank`
    fingerprint: str
    serial: int = 0  # names it among the ranks


def read_adapter(folder: Path, sites: list[Site], packer: Kernels, max_rank: int) -> Adapter:
    """Raise `StartupError` if the adapter does not fit these sites, or has a LoRA rank above `max_rank`."""
    config = read_lora_config(folder)
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise StartupError(f"{folder} has no {ADAPTER_WEIGHTS}; weights are read from safetensors files only")
    checkpoint = Checkpoint(folder, [folder / ADAPTER_WEIGHTS])
    _check_fits(config, checkpoint, sites, max_rank)

    factors = []
    for site in sites:
        lora_a, lora_b = _read_site(site, config, checkpoint)
        factors.append((lora_a, lora_b, site.is_gated))
    data, table = packer.pack_low_rank(factors)
    if not data.isfinite().all():
        dtype = str(data.dtype).removeprefix("torch.")
        raise StartupError(f"{ADAPTER_WEIGHTS} has weights that are NaN, or too large for {dtype}")

    digest = xxhash.xxh3_128(data.view(torch.uint8).numpy().data)
    digest.update(table.numpy().data)
    return Adapter(data, table, digest.hexdigest())


def _check_fits(config: LoraConfig, checkpoint: Checkpoint, sites: list[Site], max_rank: int) -> None:
    modules = [_peft_name(module) for site in sites for module in site.modules]
    selected = [module for module in modules if config.selects(module)]
    expected = {_tensor_name(module, factor) for module in selected for factor in "AB"}
    if extra := checkpoint.unread - expected:
        raise StartupError(
            f"{ADAPTER_WEIGHTS} has {min(extra)}, which is in no layer that `target_modules` selects here"
        )
    if not selected:
        raise StartupError("`target_modules` selects no layer of this model")
    lora_rank = max(config.rank(module) for module in selected)
    if lora_rank > max_rank:
        raise StartupError(f"Its rank is {lora_rank}; start the server with --max-lora-rank {lora_rank}")


def _read_site(site: Site, config: LoraConfig, checkpoint: Checkpoint) -> tuple[Tensor, Tensor]:
    """Give one A and one B for all the layers of a site: their As stacked, and their Bs along a diagonal."""
    all_a = []
    all_b = []
    for module, outputs in site.modules.items():
        lora_a, lora_b = _read_module(_peft_name(module), site.inputs, outputs, config, checkpoint)
        all_a.append(lora_a)
        all_b.append(lora_b)
    return torch.cat(all_a), torch.block_diag(*all_b)


def _read_module(
    module: str, inputs: RankSlice, outputs: RankSlice, config: LoraConfig, checkpoint: Checkpoint
) -> tuple[Tensor, Tensor]:
    """Give one layer's A, and its B with the scale applied. A layer that the adapter leaves alone has LoRA rank 0."""
    if not config.selects(module):
        return torch.empty(0, inputs.size), torch.empty(outputs.size, 0)
    lora_rank = config.rank(module)
    lora_a = checkpoint.read(_tensor_name(module, "A"), (lora_rank, inputs.total), range(lora_rank), inputs.only_range)
    b_parts = [checkpoint.read(_tensor_name(module, "B"), (outputs.total, lora_rank), rows) for rows in outputs.ranges]
    return lora_a.float(), torch.cat(b_parts).float() * config.scale(module)


def _peft_name(module: str) -> str:
    """PEFT names a layer as a causal model of transformers does, with the prefix that `Checkpoint` drops."""
    return f"model.{module}"


def _tensor_name(peft_module: str, factor: str) -> str:
    return f"base_model.model.{peft_module}.lora_{factor}.weight"
