"""One sequence's state within the shard."""

import bisect
import math
from array import array
from collections.abc import Hashable
from concurrent.futures import Future
from functools import cached_property
from hashlib import blake2b
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenloom_proto import rules
from tokenloom_proto.errors import InvalidRequest
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.guidance.guide import Guide
from tokenloom_shard.sampling.token_lists import TokenLists, shared_lists, without_long_lists
from tokenloom_shard.scheduler.pages import PAGE_SIZE

if TYPE_CHECKING:
    from tokenloom_shard.adapters.adapter import Adapter

DRAW_FIELDS = {"temperature", "top_k", "top_p", "min_p", "typical_p", "seed"}
NO_TOKENS = array("i")
HEAVY_ENTRIES = 8192  # in all its lists of tokens


class Sequence:
    """There is no prefill or decode phase, only tokens that are known and a count of those already computed."""

    def __init__(
        self, owner: Hashable, request: pb.Sequence, info: pb.InfoResponse, adapter: "Adapter | None" = None
    ) -> None:
        self.adapter, self.adapter_serial = adapter, adapter.serial if adapter else 0
        self.owner = owner
        self.request = without_long_lists(request)
        self.tokens = array("i", request.prompt_ids[:])  # a list is read much faster
        self.tokens.extend(request.generated_ids[:])
        self.num_prompt = len(request.prompt_ids)
        self.max_new_tokens = rules.max_new_tokens(request, info.limits)
        self.allowance: float = request.allowance if request.HasField("allowance") else math.inf
        self.guide: Guide | None = None
        self.is_preparing = rules.needs_preparing(request)
        self.preparation: Future[Guide] | None = None
        self.fault: tuple[pb.FinishReason, str] | None = None  # why its guide failed
        self.is_late = False  # its grammar's mask was not ready for its last draw
        # A grammar cannot go on after an end-of-sequence token, so one that is to be ignored is not drawn instead.
        ignores_eos, has_grammar = request.stopping.ignore_eos, request.HasField("grammar")
        self.shunned = list(info.eos_token_ids) if ignores_eos and has_grammar else []
        self.lists = shared_lists(request, [] if ignores_eos and not has_grammar else info.eos_token_ids[:])
        self.stop_reasons = self.lists.stop_reasons
        self.vocab_size = info.vocab_size
        set_fields = {field.name for field, _ in request.sampling.ListFields()}
        # Whether no single logit is changed.
        self.is_plain = set_fields <= DRAW_FIELDS and not request.stopping.min_new_tokens and not self.shunned
        self._is_on_cpu = info.device == "cpu"
        self.draw_settings: Any = None  # the sampler's
        self.tallies: dict[bool, Any] = {}  # the penalties'
        # A guide cannot take a token back, and hidden states are given as they are computed.
        self.may_draft = not self.is_preparing and not request.hidden_states
        self.drafting: Any = None  # the drafter's
        # The first prompt token whose logprob is still owed.
        self.next_scored = request.logprobs.prompt_from or self.num_prompt
        # The first token whose hidden state is still owed.
        self.next_hidden = (len(self.tokens) - 1) * bool(request.generated_ids) if request.hidden_states else 2**31
        self.end_hidden = 2**31
        self.pooled_so_far: Any = None  # the pooler's
        self.is_held = False  # by a network that starts sequences together, or by a transfer
        self.is_exported = request.HasField("transfer") and not request.transfer.source
        self.awaits_pages = self.is_exported  # once it has them it is held, for a transfer to write them
        self.is_offered = False  # to a decode group
        if self.is_exported:
            self.allowance = 1
        self.opening: list[int] = []  # what an encoder-decoder's answer follows in place of the prompt
        self.embeddings = [(span.start, _read_rows(span, info.hidden_size)) for span in request.embeddings]
        # What must be computed in one step, since each of its tokens sees the others.
        self.wholes = [
            range(start, start + len(rows))
            for (start, rows), span in zip(self.embeddings, request.embeddings, strict=True)
            if span.bidirectional
        ]
        self.layout: NDArray[np.int32] | None = None  # see `lay_out`; None: all four are the position
        self.long_after = math.inf  # past this length, all its tokens take the rotary table's rows from here on
        self.cached_tokens: int | None = None  # set when it first gets pages

        self.rank = (0, 0)  # lower runs first
        self.served_at = 0  # the step at which it arrived, or last drew a token
        self.num_awaited = 0  # leading pages that the prefix cache knew when it last waited for the next
        self.pages = array("i")  # empty while it waits
        self.num_published = 0  # leading pages that the prefix cache knows
        self.num_planned = 0  # tokens that are computed, or will be by a step that was planned
        self.num_pending = 0  # tokens that a planned step will draw
        self.epoch = 0  # rises when it loses its pages or repeats a step, which voids the steps under way
        weights = adapter.fingerprint if adapter else ""
        root = pb.Sequence(cache_salt=request.cache_salt, adapter=weights).SerializeToString()
        self._page_keys = [[blake2b(root, digest_size=16, person=name).digest()] for name in (b"short", b"long")]
        self.transfer_key = b""
        if request.transfer.room:
            prompt = pb.Sequence(prompt_ids=request.prompt_ids, embeddings=request.embeddings)
            prompt.transfer.room = request.transfer.room
            self.transfer_key = blake2b(prompt.SerializeToString(), key=self._page_keys[0][0]).digest()
        self._span_keys: dict[int, bytes] = {}  # by the page on which they start
        for span in request.embeddings:
            earlier = self._span_keys.get(span.start // PAGE_SIZE, b"")
            self._span_keys[span.start // PAGE_SIZE] = earlier + blake2b(span.SerializeToString()).digest()

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - self.num_prompt

    @property
    def length(self) -> int:
        return len(self.tokens) + self.num_pending

    @property
    def is_paused(self) -> bool:
        return self.num_generated >= self.allowance and self.max_new_tokens > 0 and not self.is_exported

    @property
    def num_wanted(self) -> int:
        """Tokens to compute before the next can be drawn; none if there is no next for now."""
        length = len(self.tokens) + self.num_pending
        made = length - self.num_prompt
        if self.is_preparing or self.is_held or length < self.num_planned:  # the last: drafts are under way
            return 0
        if self.max_new_tokens and (made >= self.max_new_tokens or made >= self.allowance):
            return 0
        return length - self.num_planned

    @property
    def is_ready(self) -> bool:
        """Whether only other sequences can keep it from running."""
        return self.num_wanted > 0 or (self.is_held and not self.transfer_key and not self.is_paused)

    @cached_property
    def is_heavy(self) -> bool:
        """Whether its draws cost so much that a step takes only some such sequences. A GPU spreads that work out."""
        if self.wholes and self.wholes[-1].stop > self.num_prompt:  # to sit out a step would cost it its whole cache
            return False
        return self._is_on_cpu and _has_heavy_draws(self.request.sampling, self.lists)

    @property
    def can_repeat_step(self) -> bool:
        """Whether its last token can be computed again, without those before it."""
        last = len(self.tokens) - 1
        return self.last_cut(last) == last

    @property
    def draft_room(self) -> int:
        """Drafts that may follow its tokens. If all are accepted, it has one token more than that."""
        room = min(self.max_new_tokens, self.allowance) - self.num_generated - 1
        if len(self.tokens) <= self.long_after:
            room = min(room, self.long_after - len(self.tokens))
        return int(room)

    @property
    def num_reusable_pages(self) -> int:
        """Leading pages that may come from the prefix cache: those whose logits nobody needs."""
        first_needed = self.next_scored if self.next_scored < self.num_prompt else len(self.tokens)
        return min(first_needed - 1, self.next_hidden) // PAGE_SIZE

    def lay_out(self) -> NDArray[np.int32]:
        """[4, prompt tokens + 1]: the three kinds of ids and `last_visible`, as in `Batch`. Later tokens count on."""
        layout = self.layout = np.tile(np.arange(self.num_prompt + 1, dtype=np.int32), (4, 1))
        for span in self.request.embeddings:
            if span.offsets:
                offsets = np.array(span.offsets, np.int64).reshape(-1, 3).T
                end = span.start + offsets.shape[1]
                layout[:3, span.start : end] = layout[0, span.start] + offsets
                layout[:3, end:] += offsets.max() + 1 - offsets.shape[1]
        for whole in self.wholes:
            layout[3, whole.start : whole.stop] = whole.stop - 1
        return layout

    def layout_of(self, start: int, end: int) -> NDArray[np.int32]:
        assert self.layout is not None
        positions = np.arange(start, end, dtype=np.int32)
        part: NDArray[np.int32] = self.layout[:, positions.clip(max=self.num_prompt)]
        part += (positions - self.num_prompt).clip(min=0)
        if len(self.tokens) > self.long_after:
            part[:3] += int(self.long_after)
        return part

    def last_cut(self, end: int) -> int:
        """Where a chunk may end, at `end` or before."""
        if end >= self.length:
            return end
        num_begun = bisect.bisect_left(self.wholes, end, key=attrgetter("start"))
        if num_begun and end < self.wholes[num_begun - 1].stop:
            return self.wholes[num_begun - 1].start
        return end

    def embeddings_within(self, start: int, end: int) -> list[tuple[int, NDArray[np.float32]]]:
        """The spans that stand in for any of these tokens."""
        low = bisect.bisect_right(self.embeddings, start, key=lambda span: span[0] + len(span[1]))
        high = bisect.bisect_left(self.embeddings, end, key=lambda span: span[0])
        return self.embeddings[low:high]

    @cached_property
    def real_prompt(self) -> "array[int]":
        """What the decoder reads before the generated tokens, without the placeholders of embeddings."""
        if self.opening:
            return array("i", self.opening)
        real, end = array("i"), 0
        for start, rows in self.embeddings:
            real += self.tokens[end:start]
            end = start + len(rows)
        return real + self.tokens[end : self.num_prompt]

    def page_key(self, index: int) -> bytes:
        """Names a full page by the salt, the adapter's weights, and all tokens and embeddings begun up to its end."""
        keys = self._page_keys[len(self.tokens) > self.long_after]
        while (page := len(keys) - 1) <= index:
            tokens = self.tokens[page * PAGE_SIZE : (page + 1) * PAGE_SIZE].tobytes()
            keys.append(blake2b(keys[-1] + tokens + self._span_keys.get(page, b""), digest_size=16).digest())
        return keys[index + 1]

    def blame(self, error: str) -> tuple[pb.FinishReason, str]:
        """Why nothing could be drawn."""
        has_bans = self.lists.bad_words or self.lists.allowed or self.request.stopping.min_new_tokens
        if not self.fault and self.request.HasField("grammar") and has_bans:
            problem = "allows only tokens that bad words, allowed token ids or a minimum length rule out"
            return pb.FINISH_REASON_INVALID, f"`grammar` {problem}"
        return self.fault or (pb.FINISH_REASON_FAILED, error)


def _has_heavy_draws(sampling: pb.Sampling, lists: TokenLists) -> bool:
    is_typical = 0 < sampling.typical_p < 1 and sampling.temperature >= rules.GREEDY_BELOW
    return is_typical or sampling.watermark.delta != 0 or lists.num_entries > HEAVY_ENTRIES


def _read_rows(span: pb.Embeddings, hidden_size: int) -> NDArray[np.float32]:
    rows = np.frombuffer(span.values, "<f4").reshape(-1, hidden_size)
    if not np.isfinite(rows).all():
        raise InvalidRequest("must have only finite numbers, and no NaN", "embeddings")
    return rows


class Draw(NamedTuple):
    """A token to be drawn for a sequence, as if it already had the drafts."""

    sequence: Sequence
    drafts: "array[int]" = NO_TOKENS

    @property
    def position(self) -> int:
        return len(self.sequence.tokens) + len(self.drafts)

    def last(self, count: int) -> "array[int]":
        """The tokens just before it."""
        return (self.sequence.tokens[-count:] + self.drafts)[-count:] if count else NO_TOKENS
