"""Launches the Triton kernels that read packed weights."""

import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv

from tokenloom_shard.kernels import tiles
from tokenloom_shard.kernels.gpu.base import TritonBase, row_shape
from tokenloom_shard.kernels.operands.weights import IDENTITY, Activation, LowRank, Weight
from tokenloom_shard.kernels.triton import matmul, rows

ADDING_ROWS = 16  # the tile in which a matmul's parts are added
ADDING_COLUMNS = 64
_NO_ADAPTERS: dict[str, object] = dict.fromkeys(["narrowed", "pool", "table", "slots", "max_rank"])


class TritonMatmuls(TritonBase):
    """Launches the kernels of `triton/matmul.py`."""

    def interleave(self, both: Tensor) -> Tensor:
        return torch.stack(both.to(self.device.torch).chunk(2), 1).flatten(0, 1)

    def embed(self, ids: Tensor, weight: Weight, first_id: int, scale: float = 1) -> Tensor:
        if weight.coding:
            return super().embed(ids, weight, first_id, scale)
        y = ids.new_empty((len(ids), weight.inputs), dtype=torch.float32)
        self.launch(
            rows.embed,
            (len(ids),),
            ids=ids,
            table=weight.data,
            y=y,
            first_id=first_id,
            num_ids=weight.outputs,
            scale=float(scale),
            **row_shape(weight.inputs),
        )
        return y

    def linear(
        self, x: Tensor, weight: Weight, low_rank: LowRank | None = None, activation: Activation = IDENTITY
    ) -> Tensor:
        return self._matmul(x, weight, self.dtype, activation, low_rank)

    def logits(self, x: Tensor, weight: Weight, cap: float = 0) -> Tensor:
        return self._matmul(x, weight, torch.float32, Activation.soft_cap(cap))

    def _matmul(
        self, x: Tensor, weight: Weight, dtype: torch.dtype, activation: Activation, low_rank: LowRank | None = None
    ) -> Tensor:
        num_rows = len(x)
        num_columns = len(weight.data)
        y = x.new_empty((num_rows, weight.outputs), dtype=dtype)
        sizes = {"num_rows": num_rows, "num_columns": num_columns}
        finishing = {
            **(self._narrow(x, low_rank) if low_rank else _NO_ADAPTERS),
            "bias": weight.bias,
            "y": y,
            "num_outputs": weight.outputs,
            **activation_constants(activation),
        }

        x = in_stored_order(x, weight)
        part_inputs = tiles.inputs_per_part(x.shape[1], num_columns)
        # A program that takes one part after another holds two sums, and so has no room for the largest tile.
        tile = tiles.choose_tile(num_rows, num_columns, self._fits_largest_tile and part_inputs is None)
        num_programs = cdiv(num_rows, tile.ROWS) * cdiv(num_columns, tile.COLUMNS)
        summing = {"part_inputs": part_inputs, **self._summing_arguments(x, weight, tile)}
        if part_inputs is None or num_rows > tiles.MOST_ROWS_SIDE_BY_SIDE:
            self.launch(matmul.multiply, (num_programs,), **sizes, **summing, **finishing)
            return y

        num_parts = cdiv(x.shape[1], part_inputs)
        partials = x.new_empty((num_parts, num_rows, num_columns), dtype=torch.float32)
        self.launch(matmul.multiply_part, (num_programs, num_parts), partials=partials, **sizes, **summing)
        self.launch(
            matmul.add_parts,
            (cdiv(num_rows, ADDING_ROWS), cdiv(num_columns, ADDING_COLUMNS)),
            partials=partials,
            num_parts=num_parts,
            **sizes,
            **finishing,
            ROWS=ADDING_ROWS,
            COLUMNS=ADDING_COLUMNS,
        )
        return y

    def _narrow(self, x: Tensor, low_rank: LowRank) -> dict[str, object]:
        """Multiply by the adapters' A, and give the arguments with which a matmul goes on with their B."""
        arguments: dict[str, object] = {
            "narrowed": x.new_empty((len(x), low_rank.max_rank)),
            "pool": low_rank.pool,
            "table": low_rank.table,
            "slots": low_rank.slots,
            "max_rank": low_rank.max_rank,
        }
        side = matmul.NARROW.value
        grid = (cdiv(len(x), side), len(low_rank.table), low_rank.max_rank // side)
        self.launch(
            matmul.narrow, grid, x=x, num_rows=len(x), num_inputs=x.shape[1], DEPTH=2 * self._depth, **arguments
        )
        return arguments

    def _summing_arguments(self, x: Tensor, weight: Weight, tile: tiles.Tile) -> dict[str, object]:
        """Give what every matmul's loop over the inputs needs."""
        coding = weight.coding
        return {
            "x": x,
            "weight": weight.data,
            "num_inputs": x.shape[1],
            "DEPTH": self._depth,
            "IS_RAGGED": x.shape[1] % self._depth != 0,
            "FORMAT": coding.format.value if coding else "",
            "BLOCK": coding.block if coding else 0,
            **tile._asdict(),
        }


def activation_constants(activation: Activation) -> dict[str, object]:
    """Give the constants that a kernel hands on to `activate_and_store`."""
    return {
        "FUNCTION": activation.function,
        "IS_GATED": activation.is_gated,
        "LIMIT": float(activation.limit),
        "ALPHA": float(activation.alpha),
    }


def in_stored_order(x: Tensor, weight: Weight) -> Tensor:
    """Reorder the inputs for a quantised weight that keeps them in another order."""
    coding = weight.coding
    if coding is None or coding.order is None:
        return x
    return functional.pad(x, (0, 1))[:, coding.order].contiguous()  # an order of -1 picks the zero at the end
