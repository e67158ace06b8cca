"""The cases of the kernels that read packed weights."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenloom_shard.kernels.cases.base import Case, Inputs, Run, WeightShape, last_rows, shrink
from tokenloom_shard.kernels.codes import CodeFormat
from tokenloom_shard.kernels.operands.weights import IDENTITY, Activation, LowRank, Weight, padded
from tokenloom_shard.kernels.reference import Kernels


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
    activation: Activation = IDENTITY
    is_logits: bool = False  # whose activation can only be a soft cap
    has_adapters: bool = False

    def prepare(self, inputs: Inputs) -> Run:
        is_gated = self.activation.is_gated
        halves = 2 if is_gated else 1
        columns = halves * shrink(self.weight.outputs, inputs.sizes.matrix // halves)
        width = inputs.matmul_inputs(self.weight)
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

    def weight_formats(self) -> list[CodeFormat | None]:
        return [self.weight.format]

    def _run_once(self, kernels: Kernels, x: Tensor, weight: Weight, low_rank: LowRank | None) -> Tensor:
        if self.is_logits:
            return kernels.logits(x, weight, self.activation.limit)
        return kernels.linear(x, weight, low_rank, self.activation)


def low_rank_of(kernels: Kernels, adapters: list[tuple[Tensor, Tensor, bool]], slots: Tensor) -> LowRank:
    """Put each adapter's factors for one matmul into a slot. `slots` says which each row takes."""
    pool, table = kernels.pack_low_rank(adapters)
    max_rank = padded(int(table[:, 2].max()))
    return LowRank(pool, table.to(slots.device), max_rank, slots, count=slots.new_ones(()))
