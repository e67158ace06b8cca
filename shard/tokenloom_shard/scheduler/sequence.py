"""The scheduler's record of one sequence."""

import enum
import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from tokenloom_proto.shares import Share
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.scheduler.cache_manager import Allocation
from tokenloom_shard.scheduler.chunk import NO_POSITIONS, Chunk, ChunkResult
from tokenloom_shard.scheduler.prefix_keys import PrefixKeys
from tokenloom_shard.scheduler.transcript import Transcript


class State(enum.Enum):
    """A sequence holds pages exactly while it is RUNNING or RESERVED."""

    BLOCKED = enum.auto()  # it keeps its place in the order, but waits for its grammar, a prefill group or the disk
    WAITING = enum.auto()  # for pages and for room in a step
    RUNNING = enum.auto()
    RESERVING = enum.auto()  # it waits for pages, which a transfer will fill with its prompt
    RESERVED = enum.auto()  # it has them, and they are being filled
    FETCHING = enum.auto()  # its turn has come and there is room for it, but its prefix is being read from disk
    FINISHED = enum.auto()


_CANNOT_RUN = (State.BLOCKED, State.RESERVED, State.FINISHED)


@dataclass(frozen=True, slots=True)
class SequenceSpec:
    """What the scheduler needs of a request. It never changes."""

    owner: Hashable  # the stream that gets its outputs; the key or caller that it counts against is `share.owner`
    id: int  # within that stream
    max_new_tokens: int
    share: Share = field(default_factory=Share)
    stop_reasons: Mapping[int, pb.FinishReason] = field(default_factory=dict)  # by the token that ends it
    adapter_serial: int = 0  # 0 stands for the base model
    has_heavy_draws: bool = False  # they cost so much that a step takes only some such sequences
    is_exported: bool = False  # it draws one token, and then keeps its pages for a decode group to fetch
    may_be_late: bool = False  # it has a grammar, so a chunk that draws may have to be repeated


@dataclass(eq=False, slots=True)
class Sequence:
    """Tokens that are known, and a count of those already computed. There is no prefill or decode phase.

    Only the scheduler writes it. It can lose its pages at any time, and then resumes from its tokens alone. What the
    sampler, the pooler, a drafter or a transfer knows of a sequence, each keeps for itself.
    """

    spec: SequenceSpec
    transcript: Transcript
    prefix_keys: PrefixKeys
    state: State = State.WAITING
    allowance: float = math.inf  # it pauses once it has generated this many tokens, until its reader allows more
    may_draft: bool = True
    owed_scores: range = NO_POSITIONS  # the prompt tokens whose logprobs have not been given yet
    owed_hidden: range = NO_POSITIONS  # the tokens whose hidden states have not been given yet

    served_at: int = 0  # the step at which it arrived, or last drew a token
    num_reached: int = 0  # the most tokens that it had computed when it lost its pages
    num_uncharged: int = 0  # tokens that it has drawn, and that its share has yet to be charged for
    allocation: Allocation | None = None
    cached_tokens: int | None = None  # how much of its prompt the prefix cache had when it first got pages
    num_expected: int = 0  # leading tokens that the disk is asked for, if the prefix cache lacks them at its turn
    num_planned: int = 0  # tokens that are computed, or will be by a chunk that is under way
    num_pending: int = 0  # tokens that chunks under way will draw, not counting drafts
    under_way: list[Chunk] = field(default_factory=list)  # planned, and not yet committed
    num_prompt: int = field(init=False)  # its layout's, which every step asks for several times

    def __post_init__(self) -> None:
        self.num_prompt = self.transcript.layout.num_prompt

    @property
    def num_generated(self) -> int:
        return len(self.transcript.tokens) - self.num_prompt

    @property
    def length(self) -> int:
        """Its tokens, including those that are being drawn."""
        return len(self.transcript.tokens) + self.num_pending

    @property
    def is_paused(self) -> bool:
        if self.spec.is_exported or not self.spec.max_new_tokens:
            return False
        return self.num_generated >= self.allowance

    @property
    def num_wanted(self) -> int:
        """The tokens to compute before the next can be drawn. It is 0 if there is no next for now."""
        length = self.length
        has_drafts_under_way = self.num_planned > length
        if has_drafts_under_way or self.state in _CANNOT_RUN:
            return 0
        max_new_tokens = self.spec.max_new_tokens
        num_drawn = length - self.num_prompt
        if max_new_tokens and (num_drawn >= max_new_tokens or num_drawn >= self.allowance):
            return 0
        return length - self.num_planned

    @property
    def num_reusable(self) -> int:
        """The leading tokens that may come from the prefix cache: those whose logits and states nobody needs."""
        first_predicted = self.owed_scores.start if self.owed_scores else len(self.transcript.tokens)
        if self.owed_hidden:
            return min(first_predicted - 1, self.owed_hidden.start)
        return first_predicted - 1

    @property
    def draft_room(self) -> int:
        """The most drafts that may follow its tokens. If all are accepted, it gains one token more than that."""
        transcript = self.transcript
        room = min(self.spec.max_new_tokens, self.allowance) - self.num_generated - 1
        if not transcript.is_long:
            room = min(room, transcript.layout.long_after - len(transcript.tokens))
        return int(room)

    @property
    def num_settled(self) -> int:
        """The planned tokens that will not be computed again, unless it loses its pages.

        Only decoding is expected to be late. A longer chunk that is late costs a recurrent model its pages.
        """
        if self.spec.may_be_late and not self.spec.is_exported:
            for chunk in self.under_way:
                if chunk.num_draws and chunk.num_tokens == 1:
                    return chunk.start
        return self.num_planned

    def last_cut(self, end: int) -> int:
        """Give the last position, at `end` or before, at which a chunk may end."""
        return end if end >= self.length else self.transcript.layout.last_cut(end)

    def take_chunk(self, end: int) -> Chunk:
        """Put its next tokens, up to `end`, under way."""
        assert self.allocation
        start = self.num_planned
        chunk = Chunk(self.transcript, self.allocation.tables, start, end, adapter_serial=self.spec.adapter_serial)
        if end == self.length and self.spec.max_new_tokens:
            chunk.num_draws = 1
            self.num_pending += 1
        if self.owed_scores:
            chunk.scored = _overlap(self.owed_scores, start + 1, end + 1)  # a token's logits score the next one
        if self.owed_hidden:
            chunk.hidden = _overlap(self.owed_hidden, start, end)
        self.num_planned = end
        self.under_way.append(chunk)
        return chunk

    def set_back(self, num_planned: int) -> None:
        """Void the chunks that are under way, so that its tokens from `num_planned` on are planned again."""
        for chunk in self.under_way:
            chunk.is_void = True
        self.under_way.clear()
        self.num_planned = num_planned
        self.num_pending = 0

    def keep_accepted_drafts(self, chunk: Chunk, result: ChunkResult) -> int:
        """Keep the drafts that the model drew too, and give their number.

        The chunk and its result are cut to what steps without drafts would have given.
        """
        num_accepted = 0
        for draft, token in zip(chunk.drafts, result.tokens[:-1], strict=False):
            if draft != token.id or draft in self.spec.stop_reasons:
                break
            num_accepted += 1
        self.transcript.tokens.extend(chunk.drafts[:num_accepted])
        del result.tokens[num_accepted + 1 :]
        chunk.end -= chunk.num_draws - len(result.tokens)
        self.num_planned = chunk.end
        if result.failure is not None:  # a wrong draft may be to blame; if not, the next step fails too
            result.failure = None
            self.may_draft = False
        return num_accepted

    def accept(self, chunk: Chunk, result: ChunkResult) -> None:
        """Take in the result of its oldest chunk under way."""
        self.under_way.remove(chunk)
        if chunk.num_draws:
            self.num_pending -= 1
        if result.tokens:
            self.transcript.tokens.append(result.tokens[-1].id)  # any before it were drafts
        if chunk.scored:
            self.owed_scores = range(chunk.scored.stop, self.owed_scores.stop)
        if result.hidden_states or result.pooled:
            self.owed_hidden = range(chunk.hidden.stop, self.owed_hidden.stop)

    def accept_prefill(self, first_tokens: list[int]) -> None:
        """Take in the first token from a prefill group, which has also given all that the prompt yields."""
        self.transcript.tokens.extend(first_tokens)
        self.owed_scores = NO_POSITIONS
        self.owed_hidden = range(max(self.owed_hidden.start, self.num_prompt), self.owed_hidden.stop)

    def finish_reason(self) -> pb.FinishReason | None:
        """Say why it ends with the tokens that it now has, if it does. Its whole prompt must have been computed."""
        num_generated = self.num_generated
        last_token = self.transcript.tokens[-1]
        if num_generated and last_token in self.spec.stop_reasons:
            return self.spec.stop_reasons[last_token]
        if num_generated >= self.spec.max_new_tokens:
            return pb.FINISH_REASON_LENGTH
        return None


def _overlap(positions: range, start: int, end: int) -> range:
    return range(max(start, positions.start), min(end, positions.stop))
