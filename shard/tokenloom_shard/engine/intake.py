"""Takes a request apart: the scheduler gets a `Sequence`, and the sampler or the pooler gets its own state."""

import math
import sys
from array import array
from collections.abc import Hashable

from tokenloom_proto import rules
from tokenloom_proto.shares import Share
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.adapters.adapter import Adapter
from tokenloom_shard.runner.runner import Runner
from tokenloom_shard.scheduler.chunk import NO_POSITIONS
from tokenloom_shard.scheduler.prefix_keys import PrefixKeys
from tokenloom_shard.scheduler.sequence import Sequence, SequenceSpec, State
from tokenloom_shard.scheduler.transcript import PromptLayout, Transcript


def make_sequence(
    owner: Hashable, request: pb.Sequence, adapter: Adapter | None, info: pb.InfoResponse, runner: Runner
) -> Sequence:
    """Build the sequence for a request that has passed `rules.check_sequence`. The model may still refuse it."""
    max_new_tokens = rules.max_new_tokens(request, info.limits)
    layout = runner.network.lay_out(request, max_new_tokens)
    if layout.most_new_tokens is not None:
        max_new_tokens = min(max_new_tokens, layout.most_new_tokens)
    transcript = Transcript(array("i", request.prompt_ids[:] + request.generated_ids[:]), layout)  # lists are faster

    if runner.pooler:
        owed_hidden = runner.pooler.add(transcript, request)
        stop_reasons = {}
        has_heavy_draws = False
    else:
        owed_hidden = _owed_hidden_states(request)
        sampling = runner.sampler.add(transcript, request, info.eos_token_ids[:])
        stop_reasons = sampling.lists.stop_reasons
        # A GPU spreads the work of a draw out.
        has_heavy_draws = sampling.has_heavy_draws and info.device == "cpu" and _can_sit_out_steps(layout)

    is_imported = bool(request.transfer.source)
    is_exported = request.HasField("transfer") and not is_imported
    needs_guide = rules.needs_guide(request)
    spec = SequenceSpec(
        owner=owner,
        id=request.id,
        max_new_tokens=max_new_tokens,
        share=Share.of(request),
        stop_reasons=stop_reasons,
        adapter_serial=adapter.serial if adapter else 0,
        has_heavy_draws=has_heavy_draws,
        is_exported=is_exported,
        may_be_late=request.HasField("grammar"),
    )
    return Sequence(
        spec,
        transcript,
        PrefixKeys(transcript, request, adapter.fingerprint if adapter else ""),
        state=State.BLOCKED if needs_guide or is_imported else State.WAITING,
        allowance=1 if is_exported else _allowance(request),
        # A logit processor cannot take a token back, and hidden states are given as they are computed.
        may_draft=not request.HasField("processor") and not request.hidden_states,
        owed_scores=range(request.logprobs.prompt_from or layout.num_prompt, layout.num_prompt),
        owed_hidden=owed_hidden,
    )


def _allowance(request: pb.Sequence) -> float:
    return request.allowance if request.HasField("allowance") else math.inf


def _owed_hidden_states(request: pb.Sequence) -> range:
    if not request.hidden_states:
        return NO_POSITIONS
    if not request.generated_ids:
        return range(sys.maxsize)
    last_token = len(request.prompt_ids) + len(request.generated_ids) - 1  # its caller has had the earlier ones
    return range(last_token, sys.maxsize)


def _can_sit_out_steps(layout: PromptLayout) -> bool:
    """Say no if its reply is part of a bidirectional span, as in a padded batch: a pause would cost it its cache."""
    spans = layout.bidirectional_spans
    return not spans or spans[-1].stop <= layout.num_prompt
