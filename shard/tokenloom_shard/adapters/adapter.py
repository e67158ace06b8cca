"""One rank's part of an adapter, in the layout of the kernels in use."""

from dataclasses import dataclass
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from tokenloom_proto.errors import StartupError
from tokenloom_shard.adapters.config import LoraConfig, read_lora_config
from tokenloom_shard.checkpoint.reader import Checkpoint
from tokenloom_shard.kernels.reference import Kernels, Site
from tokenloom_text.storage import ADAPTER_WEIGHTS

PREFIX = "base_model.model."


@dataclass(eq=False)
class Adapter:
    data: Tensor
    table: Tensor  # [sites, 3], as in `LowRank`
    fingerprint: str
    serial: int = 0  # names it among the ranks


def read_adapter(folder: Path, sites: list[Site], packer: Kernels, max_rank: int) -> Adapter:
    config = read_lora_config(folder)
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise StartupError(f"{folder} has no {ADAPTER_WEIGHTS}; weights are read from safetensors files only")
    checkpoint = Checkpoint(folder, [folder / ADAPTER_WEIGHTS])
    modules = [module for site in sites for module in site.modules if config.selects(module)]
    expected = {f"{PREFIX}{module}.lora_{half}.weight" for module in modules for half in "AB"}
    if extra := checkpoint.unread - expected:
        raise StartupError(
            f"{ADAPTER_WEIGHTS} has {min(extra)}, which is in no layer that `target_modules` selects here"
        )
    if not modules:
        raise StartupError("`target_modules` selects no layer of this model")
    if (rank := max(map(config.rank, modules))) > max_rank:
        raise StartupError(f"Its rank is {rank}; start the server with --max-lora-rank {rank}")
    data, table = packer.pack_low_rank([(*_factors(site, config, checkpoint), site.is_gated) for site in sites])
    if not data.isfinite().all():
        raise StartupError(
            f"{ADAPTER_WEIGHTS} has weights that are NaN, or too large for {str(data.dtype).removeprefix('torch.')}"
        )
    digest = xxhash.xxh3_128(data.view(torch.uint8).numpy().data)
    digest.update(table.numpy().data)
    return Adapter(data, table, digest.hexdigest())


def _factors(site: Site, config: LoraConfig, checkpoint: Checkpoint) -> tuple[Tensor, Tensor]:
    """Layers that run as one get one pair: their A stacked, and their B along a diagonal."""
    (num_inputs, inputs), downs, ups = site.inputs, [], []
    for module, (num_outputs, *outputs) in site.modules.items():
        down, up = torch.empty(0, len(inputs)), torch.empty(sum(map(len, outputs)), 0)
        if config.selects(module):
            name, rank = f"{PREFIX}{module}.lora_", config.rank(module)
            down = checkpoint.read(f"{name}A.weight", (rank, num_inputs), range(rank), inputs).float()
            parts = [checkpoint.read(f"{name}B.weight", (num_outputs, rank), part) for part in outputs]
            up = torch.cat(parts).float() * config.scale(module)
        downs.append(down)
        ups.append(up)
    return torch.cat(downs), torch.block_diag(*ups)
