"""The case of a mixture of experts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from tokenloom_shard.kernels.cases.base import Case, Inputs, Run, WeightShape, last_rows, shrink
from tokenloom_shard.kernels.codes import Coded, CodeFormat
from tokenloom_shard.kernels.operands.experts import Experts, Routing
from tokenloom_shard.kernels.operands.weights import Activation
from tokenloom_shard.kernels.reference import Kernels
from tokenloom_shard.kernels.reference.experts import add_terms, merits_of, rate_groups, within_best_groups

LEAST_MARGIN = 1e-5  # by which a choice must win, so that no rounding of the sigmoids changes it
SPARE_ROWS = 64  # of scores, so that there is a clear one even for a small batch


@dataclass(frozen=True)
class Mixture(Case):
    count: int
    up: WeightShape
    down: WeightShape
    activation: Activation
    routing: Routing
    has_correction_bias: bool = False
    has_scales: bool = False
    gate: WeightShape | None = None  # if it is a matmul of its own

    @classmethod
    def of(cls, experts: Experts) -> "Mixture":
        return cls(
            count=experts.count,
            up=WeightShape.of(experts.up),
            down=WeightShape.of(experts.down),
            activation=experts.activation,
            routing=experts.routing,
            has_correction_bias=experts.correction_bias is not None,
            has_scales=experts.scales is not None,
            gate=WeightShape.of(experts.gate) if experts.gate else None,
        )

    def prepare(self, inputs: Inputs) -> Run:
        is_gated = self.activation.is_gated and not self.gate
        halves = 2 if is_gated else 1
        width = shrink(self.down.outputs, max(inputs.sizes.experts, self.up.block))
        inner = shrink(self.up.outputs, max(inputs.sizes.expert_inner, self.down.block))
        row_counts = inputs.row_counts(halves * self.up.outputs, self.count / self.routing.num_chosen)
        x = inputs.random(row_counts[0], width)
        up = inputs.weight(halves * inner, width, self.up)
        down = inputs.weight(width, inner, self.down)
        up_biases = inputs.random(self.count, halves * inner, scale=0.5) if self.up.has_bias else None
        down_biases = inputs.random(self.count, width) if self.down.has_bias else None
        correction_bias = inputs.random(self.count, scale=0.1) if self.has_correction_bias else None
        scales = inputs.random(self.count).sigmoid() if self.has_scales else None
        gate = inputs.weight(inner, width, self.gate) if self.gate else None
        scores = self._clear_scores(inputs, len(x), correction_bias)

        def run(kernels: Kernels) -> Iterator[Tensor]:
            ups = kernels.pack_experts(_rolled(up, self.count), self.count, is_gated, up_biases)
            downs = kernels.pack_experts(_rolled(down, self.count), self.count, is_gated=False, biases=down_biases)
            gates = None
            if gate is not None:
                gates = kernels.pack_experts(_rolled(gate, self.count), self.count, is_gated=False, biases=up_biases)
            experts = Experts(ups, downs, self.activation, self.routing, correction_bias, scales, gates)
            for rows in row_counts:
                yield kernels.experts(last_rows(kernels, x, rows), scores[-rows:].clone(), experts)

        return run

    def weight_formats(self) -> list[CodeFormat | None]:
        return [weight.format for weight in (self.up, self.down, self.gate) if weight]

    def _clear_scores(self, inputs: Inputs, num_rows: int, correction_bias: Tensor | None) -> Tensor:
        """Give random scores, with another row in place of any in which a choice is too close to call."""
        routing = self.routing
        scores = inputs.random(num_rows + SPARE_ROWS, routing.num_terms * self.count)
        merits = merits_of(add_terms(scores, routing), routing, correction_bias)
        is_clear = _is_clear(within_best_groups(merits, routing), routing.num_chosen)
        if routing.num_chosen_groups < routing.num_groups:
            is_clear &= _is_clear(rate_groups(merits, routing), routing.num_chosen_groups)
        substitute = scores.index_select(0, is_clear.int().argmax().view(1))
        return scores.where(is_clear[:, None], substitute)[:num_rows]


def _is_clear(values: Tensor, count: int) -> Tensor:
    """Say for each row whether its `count` largest values are well ahead of the rest."""
    last_chosen = values.topk(count).values[:, -1:]
    return (values > last_chosen - LEAST_MARGIN).sum(1) == count


def _rolled(weight: Tensor | Coded, count: int) -> Iterator[Tensor | Coded]:
    """Give so many different weights for the price of one."""
    for shift in range(count):
        yield replace(weight, words=weight.words.roll(shift, 0)) if isinstance(weight, Coded) else weight.roll(shift, 0)
