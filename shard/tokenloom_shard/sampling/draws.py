"""From rows of logits to tokens: guides, penalties, thinking budgets, and then the filters and the draw itself."""

import math
from array import array
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.guidance.guide import GuidedRow, apply_guides, enforce_budgets
from tokenloom_shard.kernels.reference import Kernels
from tokenloom_shard.kernels.reference.sampling import WEIGHT_ONE
from tokenloom_shard.sampling.logprobs import PendingTokens, entropy, score
from tokenloom_shard.sampling.penalties import apply_penalties
from tokenloom_shard.sampling.state import Draw, Filters

NUM_SETTINGS = len(Filters._fields) + 1  # the `draw` kernel takes a row's filters, and then its random number


def draw_tokens(
    kernels: Kernels, logits: Tensor, draws: list[Draw], with_logprobs: bool = True
) -> tuple[Tensor, PendingTokens]:
    """Draw a token for each row, overwriting `logits`. Give their ids on the device, and the tokens for later."""
    device = kernels.device
    values = array("d")
    asked = {}
    raw_rows = []
    guided = []
    typical_rows = []
    for row, draw in enumerate(draws):
        state = draw.state
        values += state.filters
        values.append(0 if state.is_greedy else state.random_number(draw.position))
        if with_logprobs and state.logprobs is not None:
            asked[row] = state.logprobs
        if state.raw_logprobs_before and with_logprobs and draw.position < state.raw_logprobs_before:
            raw_rows.append(row)
        if state.guide and not draw.is_void:  # a logit processor must see only draws that count
            guided.append(GuidedRow(row, state.guide, state.tokens, state.layout, draw.drafts))
        if state.is_typical:
            typical_rows.append(row)
    settings = device.upload(torch.from_numpy(np.ndarray((len(draws), NUM_SETTINGS), np.float64, values)))

    scored = _ScoredLogits(kernels, logits, settings, asked) if asked else None
    raw = _RawLogits(kernels, logits, raw_rows) if raw_rows else None
    apply_guides(device, logits, guided)
    apply_penalties(device, logits, draws)
    enforce_budgets(logits, guided)
    if scored:
        scored.refresh(pb.LOGPROB_STAGE_SCALED)
    ids, floors = kernels.draw(logits, settings)
    for row in typical_rows:
        redrawn = _draw_typical(kernels, logits[row], floors[row], draws[row])
        ids[row : row + 1] = redrawn.where(ids[row] >= 0, -1)
    wait_for_ids = device.download([ids])
    wait_for_scores: PendingTokens = list
    if scored:
        scored.refresh(pb.LOGPROB_STAGE_SAMPLED, floors)
        wait_for_scores = scored.score(ids)
    wait_for_raw = raw.logprobs_of(ids) if raw else list

    def wait() -> list[pb.Token | None]:
        tokens = [pb.Token(id=id_) if id_ >= 0 else None for id_ in wait_for_ids()[0].tolist()]
        for row, scored_token in zip(asked, wait_for_scores(), strict=True):
            if tokens[row] is not None:
                tokens[row] = scored_token
        for row, logprob in zip(raw_rows, wait_for_raw(), strict=True):
            token = tokens[row]
            if token is not None:
                token.raw_logprob = logprob
        return tokens

    return ids, wait


class _ScoredLogits:
    """A copy of the rows whose logprobs are asked for, each as it was at the stage that its request names.

    It starts with the model's raw logits.
    """

    def __init__(self, kernels: Kernels, logits: Tensor, settings: Tensor, asked: dict[int, pb.Logprobs]) -> None:
        self._kernels = kernels
        self._logits = logits
        self._settings = settings
        self._asked = asked
        self._rows = kernels.device.upload(torch.from_numpy(np.array(list(asked))))
        self._copy = logits.index_select(0, self._rows)

    def refresh(self, stage: int, floors: Tensor | None = None) -> None:
        """Copy anew the rows that are scored at this stage, over their temperature and without what is filtered out."""
        pairs = [(index, row) for index, (row, logprobs) in enumerate(self._asked.items()) if logprobs.stage == stage]
        if not pairs:
            return
        indices, rows = self._kernels.device.upload(torch.tensor(pairs)).unbind(1)
        current = self._logits[rows]
        if floors is not None:
            current.masked_fill_(current < floors[rows, None], -math.inf)
        current -= current.amax(1, keepdim=True)
        temperatures = self._settings[rows, :1].float()
        self._copy[indices] = current.div_(temperatures.masked_fill(temperatures == 0, 1))

    def score(self, ids: Tensor) -> PendingTokens:
        chosen = ids.index_select(0, self._rows).clamp_(min=0)
        return score(self._kernels, self._copy, chosen, list(self._asked.values()), has_entropy=True)


class _RawLogits:
    """A copy of the rows whose raw logprobs are asked for, as the model gave them."""

    def __init__(self, kernels: Kernels, logits: Tensor, rows: list[int]) -> None:
        self._kernels = kernels
        self._rows = kernels.device.upload(torch.from_numpy(np.array(rows)))
        self._copy = logits.index_select(0, self._rows)

    def logprobs_of(self, ids: Tensor) -> Callable[[], list[float]]:
        """Start to compute the drawn tokens' logprobs, in the same way as `score` does."""
        drawn = ids.index_select(0, self._rows).clamp_(min=0)
        logprobs = self._copy.gather(1, drawn[:, None])[:, 0] - self._kernels.logsumexp(self._copy)
        wait = self._kernels.device.download([logprobs])
        return lambda: wait()[0].tolist()


def _draw_typical(kernels: Kernels, logits: Tensor, floor: Tensor, draw: Draw) -> Tensor:
    """Of what the other filters left, keep the tokens whose surprise is nearest the entropy, and draw among those."""
    settings = draw.state.settings
    logits.masked_fill_(logits < floor, -math.inf)
    logprobs = (logits.double() / settings.temperature).log_softmax(0)
    distances = (logprobs + entropy(logprobs)).abs()
    bits, order = distances.view(torch.int64).sort()  # none is negative, and a CPU sorts integers five times as fast
    sorted_distances = bits.view(torch.float64)
    masses = (logprobs.exp() * WEIGHT_ONE).long()[order].cumsum(0).double()
    last_kept = (masses < settings.typical_p * masses[-1]).sum(0, keepdim=True).clamp(max=len(logits) - 1)
    logits.masked_fill_(distances > sorted_distances[last_kept], -math.inf)

    random_number = draw.state.random_number(draw.position)
    unfiltered = torch.tensor([[*Filters(settings.temperature), random_number]], dtype=torch.float64)
    ids, _ = kernels.draw(logits[None], kernels.device.upload(unfiltered))
    return ids
