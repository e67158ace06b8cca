"""Gemma 4's MLPs: a dense one that some layers widen, and one that has a mixture of experts beside it."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from tokenloom_shard.kernels import cases
from tokenloom_shard.kernels.cases.rows import Add
from tokenloom_shard.model.forward_context import ForwardContext
from tokenloom_shard.model.linear import Linear
from tokenloom_shard.model.loader import WeightLoader
from tokenloom_shard.model.mlps.base import Mlp
from tokenloom_shard.model.mlps.dense import GatedMlp
from tokenloom_shard.model.mlps.experts import ExpertsMlp
from tokenloom_shard.model.sublayer import LayerConfig


class WidenedMlp(GatedMlp):
    """Layers that compute no keys or values may have an MLP of twice the width instead."""

    def __init__(self, layer: LayerConfig) -> None:
        config = layer.model
        shares_cache = layer.index >= config.num_hidden_layers - config.num_kv_shared_layers
        widening = 2 if shares_cache and config.use_double_wide_mlp else 1
        super().__init__(layer, layer.split(widening * config.intermediate_size))


class _Gains(NamedTuple):
    dense_input: Tensor
    dense_output: Tensor
    router_input: Tensor
    experts_input: Tensor
    experts_output: Tensor


class DenseBesideExperts(Mlp):
    """Adds a dense MLP and a mixture. Each has norms of its own on both sides, so each is all-reduced by itself."""

    norms_its_input = True
    gives_sum = True

    _gains: _Gains  # once loaded

    def __init__(self, layer: LayerConfig) -> None:
        super().__init__(layer)
        self.dense = WidenedMlp(layer)
        self.mixture = ExpertsMlp(layer)

    @property
    def linears(self) -> list[Linear]:
        return self.dense.linears

    @property
    def num_parameters(self) -> int:
        return super().num_parameters + self.mixture.num_parameters

    @property
    def expert_down(self) -> Linear:
        return self.mixture.expert_down

    def load(self, loader: WeightLoader) -> None:
        super().load(loader)
        self.mixture.load(loader)
        name = self.layer.name
        size = self.layer.model.hidden_size
        self._gains = _Gains(
            dense_input=loader.gains(name("pre_feedforward_layernorm"), size),
            dense_output=loader.gains(name("post_feedforward_layernorm_1"), size),
            router_input=loader.vector(name("router.scale"), size) * size**-0.5,
            experts_input=loader.gains(name("pre_feedforward_layernorm_2"), size),
            experts_output=loader.gains(name("post_feedforward_layernorm_2"), size),
        )

    def kernel_cases(self, has_adapters: bool) -> Iterator[cases.Case]:
        yield from super().kernel_cases(has_adapters)
        yield from self.mixture.kernel_cases(has_adapters)
        yield cases.Norm(self.layer.model.hidden_size, "post")
        yield Add(self.layer.model.hidden_size)

    def tensors(self) -> Iterator[Tensor]:
        yield from super().tensors()
        yield from self.mixture.tensors()
        yield from self._gains

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        gains = self._gains

        def norm(rows: Tensor, weight: Tensor) -> Tensor:
            return context.kernels.norm(rows, None, weight, self.layer.model.rms_norm_eps)

        dense = self.dense.forward(norm(x, gains.dense_input), context)
        dense = norm(context.all_reduce(dense), gains.dense_output)
        routed = self.mixture.route(norm(x, gains.experts_input), norm(x, gains.router_input), context)
        routed = norm(context.all_reduce(routed), gains.experts_output)
        return context.kernels.add(dense, routed)
