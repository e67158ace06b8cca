"""The router's record of one sequence: where it should go, and what it takes to resume it on another replica."""

import time
from array import array
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import NamedTuple, Protocol

from xxhash import xxh3_64_digest

from tokenloom_proto.allowances import ALLOWANCE_TOKENS
from tokenloom_proto.errors import TokenloomError
from tokenloom_proto.holdings import Holder
from tokenloom_proto.pages import PageKeys, root_key, span_digests
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.dispatch.replica import Fingerprints, Replica
from tokenloom_router.request import ReplicaHint, SharedParts, merge_sequences

PROMPT_RESULTS = ("prompt_tokens", "hidden_states", "pooled")  # the fields of an Output that computing a prompt fills

Delivery = pb.Output | TokenloomError
Deliver = Callable[[Delivery], None]


class TokenTimer(Protocol):
    """Times the arrivals of one sequence's tokens, for the latency metrics. Its times are 0 until they are known."""

    scheduled_at: float  # when a step first computed any of it
    first_token_at: float
    last_token_at: float  # if it generates none, the time of its first output

    def begin(self, scheduled_at: float, num_prompt_tokens: int, num_cached_tokens: int) -> None:
        """Notes the sequence's first output."""

    def add(self, count: int, pauses: bool) -> None:
        """Notes an output of `count` tokens. `pauses` says that the sequence now waits for its reader."""


class Author(NamedTuple):
    """The start of a replica that had one run of a sequence."""

    replica: Replica
    instance: str
    first_token: int  # the number of tokens that earlier runs had generated


@dataclass(eq=False, slots=True)
class Ticket:
    """One sequence, from when the queue admits it until its reader is done with it.

    A *run* is its stay on one replica, under an id of that replica's. Most sequences have one run. Failover, and the
    split of prefill from decode, start another from the prompt and the ids generated so far. The reader cannot tell.

    The `Queue` writes `num_charged`. The `Dispatcher` changes the rest, and everyone else only reads.
    """

    sequence: pb.Sequence  # has at least the priority, the share, the adapter and the transfer
    deliver: Deliver
    _: KW_ONLY
    shared: SharedParts | None = None  # the sequence's other fields, unless `sequence` has them all
    hint: ReplicaHint = field(default_factory=ReplicaHint)
    timer: TokenTimer | None = None

    holder: Holder = field(init=False)  # whose share of the queue and of a replica's budgets it takes
    num_charged: int = field(default=0, init=False)  # of its generated tokens
    allowance: int = field(default=ALLOWANCE_TOKENS, init=False)  # it pauses once it has generated this many tokens
    is_paused: bool = field(default=False, init=False)
    run_id: int = field(default=0, init=False)  # of its current run; 0 while it waits
    run_ids: list[int] = field(default_factory=list, init=False)  # of all its runs
    first_sent_at: float | None = field(default=None, init=False)
    fingerprints: Fingerprints | None = field(default=None, init=False)  # every run must have those of the first
    handover: pb.Transfer | None = field(default=None, init=False)  # where its prompt's pages lie, if it is split
    has_failed_over: bool = field(default=False, init=False)
    is_audited: bool = field(default=False, init=False)  # the `Auditor` sets this before the ticket is queued
    authors: list[Author] = field(default_factory=list, init=False)  # one for each run, if it is audited

    has_output: bool = field(default=False, init=False)
    is_finished: bool = field(default=False, init=False)  # its final output has come, though perhaps not been read
    generated_ids: "array[int]" = field(default_factory=lambda: array("I"), init=False)
    _cached_tokens: int = field(default=0, init=False)  # as its first output gave them
    _prompt_results: "_PromptResults | None" = field(default=None, init=False)
    _page_keys: list[bytes] | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.holder = holder_of(self.sequence.share, self.sequence.priority)

    @property
    def prompt_part(self) -> pb.Sequence:
        """The part of the sequence that has the prompt, and the bounds on the number of new tokens."""
        return self.shared.prompt if self.shared else self.sequence

    def allow(self, allowance: int) -> None:
        self.allowance = allowance
        self.is_paused = len(self.generated_ids) >= allowance

    def page_keys(self) -> list[bytes]:
        """Returns a key for each full page of the prompt. They only guide the load balancer, so a fast hash will do."""
        if self._page_keys is None:
            part = self.prompt_part
            root = root_key(part.cache_salt, part.adapter)
            keys = PageKeys(root, span_digests(part.embeddings, xxh3_64_digest), xxh3_64_digest)
            self._page_keys = keys.all_keys(array("I", part.prompt_ids[:]))
        return self._page_keys

    def remainder(self) -> pb.Sequence:
        """Returns what is left to do, as a new and complete sequence for the next run."""
        sequence = merge_sequences(*(self.shared or ()), self.sequence)
        if self.generated_ids:
            sequence.generated_ids.extend(self.generated_ids)
            if sequence.HasField("logprobs"):
                sequence.logprobs.ClearField("prompt_from")
        sequence.allowance = self.allowance
        return sequence

    def start_run(self, run_id: int, fingerprints: Fingerprints) -> None:
        self.run_id = run_id
        self.run_ids.append(run_id)
        self.fingerprints = fingerprints
        self.first_sent_at = self.first_sent_at or time.monotonic()
        if self._prompt_results and not self.generated_ids:
            self._prompt_results.start_again()

    def note_author(self, replica: Replica) -> None:
        if self.is_audited:
            self.authors.append(Author(replica, replica.info.instance, len(self.generated_ids)))

    def receive(self, output: pb.Output, is_final: bool = False) -> None:
        """Records an output of the current run, and edits it so that the reader sees a single run."""
        if not self.has_output:
            self.has_output = True
            self._cached_tokens = output.cached_tokens
            if self.timer and self.first_sent_at:
                scheduled_at = self.first_sent_at + output.waited_s
                self.timer.begin(scheduled_at, len(self.prompt_part.prompt_ids), output.cached_tokens)
        elif len(self.run_ids) > 1:
            output.cached_tokens = self._cached_tokens
            if self._prompt_results:
                self._prompt_results.drop_repeats(output)

        tokens = output.tokens[:]
        for token in tokens:
            self.generated_ids.append(token.id)
        self.is_paused = len(self.generated_ids) >= self.allowance
        if tokens and self.timer:
            self.timer.add(len(tokens), self.is_paused)
        if is_final:
            self.is_finished = True
        elif not self.generated_ids:
            self._prompt_results = self._prompt_results or _PromptResults()
            self._prompt_results.count(output)


def holder_of(share: pb.Share, priority: int) -> Holder:
    return share.owner, priority, share.request


class _PromptResults:
    """Counts what a sequence has given before its first token. A run that starts over gives all that again."""

    def __init__(self) -> None:
        self._delivered = dict.fromkeys(PROMPT_RESULTS, 0)
        self._repeats: dict[str, int] = {}  # how much of each field the current run has yet to repeat

    def count(self, output: pb.Output) -> None:
        for name in PROMPT_RESULTS:
            self._delivered[name] += len(getattr(output, name))

    def start_again(self) -> None:
        self._repeats = dict(self._delivered)

    def drop_repeats(self, output: pb.Output) -> None:
        for name, count in self._repeats.items():
            if count:
                given = getattr(output, name)
                self._repeats[name] = max(0, count - len(given))
                new = given[count:]
                output.ClearField(name)
                output.MergeFrom(pb.Output(**{name: new}))
