"""The operations on logits, in plain torch."""

import math

import torch
from torch import Tensor

from tokenloom_shard.kernels.reference.base import BaseKernels

WEIGHT_ONE = 2.0**40  # the likeliest token's weight in a draw; weights are integers, so that their sums are exact


class SamplingKernels(BaseKernels):
    """Turns logits into logprobs and tokens."""

    def logsumexp(self, logits: Tensor) -> Tensor:
        return logits.logsumexp(1)

    def draw(self, logits: Tensor, settings: Tensor) -> tuple[Tensor, Tensor]:
        """Give each row's token, or -1 if its largest logit is not finite, and the lowest logit that the filters kept.

        `settings` is float64 [rows, 5]: temperature (0: greedy), top_k (0: off), top_p, min_p, and a number in [0, 1).
        """
        peak, tokens = logits.max(1)
        floors = torch.full_like(peak, -math.inf)
        is_finite = peak.isfinite()
        is_sampled = is_finite & (settings[:, 0] > 0)
        for row in is_sampled.nonzero()[:, 0].tolist():
            tokens[row], floors[row] = _draw_row(logits[row], *settings[row].tolist())
        return tokens.where(is_finite, -1), floors


def _draw_row(
    logits: Tensor, temperature: float, top_k: float, top_p: float, min_p: float, uniform: float
) -> tuple[int, float]:
    peak = float(logits.max())
    weights = (((logits - peak) / temperature).exp() * WEIGHT_ONE).long()

    floor = -math.inf
    if 0 < top_k < len(logits):
        floor = float(logits.topk(int(top_k)).values[-1])
    if top_p < 1:
        ordered, order = logits.sort(descending=True)
        wanted = math.ceil(top_p * int(weights[logits >= floor].sum()))
        last_kept = torch.searchsorted(weights[order].cumsum(0), wanted)
        floor = max(floor, float(ordered[last_kept]))
    if min_p:
        floor = max(floor, peak + temperature * math.log(min_p))

    running_totals = weights.where(logits >= floor, 0).cumsum(0)
    total = int(running_totals[-1])
    point = min(int(uniform * total), total - 1)
    return int(torch.searchsorted(running_totals, point, right=True)), floor
