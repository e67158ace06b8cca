"""The operations that treat each row by itself, in plain torch."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom_shard.kernels.operands.rows import RowGate
from tokenloom_shard.kernels.reference.base import BaseKernels

_GATES: dict[RowGate, Callable[[Tensor], Tensor]] = {
    "identity": lambda gates: gates,
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "gelu": partial(functional.gelu, approximate="tanh"),
}


class RowKernels(BaseKernels):
    """Norms, sums and picks rows. The inputs of `norm`, `add` and `gate_rows` may be slices of a matrix's columns."""

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x[rows]

    def norm(self, x: Tensor, update: Tensor | None, weight: Tensor, epsilon: float, scale: float = 1) -> Tensor:
        """Add `update` times `scale` to `x` in place, and return the RMS norm of the sum."""
        if update is not None:
            x += update * scale
        return functional.rms_norm(x, weight.shape, weight, epsilon)

    def add(self, x: Tensor, update: Tensor, scale: float = 1, factor: Tensor | None = None) -> Tensor:
        """Add `update` times `scale` to `x` in place, and multiply the sum by the one number in `factor`.

        Return the result as a matmul reads it, which may be `x` itself.
        """
        x += update * scale
        return x if factor is None else x.mul_(factor)

    def gate_rows(self, x: Tensor, gates: Tensor, gate: RowGate) -> Tensor:
        """Multiply `x` by a function of `gates`, which has the same width, or one column for all."""
        return x * _GATES[gate](gates)

    def layer_norm(self, x: Tensor, update: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """Replace `x` with the layer norm of `x + update`, and return that. `weight` is the gains, then the biases."""
        return x.copy_(functional.layer_norm(x + update, weight.shape[1:], weight[0], weight[1], epsilon))

    def add_in_order(self, parts: Tensor, total: Tensor) -> None:
        """Write the sum of the rows of `parts` to `total`. They are added from first to last, in float32."""
        running = parts[0].to(torch.float32, copy=True)
        for part in parts[1:]:
            running += part
        total.copy_(running)
