"""The step loop: plan, launch, commit."""

import queue
import time
from collections.abc import Callable, Container, Hashable, Iterable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple, TypeVar

import torch

from tokenloom_proto import rules
from tokenloom_proto.errors import InvalidRequest, TokenloomError
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.engine.adapter_registry import AdapterRegistry
from tokenloom_shard.engine.commands import RankCommands
from tokenloom_shard.engine.intake import make_sequence
from tokenloom_shard.engine.outbox import Outbox, Outputs
from tokenloom_shard.engine.transfers import Transfers
from tokenloom_shard.guidance.guide import Guide
from tokenloom_shard.guidance.preparation import GuideFactory
from tokenloom_shard.runner.runner import Runner
from tokenloom_shard.scheduler.cache_manager import CacheManager
from tokenloom_shard.scheduler.chunk import PendingResults
from tokenloom_shard.scheduler.planner import Planner
from tokenloom_shard.scheduler.sequence import Sequence, State
from tokenloom_shard.scheduler.step_budget import Plan
from tokenloom_shard.speculation.speculator import Speculator

T = TypeVar("T")


class LaunchedStep(NamedTuple):
    plan: Plan
    wait: PendingResults


class Engine:
    """Drives the planner and the runner on rank 0, and owns the one step that may be under way.

    One thread runs it and everything that it holds. Other threads leave work in the inbox, which it does between steps.
    Only `between_steps`, `progress` and `load` may be called from other threads. It never waits for a caller.
    """

    def __init__(
        self,
        info: pb.InfoResponse,
        runner: Runner,
        guides: GuideFactory,
        speculator: Speculator | None = None,
        prefix_caching: bool = True,
    ) -> None:
        self.info = info
        self.runner = runner
        self.guides = guides
        self.speculator = speculator
        # Where a token sees later ones, its keys and values depend on more than its prefix.
        cache = CacheManager(runner.cache.layout, info.limits, prefix_caching and runner.network.config.is_causal)
        self.planner = Planner(cache, info.limits)
        self.inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._outbox = Outbox(self.planner)
        self.commands = RankCommands(runner)
        self.adapters = AdapterRegistry(info, self.commands)
        self.transfers = Transfers(info, self.planner, self.commands, self._outbox, runner.cache.frame_bytes)
        self._launched: LaunchedStep | None = None
        self._is_idle = True  # nothing can happen until the inbox has work
        self._busy_since: float | None = None  # when the step or the inbox's work that is under way began

    @torch.inference_mode()
    def run(self, deliver: Callable[[Outputs], object]) -> None:
        while True:
            if self._is_idle:
                self._do(self.inbox.get())
            if outputs := self._step():
                deliver(outputs)

    @torch.inference_mode()
    def step(self) -> Outputs:
        """Run one step, for a caller that drives the engine itself. `run` spares each step the change of mode."""
        return self._step()

    def _step(self) -> Outputs:
        for _ in range(self.inbox.qsize()):
            self._do(self.inbox.get())
        self._busy_since = time.monotonic()

        plan = self.planner.plan(self.runner.network.held_back(self.planner.sequences))
        self.transfers.on_planned(plan)
        self._is_idle = not plan and not self._launched
        if plan:
            self._launch(plan)
        else:
            self._commit()

        self.adapters.drop_unused(self.planner.sequences)
        self._busy_since = None
        return self._outbox.take()

    def _launch(self, plan: Plan) -> None:
        """Start a step. On a GPU it stays under way, so that the host plans the next one while the device works."""
        is_drafting = self.speculator is not None and self.speculator.draft(self.planner, plan, self.runner.sampler)
        chunks = list(plan.values())
        hidden = self.runner.forward(chunks)
        self._commit()  # the step before this one, since sampling needs its tokens
        self._launched = LaunchedStep(plan, self.runner.sample(chunks, hidden))
        if is_drafting or not self.runner.kernels.overlaps:  # the next drafts follow from this step's tokens
            self._commit()

    def _commit(self) -> None:
        """Wait for the step that is under way, if there is one, and take in its results."""
        if not self._launched:
            return
        plan, wait = self._launched
        self._launched = None
        for sequence, output in self.planner.commit(plan, wait()):
            self._outbox.put(sequence, output)

    def _do(self, work: Callable[[], None]) -> None:
        self._busy_since = time.monotonic()
        work()

    def add(self, owner: Hashable, requests: Iterable[pb.Sequence]) -> None:
        """Start a sequence for each request. One that is invalid gets an output that says why, and harms no other."""
        for request in requests:
            try:
                rules.check_sequence(request, self.info)
                adapter = self.adapters.find(request.adapter) if request.adapter else None
                sequence = make_sequence(owner, request, adapter, self.info, self.runner)
                self.transfers.check(request)
            except InvalidRequest as error:
                self._outbox.refuse(owner, request.id, str(error))
            else:
                self._start(sequence, request)

    def release(self, owner: Hashable, ids: Iterable[int]) -> None:
        for id_ in ids:
            if sequence := self._outbox.find(owner, id_):
                self._outbox.end(sequence, pb.FINISH_REASON_RELEASED)

    def allow(self, owner: Hashable, allowances: Mapping[int, int]) -> None:
        for id_, allowance in allowances.items():
            if sequence := self._outbox.find(owner, id_):
                self.planner.allow(sequence, allowance)

    def preempt_paused(self, owners: Container[Hashable]) -> None:
        self.planner.preempt_paused(owners)

    def flush_cache(self) -> None:
        self.planner.cache.forget_prefixes()

    def update_weights(self, folder: str) -> str:
        """Replace the weights, and give the new fingerprint. Running sequences compute their tokens anew."""
        self._commit()
        self.info.fingerprint = self.commands.update_weights(folder)
        self.planner.start_afresh()
        return str(self.info.fingerprint)

    def between_steps(self, work: Callable[[], T]) -> Future[T]:
        """Have the engine's thread do some work, and give its result or its `TokenloomError`."""
        future: Future[T] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except TokenloomError as error:
                    future.set_exception(error)

        self.inbox.put(run)
        return future

    def progress(self) -> Hashable | None:
        """Give a value that changes for as long as the engine gets on, or None if it is idle.

        Loading new weights may take longer than any step, so each tensor that is read counts.
        """
        busy_since = self._busy_since
        return None if busy_since is None else (busy_since, len(self.commands.unread_tensors))

    def load(self) -> pb.Load:
        load = self.planner.load()
        if slots := self.runner.network.slots:
            load.adapter_swaps = slots.num_swaps
        return load

    def _start(self, sequence: Sequence, request: pb.Sequence) -> None:
        """Give a sequence its place in the order. It runs once it has its guide, and then its imported prompt."""
        self.planner.add(sequence)
        self._outbox.open(sequence)
        if self.speculator:
            self._outbox.at_finish(sequence, partial(self.speculator.drafter.forget, sequence))
        if sequence.spec.is_exported:
            self.transfers.start_export(sequence, request)
        if rules.needs_guide(request):
            guide = self.guides.prepare(request)
            self._outbox.at_finish(sequence, guide.cancel)  # in case no worker has begun it
            guide.add_done_callback(lambda _: self.inbox.put(partial(self._on_guide, sequence, request, guide)))
        elif request.transfer.source:
            self.transfers.start_import(sequence, request)

    def _on_guide(self, sequence: Sequence, request: pb.Sequence, guide: Future[Guide]) -> None:
        if sequence.state is State.FINISHED:
            return
        if error := guide.exception():
            self._outbox.end(sequence, pb.FINISH_REASON_INVALID, str(error))
            return
        self.runner.sampler.state_of(sequence.transcript).set_guide(guide.result())
        if request.transfer.source:
            self.transfers.start_import(sequence, request)
        else:
            self.planner.unblock(sequence)
