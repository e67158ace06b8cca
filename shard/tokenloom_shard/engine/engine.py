"""The step loop: plan, launch, commit."""

import contextlib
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
from tokenloom_shard.disk.page_store import PageStore
from tokenloom_shard.engine.adapter_registry import AdapterRegistry
from tokenloom_shard.engine.commands import RankCommands
from tokenloom_shard.engine.disk_cache import DiskCache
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

DISK_POLL_S = 0.1  # how often an idle engine sees whether the disk has kept its sequences waiting for too long

T = TypeVar("T")


class LaunchedStep(NamedTuple):
    plan: Plan
    wait: PendingResults
    launched_at: float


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
        store: PageStore | None = None,
    ) -> None:
        self.info = info
        self.runner = runner
        self.guides = guides
        self.speculator = speculator
        # Where a token sees later ones, its keys and values depend on more than its prefix.
        cache = CacheManager(runner.cache.layout, info.limits, prefix_caching and runner.network.config.is_causal)
        self.planner = Planner(cache, info.limits, has_disk=store is not None)
        self.inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._outbox = Outbox(self.planner)
        self.commands = RankCommands(runner, info.has_checksums)
        self.adapters = AdapterRegistry(info, self.commands)
        self.transfers = Transfers(info, self.planner, self.commands, self._outbox, runner.cache.frame_bytes)
        self.disk: DiskCache | None = None
        if store:
            self.disk = DiskCache(store, info.device, self.planner, self.commands, self._outbox, self.inbox.put)
        self._num_places = info.limits.max_batch_size
        self._launched: LaunchedStep | None = None
        self._is_idle = True  # nothing can happen until the inbox has work
        self._busy_since: float | None = None  # when the step or the inbox's work that is under way began

    @torch.inference_mode()
    def run(self, deliver: Callable[[Outputs], object]) -> None:
        while True:
            if self._is_idle:
                self._await_work(DISK_POLL_S if self.disk and self.disk.reads.is_awaited else None)
            if outputs := self._step():
                deliver(outputs)

    @torch.inference_mode()
    def step(self) -> Outputs:
        """Run one step, for a caller that drives the engine itself. `run` spares each step the change of mode."""
        return self._step()

    @torch.inference_mode()
    def finish_saving(self, timeout_s: float) -> None:
        """Go on writing pages to disk until all are saved or the time is up. It takes the place of `run` and `step`."""
        deadline = time.monotonic() + timeout_s
        while self.disk and not self.disk.writes.is_done and time.monotonic() < deadline:
            self.disk.writes.copy_batches()
            self._await_work(DISK_POLL_S)

    def _step(self) -> Outputs:
        for _ in range(self.inbox.qsize()):
            self._do(self.inbox.get())
        self._busy_since = time.monotonic()

        plan = self.planner.plan(self.runner.network.held_back(self.planner.order, self._num_places))
        self.transfers.on_planned(plan)
        has_unblocked = self.disk is not None and self.disk.reads.on_planned()
        self._is_idle = not (plan or self._launched or has_unblocked)
        if plan:
            self._launch(plan)
        else:
            self._commit()

        if self.disk:
            self.disk.writes.copy_batches()
        self.adapters.drop_unused(self.planner.order)
        self._busy_since = None
        return self._outbox.take()

    def _launch(self, plan: Plan) -> None:
        """Start a step. On a GPU it stays under way, so that the host plans the next one while the device works."""
        is_drafting = self.speculator is not None and self.speculator.draft(self.planner, plan, self.runner.sampler)
        chunks = list(plan.values())
        launched_at = time.monotonic()
        self._outbox.first_waits.on_launched(plan, launched_at)
        hidden = self.runner.forward(chunks)
        self._commit()  # the step before this one, since sampling needs its tokens
        self._launched = LaunchedStep(plan, self.runner.sample(chunks, hidden), launched_at)
        if is_drafting or not self.runner.kernels.overlaps:  # the next drafts follow from this step's tokens
            self._commit()

    def _commit(self) -> None:
        """Wait for the step that is under way, if there is one, and take in its results."""
        if not self._launched:
            return
        plan, wait, launched_at = self._launched
        self._launched = None
        for sequence, output in self.planner.commit(plan, wait()):
            self._outbox.put(sequence, output)
        if self.disk:
            self.disk.on_committed(plan, launched_at)

    def _await_work(self, timeout_s: float | None) -> None:
        with contextlib.suppress(queue.Empty):
            self._do(self.inbox.get(timeout=timeout_s))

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

    def flush_cache(self) -> Future[None] | None:
        """Empty the prefix cache. If it is also on disk, give a future that is done once it is gone from there."""
        self.planner.cache.forget_prefixes()
        return self.disk.flush() if self.disk else None

    def update_weights(self, folder: str) -> str:
        """Replace the weights, and give the new fingerprint. Running sequences compute their tokens anew."""
        self._commit()
        self.info.fingerprint = self.commands.update_weights(folder)
        self.planner.start_afresh()
        if self.disk:
            self.disk.use_weights(self.info.fingerprint)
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
        if self.disk:
            load.MergeFrom(self.disk.load())
        return load

    def _start(self, sequence: Sequence, request: pb.Sequence) -> None:
        """Give a sequence its place in the order. It runs once it has its guide, and then its prefix from elsewhere."""
        self.planner.add(sequence)
        self._outbox.open(sequence)
        if request.reports_wait:
            self._outbox.first_waits.follow(sequence)
        if self.speculator:
            self._outbox.at_finish(sequence, partial(self.speculator.drafter.forget, sequence))
        if self.disk and not request.bypass_cache:
            self.disk.follow(sequence)
        if sequence.spec.is_exported:
            self.transfers.start_export(sequence, request)
        if rules.needs_guide(request):
            guide = self.guides.prepare(request)
            self._outbox.at_finish(sequence, guide.cancel)  # in case no worker has begun it
            guide.add_done_callback(lambda _: self.inbox.put(partial(self._on_guide, sequence, request, guide)))
        else:
            self._seek_prefix(sequence, request)

    def _on_guide(self, sequence: Sequence, request: pb.Sequence, guide: Future[Guide]) -> None:
        if sequence.state is State.FINISHED:
            return
        if error := guide.exception():
            self._outbox.end(sequence, pb.FINISH_REASON_INVALID, str(error))
            return
        self.runner.sampler.state_of(sequence.transcript).set_guide(guide.result())
        self._seek_prefix(sequence, request)

    def _seek_prefix(self, sequence: Sequence, request: pb.Sequence) -> None:
        """Let a sequence wait for a prefill group or for the disk, or else only for its turn."""
        if request.transfer.source:
            self.transfers.start_import(sequence, request)
            return
        self.planner.unblock(sequence)
        if self.disk and not request.bypass_cache:
            self.disk.reads.look_up(sequence)
