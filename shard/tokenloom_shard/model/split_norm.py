"""RMS norms over several heads together, which need not all be on one rank."""

from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom_shard.kernels.cases.split_norm import NormInParts
from tokenloom_shard.kernels.operands.split_norm import SplitNorm
from tokenloom_shard.model.forward_context import ForwardContext


class NormPart(NamedTuple):
    """One rank's part of one norm."""

    columns: range  # of this rank's rows; it may be empty
    total: int  # how many numbers the norm has over all ranks
    copies: int = 1  # how many ranks compute these same numbers


class SplitRmsNorm:
    """One rank's part of some norms that lie side by side in a row.

    If any of them `spans_ranks`, all ranks must list the same norms, and exchange one number for each in every pass.
    """

    _norm: SplitNorm  # once loaded

    def __init__(self, parts: list[NormPart], epsilon: float, spans_ranks: bool, reads_float32: bool = False) -> None:
        self._parts = parts
        self._epsilon = epsilon
        self._spans_ranks = spans_ranks
        self._reads_float32 = reads_float32

    @property
    def gains(self) -> Tensor:
        return self._norm.gains

    def load(self, gains: Tensor) -> None:
        """Take the gains of this rank's columns, in float32 on the device."""
        edges = [(part.columns.start, part.columns.stop) for part in self._parts]
        shares = [1 / (part.total * part.copies) for part in self._parts]
        self._norm = SplitNorm(
            parts=torch.tensor(edges, dtype=torch.int32).to(gains.device),
            shares=torch.tensor(shares, dtype=torch.float32).to(gains.device),
            gains=gains,
            epsilon=self._epsilon,
        )

    def case(self) -> NormInParts:
        return NormInParts(self._reads_float32)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        """Give the normed rows. Columns that belong to no norm stay as they are. May overwrite `x`."""
        mean_squares = context.kernels.mean_squares(x, self._norm)
        if self._spans_ranks:
            mean_squares = context.all_reduce(mean_squares)
        return context.kernels.scale_parts(x, mean_squares, self._norm)
