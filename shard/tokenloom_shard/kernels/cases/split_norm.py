"""The case of a norm that the ranks can share."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenloom_shard.kernels.cases.base import Case, Inputs, Run
from tokenloom_shard.kernels.operands.split_norm import SplitNorm
from tokenloom_shard.kernels.reference import Kernels

PARTS = [(0, 1100), (1100, 1100), (1100, 1137)]  # one of several blocks, one that another rank has, and a ragged one


@dataclass(frozen=True)
class NormInParts(Case):
    is_float32: bool  # whether its input is, rather than an activation

    def prepare(self, inputs: Inputs) -> Run:
        parts = torch.tensor(PARTS, dtype=torch.int32, device=inputs.device)
        width = PARTS[-1][1]
        shares = 1 / (1 + parts[:, 1] - parts[:, 0])
        norm = SplitNorm(parts, shares, 1 + inputs.random(width, scale=0.1), epsilon=1e-6)
        x = inputs.random(5, width if self.is_float32 else width + 7, scale=3)

        def run(kernels: Kernels) -> Iterator[Tensor]:
            for count in (len(x), 1):
                rows = x[-count:].to(torch.float32 if self.is_float32 else kernels.activation_dtype, copy=True)
                yield kernels.scale_parts(rows, kernels.mean_squares(rows, norm), norm)

        return run
