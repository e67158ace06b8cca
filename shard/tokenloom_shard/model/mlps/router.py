"""The router of a mixture, which scores the experts for each row and says how the scores choose among them."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tokenloom_shard.kernels import cases
from tokenloom_shard.kernels.operands.experts import Routing
from tokenloom_shard.kernels.operands.weights import Weight
from tokenloom_shard.model.forward_context import ForwardContext
from tokenloom_shard.model.loader import WeightLoader, tensors_of
from tokenloom_shard.model.sublayer import LayerConfig

FLOAT32_TERMS = 3  # so many 16-bit numbers add up to any float32 one


class Router:
    """Every rank holds all of it, and so makes the same choices. It is never quantised, and takes no adapters."""

    # Once loaded. The last three are as in `Experts`.
    weight: Weight
    routing: Routing
    correction_bias: Tensor | None
    scales: Tensor | None

    def __init__(self, layer: LayerConfig) -> None:
        self._layer = layer
        self._style = layer.model.family.mixture
        self._count = layer.model.num_local_experts

    @property
    def num_parameters(self) -> int:
        most_terms = FLOAT32_TERMS if self._style.has_float32_router else 1
        return most_terms * self._count * self._layer.model.hidden_size

    def load(self, loader: WeightLoader) -> None:
        config = self._layer.model
        style = self._style
        name = self._layer.name(style.router)
        weight = loader.checkpoint.read(f"{name}.weight", (self._count, config.hidden_size))
        bias = loader.checkpoint.read(f"{name}.bias", (self._count,)) if style.has_biases else None

        # The kernels multiply in one type, and sum in float32. So a wider weight is kept as several of that type.
        dtype = loader.kernels.dtype
        would_round = dtype not in (weight.dtype, torch.float32)
        num_terms = FLOAT32_TERMS if style.has_float32_router and would_round else 1
        if num_terms > 1:
            weight = split_into_terms(weight, dtype)
            bias = None if bias is None else split_into_terms(bias, dtype)
        self.weight = loader.kernels.pack(weight, bias)

        self.routing = Routing(
            num_chosen=config.num_experts_per_tok,
            normalizes=config.norm_topk_prob,
            scoring=style.scoring,
            epsilon=style.normalizing_epsilon,
            num_groups=config.n_group,
            num_chosen_groups=config.topk_group,
            num_terms=num_terms,
        )
        self.correction_bias = self._read_vector(style.correction_bias if config.use_expert_bias else None, loader)
        self.scales = self._load_scales(loader)

    def kernel_cases(self) -> Iterator[cases.Case]:
        yield cases.Matmul(cases.WeightShape.of(self.weight), is_logits=True)

    def tensors(self) -> Iterator[Tensor]:
        yield from tensors_of(self.weight)
        for vector in (self.correction_bias, self.scales):
            if vector is not None:
                yield vector

    def score(self, x: Tensor, context: ForwardContext) -> Tensor:
        if self._style.has_float32_router:
            return context.kernels.unrounded_logits(x, self.weight)
        return context.kernels.logits(x, self.weight)

    def _load_scales(self, loader: WeightLoader) -> Tensor | None:
        """Join the config's factor for all experts with the checkpoint's for each."""
        factor = self._layer.model.routed_scaling_factor
        stored = self._read_vector(self._style.expert_scales, loader)
        if stored is not None:
            return stored * factor
        if factor == 1:
            return None
        return torch.full((self._count,), factor, dtype=torch.float32, device=loader.kernels.device.torch)

    def _read_vector(self, name: str | None, loader: WeightLoader) -> Tensor | None:
        return loader.vector(self._layer.name(name), self._count) if name else None


def split_into_terms(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Give tensors of a 16-bit type that add up to `values`, end to end. Each holds what the earlier ones leave."""
    left = values.float()
    terms = []
    for _ in range(FLOAT32_TERMS):
        terms.append(left.to(dtype))
        left = left - terms[-1].float()
    return torch.cat(terms)
