"""Real shapes load and step on the stand-in card, and the faults that it is there to catch are caught."""

from dataclasses import replace

import pytest
import torch

from tests.rehearsal.models import SETUPS
from tests.rehearsal.play import describe, most_launches, rehearse
from tests.rehearsal.rules import Fault
from tokenloom_proto.errors import StartupError
from tokenloom_shard.hardware.device import Gpu
from tokenloom_shard.kernels import cases
from tokenloom_shard.kernels.gpu import TritonKernels
from tokenloom_shard.runner.runner import Runner
from tokenloom_shard.sampling import draws
from tokenloom_shard.settings import ShardSettings

SMALL = replace(SETUPS["8B"].shallow(), settings={"max_loras": 0})


@pytest.mark.parametrize("name", SETUPS)
def test_a_real_shape_serves_within_the_rules(name, tmp_path):
    setup = SETUPS[name]
    engine, card = rehearse(setup, tmp_path)
    launches = tuple(map(len, most_launches(card)))
    print(describe(name, engine, card))
    assert engine.info.kernels == "triton"
    assert card.memory.peak <= card.memory.total * ShardSettings().cuda_memory_fraction
    assert launches == setup.budget  # if a layer has become leaner, its budget should say so
    assert (engine.planner.load().accepted_tokens > 0) == bool(engine.speculator)
    assert (engine.load().adapter_swaps > 0) == (setup.settings.get("max_loras") != 0 and not engine.info.pooled_size)


def plant_in_sampling(monkeypatch, fault):
    apply_penalties = draws.apply_penalties

    def faulty(device, logits, step_draws):
        if any(draw.state.is_typical for draw in step_draws):  # which no made-up step has
            fault(logits)
        apply_penalties(device, logits, step_draws)

    monkeypatch.setattr(draws, "apply_penalties", faulty)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        pytest.param(lambda logits: logits.add_(torch.zeros(logits.shape[1])), "mixes devices", id="a host tensor"),
        pytest.param(lambda logits: logits[[0, 1]], "mixes devices", id="an index on the host"),
        pytest.param(lambda logits: logits.new_tensor([1, 2]), "mixes devices", id="an unnamed upload"),
        pytest.param(lambda logits: logits.new_tensor(3.0), "mixes devices", id="an unnamed upload of one number"),
        pytest.param(lambda _: torch.cuda.synchronize(), "waits for the card", id="a wait"),
        pytest.param(lambda logits: Gpu.download(None, [logits])(), "waits for the card", id="an early read-back"),
        pytest.param(lambda logits: logits.max().item(), "reads a device value", id="item"),
        pytest.param(lambda logits: logits[0].tolist(), "reads a device value", id="tolist"),
        pytest.param(lambda logits: logits[logits > 0], "reads a device value", id="a mask"),
    ],
)
def test_a_planted_fault_in_a_step_is_caught(tmp_path, monkeypatch, fault, message):
    plant_in_sampling(monkeypatch, fault)
    with pytest.raises(Fault, match=message):
        rehearse(SMALL, tmp_path)


def test_an_upload_that_is_not_pinned_is_caught(tmp_path, monkeypatch):
    monkeypatch.setattr(Gpu, "upload", lambda gpu, tensor: tensor.to(gpu.torch, non_blocking=True))
    with pytest.raises(Fault, match="A named upload waits for the card"):
        rehearse(SMALL, tmp_path)


def test_a_warm_up_size_that_is_left_out_is_caught(tmp_path, monkeypatch):
    sizes = cases.warm_up_sizes
    for module in (cases, cases.base):
        monkeypatch.setattr(module, "warm_up_sizes", lambda *given: [size for size in sizes(*given) if size != 2049])
    with pytest.raises(Fault, match="first appears after start-up: multiply_experts"):
        rehearse(SETUPS["30B mixture"].shallow(), tmp_path)


def test_a_kernel_that_the_check_leaves_out_is_caught(tmp_path, monkeypatch):
    monkeypatch.setattr(cases.Attend, "prepare", lambda *_: lambda kernels: iter([None]))
    with pytest.raises(Fault, match="check never ran this kernel variant: rotate_and_store"):
        rehearse(SMALL, tmp_path)


def test_a_further_launch_in_each_layer_is_caught(tmp_path, monkeypatch):
    norm = TritonKernels.norm
    monkeypatch.setattr(TritonKernels, "norm", lambda *given: norm(*given) * 1)
    with pytest.raises(Fault, match="takes 11 launches, and its budget is 9"):
        rehearse(SMALL, tmp_path)


def test_memory_that_sizing_did_not_count_is_caught(tmp_path, monkeypatch):
    plant_in_sampling(monkeypatch, lambda logits: logits.new_empty(10**9))
    with pytest.raises(torch.OutOfMemoryError):
        rehearse(SMALL, tmp_path)


def test_a_model_that_is_too_large_for_the_card_is_refused(tmp_path):
    with pytest.raises(StartupError, match="Not enough memory: the model needs 61"):
        rehearse(replace(SETUPS["30B mixture"], card=SMALL.card), tmp_path)


def test_a_rank_that_skips_an_exchange_is_caught(tmp_path, monkeypatch):
    follow = Runner.follow

    def without_logits(runner):
        runner.network.logits = lambda hidden: None
        return follow(runner)

    monkeypatch.setattr(Runner, "follow", without_logits)
    with pytest.raises(Fault, match=r"would hang: rank 0 calls \('gather'"):
        rehearse(replace(SMALL, ranks=2, budget=(13, 0)), tmp_path)
