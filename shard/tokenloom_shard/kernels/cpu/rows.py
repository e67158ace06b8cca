"""Describes the C kernels that treat each row by itself."""

from ctypes import c_int32

from torch import Tensor

from tokenloom_shard.kernels.cpu.abi import Op, address_of, matrix
from tokenloom_shard.kernels.cpu.base import CpuBase
from tokenloom_shard.kernels.operands.rows import RowGate

ROW_GATES = ("identity", "sigmoid", "silu", "gelu")  # `enum row_gate`


class CpuRows(CpuBase):
    """Calls the kernels of `c/rows.h`."""

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        y = self._new(rows, x.shape[1])
        self._run(y, Op(self._kernel("take_rows"), x=matrix(x), y=matrix(y), indices=rows.data_ptr()))
        return y

    def norm(self, x: Tensor, update: Tensor | None, weight: Tensor, epsilon: float, scale: float = 1) -> Tensor:
        y = self._new(x, x.shape[1])
        op = Op(self._kernel("norm"), x=matrix(x), y=matrix(y), gains=weight.data_ptr(), epsilon=epsilon, scale=scale)
        if update is not None:
            op.z = matrix(update)
        self._run(y, op)
        return y

    def add(self, x: Tensor, update: Tensor, scale: float = 1, factor: Tensor | None = None) -> Tensor:
        self._run(x, Op(self._kernel("add"), x=matrix(x), z=matrix(update), gains=address_of(factor), scale=scale))
        return x

    def gate_rows(self, x: Tensor, gates: Tensor, gate: RowGate) -> Tensor:
        y = self._new(x, x.shape[1])
        op = Op(self._kernel("gate_rows"), x=matrix(x), y=matrix(y), z=matrix(gates))
        self._run(y, op, c_int32(ROW_GATES.index(gate)))
        return y

    def layer_norm(self, x: Tensor, update: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        op = Op(self._kernel("layer_norm"), x=matrix(x), z=matrix(update), gains=weight.data_ptr(), epsilon=epsilon)
        self._run(x, op)
        return x
