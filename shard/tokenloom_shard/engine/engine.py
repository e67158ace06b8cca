"""The step loop. One thread runs it and owns all its state; other threads leave it work in the inbox."""

import queue
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sized
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from tokenloom_proto import rules
from tokenloom_proto.errors import InvalidRequest, TokenloomError
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.checkpoint.reader import Checkpoint
from tokenloom_shard.engine import reload as weights
from tokenloom_shard.engine.adapters import Registry
from tokenloom_shard.guidance.guide import Guides
from tokenloom_shard.runner.runner import Runner
from tokenloom_shard.scheduler.planner import Chunk, Planner, Result
from tokenloom_shard.scheduler.sequence import Sequence
from tokenloom_shard.speculation.speculator import Speculator

if TYPE_CHECKING:
    from tokenloom_shard.rpc.transfer import Transfers

T = TypeVar("T")
Outputs = Mapping[Hashable, list[pb.Output]]  # by owner


class Engine:
    def __init__(
        self,
        info: pb.InfoResponse,
        planner: Planner,
        runner: Runner,
        guides: Guides,
        speculator: Speculator | None = None,
    ) -> None:
        self.info = info
        self.guides = guides
        self.planner = planner
        self.runner = runner
        self.speculator = speculator
        self.adapters = Registry(runner.network, info, self.command)
        self.inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._busy_since: float | None = None  # when the step or the inbox's work that is under way began
        self._unread_tensors: Sized = ()  # of the last update of the weights
        self._live: dict[tuple[Hashable, int], Sequence] = {}
        self._outputs: defaultdict[Hashable, list[pb.Output]] = defaultdict(list)
        self._launched: tuple[list[Chunk], Callable[[], list[Result]]] | None = None
        self._is_idle = True
        self.transfers: Transfers | None = None

    @torch.inference_mode()
    def run(self, deliver: Callable[[Outputs], object]) -> None:
        while True:
            if self._is_idle:
                self._do(self.inbox.get())
            if outputs := self._step():
                deliver(outputs)

    @torch.inference_mode()
    def step(self) -> Outputs:
        """For a caller that drives the engine itself. `run` spares each step the change of mode."""
        return self._step()

    def _step(self) -> Outputs:
        for _ in range(self.inbox.qsize()):
            self._do(self.inbox.get())
        self._busy_since = time.monotonic()
        self.runner.network.hold_back(self.planner.sequences)
        may_overlap = self.runner.kernels.overlaps
        if chunks := self.planner.plan():
            if self.speculator and self.speculator.draft(self.planner, chunks):
                may_overlap = False  # the next drafts follow from this step's tokens
            hidden = self.runner.forward(chunks)
            self._commit()  # the step before, while the device is busy; sampling needs its tokens
            self._launched = (chunks, self.runner.sample(chunks, hidden))
        self._is_idle = not self._launched
        if not chunks or not may_overlap:
            self._commit()
        while self.planner.admitted and self.transfers:
            if (sequence := self.planner.admitted.pop()).pages:
                self.transfers.on_admitted(sequence)
            else:  # it has lost them again
                sequence.is_held, sequence.awaits_pages = False, True
            self._is_idle = False
        self.adapters.drop_unused(sequence.adapter for sequence in self.planner.sequences)
        self._busy_since = None
        outputs, self._outputs = self._outputs, defaultdict(list)
        return outputs

    def _do(self, work: Callable[[], None]) -> None:
        self._busy_since = time.monotonic()
        work()

    def progress(self) -> Hashable | None:
        """Give a value that changes for as long as the engine gets on, or None if it is idle. For any thread.

        Loading new weights may take longer than any step, so each tensor that is read counts.
        """
        busy_since = self._busy_since
        return None if busy_since is None else (busy_since, len(self._unread_tensors))

    def add(self, owner: Hashable, requests: Iterable[pb.Sequence]) -> None:
        for request in requests:
            try:
                rules.check_sequence(request, self.info)
                adapter = self.adapters.find(request.adapter) if request.adapter else None
                sequence = Sequence(owner, request, self.info, adapter)
                self.runner.prepare(sequence)
                if request.HasField("transfer"):
                    if not self.transfers:
                        raise InvalidRequest("needs a model that has a paged cache", "transfer")
                    self.transfers.on_added(sequence)
            except InvalidRequest as error:
                finish = pb.Finish(reason=pb.FINISH_REASON_INVALID, message=str(error))
                self._emit(owner, pb.Output(id=request.id, finish=finish))
            else:
                self._live[owner, request.id] = sequence
                self.planner.add(sequence)
                if sequence.is_preparing:
                    self._prepare(sequence)

    def between_steps(self, work: Callable[[], T]) -> Future[T]:
        """Any thread may call this."""
        future: Future[T] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except TokenloomError as error:
                    future.set_exception(error)

        self.inbox.put(run)
        return future

    def is_live(self, sequence: Sequence) -> bool:
        return self._live.get((sequence.owner, sequence.request.id)) is sequence

    def end(self, sequence: Sequence, reason: pb.FinishReason, message: str = "") -> None:
        if self.is_live(sequence):
            if sequence.preparation:
                sequence.preparation.cancel()  # if no worker has begun it
            self._emit(sequence.owner, self.planner.finish(sequence, reason, message))

    def hand_over(self, sequence: Sequence, first: pb.Output) -> None:
        """Take the first token from a prefill group, which has also given all that the prompt yields."""
        if self.is_live(sequence):
            sequence.next_scored = sequence.num_prompt
            sequence.next_hidden = max(sequence.next_hidden, sequence.num_prompt)
            sequence.tokens.extend(token.id for token in first.tokens)
            output = pb.Output(id=sequence.request.id)
            reason = sequence.stop_reasons.get(sequence.tokens[-1]) if first.tokens else None
            if reason or sequence.num_generated >= sequence.max_new_tokens:
                output = self.planner.finish(sequence, reason or pb.FINISH_REASON_LENGTH)
            output.tokens.extend(first.tokens)
            self._emit(sequence.owner, output)

    def read_pages(self, pages: Iterable[int]) -> bytes:
        data: bytes = self.command("read_pages", " ".join(map(str, pages)))
        return data

    def write_pages(self, pages: Iterable[int], data: bytes) -> None:
        """With no data, zeros."""
        self.command("write_pages", " ".join(map(str, pages)), data)

    def release(self, owner: Hashable, ids: Iterable[int]) -> None:
        for id_ in ids:
            if sequence := self._live.get((owner, id_)):
                self.end(sequence, pb.FINISH_REASON_RELEASED)

    def allow(self, owner: Hashable, allowances: Mapping[int, int]) -> None:
        for id_, allowance in allowances.items():
            if (sequence := self._live.get((owner, id_))) and not sequence.is_exported:
                sequence.allowance = max(sequence.allowance, allowance)

    def update_weights(self, folder: str) -> str:
        self.info.fingerprint = self.command("update_weights", folder)
        self.planner.start_afresh()
        return str(self.info.fingerprint)

    def command(self, name: str = "", argument: str = "", data: bytes = b"") -> Any:
        """Work that all ranks do together, between steps. Rank 0 says which; the others call this when interrupted."""
        network = self.runner.network
        if name:
            self._commit()
            self.runner.interrupt()
        name, _, argument = network.group.collect_texts(f"{name} {argument}")[0].partition(" ")
        commands: dict[str, Callable[[str], object]] = {
            "update_weights": partial(weights.update, network, self._watch_reading),
            "read_adapter": self.adapters.read_adapter,
            "drop_adapter": self.adapters.drop_adapter,
            "read_pages": lambda pages: self.runner.read_pages(list(map(int, pages.split()))),
            "write_pages": lambda pages: self.runner.write_pages(list(map(int, pages.split())), data),
        }
        return commands[name](argument)

    def load(self) -> pb.Load:
        """Safe to call from another thread."""
        load, slots = self.planner.load(), self.runner.network.slots
        load.adapter_swaps = slots.num_swaps if slots else 0
        return load

    def _watch_reading(self, checkpoint: Checkpoint) -> None:
        self._unread_tensors = checkpoint.unread

    def _prepare(self, sequence: Sequence) -> None:
        """It keeps its place in the order, but does not run until its guide is there."""

        def start() -> None:
            if future.cancelled():
                return
            if not (error := future.exception()):
                sequence.guide, sequence.is_preparing = future.result(), False
            else:
                self.end(sequence, pb.FINISH_REASON_INVALID, str(error))

        future = self.guides.prepare(sequence.request)
        sequence.preparation = future
        future.add_done_callback(lambda _: self.inbox.put(start))

    def _commit(self) -> None:
        if self._launched:
            (chunks, results), self._launched = self._launched, None
            for sequence, output in self.planner.commit(chunks, results()):
                self._emit(sequence.owner, output)

    def _emit(self, owner: Hashable, output: pb.Output) -> None:
        self._outputs[owner].append(output)
        key = (owner, output.id)
        sequence = self._live.pop(key, None) if output.HasField("finish") else self._live.get(key)
        if sequence and sequence.transfer_key and self.transfers:
            self.transfers.on_output(sequence, output)
