"""The GPU benchmark, on a CPU and on tiny shapes. These tests check that figures come, and not what they are."""

import re
import subprocess
import sys

import pytest
import torch

from benchmarks.shapes import SHAPES, save_config
from benchmarks.shard import TINY_SHAPES, Benchmark
from benchmarks.shard_matmul import compare_matmuls
from benchmarks.shard_trial import Machine, Sizes, Trial
from tokenloom_shard.checkpoint.config import read_config

H100 = Machine("cuda", "H100", torch.bfloat16, 80 * 10**9, 3e12, 800e12)


def run(*flags):
    """Give the exit status, and the text of each figure by its shape and name."""
    command = [sys.executable, "-m", "benchmarks.shard", "--device", "cpu", *flags]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    rows = re.findall(r"^(\S+) +([^:\n]+): +(.*)$", result.stdout, re.MULTILINE)
    return result.returncode, {(shape, figure): text for shape, figure, text in rows}


def trial_for(folder, name, machine=H100, kernels="auto", **sizes):
    save_config(folder, (SHAPES | TINY_SHAPES)[name])
    return Trial(name, folder, read_config(folder), Sizes(**sizes), machine, kernels, None)


def times(text):
    return [float(number) for number in re.findall(r"([\d.]+) (?:ms|us|tokens/s)", text)]


@pytest.mark.slow
@pytest.mark.parametrize("shape", TINY_SHAPES)
def test_the_gpu_benchmark_runs_on_a_cpu(shape):
    status, figures = run("--shapes", shape)
    assert status == 0
    assert "batch-invariant: " in figures.pop((shape, "shard"))
    assert "transformers" in figures.pop((shape, "baseline"))
    assert [figure for _, figure in figures] == [
        "decode, 1 x 64 tokens",
        "decode, 8 x 100 tokens",
        "prefill, 300 tokens",
        "idle between steps, 1 x 64 tokens",
        "idle between steps, 8 x 100 tokens",
        "sampled decode, 1 x 64 tokens",
        "sampled decode, 8 x 100 tokens",
        "turn of 8 after 512 cached tokens",
        "turn of 64 after 512 cached tokens",
        "matmul against torch, 1 rows",
        "matmul against torch, 64 rows",
        "baseline decode, 1 x 64 tokens",
        "baseline decode, 8 x 100 tokens",
        "baseline prefill, 300 tokens",
    ]
    assert all(max(times(text)) > 0 for text in figures.values())


@pytest.mark.slow
def test_the_work_is_cut_down_to_a_small_cache():
    status, figures = run("--shapes", "tiny", "--parts", "shard,baseline", "--cache-tokens", "416")
    assert status == 0
    assert figures["tiny", "decode, 3 x 100 tokens"].endswith("(the cache does not hold 8)")
    assert ("tiny", "turn of 8 after 320 cached tokens") in figures
    assert ("tiny", "baseline decode, 1 x 100 tokens") in figures


@pytest.mark.slow
def test_a_figure_that_fails_loses_no_other():
    status, figures = run("--shapes", "tiny", "--parts", "shard", "--cache-tokens", "96")
    assert status == 1
    assert figures["tiny", "decode in a batch"] == "FAILED: a cache of 96 tokens holds no such sequence"
    assert times(figures["tiny", "prefill, 95 tokens"])


@pytest.mark.slow
def test_a_shard_that_fails_to_start_loses_no_other_shape():
    status, figures = run("--shapes", "tiny,tiny-mixture", "--parts", "shard", "--kernels", "none-such")
    assert status == 1
    assert figures == {
        (shape, "shard"): "FAILED: the shard ended with status 1 before it was ready" for shape in TINY_SHAPES
    }


def test_a_shape_that_does_not_fit_the_card_is_skipped(tmp_path, capsys):
    small_card = Machine("cuda", "L4", torch.bfloat16, 23 * 10**9, 0.3e12, 120e12)
    benchmark = Benchmark()
    benchmark.run(trial_for(tmp_path, "30B-A3B", small_card), ["shard", "baseline"])
    assert capsys.readouterr().out.count("skipped, since the model needs 63.06 GB") == 2
    assert not benchmark.has_failed


def test_the_matmul_part_runs_the_triton_kernels(tmp_path, capsys):
    pytest.importorskip("triton")
    cpu = Machine("cpu", "The CPU", torch.float16, 10**10, 1e10, 1e11)
    compare_matmuls(trial_for(tmp_path, "tiny", cpu, "triton", matmul_rows=(1,)))
    assert re.search(r"in time \(qkv \S+, out \S+, gate and up \S+, down \S+\)", capsys.readouterr().out)


def test_shares_of_the_ceilings_follow_from_the_shapes(tmp_path):
    # Llama 8B multiplies by 7.505 G weights, of which 6.979 G are in its layers. A token's cache takes 128 KiB.
    dense = trial_for(tmp_path, "8B")
    assert dense.describe_decode(1, 0.010, 0).endswith("1501 GB/s, 50.0% of the bandwidth")
    assert dense.describe_decode(64, 0.010, 1000).endswith("2340 GB/s, 78.0% of the bandwidth")
    # The matmuls take 55.6 TFLOP, once the last layer's 193 M later weights are left out. Attention takes 4.4.
    assert dense.describe_prefill(4096, 0.1).endswith("599.9 TFLOP/s, 75.0% of the matrix rate")
    # Qwen3-30B-A3B multiplies a token by 3.04 G weights.
    assert trial_for(tmp_path, "30B-A3B").describe_decode(1, 0.010, 0).endswith("608 GB/s, 20.3% of the bandwidth")
