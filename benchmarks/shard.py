"""Times a shard on random weights of real shapes, against what the device itself measures.

The parts are `shard` (decode, prefill and idle time, through the gRPC API), `matmul` (ours against cuBLAS) and
`baseline` (transformers' continuous batching). A figure that fails does not stop the others, but sets the exit status.

usage: python -m benchmarks.shard [--shapes 8B,30B-A3B] [--parts shard,matmul,baseline] [--device cuda]
"""

import argparse
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from benchmarks.shapes import SHAPES, save_config
from benchmarks.shard_baseline import measure_baseline
from benchmarks.shard_figures import Figures
from benchmarks.shard_matmul import compare_matmuls
from benchmarks.shard_process import SPAWNING, StepTimer, running_shard
from benchmarks.shard_trial import Sizes, Trial, measure_machine
from tokenloom_shard.checkpoint.config import read_config
from tokenloom_shard.hardware.memory import gigabytes

T = TypeVar("T")

PARTS = ("shard", "matmul", "baseline")
LEAST_SPARE_BYTES = 2 * 10**9  # beside the weights, for a step and a small cache

# These try the benchmark itself, on a CPU.
_TINY = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "vocab_size": 1024,
    "max_position_embeddings": 1024,
}
_TINY_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
TINY_SHAPES = {"tiny": SHAPES["8B"] | _TINY, "tiny-mixture": SHAPES["30B-A3B"] | _TINY | _TINY_EXPERTS}
TINY_SIZES = Sizes(timed_steps=16, batch=8, batch_context=100, prompt=300, long_context=512, matmul_rows=(1, 64))


def in_own_process(work: Callable[..., T], *arguments: Any) -> T:
    """A process gives all its memory back when it ends, and a fault on the device ends no other."""
    with ProcessPoolExecutor(1, SPAWNING) as pool:
        return pool.submit(work, *arguments).result()


class Benchmark:
    def __init__(self) -> None:
        self.has_failed = False

    def run(self, trial: Trial, parts: list[str]) -> None:
        needed_bytes = trial.weight_bytes + LEAST_SPARE_BYTES
        work = {
            "shard": partial(self._measure_shard, trial),
            "matmul": partial(in_own_process, compare_matmuls, trial),
            "baseline": partial(in_own_process, measure_baseline, trial),
        }
        for part in parts:
            if part == "matmul" or needed_bytes <= trial.machine.free_bytes:
                self._attempt(trial, part, work[part])
            else:
                trial.report(part, f"skipped, since the model needs {gigabytes(needed_bytes)}")

    def _measure_shard(self, trial: Trial) -> None:
        timer = StepTimer()
        started_at = time.monotonic()
        with running_shard(trial, timer) as stub:
            figures = Figures(trial, stub, timer)
            trial.report(
                "shard",
                f"ready in {time.monotonic() - started_at:.0f} s, {figures.info.kernels} kernels, "
                f"batch-invariant: {figures.info.batch_invariant}",
            )
            for name, report in figures.all().items():
                self._attempt(trial, name, report)

    def _attempt(self, trial: Trial, name: str, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            traceback.print_exc()
            first_line = str(error).partition("\n")[0]
            trial.report(name, f"FAILED: {first_line}")
            self.has_failed = True


def main() -> None:
    shapes = SHAPES | TINY_SHAPES
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", default="8B,30B-A3B", help=f"any of {', '.join(shapes)}")
    parser.add_argument("--parts", default=",".join(PARTS), help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--kernels", default="auto", help="as for `tokenloom serve`")
    parser.add_argument("--cache-tokens", type=int, help="the size of the cache; default: what fits")
    flags = parser.parse_args()
    names = flags.shapes.split(",")
    parts = flags.parts.split(",")
    unknown = (set(names) - set(shapes)) | (set(parts) - set(PARTS))
    if unknown:
        parser.error(f"there is no shape or part {min(unknown)}")

    machine = in_own_process(measure_machine, flags.device)
    print(
        f"{machine.name} has {gigabytes(machine.free_bytes)} free, and measures {machine.bytes_per_s / 1e9:.0f} GB/s "
        f"and {machine.flops / 1e12:.1f} TFLOP/s in {str(machine.dtype).removeprefix('torch.')}",
        flush=True,
    )
    benchmark = Benchmark()
    for name in names:
        with tempfile.TemporaryDirectory() as temporary:
            folder = save_config(Path(temporary), shapes[name])
            sizes = TINY_SIZES if name in TINY_SHAPES else Sizes()
            trial = Trial(name, folder, read_config(folder), sizes, machine, flags.kernels, flags.cache_tokens)
            benchmark.run(trial, parts)
    sys.exit(1 if benchmark.has_failed else 0)


if __name__ == "__main__":
    main()
