"""The scales of a quantised layer, once they are out of any library's layout."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tokenloom_shard.checkpoint.quantization_config import Block


@dataclass(frozen=True)
class Grid:
    """The scales and zero points of a layer's blocks. A weight is (its code - its zero point) * its scale."""

    scales: Tensor  # [blocks of outputs, groups of inputs], float32
    zeros: Tensor | None  # likewise
    block: Block
    groups: Tensor | None  # [inputs]: the group of each, or None if they are in order

    def of_rows(self, values: Tensor, rows: range) -> Tensor:
        """Give [rows, groups of inputs], if `values` is `scales` or `zeros`."""
        outputs = torch.arange(len(rows)) * rows.step + rows.start
        return values.index_select(0, outputs // self.block[0])

    def spread(self, values: Tensor, rows: range, columns: range) -> Tensor:
        """Give the scale or the zero point of each of these weights, if `values` is `scales` or `zeros`."""
        width = self.block[1]
        by_row = self.of_rows(values, rows)
        if self.groups is not None:
            return by_row.gather(1, self.groups[columns.start : columns.stop].expand(len(rows), -1))
        first_group, skipped = divmod(columns.start, width)
        end_group = -(-columns.stop // width)
        by_column = by_row[:, first_group:end_group, None].expand(-1, -1, width).flatten(1)
        return by_column[:, skipped : skipped + len(columns)]
