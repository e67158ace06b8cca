"""The short convolution and the delta rule, in C."""

from ctypes import Structure, c_double, c_int64, c_void_p

from torch import Tensor

from tokenloom_shard.kernels.batch import Batch
from tokenloom_shard.kernels.cpu.abi import Op, address_of, fields, matrix
from tokenloom_shard.kernels.cpu.base import CpuBase
from tokenloom_shard.kernels.cpu.state import InputHistory, StateCache, input_history, state_cache
from tokenloom_shard.kernels.kv_cache import LayerState
from tokenloom_shard.kernels.operands.recurrent import Convolution, DeltaRule, GatedNorm, History


class _KeepArguments(Structure):
    _fields_ = (
        ("cache", StateCache),
        ("inputs", InputHistory),
    )


class _ConvolutionArguments(Structure):
    _fields_ = (
        ("cache", StateCache),
        ("inputs", InputHistory),
        *fields(c_void_p, "weights bias"),
        ("has_silu", c_int64),
    )


class _DeltaArguments(Structure):
    _fields_ = (
        ("cache", StateCache),
        *fields(InputHistory, "keys_values gates"),
        *fields(c_void_p, "decay_rates time_biases"),
        *fields(c_int64, "key_heads value_heads key_dim value_dim"),
    )


class _GatedNormArguments(Structure):
    _fields_ = (
        ("gains", c_void_p),
        *fields(c_int64, "head_dim has_silu"),
        ("epsilon", c_double),
    )


class CpuRecurrent(CpuBase):
    """Runs the kernels of `c/state.h`, `c/convolution.h`, `c/delta_rule.h` and `c/gated_norm.h`."""

    def keep_inputs(self, x: Tensor, history: History, cache: LayerState, batch: Batch) -> None:
        arguments = _KeepArguments(state_cache(cache, batch), input_history(x, history))
        self._run(x, Op(self._kernel("keep_inputs")), arguments)

    def convolve(self, x: Tensor, convolution: Convolution, cache: LayerState, batch: Batch) -> Tensor:
        assert convolution.weights.is_contiguous()
        y = self._new(x, x.shape[1])
        arguments = _ConvolutionArguments(
            cache=state_cache(cache, batch),
            inputs=input_history(x, convolution.history),
            weights=convolution.weights.data_ptr(),
            bias=address_of(convolution.bias),
            has_silu=convolution.has_silu,
        )
        self._run(y, Op(self._kernel("convolve"), y=matrix(y)), arguments)
        return y

    def delta_rule(self, qkv: Tensor, gates: Tensor, rule: DeltaRule, cache: LayerState, batch: Batch) -> Tensor:
        keys_values = qkv[:, rule.key_width :]
        y = self._new(qkv, rule.value_width)
        arguments = _DeltaArguments(
            cache=state_cache(cache, batch),
            keys_values=input_history(keys_values, rule.keys_values),
            gates=input_history(gates, rule.gates),
            decay_rates=rule.decay_rates.data_ptr(),
            time_biases=rule.time_biases.data_ptr(),
            key_heads=rule.key_heads,
            value_heads=rule.value_heads,
            key_dim=rule.key_dim,
            value_dim=rule.value_dim,
        )
        self._run(y, Op(self._kernel("delta_rule"), x=matrix(qkv), y=matrix(y)), arguments)
        self.keep_inputs(keys_values, rule.keys_values, cache, batch)
        self.keep_inputs(gates, rule.gates, cache, batch)
        return y

    def gated_norm(self, x: Tensor, gates: Tensor, norm: GatedNorm) -> Tensor:
        y = self._new(x, x.shape[1])
        arguments = _GatedNormArguments(norm.gains.data_ptr(), len(norm.gains), norm.activation == "silu", norm.epsilon)
        self._run(y, Op(self._kernel("gated_norm"), x=matrix(x), y=matrix(y), z=matrix(gates)), arguments)
        return y
