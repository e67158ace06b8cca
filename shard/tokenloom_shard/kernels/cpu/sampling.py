"""Describes the C kernels that read logits."""

import torch
from torch import Tensor

from tokenloom_shard.kernels.cpu.abi import Op, matrix
from tokenloom_shard.kernels.cpu.base import CpuBase


class CpuSampling(CpuBase):
    """Calls the kernels of `c/sample.h`."""

    def logsumexp(self, logits: Tensor) -> Tensor:
        y = self._new(logits, 1)
        self._run(y, Op(self._kernel("logsumexp"), x=matrix(logits), y=matrix(y)))
        return y[:, 0]

    def draw(self, logits: Tensor, settings: Tensor) -> tuple[Tensor, Tensor]:
        assert settings.dtype == torch.float64 and settings.shape == (len(logits), 5) and settings.is_contiguous()
        y = self._new(logits, 2)
        weights = self._new(logits, logits.shape[1])
        op = Op(self._kernel("draw"), x=matrix(logits), y=matrix(y), z=matrix(weights), settings=settings.data_ptr())
        self._run(y, op)
        return y[:, 0].long(), y[:, 1]
