"""Mamba-2, as Granite 4 and Nemotron-H have it."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from tokenloom_shard.checkpoint.split import RankSlice
from tokenloom_shard.kernels import cases
from tokenloom_shard.kernels.cases.scan import Scan
from tokenloom_shard.kernels.kv_cache import LayerCache, LayerState
from tokenloom_shard.kernels.operands.scan import SelectiveScan
from tokenloom_shard.model.forward_context import ForwardContext
from tokenloom_shard.model.linear import ColumnParallelLinear, Linear, RowParallelLinear
from tokenloom_shard.model.loader import WeightLoader
from tokenloom_shard.model.mixers.convolution import (
    RecurrentMixer,
    ShortConvolution,
    read_channels,
    split_recurrent_heads,
)
from tokenloom_shard.model.split_norm import NormPart, SplitRmsNorm
from tokenloom_shard.model.sublayer import LayerConfig
from tokenloom_shard.scheduler.cache_specs import StateSpec

LARGEST_STEP = torch.finfo(torch.float32).max  # configs say that there is no limit with numbers beyond it


class SelectiveScanMixer(RecurrentMixer):
    """Convolves x, B and C, runs the selective scan on them, and norms each group's gated outputs together.

    Each rank holds some of the heads, with the B and C of their groups. With more ranks than groups, several ranks
    share a group: each computes its B and C, and its norm spans them.
    """

    def __init__(self, layer: LayerConfig) -> None:
        super().__init__(layer)
        config = layer.model
        self.heads, self.groups = split_recurrent_heads(layer, config.mamba_num_heads, config.n_groups)
        self._channels = self.heads.times(config.mamba_head_dim)
        b_or_c = self.groups.times(config.ssm_state_size)
        xbc = RankSlice.fused(self._channels, b_or_c, b_or_c)
        outputs = RankSlice.fused(self._channels, xbc, self.heads)  # the gates come first, and the time steps last
        self.into = ColumnParallelLinear({self._name("in_proj"): outputs}, config.hidden_size, config.use_bias)
        self.out = RowParallelLinear(self._name("out_proj"), self._channels, config.hidden_size, config.use_bias)

        unloaded = torch.empty(0)
        least_step, most_step = config.time_step_limit
        self.scan = SelectiveScan(
            heads=self.heads.size,
            head_dim=config.mamba_head_dim,
            groups=self.groups.size,
            state_size=config.ssm_state_size,
            decay_rates=unloaded,
            time_biases=unloaded,
            skips=unloaded,
            step_limits=(least_step, min(most_step, LARGEST_STEP)),
        )
        self.convolution = ShortConvolution(
            self._name("conv1d"),
            xbc,
            config.conv_kernel,
            config.use_conv_bias,
            has_silu=True,
            other_state=StateSpec(self.scan.blocks, self.scan.input_blocks),
        )
        self.norm = self._describe_norm()

    @property
    def linears(self) -> list[Linear]:
        return [self.into, self.out]

    def mixing_cases(self) -> Iterator[cases.Case]:
        yield from super().mixing_cases()
        yield Scan.of(self.scan)
        yield self.norm.case()

    def load(self, loader: WeightLoader) -> None:
        super().load(loader)
        self.scan = replace(
            self.scan,
            decay_rates=read_channels(loader, self._name("A_log"), self.heads).exp(),
            time_biases=read_channels(loader, self._name("dt_bias"), self.heads),
            skips=read_channels(loader, self._name("D"), self.heads),
        )
        self.norm.load(read_channels(loader, self._name("norm.weight"), self._channels))

    def tensors(self) -> Iterator[Tensor]:
        yield from super().tensors()
        yield from (self.scan.decay_rates, self.scan.time_biases, self.scan.skips, self.norm.gains)

    def mix(self, x: Tensor, cache: LayerCache, context: ForwardContext) -> Tensor:
        assert isinstance(cache, LayerState)
        projected = self.into.forward(x, context)
        xbc_start = self.scan.width
        xbc_end = xbc_start + self.scan.xbc_width
        gates = projected[:, :xbc_start]
        time_steps = projected[:, xbc_end:]
        x = self.convolution.forward(projected[:, xbc_start:xbc_end], cache, context)
        x = context.kernels.selective_scan(x, time_steps, gates, self.scan, cache, context.batch)
        return self.norm.forward(x, context)

    def _describe_norm(self) -> SplitRmsNorm:
        group_width = self._channels.total // self.groups.total
        spans_ranks = self.layer.num_ranks > self.groups.total
        if spans_ranks:  # this rank has a part of one group
            ours = self.groups.only_range
            columns = [range(self.scan.width if group in ours else 0) for group in range(self.groups.total)]
        else:
            columns = [range(start, start + group_width) for start in range(0, self.scan.width, group_width)]
        parts = [NormPart(each, group_width) for each in columns]
        return SplitRmsNorm(parts, self.layer.model.rms_norm_eps, spans_ranks, reads_float32=True)

    def _name(self, within_mixer: str) -> str:
        return self.layer.name(f"{self.layer.model.family.scan.module}.{within_mixer}")
