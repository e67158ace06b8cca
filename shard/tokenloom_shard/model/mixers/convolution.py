"""The short causal convolution: as a part of other mixers, and as LFM2's mixer by itself."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from tokenloom_proto.errors import StartupError
from tokenloom_shard.checkpoint.split import RankSlice, split_heads
from tokenloom_shard.kernels import cases
from tokenloom_shard.kernels.cases.recurrent import Convolve
from tokenloom_shard.kernels.cases.rows import GateRows
from tokenloom_shard.kernels.kv_cache import LayerCache, LayerState
from tokenloom_shard.kernels.operands.recurrent import Convolution, History
from tokenloom_shard.kernels.reference import Kernels
from tokenloom_shard.model.forward_context import ForwardContext
from tokenloom_shard.model.linear import ColumnParallelLinear, Linear, RowParallelLinear
from tokenloom_shard.model.loader import WeightLoader
from tokenloom_shard.model.mixers.base import Mixer
from tokenloom_shard.model.sublayer import LayerConfig
from tokenloom_shard.scheduler.cache_specs import StateSpec

NO_OTHER_STATE = StateSpec(())


class ShortConvolution:
    """One rank's channels of a convolution. Its blocks follow any `other_state` that its mixer keeps."""

    def __init__(
        self,
        module: str,
        channels: RankSlice,
        taps: int,
        has_bias: bool,
        has_silu: bool,
        other_state: StateSpec = NO_OTHER_STATE,
    ) -> None:
        self._module = module
        self._channels = channels
        history = History(channels.size, len(other_state.input_blocks), taps - 1, len(other_state.blocks))
        self._convolution = Convolution(history, torch.empty(0), torch.empty(0) if has_bias else None, has_silu)
        # The whole mixer's.
        self.state = StateSpec(other_state.blocks + history.blocks, other_state.input_blocks + history.input_blocks)

    def kernel_case(self) -> cases.Case:
        return Convolve.of(self._convolution)

    def load(self, loader: WeightLoader) -> None:
        taps = self._convolution.history.lookback + 1
        weights = read_channels(loader, f"{self._module}.weight", self._channels, 1, taps)
        has_bias = self._convolution.bias is not None
        bias = read_channels(loader, f"{self._module}.bias", self._channels) if has_bias else None
        self._convolution = replace(self._convolution, weights=weights[:, 0].T.contiguous(), bias=bias)

    def tensors(self) -> Iterator[Tensor]:
        yield self._convolution.weights
        if self._convolution.bias is not None:
            yield self._convolution.bias

    def forward(self, x: Tensor, cache: LayerState, context: ForwardContext) -> Tensor:
        return context.kernels.convolve(x, self._convolution, cache, context.batch)


class RecurrentMixer(Mixer):
    """A mixer that keeps a state rather than keys. Each has a convolution, and ends in one projection."""

    convolution: ShortConvolution
    out: RowParallelLinear

    def cache_spec(self, kernels: Kernels, context_length: int) -> StateSpec:
        return self.convolution.state

    def mixing_cases(self) -> Iterator[cases.Case]:
        yield self.convolution.kernel_case()

    def load(self, loader: WeightLoader) -> None:
        super().load(loader)
        self.convolution.load(loader)

    def tensors(self) -> Iterator[Tensor]:
        yield from super().tensors()
        yield from self.convolution.tensors()

    def project(self, mixed: Tensor, context: ForwardContext) -> Tensor:
        return self.out.forward(mixed, context)


class ConvolutionMixer(RecurrentMixer):
    """A convolution with a gate before it and one after it. Each rank holds some of the channels."""

    def __init__(self, layer: LayerConfig) -> None:
        super().__init__(layer)
        config = layer.model
        has_bias = config.conv_bias
        channels = layer.split(config.hidden_size)
        self._width = channels.size
        outputs = RankSlice.fused(channels, channels, channels)  # the first gate, the second, and the values
        self.into = ColumnParallelLinear({layer.name("conv.in_proj"): outputs}, config.hidden_size, has_bias)
        self.convolution = ShortConvolution(
            layer.name("conv.conv"), channels, config.conv_kernel_size, has_bias, has_silu=False
        )
        self.out = RowParallelLinear(layer.name("conv.out_proj"), channels, config.hidden_size, has_bias)

    @property
    def linears(self) -> list[Linear]:
        return [self.into, self.out]

    def mixing_cases(self) -> Iterator[cases.Case]:
        yield from super().mixing_cases()
        yield GateRows(self._width, "identity")

    def mix(self, x: Tensor, cache: LayerCache, context: ForwardContext) -> Tensor:
        assert isinstance(cache, LayerState)
        width = self._width
        projected = self.into.forward(x, context)
        x = context.kernels.gate_rows(projected[:, 2 * width :], projected[:, :width], "identity")
        x = self.convolution.forward(x, cache, context)
        return context.kernels.gate_rows(x, projected[:, width : 2 * width], "identity")


def split_recurrent_heads(layer: LayerConfig, heads: int, groups: int) -> tuple[RankSlice, RankSlice]:
    """Give a rank's heads, and the groups whose inputs they share."""
    if layer.num_ranks > heads:
        raise StartupError(f"--num-shard {layer.num_ranks} is more than the model's {heads} recurrent heads")
    return split_heads(heads, groups, layer.rank, layer.num_ranks)


def read_channels(loader: WeightLoader, name: str, channels: RankSlice, *inner_shape: int) -> Tensor:
    """Read this rank's part of a tensor's first dimension, and give it in float32 on the device."""
    parts = [loader.checkpoint.read(name, (channels.total, *inner_shape), part) for part in channels.ranges]
    return torch.cat(parts).to(loader.kernels.device.torch, torch.float32)
