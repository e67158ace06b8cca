"""The engine's half of moving a computed prompt from a prefill group's KV cache to a decode group's.

The decode group pulls. It takes pages only once the prompt is ready, so neither group holds memory that the other must
get first. `rpc/transfer.py` is the network's half. Both halves of one transfer go through these states:

    prefill group, an Export:  COMPUTING ──────────► OFFERED ──────────────────────────► OVER
                                                        │ first token     │ frames
    decode group, an Import:   AWAITING_PROMPT ─────────┴► AWAITING_PAGES ► RECEIVING ─► OVER

Either may go to OVER at any time. An import that fails after its first token computes the prompt itself.
"""

import enum
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from hashlib import blake2b
from typing import Protocol, TypeVar

from tokenloom_proto.errors import GenerationFailed, InvalidRequest
from tokenloom_proto.pages import PAGE_SIZE
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.engine.commands import RankCommands
from tokenloom_shard.engine.outbox import Outbox
from tokenloom_shard.scheduler.cache_manager import SentFrame
from tokenloom_shard.scheduler.planner import Planner
from tokenloom_shard.scheduler.sequence import Sequence, State
from tokenloom_shard.scheduler.step_budget import Plan

MESSAGE_BYTES = 16 * 2**20  # of frames, which are read and written between two steps
GIVEN_UP = "The prompt's pages have been given up"

T = TypeVar("T")


class ExportState(enum.Enum):
    COMPUTING = enum.auto()  # the prompt and the first token
    OFFERED = enum.auto()  # its pages wait for a decode group
    OVER = enum.auto()


class ImportState(enum.Enum):
    AWAITING_PROMPT = enum.auto()  # from the prefill group; its sequence is BLOCKED
    AWAITING_PAGES = enum.auto()  # from the planner; its sequence is RESERVING
    RECEIVING = enum.auto()  # its sequence is RESERVED
    OVER = enum.auto()


def _promise() -> Future[T]:
    """Make a future that whoever awaits it cannot cancel."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    return future


@dataclass(eq=False)
class Export:
    key: bytes
    sequence: Sequence | None  # None once it is OVER, since an offer can outlive its sequence and its large prompt
    state: ExportState = ExportState.COMPUTING
    unread: list[list[SentFrame]] = field(default_factory=list)  # the frames of each message that is still to go


@dataclass(eq=False)
class Import:
    key: bytes
    source: str  # the prefill group's address
    is_computed: bool  # the caller has had the first token already, so there is nothing to wait for
    sequence: Sequence
    state: ImportState = ImportState.AWAITING_PROMPT
    unwritten: list[list[SentFrame]] = field(default_factory=list)  # the frames of each message that is still to come
    # Once it has pages: the first that its own prefix cache lacked, and the number of messages to expect.
    reserved: Future[tuple[int, int]] = field(default_factory=_promise)
    cancelled: Future[None] = field(default_factory=_promise)  # done if its sequence ends before it does


class TransferLink(Protocol):
    """The network's half. The engine's thread calls these, and they must not block."""

    def check(self, transfer: pb.Transfer) -> None:
        """Raise `InvalidRequest` unless this group may take part in the transfer."""

    def offer(self, export: Export, first: pb.Output) -> None:
        """Let a decode group take the first token, and the pages if the export is not over."""

    def pull(self, import_: Import) -> None:
        """Fetch the prompt, calling `accept_first`, `write` and at last `settle` on the engine's thread."""


class Transfers:
    """Owns every export and import, and alone changes their states. All its methods run on the engine's thread."""

    def __init__(
        self, info: pb.InfoResponse, planner: Planner, commands: RankCommands, outbox: Outbox, frame_bytes: int
    ) -> None:
        """`frame_bytes` is one rank's part of a frame. It is 0 if the model has no paged cache."""
        self._info = info
        self._planner = planner
        self._commands = commands
        self._outbox = outbox
        self.is_possible = frame_bytes > 0
        self._frames_per_message = max(1, MESSAGE_BYTES // max(1, frame_bytes * info.num_shards))
        self._link: TransferLink | None = None
        self._computing: set[Sequence] = set()  # the exports in that state
        self._awaiting_pages: set[Import] = set()

    def connect(self, link: TransferLink) -> None:
        self._link = link

    def check(self, request: pb.Sequence) -> None:
        if not request.HasField("transfer"):
            return
        if not self._link:
            raise InvalidRequest("needs a model that has a paged cache", "transfer")
        self._link.check(request.transfer)

    def start_export(self, sequence: Sequence, request: pb.Sequence) -> None:
        export = Export(transfer_key(sequence, request), sequence)
        self._computing.add(sequence)
        self._outbox.listen(sequence, partial(self._on_exported_output, export))

    def start_import(self, sequence: Sequence, request: pb.Sequence) -> None:
        assert self._link
        import_ = Import(
            transfer_key(sequence, request), request.transfer.source, bool(request.generated_ids), sequence
        )
        self._outbox.at_finish(sequence, partial(self._cancel, import_))
        self._link.pull(import_)

    def on_planned(self, plan: Plan) -> None:
        """Act on the pages that a plan has given out, before its step runs."""
        if self._computing:
            for sequence, chunk in plan.items():
                if sequence in self._computing:
                    self._clear_last_page(sequence, chunk.start, chunk.end)
        for import_ in list(self._awaiting_pages):
            if import_.sequence.state is State.RESERVED:
                self._start_receiving(import_)
            elif import_.sequence.state is State.BLOCKED:  # one plan has given it pages, and taken them again
                self._planner.queue_for_import(import_.sequence)

    # The prefill group's side.

    def start_sending(self, export: Export, first_page: int) -> int:
        """List the messages for a group that has the pages before `first_page`, and say how many there are."""
        export.unread = self._messages(self._exported_sequence(export), first_page)
        return len(export.unread)

    def read(self, export: Export, fingerprint: str) -> bytes:
        """Read the next message's frames."""
        self._exported_sequence(export)  # once it has lost its pages it never gets others, so this vouches for the list
        if fingerprint != self._info.fingerprint:
            raise InvalidRequest(GIVEN_UP)
        message = export.unread.pop(0)
        wait = self._commands.read_frames([each.frame for each in message], [each.part for each in message])
        return bytes(wait())

    def let_go(self, export: Export, problem: str = "") -> None:
        """End the exported sequence, which frees its pages."""
        if export.sequence:
            reason = pb.FINISH_REASON_FAILED if problem else pb.FINISH_REASON_LENGTH
            self._outbox.end(export.sequence, reason, problem)

    def _exported_sequence(self, export: Export) -> Sequence:
        sequence = export.sequence
        if not sequence or sequence.num_planned < sequence.num_prompt:  # it has ended, or has been preempted
            raise InvalidRequest(GIVEN_UP)
        return sequence

    def _clear_last_page(self, sequence: Sequence, start: int, end: int) -> None:
        """Clear the page before it is first written, or its unused end would carry off another sequence's keys."""
        assert sequence.allocation
        last_page = sequence.num_prompt // PAGE_SIZE
        if start <= last_page * PAGE_SIZE < end:
            frames = [frame for table in sequence.allocation.tables for frame in table.page(last_page)]
            self._commands.clear_frames(frames)

    def _on_exported_output(self, export: Export, output: pb.Output) -> None:
        assert self._link and export.sequence
        is_last = output.HasField("finish")
        if export.state is ExportState.COMPUTING and (output.tokens or is_last):
            self._computing.remove(export.sequence)
            export.state = ExportState.OFFERED
            self._link.offer(export, pb.Output(tokens=output.tokens, finish=output.finish if is_last else None))
        if is_last:
            export.state = ExportState.OVER
            export.sequence = None

    # The decode group's side.

    def accept_first(self, import_: Import, first: pb.Output) -> bool:
        """Take the prefill group's first token, and say whether the sequence goes on and wants the pages."""
        sequence = import_.sequence
        if import_.state is ImportState.AWAITING_PROMPT and not sequence.num_generated:
            if not first.tokens and first.finish.reason != pb.FINISH_REASON_LENGTH:
                raise GenerationFailed(first.finish.message or "the prefill group's sequence has ended")
            if len(first.tokens) > 1 or any(token.id >= self._info.vocab_size for token in first.tokens):
                raise GenerationFailed("its first token is not valid")
            self._outbox.put(sequence, self._planner.accept_prefill(sequence, first))
        if import_.state is ImportState.OVER:
            return False
        import_.state = ImportState.AWAITING_PAGES
        self._awaiting_pages.add(import_)
        self._planner.queue_for_import(sequence)
        return True

    def write(self, import_: Import, data: bytes) -> None:
        """Write the next message's frames."""
        if import_.sequence.state is not State.RESERVED:
            raise GenerationFailed("its pages here were needed for another sequence")
        if not data:
            raise GenerationFailed("no pages came")
        self._commands.write_frames([each.frame for each in import_.unwritten[0]], data)
        del import_.unwritten[0]

    def settle(self, import_: Import, problem: str) -> None:
        """End the import. Its sequence goes on from the pages that came, or computes its prompt, or fails."""
        if import_.state is ImportState.OVER:
            return
        sequence = import_.sequence
        has_all_pages = import_.state is ImportState.RECEIVING and not import_.unwritten
        self._close(import_)
        if not sequence.num_generated:
            self._outbox.end(sequence, pb.FINISH_REASON_FAILED, problem)
        elif has_all_pages and sequence.state is State.RESERVED:
            self._planner.mark_computed(sequence)
        else:
            self._planner.unblock(sequence)

    def _start_receiving(self, import_: Import) -> None:
        allocation = import_.sequence.allocation
        assert allocation
        self._awaiting_pages.remove(import_)
        import_.state = ImportState.RECEIVING
        import_.unwritten = self._messages(import_.sequence, allocation.num_published)
        import_.reserved.set_result((allocation.num_published, len(import_.unwritten)))

    def _cancel(self, import_: Import) -> None:
        if import_.state is not ImportState.OVER:
            self._close(import_)
            import_.cancelled.set_result(None)

    def _close(self, import_: Import) -> None:
        import_.state = ImportState.OVER
        self._awaiting_pages.discard(import_)

    # Both sides.

    def _messages(self, sequence: Sequence, first_page: int) -> list[list[SentFrame]]:
        """List the frames of each message. Groups with one fingerprint cut them alike."""
        assert sequence.allocation
        frames = self._planner.cache.frames_to_transfer(sequence.allocation, sequence.num_prompt, first_page)
        size = self._frames_per_message
        return [frames[start : start + size] for start in range(0, len(frames), size)]


def transfer_key(sequence: Sequence, request: pb.Sequence) -> bytes:
    """Name a transfer by its room, prompt, salt and adapter, so that only the same request can take its pages."""
    prompt = pb.Sequence(prompt_ids=request.prompt_ids, embeddings=request.embeddings)
    prompt.transfer.room = request.transfer.room
    return blake2b(prompt.SerializeToString(), key=sequence.prefix_keys.scope).digest()
