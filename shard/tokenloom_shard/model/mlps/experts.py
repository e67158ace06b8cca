"""A mixture of experts: small MLPs, of which a router picks a few for each row, and perhaps one that all rows take."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from tokenloom_shard.checkpoint.split import LEAST_ALIGNED_PART, RankSlice
from tokenloom_shard.kernels import cases
from tokenloom_shard.kernels.cases.rows import Add, GateRows
from tokenloom_shard.kernels.codes import RUN
from tokenloom_shard.kernels.operands.experts import Experts
from tokenloom_shard.kernels.operands.weights import Weight
from tokenloom_shard.model.forward_context import ForwardContext
from tokenloom_shard.model.linear import ColumnParallelLinear, Linear, RowParallelLinear, UnquantizedLinear
from tokenloom_shard.model.loader import WeightLoader, tensors_of
from tokenloom_shard.model.mlps.base import Mlp, activation_of
from tokenloom_shard.model.mlps.dense import DenseMlp
from tokenloom_shard.model.mlps.router import Router
from tokenloom_shard.model.sublayer import LayerConfig


class ExpertsMlp(Mlp):
    """Every rank holds the router and a slice of every expert, so ranks share the work evenly whichever are chosen."""

    experts: Experts  # once loaded

    def __init__(self, layer: LayerConfig) -> None:
        super().__init__(layer)
        config = layer.model
        self._router = Router(layer)
        self._shared = SharedExpert(layer) if config.shared_expert_size else None
        self._latent = _latent_projections(layer) if config.moe_latent_size else None

    @property
    def linears(self) -> list[Linear]:
        """Adapters act on neither the router nor the routed experts."""
        return [*(self._shared.linears if self._shared else ()), *(self._latent or ())]

    @property
    def num_parameters(self) -> int:
        in_experts = self.layer.model.num_local_experts * self._expert(0).num_parameters
        return super().num_parameters + self._router.num_parameters + in_experts

    @property
    def expert_down(self) -> Linear:
        return self._expert(0).down

    def load(self, loader: WeightLoader) -> None:
        super().load(loader)
        config = self.layer.model
        self._router.load(loader)
        experts = [self._expert(index) for index in range(config.num_local_experts)]
        ups: list[Linear] = [expert.up for expert in experts]
        gates: list[Linear] = []
        if ups[0].site.is_gated and not all(up.is_stored_alike(loader.checkpoint) for up in ups):
            gates, ups = _gates_apart(ups)
        self.experts = Experts(
            gate=loader.packed(partial(_load_stacked, gates)) if gates else None,
            up=loader.packed(partial(_load_stacked, ups)),
            down=loader.packed(partial(_load_stacked, [expert.down for expert in experts])),
            activation=activation_of(config),
            routing=self._router.routing,
            correction_bias=self._router.correction_bias,
            scales=self._router.scales,
        )

    def kernel_cases(self, has_adapters: bool) -> Iterator[cases.Case]:
        yield from super().kernel_cases(has_adapters)
        yield from self._router.kernel_cases()
        yield cases.Mixture.of(self.experts)
        if self._shared:
            yield from self._shared.kernel_cases(has_adapters)
            yield Add(self.layer.model.hidden_size)

    def tensors(self) -> Iterator[Tensor]:
        yield from super().tensors()
        yield from self._router.tensors()
        if self.experts.gate:
            yield from tensors_of(self.experts.gate)
        yield from tensors_of(self.experts.up)
        yield from tensors_of(self.experts.down)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        routed = self.route(x, x, context)
        if self._shared is None:
            return routed
        return context.kernels.add(routed, self._shared.forward(x, context))

    def route(self, x: Tensor, router_input: Tensor, context: ForwardContext) -> Tensor:
        """Give this rank's term of what the routed experts make of `x`. `router_input` decides which they are."""
        scores = self._router.score(router_input, context)
        if self._latent is None:
            return context.kernels.experts(x, scores, self.experts, context.live_rows)
        into_latent, out_of_latent = self._latent
        x = into_latent.forward(x, context)
        x = context.kernels.experts(x, scores, self.experts, context.live_rows)
        return out_of_latent.forward(x, context)

    def _expert(self, index: int) -> DenseMlp:
        """Describe one routed expert. It is never loaded by itself."""
        config = self.layer.model
        style = config.family.mixture
        return DenseMlp(
            self.layer,
            up_names=[f"{style.experts}.{index}.{name}" for name in style.expert_gate_up],
            down_name=f"{style.experts}.{index}.{style.expert_down}",
            width=config.moe_latent_size or config.hidden_size,
            intermediate=_split_in_blocks(self.layer, config.moe_intermediate_size),
            activation=activation_of(config),
            has_bias=style.has_biases,
        )


class SharedExpert(DenseMlp):
    """The expert that every row takes. In some families a gate says how much of it."""

    def __init__(self, layer: LayerConfig) -> None:
        config = layer.model
        style = config.family.mixture
        super().__init__(
            layer,
            up_names=style.shared_up,
            down_name=style.shared_down,
            width=config.hidden_size,
            intermediate=_split_in_blocks(layer, config.shared_expert_size),
            activation=activation_of(config),
            has_bias=config.mlp_bias,
        )
        self._gate = None
        if style.shared_gate:  # every rank computes its one output
            self._gate = UnquantizedLinear({layer.name(style.shared_gate): RankSlice.whole(1)}, config.hidden_size)

    @property
    def linears(self) -> list[Linear]:
        return [*super().linears, self._gate] if self._gate else super().linears

    def kernel_cases(self, has_adapters: bool) -> Iterator[cases.Case]:
        yield from super().kernel_cases(has_adapters)
        if self._gate:
            yield GateRows(self.layer.model.hidden_size, "sigmoid", has_one_gate=True)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        y = super().forward(x, context)
        if self._gate is None:
            return y
        return context.kernels.gate_rows(y, self._gate.forward(x, context), "sigmoid")


def _latent_projections(layer: LayerConfig) -> tuple[Linear, Linear]:
    """Every rank holds both whole. The second is linear, so it can take this rank's term and save an all-reduce."""
    config = layer.model
    into_name, out_name = map(layer.name, config.family.mixture.latent_projections)
    latent = RankSlice.whole(config.moe_latent_size)
    return (
        ColumnParallelLinear({into_name: latent}, config.hidden_size, config.mlp_bias),
        RowParallelLinear(out_name, latent, config.hidden_size, config.mlp_bias),
    )


def _split_in_blocks(layer: LayerConfig, total: int) -> RankSlice:
    """Give this rank's part of an expert's width. Experts are narrow, and an even split could cut a block of codes."""
    num_runs, left_over = divmod(total, RUN)
    if left_over or num_runs < layer.num_ranks or total >= LEAST_ALIGNED_PART * layer.num_ranks:
        return layer.split(total)
    return layer.split(num_runs).times(RUN)


def _gates_apart(gated: list[Linear]) -> tuple[list[Linear], list[Linear]]:
    """Give the experts' gates and their up projections. If the activation needs them together, there are no gates."""
    pairs = [linear.gate_and_up() for linear in gated]
    if not pairs[0]:
        return [], gated
    return [gate for gate, _ in pairs], [up for _, up in pairs]


def _load_stacked(linears: list[Linear], loader: WeightLoader) -> Weight:
    """Pack the same matmul of every expert as one weight. They stay quantised only if all are quantised alike."""
    checkpoint = loader.checkpoint
    are_alike = checkpoint.are_alike([f"{module}.weight" for linear in linears for module in linear.site.modules])
    weights = (linear.read_weight(checkpoint, may_repack=are_alike) for linear in linears)  # read one at a time
    return loader.kernels.pack_experts(weights, len(linears), linears[0].site.is_gated, _read_biases(linears, loader))


def _read_biases(linears: list[Linear], loader: WeightLoader) -> Tensor | None:
    """Give a row for each expert, or None if this rank adds no bias."""
    biases = [linear.read_bias(loader) for linear in linears if linear.has_bias]
    ours = [bias for bias in biases if bias is not None]
    return torch.stack(ours) if ours else None
