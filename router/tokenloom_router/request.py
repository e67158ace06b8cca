"""The one request type that every dialect parses into, before and after its validation. It is data only."""

import secrets
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from cachetools import LRUCache

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.reply_format import Layout
from tokenloom_text.stop_patterns import NO_PATTERNS, StopPatterns


@dataclass(frozen=True, kw_only=True)
class Tag:
    """How a request is known in logs, metrics and aborts."""

    id: str = field(default_factory=lambda: secrets.token_hex(16))
    conversation_id: str | None = None
    is_logged: bool = True  # if not, a line that must be logged all the same has neither of those
    is_counted: bool = True
    labels: Mapping[str, str] = field(default_factory=dict)
    survives_abort: bool = False  # the dialect can report an abort as a reply, not an error


@dataclass(frozen=True)
class Sender:
    """Whose a request is."""

    name: str = ""  # its key's name, never the value; empty until the key is checked, and on routes that need none
    crosses_priority: bool = False  # its priority also counts against other keys' requests
    cache_group: str = ""  # senders share prefix-cache entries only if this is equal
    # Whose sessions, aborts and share of memory it has. It is `name` on a server with a key file. Elsewhere it is
    # empty, since all who have the one key are one party.
    tenant: str = ""


@dataclass(frozen=True)
class ReplicaHint:
    """Where a request is to run, if its client cares."""

    replica: str = ""  # the address of the one that it must run on
    session: str = ""  # the turns of a session stay on one replica
    # An outside load balancer has split the request between two servers. These two are as in a `pb.Transfer`.
    room: str = ""
    source: str = ""


@dataclass(frozen=True)
class Media:
    """An image, a video or a sound in a prompt, as the client gave it."""

    kind: str  # image, video or audio
    source: str  # a data URL, base64, a URL or a path
    field: str = "prompt"  # for errors
    shrink_to: int = 0  # as in a `pb.EncodeRequest`


@dataclass(frozen=True, kw_only=True)
class Pooling:
    """What a `Request` has beside its prompt, if it pools."""

    asked: pb.Pooling = field(default_factory=pb.Pooling)
    second_text: str | None = None
    instruction: str = ""  # precedes the text
    skips_instruction: bool = False  # it is read, but left out of the result
    is_lowered: bool = False
    text_limits: tuple[int, int] = (0, 0)  # tokens to which each text is cut, special ones aside; 0: no limit
    remedy: str = ""  # how to have a long input cut
    # A body's inputs share this, so that their query and instruction are tokenized once.
    recent_ids: LRUCache[Hashable, list[int]] = field(default_factory=lambda: LRUCache(8), compare=False)


@dataclass(frozen=True, kw_only=True)
class Request:
    """One prompt, and how to continue it `n` times, or else how to pool it."""

    prompt: str | list[int]
    suffix: str | None = None  # the reply is to fill the gap between the prompt and this, which needs an `InfillFormat`
    names: Mapping[str, str] = field(default_factory=dict)  # for errors: the dialect's own names for fields
    history: Sequence[int] = ()  # tokens that precede the prompt
    embeddings: bytes = b""  # in the prompt's place: rows of float32
    media: Sequence[Media] = ()  # the prompt has a marker for each
    add_special_tokens: bool = True
    truncate: int | None = None  # prompt tokens to keep; -1: as many as fit
    truncate_side: Literal["left", "right"] = "left"  # the end that is cut off
    pooling: Pooling | None = None

    n: int = 1
    seed: int | None = None  # of the first sample; the next ones count up from it
    sampling: pb.Sampling = field(default_factory=pb.Sampling)
    stopping: pb.Stopping = field(default_factory=pb.Stopping)
    default_max_new_tokens: int | None = None  # unlike a stated maximum, it shrinks to the room that is left
    min_room: int = 1  # but not below this
    bad_words: Sequence[str] = ()
    grammar: pb.Grammar | None = None
    processor: pb.Processor | None = None
    thinking_budget: pb.ThinkingBudget | None = None
    adapter: str = ""
    logprobs: pb.Logprobs | None = None
    scores_only: bool = False  # no token is generated, but the next one's distribution is scored
    hidden_states: bool = False
    priority: int = 0  # higher runs first
    cache_salt: str = ""

    stop: Sequence[str] = ()
    stop_regex: Sequence[str] = ()
    stops_before: int = 0  # tokens before which no stop string or pattern counts
    keep_stop: bool = False  # the stop string or token stays in the text
    skip_special_tokens: bool = True
    reply_layout: Layout | None = None  # if it is a chat reply, which is split into sections

    tag: Tag = field(default_factory=Tag)
    hint: ReplicaHint = field(default_factory=ReplicaHint)


@dataclass(frozen=True)
class Shared:
    """The parts of a request that may be large and do not depend on its prompt. Equal ones are prepared once."""

    fields: pb.Sequence = field(default_factory=pb.Sequence)  # the sampling, stop token ids, grammar and processor
    stop_patterns: StopPatterns = NO_PATTERNS
    num_listed_tokens: int = 0
    num_grammar_bytes: int = 0


@dataclass(frozen=True)
class ValidRequest:
    """A request that has been tokenized and has passed every check. Each of its samples becomes a `Choice`."""

    request: Request
    sequence: pb.Sequence  # lacks what is shared, and what differs between the samples
    shared: Shared = field(default_factory=Shared)
    seed: int = 0  # of the first sample
    is_new_text: bool = False  # whether the answer stands by itself, and does not continue the prompt
    is_capped: bool = False  # whether --max-reply-tokens has lowered its maximum of new tokens


class SharedParts(NamedTuple):
    """The large parts of a sequence. Many sequences refer to one copy of each, until they are sent."""

    settings: pb.Sequence  # `Shared.fields`
    prompt: pb.Sequence  # `ValidRequest.sequence`


def merge_sequences(first: pb.Sequence, *others: pb.Sequence) -> pb.Sequence:
    """Returns a sequence with the fields of all. Copying is faster than merging, so pass the largest first."""
    sequence = pb.Sequence()
    sequence.CopyFrom(first)
    for other in others:
        sequence.MergeFrom(other)
    return sequence
