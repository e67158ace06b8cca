"""The table of rotary position embeddings."""

import math

import torch
from torch import Tensor

from tokenloom_shard.checkpoint.config import ModelConfig, Rope


def rotary_table(config: ModelConfig, rope: Rope, context: int) -> Tensor:
    """[places, rotated dimensions]: cosines, then sines. In float32, since that is what models are trained on.

    With longrope, the rows for short texts are followed by those for long ones.
    """
    dim, original = int(config.head_dim * rope.partial_rotary_factor), rope.original_max_position_embeddings
    periods = rope.rope_theta ** (torch.arange(0, dim, 2).float() / dim)
    factor, gain = rope.factor or config.max_position_embeddings / original, 1.0
    frequencies = 1 / periods
    if rope.rope_type == "linear":
        frequencies = frequencies / factor
    elif rope.rope_type == "llama3":  # slow waves are stretched, fast ones kept, and those between blended
        turns = frequencies * original / math.tau
        kept = ((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)
        frequencies = (1 - kept) * frequencies / factor + kept * frequencies
    elif rope.rope_type == "yarn":  # the same, but blended by the index of the pair
        low, high = (
            dim / 2 * math.log(original / n / math.tau, rope.rope_theta) for n in (rope.beta_fast, rope.beta_slow)
        )
        low, high = (math.floor(low), math.ceil(high)) if rope.truncate else (low, high)
        low, high = max(low, 0), min(high, dim - 1)
        stretched = ((torch.arange(dim // 2) - low) / (high - low or 0.001)).clamp(0, 1)
        frequencies = stretched / (factor * periods) + (1 - stretched) * frequencies
        above, below = (rope.mscale, rope.mscale_all_dim) if rope.mscale and rope.mscale_all_dim else (1, 0)
        growth = 0.1 * math.log(max(1, factor))
        gain = rope.attention_factor or (1 + above * growth) / (1 + below * growth)
    elif rope.rope_type == "longrope":
        gain = rope.attention_factor or math.sqrt(1 + math.log(max(1, factor), original))
        short, long = (1 / (torch.tensor(factors) * periods) for factors in (rope.short_factor, rope.long_factor))
        return torch.cat(
            [_rows(short, min(context, original), gain), _rows(long, context * (context > original), gain)]
        )
    return _rows(frequencies, context, gain)


def _rows(frequencies: Tensor, count: int, gain: float) -> Tensor:
    # Through float64: torch's float32 sine can differ in the last bit with the table's length and the thread count.
    angles = torch.outer(torch.arange(count).float(), frequencies).double()
    return torch.cat([angles.cos().mul_(gain).float(), angles.sin_().mul_(gain).float()], dim=1)
