"""The short convolution and the delta rule, in plain torch."""

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom_shard.kernels.batch import Batch
from tokenloom_shard.kernels.kv_cache import LayerState
from tokenloom_shard.kernels.operands.recurrent import (
    L2_EPSILON,
    STATE_COLUMNS,
    Convolution,
    DeltaRule,
    GatedNorm,
    History,
)
from tokenloom_shard.kernels.reference.base import BaseKernels
from tokenloom_shard.kernels.reference.state import StateStep, state_steps


class RecurrentKernels(BaseKernels):
    """Computes the short convolution and the delta rule. Any input may be a slice of a matrix's columns."""

    def keep_inputs(self, x: Tensor, history: History, cache: LayerState, batch: Batch) -> None:
        """Keep the rows of `x` that each sequence's next step may need. This must follow all that reads `history`."""
        for step in state_steps(cache, batch):
            step.keep_inputs(x, history)

    def convolve(self, x: Tensor, convolution: Convolution, cache: LayerState, batch: Batch) -> Tensor:
        """Convolve each channel of each sequence, and move the window on."""
        y = torch.zeros_like(x)
        for step in state_steps(cache, batch):
            inputs = step.read_inputs(x, convolution.history)[step.chunk_start - step.state_start :]
            windows = inputs.unfold(0, len(convolution.weights), 1)  # [tokens, channels, taps]
            y[step.rows] = (windows * convolution.weights.T).sum(2)
        self.keep_inputs(x, convolution.history, cache, batch)
        if convolution.bias is not None:
            y += convolution.bias
        return functional.silu(y) if convolution.has_silu else y

    def delta_rule(self, qkv: Tensor, gates: Tensor, rule: DeltaRule, cache: LayerState, batch: Batch) -> Tensor:
        """Take each sequence's state through its tokens, one by one, and give every value head's outputs.

        `gates` has a column for the strength of each value head's update, before its sigmoid, and then one for each
        head's time step.
        """
        queries = qkv[:, : rule.key_width]
        keys_values = qkv[:, rule.key_width :]
        y = qkv.new_zeros(len(qkv), rule.value_width)
        for step in state_steps(cache, batch):
            inputs = step.read_inputs(keys_values, rule.keys_values)
            y[step.rows] = _run_delta_rule(step, rule, queries[step.rows], inputs, step.read_inputs(gates, rule.gates))
        self.keep_inputs(keys_values, rule.keys_values, cache, batch)
        self.keep_inputs(gates, rule.gates, cache, batch)
        return y

    def gated_norm(self, x: Tensor, gates: Tensor, norm: GatedNorm) -> Tensor:
        heads = x.unflatten(1, (-1, len(norm.gains)))
        normed = functional.rms_norm(heads, norm.gains.shape, norm.gains, norm.epsilon).flatten(1)
        return normed * (functional.silu(gates) if norm.activation == "silu" else gates.sigmoid())


def _run_delta_rule(step: StateStep, rule: DeltaRule, queries: Tensor, keys_values: Tensor, gates: Tensor) -> Tensor:
    """`queries` has a row for each token of the chunk. The other two begin with the tokens that are replayed."""
    queries = _unit_heads(queries, rule) * rule.key_dim**-0.5
    keys = _unit_heads(keys_values[:, : rule.key_width], rule)
    values = keys_values[:, rule.key_width :].unflatten(1, (rule.value_heads, rule.value_dim))
    values = functional.pad(values, (0, -rule.value_dim % STATE_COLUMNS))
    strengths, time_steps = gates.chunk(2, dim=1)
    strengths = strengths.sigmoid()
    decays = torch.exp(-rule.decay_rates * functional.softplus(time_steps + rule.time_biases))

    blocks = step.load(0, len(rule.blocks), rule.key_dim * STATE_COLUMNS)
    state = blocks.view(rule.value_heads, -1, rule.key_dim)  # transposed: [heads, value_dim, key_dim]
    settled = state
    outputs = []
    for token, position in enumerate(range(step.state_start, step.chunk_end)):
        key = keys[token, :, None]
        state = state * decays[token, :, None, None]
        change = (values[token] - (state * key).sum(2)) * strengths[token, :, None]
        state = state + change[:, :, None] * key
        if position >= step.chunk_start:
            outputs.append((state * queries[position - step.chunk_start, :, None]).sum(2))
        if position < step.state_end:
            settled = state
    step.store(0, settled.view_as(blocks))
    return torch.stack(outputs)[:, :, : rule.value_dim].flatten(1)


def _unit_heads(x: Tensor, rule: DeltaRule) -> Tensor:
    """Scale queries or keys to length 1, and give each value head its own: [tokens, value heads, key_dim]."""
    heads: Tensor = x.unflatten(1, (rule.key_heads, rule.key_dim))
    heads = heads * torch.rsqrt(heads.square().sum(2, keepdim=True) + L2_EPSILON)
    return heads.repeat_interleave(rule.value_heads // rule.key_heads, dim=1)
