"""The tables of rotary position embeddings, with each way of scaling them to a longer context."""

import math

import torch
from torch import Tensor

from tokenloom_shard.checkpoint.rope import NUM_AXES, Rope


def rotary_table(rope: Rope, head_dim: int, max_position_embeddings: int, context_length: int) -> Tensor:
    """Give [positions, rotated dimensions]: the cosines, and then the sines.

    The table is in float32, since that is what models are trained on. With longrope, the rows for short texts are
    followed by those for long ones.
    """
    dims = rope.rotated_dims(head_dim)
    # A proportional rope has the frequencies of a whole head's, and leaves out the slowest.
    spanned_dims = head_dim if rope.rope_type == "proportional" else dims
    periods = rope.rope_theta ** (torch.arange(0, dims, 2).float() / spanned_dims)
    factor = rope.factor or max_position_embeddings / rope.original_max_position_embeddings
    match rope.rope_type:
        case "linear":
            return _rows(1 / periods / factor, context_length)
        case "proportional":
            return _rows(1 / periods / (rope.factor or 1), context_length)
        case "llama3":
            return _rows(_llama3_frequencies(rope, periods, factor), context_length)
        case "yarn":
            return _rows(_yarn_frequencies(rope, periods, factor), context_length, _yarn_gain(rope, factor))
        case "longrope":
            return _longrope_table(rope, periods, factor, context_length)
        case _:
            return _rows(1 / periods, context_length)


def rotary_axes(rope: Rope, head_dim: int) -> Tensor | None:
    """Give the axis that turns each pair of dimensions, if the model places its tokens on several."""
    if not rope.mrope_section:
        return None
    if rope.mrope_interleaved:
        turns = [divmod(pair, NUM_AXES) for pair in range(rope.rotated_dims(head_dim) // 2)]
        # Once an axis has had its share of the pairs, its turns go to time.
        axes = [axis if turn < rope.mrope_section[axis] else 0 for turn, axis in turns]
    else:
        axes = [section % NUM_AXES for section, num_pairs in enumerate(rope.mrope_section) for _ in range(num_pairs)]
    return torch.tensor(axes, dtype=torch.int32)


def query_scales(rope: Rope, context_length: int) -> Tensor:
    """Give Llama 4's factor for the queries at each position. It takes a step at the end of each original context."""
    original = rope.original_max_position_embeddings
    steps = [1 + rope.llama_4_scaling_beta * math.log1p(count) for count in range(context_length // original + 1)]
    return torch.tensor(steps)[torch.arange(context_length) // original]


def _llama3_frequencies(rope: Rope, periods: Tensor, factor: float) -> Tensor:
    """Slow waves are stretched, fast ones are kept, and those between are blended."""
    frequencies = 1 / periods
    cycles = frequencies * rope.original_max_position_embeddings / math.tau
    kept = ((cycles - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)
    return (1 - kept) * frequencies / factor + kept * frequencies


def _yarn_frequencies(rope: Rope, periods: Tensor, factor: float) -> Tensor:
    """These are blended as Llama 3's are, but by the index of the pair."""
    num_pairs = len(periods)

    def pair_with(cycles: float) -> float:
        """Give the index of the pair that goes round so many times within the original context."""
        return num_pairs * math.log(rope.original_max_position_embeddings / cycles / math.tau, rope.rope_theta)

    low = pair_with(rope.beta_fast)
    high = pair_with(rope.beta_slow)
    if rope.truncate:
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, 2 * num_pairs - 1)
    ramp_width = (high - low) or 0.001  # as transformers avoids a division by zero
    stretched = ((torch.arange(num_pairs) - low) / ramp_width).clamp(0, 1)
    return stretched / (factor * periods) + (1 - stretched) * (1 / periods)


def _yarn_gain(rope: Rope, factor: float) -> float:
    if rope.attention_factor:
        return rope.attention_factor
    growth = 0.1 * math.log(max(1, factor))
    if rope.mscale and rope.mscale_all_dim:
        return (1 + rope.mscale * growth) / (1 + rope.mscale_all_dim * growth)
    return 1 + growth


def _longrope_table(rope: Rope, periods: Tensor, factor: float, context_length: int) -> Tensor:
    original = rope.original_max_position_embeddings
    gain = rope.attention_factor or math.sqrt(1 + math.log(max(1, factor), original))
    short = _rows(1 / (torch.tensor(rope.short_factor) * periods), min(context_length, original), gain)
    if context_length <= original:
        return short
    long = _rows(1 / (torch.tensor(rope.long_factor) * periods), context_length, gain)
    return torch.cat([short, long])


def _rows(frequencies: Tensor, count: int, gain: float = 1.0) -> Tensor:
    # Through float64: torch's float32 sine can differ in the last bit with the table's length and the thread count.
    angles = torch.outer(torch.arange(count).float(), frequencies).double()
    cosines = angles.cos().mul_(gain).float()
    sines = angles.sin_().mul_(gain).float()
    return torch.cat([cosines, sines], dim=1)
