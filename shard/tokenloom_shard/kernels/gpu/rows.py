"""Launches the Triton kernels that treat each row by itself."""

import torch
from torch import Tensor
from triton import cdiv

from tokenloom_shard.kernels.gpu.base import TritonBase, row_shape, strided
from tokenloom_shard.kernels.operands.rows import RowGate
from tokenloom_shard.kernels.triton import ranks, rows


class TritonRows(TritonBase):
    """Launches the kernels of `triton/rows.py` and `triton/ranks.py`."""

    def norm(self, x: Tensor, update: Tensor | None, weight: Tensor, epsilon: float, scale: float = 1) -> Tensor:
        y = x.new_empty(x.shape, dtype=self.dtype)
        self.launch(
            rows.norm,
            (len(x),),
            **strided(x=x, update=update),
            weight=weight,
            y=y,
            epsilon=epsilon,
            factor=float(scale),
            **row_shape(x.shape[1]),
        )
        return y

    def add(self, x: Tensor, update: Tensor, scale: float = 1, factor: Tensor | None = None) -> Tensor:
        y = None if x.dtype == self.dtype and x.is_contiguous() else x.new_empty(x.shape, dtype=self.dtype)
        self.launch(
            rows.add,
            (len(x),),
            **strided(x=x, update=update),
            scale=float(scale),
            factor=factor,
            y=y,
            **row_shape(x.shape[1]),
        )
        return x if y is None else y

    def gate_rows(self, x: Tensor, gates: Tensor, gate: RowGate) -> Tensor:
        y = x.new_empty(x.shape, dtype=self.dtype)
        self.launch(
            rows.gate_rows,
            (len(x),),
            **strided(x=x, gates=gates),
            y=y,
            GATE=gate,
            HAS_ONE_GATE=gates.shape[1] == 1,
            **row_shape(x.shape[1]),
        )
        return y

    def layer_norm(self, x: Tensor, update: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        y = torch.empty_like(x, dtype=self.dtype)
        shape = row_shape(x.shape[1])
        self.launch(rows.layer_norm, (len(x),), x=x, update=update, weight=weight, y=y, epsilon=epsilon, **shape)
        return y

    def add_in_order(self, parts: Tensor, total: Tensor) -> None:
        grid = (cdiv(len(total), ranks.BLOCK.value),)
        self.launch(ranks.add_in_order, grid, parts=parts, y=total, count=len(total), RANKS=len(parts))
