"""Quantises weights that are stored as floats, for `--quantize`."""

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom_shard.hardware.threads import map_on_threads
from tokenloom_shard.kernels.codes.formats import Coded
from tokenloom_shard.kernels.codes.integers import encode

OWN_BLOCKS = {8: 64, 4: 32}  # by bits, for the weights that we quantise
CHUNK_WEIGHTS = 2**18  # converted at a time, so that the float32 intermediates stay in the CPU's cache


def quantize(weight: Tensor, bits: int) -> Coded:
    """Quantise a weight of [outputs, inputs], with each thread on rows of its own."""
    num_inputs = weight.shape[1]
    chunks = weight.split(max(1, CHUNK_WEIGHTS // max(1, num_inputs)))
    groups = torch.arange(num_inputs) // OWN_BLOCKS[bits]
    parts = map_on_threads(lambda chunk: encode(*_round(chunk, bits), groups, bits), chunks, torch.get_num_threads())
    return Coded.join(parts)


def _round(weight: Tensor, bits: int) -> tuple[Tensor, Tensor, Tensor]:
    """Round each block to the nearest of evenly spaced values that span it, then fit the scale by least squares."""
    num_inputs = weight.shape[1]
    block = OWN_BLOCKS[bits]
    highest_code = 2**bits - 1
    values = functional.pad(weight.float(), (0, -num_inputs % block)).unflatten(1, (-1, block))
    low = values.amin(2, keepdim=True).clamp(max=0)
    high = values.amax(2, keepdim=True).clamp(min=0)
    spacing = ((high - low) / highest_code).clamp(min=1e-30)
    zeros = (-low / spacing).round()
    steps = (values / spacing).round_().clamp_min_(-zeros).clamp_max_(highest_code - zeros)  # `clamp_` is slower
    scales = (steps * values).sum(2) / (steps * steps).sum(2).clamp(min=1)
    codes = steps.add_(zeros).int().to(torch.uint8).flatten(1)[:, :num_inputs]  # quicker than in one step
    return codes, scales, zeros[..., 0]
