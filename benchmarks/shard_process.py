"""A shard with random weights, in a process of its own, that can also time its steps on the device."""

import contextlib
import gc
import logging
import multiprocessing
import time
from collections.abc import Callable, Iterator
from multiprocessing.synchronize import Event

import grpc
import torch
from safetensors.torch import save_file
from torch import Tensor

from benchmarks.shard_trial import Trial
from tokenloom_proto.transport import OPTIONS
from tokenloom_proto.v1.shard_pb2_grpc import ShardStub
from tokenloom_shard.checkpoint.reader import Checkpoint
from tokenloom_shard.hardware.ranks import Placement
from tokenloom_shard.rpc.server import serve
from tokenloom_shard.runner.runner import Runner
from tokenloom_shard.scheduler.chunk import Chunk, ChunkResult
from tokenloom_shard.settings import GrpcSettings, ShardSettings
from tokenloom_shard.startup.loading import load_engine

SPAWNING = multiprocessing.get_context("spawn")
HOLD_CYCLES = 40 * 10**6  # some 20 ms, in which the host launches a whole step


class RandomCheckpoint(Checkpoint):
    """Makes up each weight on the device, so that no time goes on files."""

    def __init__(self, trial: Trial, bits: int) -> None:
        # One stored tensor gives the type, and the name under which tied tables are found.
        path = trial.folder / "placeholder.safetensors"
        save_file({"embed_tokens.weight": torch.zeros(1, dtype=trial.machine.dtype)}, path)
        super().__init__(trial.folder, [path], bits=bits)
        self._machine = trial.machine

    def read(self, name: str, shape: tuple[int, ...], *part: range) -> Tensor:
        self.unread.discard(name)
        part_shape = (*map(len, part), *shape[len(part) :])
        weight = torch.empty(part_shape, dtype=self._machine.dtype, device=self._machine.kind)
        return weight.normal_(mean=1 if "norm" in name else 0, std=0.02)


class StepTimer:
    """Measures how long the device needs for a decode step if it never waits for the host. Both processes hold it.

    Before each timed step the GPU is kept spinning until the host has launched all of the step.
    """

    def __init__(self) -> None:
        self._batch = SPAWNING.RawValue("i", 0)  # steps that decode this many sequences are timed
        self._times_s = SPAWNING.SimpleQueue()

    @contextlib.contextmanager
    def timing(self, batch: int) -> Iterator[list[float]]:
        """In the client: give a list, which on the way out is filled with the seconds of each step meanwhile."""
        times_s: list[float] = []
        self._batch.value = batch
        try:
            yield times_s
        finally:
            self._batch.value = 0
            while not self._times_s.empty():
                times_s.append(self._times_s.get())

    def attach(self, runner: Runner) -> None:
        """In the shard: wrap the two calls that launch a step."""
        forward = runner.forward
        sample = runner.sample
        is_gpu = runner.kernels.device.kind == "cuda"
        new_mark = _GpuMark if is_gpu else _HostMark
        starts = []

        def timed_forward(chunks: list[Chunk]) -> Tensor:
            if len(chunks) == self._batch.value and all(chunk.end - chunk.start == 1 for chunk in chunks):
                if is_gpu:
                    torch.cuda._sleep(HOLD_CYCLES)
                starts.append(new_mark())
            return forward(chunks)

        def timed_sample(chunks: list[Chunk], hidden: Tensor) -> Callable[[], list[ChunkResult]]:
            read = sample(chunks, hidden)
            if not starts:
                return read
            start = starts.pop()
            end = new_mark()

            def timed_read() -> list[ChunkResult]:
                self._times_s.put(end.seconds_since(start))
                return read()

            return timed_read

        runner.forward = timed_forward
        runner.sample = timed_sample


class _GpuMark:
    """The time at which the GPU has done all that was launched so far."""

    def __init__(self) -> None:
        self._event = torch.cuda.Event(enable_timing=True)
        self._event.record()

    def seconds_since(self, start: "_GpuMark") -> float:
        self._event.synchronize()
        return start._event.elapsed_time(self._event) / 1e3


class _HostMark:
    """The present time, since a CPU does its work as it is launched."""

    def __init__(self) -> None:
        self._time = time.perf_counter()

    def seconds_since(self, start: "_HostMark") -> float:
        return self._time - start._time


@contextlib.contextmanager
def running_shard(trial: Trial, timer: StepTimer) -> Iterator[ShardStub]:
    address = f"unix:{trial.folder}/shard"
    ready = SPAWNING.Event()
    process = SPAWNING.Process(target=_serve, args=[trial, address, timer, ready], daemon=True)
    process.start()
    try:
        while not ready.wait(0.1):
            if not process.is_alive():
                raise RuntimeError(f"the shard ended with status {process.exitcode} before it was ready")
        with grpc.insecure_channel(address, [*OPTIONS, ("grpc.enable_http_proxy", 0)]) as channel:
            yield ShardStub(channel)
    finally:
        process.kill()
        process.join()


def _serve(trial: Trial, address: str, timer: StepTimer, ready: Event) -> None:
    logging.basicConfig(format=f"{trial.name:8} %(levelname)s %(message)s")
    logging.getLogger("tokenloom_shard").setLevel(logging.INFO)
    settings = ShardSettings.model_validate(
        {
            "device": trial.machine.kind,
            "kernels": trial.kernels,
            "max_loras": 0,
            "max_batch_total_tokens": trial.cache_tokens,
        }
    )
    engine = load_engine(trial.name, RandomCheckpoint(trial, settings.bits), settings, Placement())
    timer.attach(engine.runner)
    gc.freeze()  # as a real shard does
    serve(engine, trial.folder, address, GrpcSettings(), ready.set)
