"""The cases of the short convolution, the delta rule and its gated norm."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Self

from torch import Tensor

from tokenloom_shard.kernels.batch import Batch
from tokenloom_shard.kernels.cases.base import Case, Inputs, Run, last_rows
from tokenloom_shard.kernels.cases.state import CASE_TOKENS, Compute, state_run
from tokenloom_shard.kernels.kv_cache import LayerState
from tokenloom_shard.kernels.operands.recurrent import Convolution, DeltaRule, GatedNorm, History
from tokenloom_shard.kernels.reference import Kernels
from tokenloom_shard.scheduler.cache_specs import StateSpec


@dataclass(frozen=True)
class Convolve(Case):
    channels: int
    lookback: int
    has_bias: bool
    has_silu: bool

    @classmethod
    def of(cls, convolution: Convolution) -> Self:
        history = convolution.history
        return cls(history.channels, history.lookback, convolution.bias is not None, convolution.has_silu)

    def prepare(self, inputs: Inputs) -> Run:
        return state_run(*self.set_up(inputs, CASE_TOKENS))

    def set_up(self, inputs: Inputs, num_tokens: int) -> tuple[StateSpec, Compute]:
        history = History(self.channels, lookback=self.lookback)
        weights = inputs.random(self.lookback + 1, self.channels, scale=0.5)
        bias = inputs.random(self.channels) if self.has_bias else None
        convolution = Convolution(history, weights, bias, self.has_silu)
        table = inputs.random(num_tokens, self.channels + 3)

        def compute(kernels: Kernels, rows: Tensor, cache: LayerState, batch: Batch) -> Tensor:
            wider = table[rows].to(kernels.activation_dtype)
            return kernels.convolve(wider[:, 1 : 1 + self.channels], convolution, cache, batch)

        return StateSpec(history.blocks, history.input_blocks), compute


@dataclass(frozen=True)
class Delta(Case):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int

    @classmethod
    def of(cls, rule: DeltaRule) -> Self:
        return cls(rule.key_heads, rule.value_heads, rule.key_dim, rule.value_dim)

    def prepare(self, inputs: Inputs) -> Run:
        return state_run(*self.set_up(inputs, CASE_TOKENS))

    def set_up(self, inputs: Inputs, num_tokens: int) -> tuple[StateSpec, Compute]:
        decay_rates = inputs.random(self.value_heads, scale=0.1).abs()  # low, so that early tokens still matter
        time_biases = inputs.random(self.value_heads)
        rule = DeltaRule(self.key_heads, self.value_heads, self.key_dim, self.value_dim, decay_rates, time_biases)
        qkv = inputs.random(num_tokens, 2 * rule.key_width + rule.value_width)
        qkv[:, 2 * rule.key_width :] *= 16  # which brings the results near 1
        gates = inputs.random(num_tokens, 2 * self.value_heads)

        def compute(kernels: Kernels, rows: Tensor, cache: LayerState, batch: Batch) -> Tensor:
            dtype = kernels.activation_dtype
            return kernels.delta_rule(qkv[rows].to(dtype), gates[rows].to(dtype), rule, cache, batch)

        return StateSpec(rule.blocks, rule.input_blocks), compute


@dataclass(frozen=True)
class NormAndGate(Case):
    heads: int
    head_dim: int
    activation: Literal["silu", "sigmoid"]

    def prepare(self, inputs: Inputs) -> Run:
        width = self.heads * self.head_dim
        x = inputs.random(9, width)
        gates = inputs.random(9, width + 3)
        norm = GatedNorm(inputs.random(self.head_dim), 1e-6, self.activation)

        def run(kernels: Kernels) -> Iterator[Tensor]:
            for rows in (9, 1):
                yield kernels.gated_norm(last_rows(kernels, x, rows), last_rows(kernels, gates, rows)[:, 3:], norm)

        return run
