"""Takes a shard's figures through its gRPC API."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benchmarks.shard_process import StepTimer
from benchmarks.shard_trial import Trial
from tokenloom_proto.pages import PAGE_SIZE
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_proto.v1.shard_pb2_grpc import ShardStub
from tokenloom_shard.scheduler.pages import pages_for

GREEDY = pb.Sampling()
SAMPLED = pb.Sampling(temperature=0.6, top_k=20, top_p=0.95)  # Qwen3's defaults
SETTLING_STEPS = 4  # the first steps with all the sequences are not timed
TIMEOUT_S = 120


@dataclass(frozen=True)
class Step:
    """One message of the stream."""

    elapsed_s: float  # since the sequences were sent
    outputs: list[pb.Output]


@dataclass(frozen=True)
class Decoding:
    step_s: float
    context: float  # of the mean sequence in the mean step


class Figures:
    def __init__(self, trial: Trial, stub: ShardStub, timer: StepTimer) -> None:
        self.info = stub.Info(pb.InfoRequest())
        self._trial = trial
        self._sizes = trial.sizes
        self._limits = self.info.limits
        self._stub = stub
        self._timer = timer

    def all(self) -> dict[str, Callable[[], None]]:
        """Give a function that reports each figure, the most important first."""
        lone = (1, self._sizes.lone_context)
        batch = (self._sizes.batch, self._sizes.batch_context)
        return {
            "decode alone": partial(self.decode, "decode", *lone, GREEDY),
            "decode in a batch": partial(self.decode, "decode", *batch, GREEDY),
            "prefill": self.prefill,
            "idle alone": partial(self.idle, *lone),
            "idle in a batch": partial(self.idle, *batch),
            "sampled decode alone": partial(self.decode, "sampled decode", *lone, SAMPLED),
            "sampled decode in a batch": partial(self.decode, "sampled decode", *batch, SAMPLED),
            "short turns": self.short_turns,
        }

    def decode(self, figure: str, wanted: int, length: int, sampling: pb.Sampling) -> None:
        count = self._fit_batch(wanted, length)
        decoding = self._decode(count, length, sampling)
        text = self._trial.describe_decode(count, decoding.step_s, decoding.context)
        if count < wanted:
            text += f" (the cache does not hold {wanted})"
        self._trial.report(f"{figure}, {count} x {length} tokens", text)

    def prefill(self) -> None:
        length = min(self._sizes.prompt, self._limits.max_total_tokens - 1)
        steps = [self._run([self._trial.random_prompt(length)], 1)[-1] for _ in range(self._sizes.repeats)]
        prefill_s = statistics.median(step.elapsed_s for step in steps)
        self._trial.report(f"prefill, {length} tokens", self._trial.describe_prefill(length, prefill_s))

    def idle(self, wanted: int, length: int) -> None:
        """Set the time between steps against what the device needs for one. Noise can take the result below zero."""
        count = self._fit_batch(wanted, length)
        step_s = self._decode(count, length, GREEDY).step_s
        with self._timer.timing(count) as times_s:
            self._decode(count, length, GREEDY)
        busy_s = statistics.median(times_s)
        self._trial.report(
            f"idle between steps, {count} x {length} tokens",
            f"{busy_s * 1e3:7.2f} ms busy of {step_s * 1e3:.2f}, {1 - busy_s / step_s:.1%} idle",
        )

    def short_turns(self) -> None:
        """Time the first token of a few new ones that follow a long context from the prefix cache."""
        room = self._limits.max_total_tokens - max(self._sizes.turns) - PAGE_SIZE
        context = self._trial.random_prompt(min(self._sizes.long_context, room) // PAGE_SIZE * PAGE_SIZE)
        self._run([context + self._trial.random_prompt(1)], 1)
        for turn in self._sizes.turns:
            prompts = [context + self._trial.random_prompt(turn) for _ in range(self._sizes.repeats)]
            steps = [self._run([prompt], 1)[-1] for prompt in prompts]
            cached = min(step.outputs[0].cached_tokens for step in steps)
            turn_s = statistics.median(step.elapsed_s for step in steps)
            self._trial.report(f"turn of {turn} after {cached} cached tokens", f"{turn_s * 1e3:7.2f} ms to a token")

    def _new_tokens(self, count: int, length: int) -> int:
        """The first sequence must still be running when the last prompt has been read and the steps timed."""
        prefill_steps = math.ceil(count * length / self._limits.max_batch_prefill_tokens)
        return prefill_steps + SETTLING_STEPS + self._sizes.timed_steps

    def _fit_batch(self, wanted: int, length: int) -> int:
        """Give the most sequences that can run to their end together."""
        for count in range(min(wanted, self._limits.max_batch_size), 0, -1):
            if count * pages_for(length + self._new_tokens(count, length)) <= self._limits.num_pages:
                return count
        raise RuntimeError(f"a cache of {self._limits.num_pages * PAGE_SIZE} tokens holds no such sequence")

    def _decode(self, count: int, length: int, sampling: pb.Sampling) -> Decoding:
        """Time the steps in which every sequence drew a token."""
        prompts = [self._trial.random_prompt(length) for _ in range(count)]
        tokens = count * length
        times_s = []
        contexts = []
        for step in self._run(prompts, self._new_tokens(count, length), sampling):
            drawn = sum(len(output.tokens) for output in step.outputs)
            if drawn == count:
                times_s.append(step.elapsed_s)
                contexts.append(tokens / count)
            tokens += drawn
        times_s = times_s[SETTLING_STEPS:-1]  # the last may come early, if no step was launched after it
        if len(times_s) < 2:
            raise RuntimeError(f"the {count} sequences did not run together")
        step_s = (times_s[-1] - times_s[0]) / (len(times_s) - 1)
        return Decoding(step_s, statistics.mean(contexts[SETTLING_STEPS + 1 : -1]))

    def _run(self, prompts: list[list[int]], new_tokens: int, sampling: pb.Sampling = GREEDY) -> list[Step]:
        stream = self._stub.Decode(pb.DecodeRequest(), timeout=TIMEOUT_S)
        try:
            request = pb.PrefillRequest(handle=next(stream).handle)
            stopping = pb.Stopping(max_new_tokens=new_tokens, ignore_eos=True)
            for id_, prompt in enumerate(prompts):
                sequence = request.sequences.add(id=id_, prompt_ids=prompt, stopping=stopping, sampling=sampling)
                sequence.sampling.seed = id_
            sent_at = time.perf_counter()
            self._stub.Prefill(request)
            steps = []
            unfinished = len(prompts)
            while unfinished:
                outputs = next(stream).outputs
                steps.append(Step(time.perf_counter() - sent_at, list(outputs)))
                for output in outputs:
                    if output.finish.message:
                        raise RuntimeError(output.finish.message)
                    if output.HasField("finish"):
                        unfinished -= 1
            return steps
        finally:
            stream.cancel()
