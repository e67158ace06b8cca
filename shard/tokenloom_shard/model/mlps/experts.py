"""A mixture of experts: gated MLPs, of which a router picks a few for each row."""

from collections.abc import Iterator

from torch import Tensor

from tokenloom_shard.kernels import cases
from tokenloom_shard.kernels.operands import Experts, Weight
from tokenloom_shard.model.forward_context import ForwardContext
from tokenloom_shard.model.linear import GatedLinear, Linear, RowParallelLinear
from tokenloom_shard.model.loader import WeightLoader, tensors_of
from tokenloom_shard.model.mlps.base import Mlp, gate_of
from tokenloom_shard.model.sublayer import LayerConfig


class ExpertsMlp(Mlp):
    """Every rank holds the router and a slice of every expert, so ranks share the work evenly whichever are chosen."""

    experts: Experts  # once loaded

    def __init__(self, layer: LayerConfig) -> None:
        super().__init__(layer)
        self._count = layer.model.num_local_experts
        self._intermediate = layer.split(layer.model.moe_intermediate_size)

    @property
    def linears(self) -> list[Linear]:
        return []  # adapters act on neither the router nor the experts

    @property
    def num_parameters(self) -> int:
        router = self._count * self.layer.model.hidden_size
        expert = self._gate_up(0).num_parameters + self._down(0).num_parameters
        return super().num_parameters + router + self._count * expert

    def load(self, loader: WeightLoader) -> None:
        super().load(loader)
        config = self.layer.model
        router_name = self.layer.name(config.family.names.router)
        router = loader.checkpoint.read(f"{router_name}.weight", (self._count, config.hidden_size))
        self.experts = Experts(
            router=loader.kernels.pack(router),
            gate_up=_load_stacked([self._gate_up(expert) for expert in range(self._count)], loader),
            down=_load_stacked([self._down(expert) for expert in range(self._count)], loader),
            gate=gate_of(config),
            num_chosen=config.num_experts_per_tok,
            normalizes=config.norm_topk_prob,
        )

    def kernel_cases(self, has_adapters: bool) -> Iterator[cases.Case]:
        yield from super().kernel_cases(has_adapters)
        yield cases.Matmul(cases.WeightShape.of(self.experts.router), "logits")
        yield cases.Mixture.of(self.experts)

    def tensors(self) -> Iterator[Tensor]:
        yield from super().tensors()
        for weight in (self.experts.router, self.experts.gate_up, self.experts.down):
            yield from tensors_of(weight)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        return context.kernels.experts(x, self.experts, context.live_rows)

    def _gate_up(self, expert: int) -> Linear:
        config = self.layer.model
        modules = {self._name(expert, name): self._intermediate for name in config.family.names.expert_gate_up}
        return GatedLinear(modules, config.hidden_size, gate_of(config))

    def _down(self, expert: int) -> Linear:
        config = self.layer.model
        module = self._name(expert, config.family.names.expert_down)
        return RowParallelLinear(module, self._intermediate, config.hidden_size)

    def _name(self, expert: int, within_expert: str) -> str:
        return self.layer.name(f"{self.layer.model.family.names.experts}.{expert}.{within_expert}")


def _load_stacked(linears: list[Linear], loader: WeightLoader) -> Weight:
    """Pack the same matmul of every expert as one weight. They stay quantised only if all are quantised alike."""
    checkpoint = loader.checkpoint
    are_alike = checkpoint.are_alike([f"{module}.weight" for linear in linears for module in linear.site.modules])
    weights = (linear.read_weight(checkpoint, may_repack=are_alike) for linear in linears)  # read one at a time
    return loader.kernels.pack_experts(weights, len(linears), linears[0].site.is_gated)
