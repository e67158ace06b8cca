"""A mixture of experts in plain torch."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom_shard.kernels.operands.experts import Experts, Routing
from tokenloom_shard.kernels.operands.weights import Weight
from tokenloom_shard.kernels.reference.matmuls import MatmulKernels


class ExpertKernels(MatmulKernels):
    """Routes rows to experts."""

    def unrounded_logits(self, x: Tensor, weight: Weight) -> Tensor:
        """Do what `logits` does, without rounding the sums to a 16-bit type on the way. The weight is not quantised."""
        bias = None if weight.bias is None else weight.bias.float()
        return functional.linear(x.float(), weight.data.float(), bias)

    def experts(self, x: Tensor, scores: Tensor, experts: Experts, live_rows: Tensor | None = None) -> Tensor:
        """Send each row through the experts that its `scores` choose, and give the weighted sum of their results.

        The scores are a router's `logits`. `live_rows` is an int32 on the device. The rows from there on are padding,
        whose results nobody reads.
        """
        chosen, shares = _route(scores, experts)
        y = torch.zeros_like(x)
        for expert in chosen.unique().tolist():
            rows, choices = torch.where(chosen == expert)
            up = experts.up.of_expert(expert)
            if experts.gate:
                gates = self.linear(x[rows], experts.gate.of_expert(expert), None, experts.gate_activation)
                inner = gates * self.linear(x[rows], up)
            else:
                inner = self.linear(x[rows], up, None, experts.activation)
            y[rows] += shares[rows, choices, None] * self.linear(inner, experts.down.of_expert(expert))
        return y


def _route(scores: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
    """Give each row's experts and their weights, both as [rows, chosen]."""
    routing = experts.routing
    scores = add_terms(scores, routing)
    merits = merits_of(scores, routing, experts.correction_bias)
    chosen = _best(within_best_groups(merits, routing), routing.num_chosen)
    weights = scores.sigmoid() if routing.scoring == "sigmoid" else scores.softmax(1)
    shares = weights.gather(1, chosen)
    if routing.normalizes:
        shares = shares / (shares.sum(1, keepdim=True) + routing.epsilon)
    if experts.scales is not None:
        shares = shares * experts.scales[chosen]
    return chosen, shares


def add_terms(scores: Tensor, routing: Routing) -> Tensor:
    total, *others = scores.chunk(routing.num_terms, dim=1)
    for term in others:
        total = total + term
    return total


def merits_of(scores: Tensor, routing: Routing, correction_bias: Tensor | None) -> Tensor:
    """Give the numbers by which experts are chosen. A softmax would not change their order."""
    merits = scores.sigmoid() if routing.scoring == "sigmoid" else scores
    return merits if correction_bias is None else merits + correction_bias


def rate_groups(merits: Tensor, routing: Routing) -> Tensor:
    groups = torch.unflatten(merits, 1, (routing.num_groups, -1))
    return groups.topk(2).values.sum(2)


def within_best_groups(merits: Tensor, routing: Routing) -> Tensor:
    """Put the experts of all other groups out of reach."""
    if routing.num_chosen_groups == routing.num_groups:
        return merits
    ratings = rate_groups(merits, routing)
    is_kept = torch.zeros_like(ratings, dtype=torch.bool).scatter_(1, _best(ratings, routing.num_chosen_groups), True)
    group_size = merits.shape[1] // routing.num_groups
    return merits.where(is_kept.repeat_interleave(group_size, 1), -math.inf)


def _best(values: Tensor, count: int) -> Tensor:
    return values.argsort(dim=1, descending=True, stable=True)[:, :count]
