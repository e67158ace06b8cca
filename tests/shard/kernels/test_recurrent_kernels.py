"""The recurrent kernels: against transformers, and however a sequence is cut.

`test_families.py` compares the selective scan with transformers.
"""

import random

import pytest
import torch
from torch.nn import functional

from tokenloom_shard.hardware.device import Device
from tokenloom_shard.kernels.cases import Inputs
from tokenloom_shard.kernels.cases.recurrent import Convolve, Delta, NormAndGate
from tokenloom_shard.kernels.cases.scan import Scan
from tokenloom_shard.kernels.cases.state import REPLAY_ROOM, Step, run_in_steps
from tokenloom_shard.kernels.check import check_kernels
from tokenloom_shard.kernels.operands.recurrent import Convolution, DeltaRule, History
from tokenloom_shard.kernels.reference import Kernels
from tokenloom_shard.scheduler.cache_specs import StateSpec

EXACT = Kernels(torch.float32, Device())
# The widths are not whole vectors, and the channels and the keys of each larger one cross a slice of the history.
WITH_STATE = [
    *(Convolve(5, 1, False, False), Convolve(139, 3, True, True)),
    *(Delta(1, 2, 7, 5), Delta(2, 4, 70, 37)),
    *(Scan(1, 5, 1, 3), Scan(4, 37, 2, 70)),
]


def random_steps(seed, length):
    """Cut a sequence in any way that the engine may: it undoes tokens, lets the state lag, and changes pages."""
    rng = random.Random(seed)
    steps = [Step(0, 0, 0)]
    while steps[-1].end < length:
        last = steps[-1]
        start = rng.randint(last.state_end, last.end)
        end = min(start + rng.choice([1, 1, 2, 3, 6, 37]), length)
        state_end = rng.choice([end, rng.randint(max(last.state_end, end - REPLAY_ROOM), end)])
        steps.append(Step(start, end, state_end, moves=rng.random() < 0.4))
    return steps[1:]


def kept_results(steps, results):
    """Give each position's result from the last step that computed it."""
    kept = results[0][:0]
    for step, result in zip(steps, results, strict=True):
        kept = torch.cat([kept[: step.start], result])
    return kept


def in_one_step(kernels, spec, compute, length):
    return run_in_steps(kernels, spec, compute, [Step(0, length, length)])[0]


def test_the_torch_delta_rule_is_that_of_transformers():
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    torch.manual_seed(0)
    rule = DeltaRule(2, 6, 9, 35, torch.rand(6), torch.randn(6))
    queries, keys = torch.randn(2, 1, 70, 2, 9)
    values = torch.randn(1, 70, 6, 35)
    strengths, times = 3 * torch.randn(2, 1, 70, 6)
    log_decays = -rule.decay_rates * functional.softplus(times + rule.time_biases)
    expected, _ = torch_chunk_gated_delta_rule(
        queries, keys, values, log_decays, strengths.sigmoid(), use_qk_l2norm_in_kernel=True
    )
    qkv = torch.cat([part[0].flatten(1) for part in (queries, keys, values)], 1)
    gates = torch.cat([strengths[0], times[0]], 1)

    def compute(kernels, rows, cache, batch):
        return kernels.delta_rule(qkv[rows], gates[rows], rule, cache, batch)

    ours = in_one_step(EXACT, StateSpec(rule.blocks, rule.input_blocks), compute, 70)
    torch.testing.assert_close(ours, expected[0].flatten(1))


def test_the_torch_convolution_is_a_causal_conv1d():
    torch.manual_seed(0)
    history = History(7, lookback=3)
    convolution = Convolution(history, torch.randn(4, 7), torch.randn(7), has_silu=True)
    x = torch.randn(20, 7)
    expected = functional.conv1d(x.T, convolution.weights.T[:, None], convolution.bias, padding=3, groups=7)

    def compute(kernels, rows, cache, batch):
        return kernels.convolve(x[rows], convolution, cache, batch)

    ours = in_one_step(EXACT, StateSpec(history.blocks, history.input_blocks), compute, 20)
    torch.testing.assert_close(ours, functional.silu(expected.T[:20]))


@pytest.mark.parametrize("case", WITH_STATE, ids=str)
def test_torch_gives_the_same_results_however_a_sequence_is_cut(case):
    spec, compute = case.set_up(Inputs(EXACT, 1), 50)
    whole = in_one_step(EXACT, spec, compute, 50)
    for seed in range(5):
        steps = random_steps(seed, 50)
        torch.testing.assert_close(kept_results(steps, run_in_steps(EXACT, spec, compute, steps, seed % 2)), whole)


@pytest.mark.parametrize("case", WITH_STATE, ids=str)
def test_fast_kernels_match_torch_with_the_same_bits_however_a_sequence_is_cut(make, case):
    kernels = make()
    length, num_seeds = (9, 1) if kernels.name == "triton" else (90, 20)  # the interpreter takes long over each token
    spec, compute = case.set_up(Inputs(kernels, 1), length)
    whole = in_one_step(kernels, spec, compute, length)
    torch.testing.assert_close(whole, in_one_step(EXACT, spec, compute, length), atol=1e-4, rtol=1e-4)
    for seed in range(num_seeds):
        steps = random_steps(seed, length)
        assert torch.equal(kept_results(steps, run_in_steps(kernels, spec, compute, steps, seed % 3)), whole)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_start_up_cases_pass(make, dtype):
    cases = [Convolve(6, 2, True, True), Delta(1, 1, 16, 32), Scan(1, 32, 1, 16)]
    cases += [NormAndGate(9, 21, "silu"), NormAndGate(2, 32, "sigmoid")]
    assert check_kernels(make(dtype), cases, most_rows=64)


@pytest.mark.parametrize("gate", [-200.0, 200.0])
def test_extreme_gates_and_zero_keys_give_what_torch_does(make, gate):
    torch.manual_seed(0)
    rule = DeltaRule(1, 1, 8, 8, torch.tensor([16.0]), torch.zeros(1))
    qkv = torch.randn(4, 24)
    qkv[2] = 0
    gates = torch.tensor([[0, 0], [gate, 0], [0, gate], [gate, gate]])

    def compute(kernels, rows, cache, batch):
        return kernels.delta_rule(qkv[rows], gates[rows], rule, cache, batch)

    spec = StateSpec(rule.blocks, rule.input_blocks)
    torch.testing.assert_close(in_one_step(make(), spec, compute, 4), in_one_step(EXACT, spec, compute, 4))
