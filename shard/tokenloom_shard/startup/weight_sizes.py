"""Estimates the memory that a model's weights will take as they are kept, from the config and the files' headers."""

import re
from collections import defaultdict
from collections.abc import Iterator

import torch

from tokenloom_shard.checkpoint.config import FallbackConfig, ModelConfig
from tokenloom_shard.checkpoint.reader import Checkpoint, is_table
from tokenloom_shard.model.blueprint import Blueprint
from tokenloom_shard.model.linear import Linear
from tokenloom_shard.model.sublayer import Sublayer


def weight_bytes(
    config: ModelConfig | FallbackConfig, checkpoint: Checkpoint, dtype: torch.dtype, num_ranks: int
) -> list[int]:
    """Give the size of each rank's share. A fallback model has only one rank, and all its layers are expanded."""
    if isinstance(config, FallbackConfig):
        return [checkpoint.num_parameters * dtype.itemsize]
    blueprints = [Blueprint(config, rank, num_ranks) for rank in range(num_ranks)]
    usual = _bytes_per_other_weight(blueprints[0], checkpoint, dtype)
    sizes = []
    for blueprint in blueprints:
        num_others = blueprint.num_parameters
        in_linears = 0.0
        for linear in _linears(blueprint):
            in_linears += linear.num_bytes(checkpoint, dtype)
            num_others -= linear.num_parameters
        sizes.append(round(in_linears + num_others * usual + _padding_of_experts(blueprint, checkpoint, dtype)))
    return sizes


def _padding_of_experts(blueprint: Blueprint, checkpoint: Checkpoint, dtype: torch.dtype) -> float:
    """Give what experts take beyond their share, since a rank keeps the whole of each block that it cuts through."""
    padding = 0.0
    for sublayer in _sublayers(blueprint):
        if down := sublayer.expert_down:
            share = down.num_parameters * checkpoint.bytes_per_weight(_weights(down), dtype)
            padding += blueprint.config.num_local_experts * (down.num_bytes(checkpoint, dtype) - share)
    return padding


def _bytes_per_other_weight(blueprint: Blueprint, checkpoint: Checkpoint, dtype: torch.dtype) -> float:
    """Give the average size outside the linear layers, which is in the tables and the experts. Ranks share both evenly.

    Media encoders and heads that are not loaded do not count. They are often left at full width.
    """
    in_linears = {name for linear in _linears(blueprint) for name in _weights(linear)}
    layers = tuple({sublayer.layer.name("") for sublayer in _sublayers(blueprint)})
    counts = checkpoint.weight_counts()
    # The same matmul of all a layer's experts is kept in one way.
    which_expert = re.compile(r"(?<=\.experts\.)\d+")
    matmuls = defaultdict(list)
    for name in counts.keys() - in_linears:
        if name.startswith(layers) or (is_table(name) and not name.startswith(("layers.", "mtp."))):
            matmuls[which_expert.sub("", name)].append(name)

    num_weights = 0
    num_bytes = 0.0
    for _, names in sorted(matmuls.items()):
        count = sum(counts[name] for name in names)
        num_weights += count
        num_bytes += count * checkpoint.bytes_per_weight(names, dtype)
    return num_bytes / num_weights if num_weights else dtype.itemsize


def _sublayers(blueprint: Blueprint) -> Iterator[Sublayer]:
    yield from blueprint.sublayers()
    if blueprint.prediction_head:
        yield from blueprint.prediction_head.sublayers


def _linears(blueprint: Blueprint) -> Iterator[Linear]:
    for sublayer in _sublayers(blueprint):
        yield from sublayer.linears
    if blueprint.prediction_head:
        yield from blueprint.prediction_head.linears


def _weights(linear: Linear) -> list[str]:
    return [f"{module}.weight" for module in linear.site.modules]
