"""Cuts the groups of inputs that share a scale, which a checkpoint may size and order at will, into blocks."""

from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom_shard.kernels.codes.formats import BLOCKS, CodeFormat, Coding


class Blocks(NamedTuple):
    """Inputs that are sorted by group, with each group filled up to whole blocks."""

    coding: Coding
    groups: Tensor  # of each block
    places: Tensor | None  # of each input among the codes, unless that is its index

    def arrange(self, codes: Tensor) -> Tensor:
        """Put the columns of `codes` in their places. The rest are for no input, so their codes do not matter."""
        if self.places is None:
            return codes
        return codes.new_zeros(len(codes), self.coding.depth).index_copy_(1, self.places, codes)


def order_of(places: range | Tensor, depth: int) -> Tensor:
    """Give the `Coding.order` of `depth` codes, among which the inputs have these places."""
    order = torch.full((depth,), -1, dtype=torch.int32)
    indices = slice(places.start, places.stop) if isinstance(places, range) else places
    order[indices] = torch.arange(len(places), dtype=torch.int32)
    return order


def cut_into_blocks(groups: Tensor, code_format: CodeFormat) -> Blocks:
    """Choose the blocks that take the least room, for inputs that belong to these groups."""
    group_sizes = groups.bincount()

    def count_blocks(block: int) -> Tensor:
        return (group_sizes + block - 1) // block

    block = min(BLOCKS, key=lambda block: int(count_blocks(block).sum()) * (32 + block * code_format.bits))
    block_groups = torch.repeat_interleave(count_blocks(block))
    if len(block_groups) * block == len(groups) and (groups.diff() >= 0).all():
        return Blocks(Coding(code_format, block, len(groups), None), block_groups, None)

    sorted_inputs = groups.argsort(stable=True)
    room = count_blocks(block) * block
    starts = group_sizes.cumsum(0) - group_sizes  # of each group, among the sorted inputs
    padded_starts = room.cumsum(0) - room  # and once the groups are filled up
    targets = torch.arange(len(groups)) + (padded_starts - starts).repeat_interleave(group_sizes)
    places = torch.empty_like(targets).index_put_([sorted_inputs], targets)
    order = order_of(places, len(block_groups) * block)
    return Blocks(Coding(code_format, block, len(groups), order), block_groups, places)
