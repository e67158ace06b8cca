"""Launches the two halves of a split norm."""

import torch
from torch import Tensor

from tokenloom_shard.kernels.gpu.base import TritonBase
from tokenloom_shard.kernels.operands.split_norm import SplitNorm
from tokenloom_shard.kernels.triton import split_norm


class TritonSplitNorm(TritonBase):
    """Launches the kernels of `triton/split_norm.py`."""

    def mean_squares(self, x: Tensor, norm: SplitNorm) -> Tensor:
        grid = (len(x), len(norm.parts))
        y = x.new_empty(grid, dtype=torch.float32)
        self.launch(split_norm.mean_squares, grid, x=x, width=x.shape[1], parts=norm.parts, shares=norm.shares, y=y)
        return y

    def scale_parts(self, x: Tensor, mean_squares: Tensor, norm: SplitNorm) -> Tensor:
        y = x if x.dtype == self.dtype else torch.empty_like(x, dtype=self.dtype)
        self.launch(
            split_norm.scale_parts,
            (len(x), len(norm.parts)),
            x=x,
            width=x.shape[1],
            parts=norm.parts,
            squares=mean_squares,
            gains=norm.gains,
            epsilon=float(norm.epsilon),
            y=y,
        )
        return y
