"""RMS norms in two halves, between which the ranks can add up their terms, in plain torch."""

import torch
from torch import Tensor

from tokenloom_shard.kernels.operands.split_norm import SplitNorm
from tokenloom_shard.kernels.reference.base import BaseKernels


class SplitNormKernels(BaseKernels):
    """Measures parts of each row, and scales them."""

    def mean_squares(self, x: Tensor, norm: SplitNorm) -> Tensor:
        """Give this rank's term of each norm's mean square, as float32 [rows, norms]."""
        sums = [x[:, start:end].square().sum(1) for start, end in norm.parts.tolist()]
        return torch.stack(sums, 1) * norm.shares

    def scale_parts(self, x: Tensor, mean_squares: Tensor, norm: SplitNorm) -> Tensor:
        """Give `x` as an activation, with each part normed by its mean square over all ranks. May overwrite `x`.

        `x` is an activation, or is in float32 and has no columns outside the parts.
        """
        scales = (mean_squares + norm.epsilon).rsqrt()
        for index, (start, end) in enumerate(norm.parts.tolist()):
            x[:, start:end] *= scales[:, index, None] * norm.gains[start:end]
        return x
