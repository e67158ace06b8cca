"""The short convolution and the delta rule, in Triton."""

from torch import Tensor
from triton import cdiv, next_power_of_2

from tokenloom_shard.kernels.batch import Batch
from tokenloom_shard.kernels.gpu.base import TritonBase, strided
from tokenloom_shard.kernels.gpu.state import history_arguments, state_arguments
from tokenloom_shard.kernels.kv_cache import LayerState
from tokenloom_shard.kernels.operands.recurrent import Convolution, DeltaRule, GatedNorm, History
from tokenloom_shard.kernels.triton import recurrent, state

HEADS_NORMED_AT_ONCE = 8


class TritonRecurrent(TritonBase):
    """Launches the kernels of `triton/recurrent.py` and `triton/state.py`."""

    def keep_inputs(self, x: Tensor, history: History, cache: LayerState, batch: Batch) -> None:
        grid = (len(batch.query_starts) - 1, history.num_slices)
        self.launch(state.keep_inputs, grid, **history_arguments(x, history, cache), **state_arguments(cache, batch))

    def convolve(self, x: Tensor, convolution: Convolution, cache: LayerState, batch: Batch) -> Tensor:
        y = x.new_empty(x.shape)
        self.launch(
            recurrent.convolve,
            (len(x), cdiv(x.shape[1], recurrent.CONVOLVED_AT_ONCE.value)),
            weights=convolution.weights,
            bias=convolution.bias,
            y=y,
            sequence_indices=batch.sequence_indices,
            HAS_SILU=convolution.has_silu,
            **history_arguments(x, convolution.history, cache),
            **state_arguments(cache, batch),
        )
        self.keep_inputs(x, convolution.history, cache, batch)
        return y

    def delta_rule(self, qkv: Tensor, gates: Tensor, rule: DeltaRule, cache: LayerState, batch: Batch) -> Tensor:
        y = qkv.new_empty((len(qkv), rule.value_width))
        self.launch(
            recurrent.delta_rule,
            (len(batch.query_starts) - 1, len(rule.blocks)),
            **strided(qkv=qkv, gates=gates),
            first_key_block=cache.num_blocks + rule.keys_values.first_input_block,
            first_gate_block=cache.num_blocks + rule.gates.first_input_block,
            decay_rates=rule.decay_rates,
            time_biases=rule.time_biases,
            query_scale=rule.key_dim**-0.5,
            y=y,
            KEY_HEADS=rule.key_heads,
            VALUE_HEADS=rule.value_heads,
            KEY_DIM=rule.key_dim,
            PADDED_KEY_DIM=next_power_of_2(rule.key_dim),
            VALUE_DIM=rule.value_dim,
            **state_arguments(cache, batch),
        )
        self.keep_inputs(qkv[:, rule.key_width :], rule.keys_values, cache, batch)
        self.keep_inputs(gates, rule.gates, cache, batch)
        return y

    def gated_norm(self, x: Tensor, gates: Tensor, norm: GatedNorm) -> Tensor:
        y = x.new_empty(x.shape)
        head_dim = len(norm.gains)
        heads = x.shape[1] // head_dim
        self.launch(
            recurrent.gated_norm,
            (len(x), cdiv(heads, HEADS_NORMED_AT_ONCE)),
            **strided(x=x, gates=gates),
            gains=norm.gains,
            epsilon=float(norm.epsilon),
            y=y,
            HEADS=heads,
            HEADS_AT_ONCE=HEADS_NORMED_AT_ONCE,
            DIM=head_dim,
            PADDED_DIM=next_power_of_2(head_dim),
            HAS_SILU=norm.activation == "silu",
        )
        return y
