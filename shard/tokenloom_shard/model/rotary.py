"""The table of rotary position embeddings."""

import math

import torch
from torch import Tensor

from tokenloom_shard.model.config import ModelConfig


def rotary_table(config: ModelConfig, num_positions: int) -> Tensor:
    """[positions, head_dim]: cosines, then sines. In float32 throughout, since that is what models are trained on."""
    rope = config.rope
    frequencies = 1 / rope.rope_theta ** (torch.arange(0, config.head_dim, 2).float() / config.head_dim)
    if rope.rope_type == "linear":
        frequencies = frequencies / rope.factor
    elif rope.rope_type == "llama3":  # slow waves are stretched, fast ones kept, and those between blended
        turns = frequencies * (rope.original_max_position_embeddings or config.max_position_embeddings) / math.tau
        kept = ((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)
        frequencies = (1 - kept) * frequencies / rope.factor + kept * frequencies
    angles = torch.outer(torch.arange(num_positions).float(), frequencies).double()
    # Through float64: torch's float32 sine can differ in the last bit with the table's length and the thread count.
    return torch.cat([angles.cos(), angles.sin()], dim=1).float()
