"""Mamba-2's selective scan, in C."""

from ctypes import Structure, c_double, c_int64, c_void_p

from torch import Tensor

from tokenloom_shard.kernels.batch import Batch
from tokenloom_shard.kernels.cpu.abi import Op, fields, matrix
from tokenloom_shard.kernels.cpu.base import CpuBase
from tokenloom_shard.kernels.cpu.state import InputHistory, StateCache, input_history, state_cache
from tokenloom_shard.kernels.kv_cache import LayerState
from tokenloom_shard.kernels.operands.scan import SelectiveScan


class _ScanArguments(Structure):
    _fields_ = (
        ("cache", StateCache),
        *fields(InputHistory, "x_and_b time_steps"),
        *fields(c_void_p, "decay_rates time_biases skips"),
        *fields(c_int64, "heads head_dim groups state_size"),
        *fields(c_double, "least_step most_step"),
    )


class CpuScan(CpuBase):
    """Runs the kernel of `c/scan.h`."""

    def _scan(
        self, xbc: Tensor, time_steps: Tensor, gates: Tensor, scan: SelectiveScan, cache: LayerState, batch: Batch
    ) -> Tensor:
        y = self._new(xbc, scan.width)
        least_step, most_step = scan.step_limits
        arguments = _ScanArguments(
            cache=state_cache(cache, batch),
            x_and_b=input_history(xbc[:, : scan.x_and_b.channels], scan.x_and_b),
            time_steps=input_history(time_steps, scan.time_steps),
            decay_rates=scan.decay_rates.data_ptr(),
            time_biases=scan.time_biases.data_ptr(),
            skips=scan.skips.data_ptr(),
            heads=scan.heads,
            head_dim=scan.head_dim,
            groups=scan.groups,
            state_size=scan.state_size,
            least_step=least_step,
            most_step=most_step,
        )
        self._run(y, Op(self._kernel("selective_scan"), x=matrix(xbc), y=matrix(y), z=matrix(gates)), arguments)
        return y
