"""The gated delta rule, which Qwen's hybrid models call linear attention."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from tokenloom_shard.checkpoint.split import RankSlice
from tokenloom_shard.kernels import cases
from tokenloom_shard.kernels.cases.recurrent import Delta, NormAndGate
from tokenloom_shard.kernels.kv_cache import LayerCache, LayerState
from tokenloom_shard.kernels.operands.recurrent import DeltaRule, GatedNorm
from tokenloom_shard.model.forward_context import ForwardContext
from tokenloom_shard.model.linear import ColumnParallelLinear, Linear, RowParallelLinear, UnquantizedLinear
from tokenloom_shard.model.loader import WeightLoader
from tokenloom_shard.model.mixers.convolution import (
    RecurrentMixer,
    ShortConvolution,
    read_channels,
    split_recurrent_heads,
)
from tokenloom_shard.model.sublayer import LayerConfig
from tokenloom_shard.scheduler.cache_specs import StateSpec


class DeltaRuleMixer(RecurrentMixer):
    """Convolves queries, keys and values, runs the delta rule on them, and norms and gates each head's output.

    Each rank holds some of the value heads, with the query and key heads that they read. The two numbers that steer
    each head have a matmul of their own, since checkpoints that quantise the other projections leave theirs alone.
    """

    def __init__(self, layer: LayerConfig) -> None:
        super().__init__(layer)
        config = layer.model
        self.heads, key_heads = split_recurrent_heads(layer, config.linear_num_value_heads, config.linear_num_key_heads)
        keys = key_heads.times(config.linear_key_head_dim)
        values = self.heads.times(config.linear_value_head_dim)
        qkv = RankSlice.fused(keys, keys, values)

        if config.family.recurrent.groups_projections:
            qkvz = {self._name("in_proj_qkvz"): _grouped([keys, keys, values, values], key_heads.total)}
            gates = {self._name("in_proj_ba"): _grouped([self.heads, self.heads], key_heads.total)}
        else:
            qkvz = {self._name("in_proj_qkv"): qkv, self._name("in_proj_z"): values}
            gates = {self._name("in_proj_b"): self.heads, self._name("in_proj_a"): self.heads}
        self.qkvz = ColumnParallelLinear(qkvz, config.hidden_size)  # z gates the output
        self.gates = UnquantizedLinear(gates, config.hidden_size)
        self.out = RowParallelLinear(self._name("out_proj"), values, config.hidden_size)

        unloaded = torch.empty(0)
        self.rule = DeltaRule(
            key_heads=key_heads.size,
            value_heads=self.heads.size,
            key_dim=config.linear_key_head_dim,
            value_dim=config.linear_value_head_dim,
            decay_rates=unloaded,
            time_biases=unloaded,
        )
        self.convolution = ShortConvolution(
            self._name("conv1d"),
            qkv,
            config.linear_conv_kernel_dim,
            has_bias=False,
            has_silu=True,
            other_state=StateSpec(self.rule.blocks, self.rule.input_blocks),
        )
        has_sigmoid = config.output_gate_type == "sigmoid"
        self.norm = GatedNorm(unloaded, config.rms_norm_eps, "sigmoid" if has_sigmoid else "silu")

    @property
    def linears(self) -> list[Linear]:
        return [self.qkvz, self.gates, self.out]

    def mixing_cases(self) -> Iterator[cases.Case]:
        yield from super().mixing_cases()
        yield Delta.of(self.rule)
        yield NormAndGate(self.rule.value_heads, self.rule.value_dim, self.norm.activation)

    def load(self, loader: WeightLoader) -> None:
        super().load(loader)
        self.rule = replace(
            self.rule,
            decay_rates=read_channels(loader, self._name("A_log"), self.heads).exp(),
            time_biases=read_channels(loader, self._name("dt_bias"), self.heads),
        )
        # Unlike the family's other gains, these are stored without an offset.
        self.norm = replace(self.norm, gains=loader.vector(self._name("norm.weight"), self.rule.value_dim))

    def tensors(self) -> Iterator[Tensor]:
        yield from super().tensors()
        yield from (self.rule.decay_rates, self.rule.time_biases, self.norm.gains)

    def mix(self, x: Tensor, cache: LayerCache, context: ForwardContext) -> Tensor:
        assert isinstance(cache, LayerState)
        qkv_width = 2 * self.rule.key_width + self.rule.value_width
        qkvz = self.qkvz.forward(x, context)
        gates = self.gates.forward(x, context)
        x = self.convolution.forward(qkvz[:, :qkv_width], cache, context)
        x = context.kernels.delta_rule(x, gates, self.rule, cache, context.batch)
        return context.kernels.gated_norm(x, qkvz[:, qkv_width:], self.norm)

    def _name(self, within_mixer: str) -> str:
        return self.layer.name(f"linear_attn.{within_mixer}")


def _grouped(parts: list[RankSlice], num_groups: int) -> RankSlice:
    """Give the slice that reads `parts` end to end, from a tensor that stores a group of each of them in turn."""
    group_size = sum(part.total for part in parts) // num_groups
    ranges = []
    offset = 0  # of the part, within a group
    for part in parts:
        width = part.total // num_groups
        ours = part.only_range
        for group in range(num_groups):
            start = max(ours.start - group * width, 0)
            stop = min(ours.stop - group * width, width)
            if start < stop:
                ranges.append(range(group * group_size + offset + start, group * group_size + offset + stop))
        offset += width
    return RankSlice(group_size * num_groups, tuple(ranges))
