"""Launches the Triton kernels that read logits."""

import torch
from torch import Tensor

from tokenloom_shard.kernels.gpu.base import MOST_WARPS, TritonBase
from tokenloom_shard.kernels.triton import sample


class TritonSampling(TritonBase):
    """Launches the kernels of `triton/sample.py`."""

    def logsumexp(self, logits: Tensor) -> Tensor:
        y = logits.new_empty(len(logits))
        self.launch(sample.logsumexp, (len(logits),), logits=logits, y=y, count=logits.shape[1], num_warps=MOST_WARPS)
        return y

    def draw(self, logits: Tensor, settings: Tensor) -> tuple[Tensor, Tensor]:
        ids = logits.new_empty(len(logits), dtype=torch.int64)
        floors = logits.new_empty(len(logits))
        self.launch(
            sample.draw,
            (len(logits),),
            logits=logits,
            settings=settings,
            histograms=ids.new_empty((len(logits), sample.BINS.value)),
            ids=ids,
            floors=floors,
            count=logits.shape[1],
            num_warps=MOST_WARPS,
        )
        return ids, floors
