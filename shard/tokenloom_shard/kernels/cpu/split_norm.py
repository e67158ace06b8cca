"""Describes the two halves of a split norm to the C kernels."""

from ctypes import Structure, c_double, c_void_p

from torch import Tensor

from tokenloom_shard.kernels.cpu.abi import Op, fields, matrix
from tokenloom_shard.kernels.cpu.base import CpuBase
from tokenloom_shard.kernels.operands.split_norm import SplitNorm


class _SplitNorm(Structure):
    """Mirrors `split_norm` in split_norm.h."""

    _fields_ = (*fields(c_void_p, "parts shares gains"), ("epsilon", c_double))


class CpuSplitNorm(CpuBase):
    """Calls the kernels of `c/split_norm.h`."""

    def mean_squares(self, x: Tensor, norm: SplitNorm) -> Tensor:
        y = self._new(x, len(norm.parts))
        self._run(y, Op(self._kernel("mean_squares"), x=matrix(x), y=matrix(y)), _describe(norm))
        return y

    def scale_parts(self, x: Tensor, mean_squares: Tensor, norm: SplitNorm) -> Tensor:
        self._run(x, Op(self._kernel("scale_parts"), x=matrix(x), z=matrix(mean_squares)), _describe(norm))
        return x


def _describe(norm: SplitNorm) -> _SplitNorm:
    return _SplitNorm(norm.parts.data_ptr(), norm.shares.data_ptr(), norm.gains.data_ptr(), norm.epsilon)
