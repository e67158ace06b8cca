"""The cases of the kernels that treat each row by itself."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from tokenloom_shard.kernels.cases.base import Case, Inputs, Run, last_rows, shrink
from tokenloom_shard.kernels.operands.rows import RowGate
from tokenloom_shard.kernels.reference import Kernels


@dataclass(frozen=True)
class Norm(Case):
    width: int
    # "first" adds embeddings, which are float32. "post" adds nothing, and takes a matmul's result.
    # "alone" adds nothing to the residual stream.
    kind: Literal["usual", "first", "post", "alone", "layer"] = "usual"

    def prepare(self, inputs: Inputs) -> Run:
        x = inputs.random(9, self.width)
        updates = inputs.random(9, self.width)
        gains = inputs.random(2, self.width)

        def run(kernels: Kernels) -> Iterator[Tensor]:
            for rows in (9, 1):
                residual = x[-rows:].clone()
                update = updates[-rows:].clone() if self.kind == "first" else last_rows(kernels, updates, rows)
                if self.kind == "post":
                    normed = kernels.norm(update, None, gains[0], 1e-5)
                elif self.kind == "alone":
                    normed = kernels.norm(residual, None, gains[0], 1e-5)
                elif self.kind == "layer":
                    normed = kernels.layer_norm(residual, update, gains, 1e-5)
                else:
                    normed = kernels.norm(residual, update, gains[0], 1e-5)
                yield torch.cat([residual, normed.float()], 1)

        return run


@dataclass(frozen=True)
class Add(Case):
    width: int
    # "usual" adds two matmuls' results, and "residual" adds one to float32. With "first", both are float32.
    kind: Literal["usual", "residual", "first"] = "usual"
    has_factor: bool = False

    def prepare(self, inputs: Inputs) -> Run:
        x = inputs.random(9, self.width)
        updates = inputs.random(9, self.width)
        factor = inputs.random(1) if self.has_factor else None

        def run(kernels: Kernels) -> Iterator[Tensor]:
            for rows in (9, 1):
                total = last_rows(kernels, x, rows).clone() if self.kind == "usual" else x[-rows:].clone()
                update = updates[-rows:].clone() if self.kind == "first" else last_rows(kernels, updates, rows)
                result = kernels.add(total, update, 0.5, factor)
                yield torch.cat([total.float(), result.float()], 1)

        return run


@dataclass(frozen=True)
class GateRows(Case):
    width: int
    gate: RowGate
    has_one_gate: bool = False  # for all the columns

    def prepare(self, inputs: Inputs) -> Run:
        x = inputs.random(9, self.width)
        gates = inputs.random(9, 1 if self.has_one_gate else self.width)

        def run(kernels: Kernels) -> Iterator[Tensor]:
            for rows in (9, 1):
                yield kernels.gate_rows(last_rows(kernels, x, rows), last_rows(kernels, gates, rows), self.gate)

        return run


@dataclass(frozen=True)
class RankSum(Case):
    ranks: int
    width: int
    is_float32: bool

    def prepare(self, inputs: Inputs) -> Run:
        parts = inputs.random(self.ranks, 16, self.width)

        def run(kernels: Kernels) -> Iterator[Tensor]:
            for rows in (16, 1):
                ours = parts[:, -rows:].flatten(1).to(torch.float32 if self.is_float32 else kernels.activation_dtype)
                total = ours.new_empty(rows * self.width)
                kernels.add_in_order(ours.contiguous(), total)
                yield total.view(rows, -1)

        return run


@dataclass(frozen=True)
class Logsumexp(Case):
    vocabulary: int

    def prepare(self, inputs: Inputs) -> Run:
        logits = inputs.random(5, shrink(self.vocabulary, inputs.sizes.vocabulary), scale=3)
        return lambda kernels: (kernels.logsumexp(logits[-rows:]) for rows in (5, 1))


@dataclass(frozen=True)
class Draw(Case):
    vocabulary: int

    def prepare(self, inputs: Inputs) -> Run:
        filters = [  # as `Kernels.draw` takes them
            [0, 0, 1, 0, 0],
            [1, 0, 1, 0, 0.3],
            [3, 9, 1, 0, 0.6],
            [2, 600, 1, 0, 0.7],
            [2, 0, 0.95, 0, 0.9],
            [4, 50, 0.9, 0.1, 0.5],
        ]
        settings = torch.tensor(filters, dtype=torch.float64, device=inputs.device)
        # They are spread widely, so that few tokens matter, and the rounding of a weight is unlikely to change a draw.
        logits = inputs.random(len(filters), shrink(self.vocabulary, inputs.sizes.vocabulary), scale=10)

        def run(kernels: Kernels) -> Iterator[Tensor]:
            ids, floors = kernels.draw(logits, settings)
            num_kept = (logits >= floors[:, None]).sum(1)
            yield torch.stack([ids, num_kept], 1)

        return run

    def tolerance(self, usual: float) -> float:
        return 0
