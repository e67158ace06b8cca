"""The cases of the kernels that read packed weights."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from tokenloom_shard.kernels.cases.base import Case, Inputs, Run, WeightShape, last_rows, shrink
from tokenloom_shard.kernels.codes import Coded
from tokenloom_shard.kernels.operands import Experts, Gate, LowRank, Weight, padded
from tokenloom_shard.kernels.reference import Kernels

CODED_TOLERANCE = 1e-3  # for quantised weights the C kernels round their inputs to 16-bit integers, even in float32


@dataclass(frozen=True)
class Embed(Case):
    table: WeightShape

    def prepare(self, inputs: Inputs) -> Run:
        table = inputs.weight(40, self.table.inputs, self.table)
        # The table has the ids from 5 on. Some of these lie outside it, as those of another rank do.
        ids = torch.tensor([0, 5, 37, 44, 45, 9999], dtype=torch.int32, device=inputs.device)

        def run(kernels: Kernels) -> Iterator[Tensor]:
            yield kernels.embed(ids, kernels.pack(table), 5, 1.5)

        return run


@dataclass(frozen=True)
class Matmul(Case):
    weight: WeightShape
    operation: Literal["linear", "logits", "gated", "gelu"] = "linear"
    gate: Gate = "silu"
    cap: float = 0
    has_adapters: bool = False

    def prepare(self, inputs: Inputs) -> Run:
        is_gated = self.operation == "gated"
        halves = 2 if is_gated else 1
        columns = halves * shrink(self.weight.outputs, inputs.sizes.matrix // halves)
        width = shrink(self.weight.inputs, inputs.sizes.matrix)
        row_counts = inputs.row_counts(halves * self.weight.outputs)
        x = inputs.random(row_counts[0], width)
        weight = inputs.weight(columns, width, self.weight)
        bias = inputs.random(columns) if self.weight.has_bias else None
        lora_ranks = (3, 40, 0) if self.has_adapters else ()
        adapters = [
            (inputs.random(rank, width, scale=width**-0.5), inputs.random(columns, rank, scale=0.1), is_gated)
            for rank in lora_ranks
        ]
        # Runs of three rows cycle through the adapters and none. The last row has one.
        slots = (torch.arange(len(x), 0, -1, dtype=torch.int32, device=inputs.device) // 3 + 2) % 4 - 1

        def run(kernels: Kernels) -> Iterator[Tensor]:
            packed = kernels.pack(weight, bias, is_gated)
            for rows in row_counts:
                low_rank = low_rank_of(kernels, adapters, slots[-rows:].clone()) if adapters else None
                yield self._run_once(kernels, last_rows(kernels, x, rows), packed, low_rank)

        return run

    def tolerance(self, usual: float) -> float:
        return max(usual, CODED_TOLERANCE) if self.weight.bits else usual

    def _run_once(self, kernels: Kernels, x: Tensor, weight: Weight, low_rank: LowRank | None) -> Tensor:
        match self.operation:
            case "linear":
                return kernels.linear(x, weight, low_rank)
            case "logits":
                return kernels.logits(x, weight, self.cap)
            case "gated":
                return kernels.gated(x, weight, low_rank, self.gate)
            case "gelu":
                return kernels.gelu(x, weight)


@dataclass(frozen=True)
class Mixture(Case):
    count: int
    gate_up: WeightShape
    down: WeightShape
    gate: Gate
    num_chosen: int
    normalizes: bool

    @classmethod
    def of(cls, experts: Experts) -> "Mixture":
        return cls(
            count=experts.router.outputs,
            gate_up=WeightShape.of(experts.gate_up),
            down=WeightShape.of(experts.down),
            gate=experts.gate,
            num_chosen=experts.num_chosen,
            normalizes=experts.normalizes,
        )

    def prepare(self, inputs: Inputs) -> Run:
        width = shrink(self.down.outputs, inputs.sizes.experts)
        inner = shrink(self.gate_up.outputs, inputs.sizes.expert_inner)
        row_counts = inputs.row_counts(2 * self.gate_up.outputs, self.count / self.num_chosen)
        x = inputs.random(row_counts[0], width)
        gate_up = inputs.weight(2 * inner, width, self.gate_up)
        down = inputs.weight(width, inner, self.down)
        router = torch.eye(self.count, width)  # exact in any type, so that rounding changes no choice

        def run(kernels: Kernels) -> Iterator[Tensor]:
            gate_ups = kernels.pack_experts(_rolled(gate_up, self.count), self.count, is_gated=True)
            downs = kernels.pack_experts(_rolled(down, self.count), self.count, is_gated=False)
            experts = Experts(kernels.pack(router), gate_ups, downs, self.gate, self.num_chosen, self.normalizes)
            for rows in row_counts:
                yield kernels.experts(last_rows(kernels, x, rows), experts)

        return run

    def tolerance(self, usual: float) -> float:
        return max(usual, CODED_TOLERANCE) if self.gate_up.bits or self.down.bits else usual


def low_rank_of(kernels: Kernels, adapters: list[tuple[Tensor, Tensor, bool]], slots: Tensor) -> LowRank:
    """Put each adapter's factors for one matmul into a slot. `slots` says which each row takes."""
    pool, table = kernels.pack_low_rank(adapters)
    max_rank = padded(int(table[:, 2].max()))
    return LowRank(pool, table.to(slots.device), max_rank, slots, count=slots.new_ones(()))


def _rolled(weight: Tensor | Coded, count: int) -> Iterator[Tensor | Coded]:
    """Give so many different weights for the price of one."""
    for shift in range(count):
        yield replace(weight, words=weight.words.roll(shift, 0)) if isinstance(weight, Coded) else weight.roll(shift, 0)
