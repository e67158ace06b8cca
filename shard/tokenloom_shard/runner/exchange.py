"""How a batch gets from rank 0's host to every rank's device."""

import torch
from torch import Tensor

from tokenloom_shard.hardware.ranks import TensorParallelGroup
from tokenloom_shard.kernels.batch import BatchBuffer


def broadcast_batch(group: TensorParallelGroup, buffer: BatchBuffer) -> None:
    """Copy what rank 0 has written into the other ranks' buffers, on their hosts."""
    if not group.is_alone:
        group.broadcast_on_host(buffer.head)
        if buffer.counts.table_entries:
            group.broadcast_on_host(buffer.tail)


def fill_in_draws(token_ids: Tensor, drawn_ids: Tensor) -> None:
    """Replace each negative id, which is -1 minus a row of the draws, with the token that was drawn there."""
    rows = (-1 - token_ids).clamp(min=0)
    token_ids.copy_(torch.where(token_ids < 0, drawn_ids[rows], token_ids))
