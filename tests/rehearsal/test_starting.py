"""What a start decides on a card: its type, its slots, its memory, and whether to stop."""

import importlib.util
import logging
from dataclasses import replace

import pytest
import torch
from triton.runtime.jit import JITFunction

from benchmarks.shapes import SHAPES
from tests.rehearsal.card import L4, T4, StandIn
from tests.rehearsal.models import SETUPS, Setup
from tests.rehearsal.play import start
from tests.rehearsal.rules import Fault
from tests.support.engines import leave_group
from tokenloom_proto.errors import StartupError
from tokenloom_shard.kernels import cases, check
from tokenloom_shard.model.decoder import Decoder
from tokenloom_shard.startup import sizing

SMALL = Setup(SHAPES["135M"], L4).shallow()
# With these heads and this context, its cache would take more than any card has.
TIGHT = replace(SMALL, shape=SMALL.shape | {"head_dim": 256, "max_position_embeddings": 2**17})


def started(setup, folder, media_bytes=0, **settings):
    with StandIn(setup.card) as card:
        return start(replace(setup, settings=settings), folder, media_bytes=media_bytes), card


def cache_tokens(engine):
    return engine.info.limits.num_pages * engine.info.limits.page_size


@pytest.mark.parametrize(("asked", "served"), [("auto", "float16"), ("bfloat16", "float16"), ("float32", "float32")])
def test_a_card_without_bfloat16_gets_float16_and_says_so(tmp_path, caplog, asked, served):
    engine, _ = started(replace(SMALL, card=T4), tmp_path, dtype=asked, max_loras=0)
    assert engine.info.dtype == served
    assert ("The T4 has no bfloat16, so the model runs in float16" in caplog.text) == (served == "float16")
    assert "Prompts will be slow on the T4" in caplog.text


@pytest.mark.parametrize("kernels", ["auto", "triton"])
def test_a_kernel_that_cannot_be_built_stops_the_start_before_any_weight_is_read(tmp_path, monkeypatch, kernels):
    def fail(*_, **__):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(Decoder, "_load", lambda *_: pytest.fail("the weights were read"))
    with StandIn(L4), pytest.MonkeyPatch.context() as patch:
        patch.setattr(JITFunction, "run", fail)
        with pytest.raises(StartupError, match=r"(?s)Failed to find C compiler.*Python\.h.*--kernels torch"):
            start(replace(SMALL, settings={"kernels": kernels}), tmp_path)


def test_a_kernel_that_is_wrong_stops_the_start(tmp_path, monkeypatch):
    def be_wrong(*_):
        raise check.Mismatch("is off by 3")

    monkeypatch.setattr(cases.Draw, "prepare", be_wrong)
    with pytest.raises(StartupError, match=r"Draw\(vocabulary=49152\) is off by 3. --kernels torch"):
        started(SMALL, tmp_path)


def test_missing_triton_stops_the_start_unless_torch_was_asked_for(tmp_path, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: name != "triton" and find_spec(name, *rest))
    with pytest.raises(StartupError, match=r"need Triton, which is not installed. --kernels torch"):
        started(SMALL, tmp_path)
    monkeypatch.setattr(sizing, "warm_up", lambda *_: None)  # torch's attention reads values, of which there are none
    monkeypatch.setattr("tokenloom_shard.startup.loading.warm_up", lambda *_: None)
    assert started(SMALL, tmp_path, kernels="torch")[0].info.kernels == "torch"


@pytest.mark.parametrize(("gigabytes", "slots"), [(40, 8), (24, 1), (20.5, 0)])
def test_an_8b_model_takes_as_many_slots_as_fit(tmp_path, caplog, gigabytes, slots):
    caplog.set_level(logging.INFO)
    engine, _ = started(replace(SETUPS["8B"], card=replace(L4, gigabytes=gigabytes)), tmp_path)
    assert engine.info.limits.max_batch_adapters == slots
    assert f"Slots for adapters: {slots}," in caplog.text
    assert cache_tokens(engine) >= sizing.USEFUL_TOKENS


def test_slots_give_way_to_a_cache_that_was_asked_for_unless_they_were_too(tmp_path):
    setup = replace(TIGHT, card=replace(L4, gigabytes=4))
    most = cache_tokens(started(setup, tmp_path, max_loras=0)[0])
    engine, _ = started(setup, tmp_path, max_batch_total_tokens=most)
    assert (cache_tokens(engine), engine.info.limits.max_batch_adapters) == (most, 0)
    with pytest.raises(StartupError, match=r"a lower --max-batch-total-tokens; a lower --max-loras"):
        started(setup, tmp_path, max_batch_total_tokens=most, max_loras=1)


def test_the_largest_step_is_counted_beside_a_draft_model(tmp_path, monkeypatch):
    monkeypatch.setattr("tokenloom_shard.hardware.device.CUDA_SLACK_BYTES", 2**20)
    setup = replace(SETUPS["8B"].shallow(), draft=SMALL.shape | {"vocab_size": SHAPES["8B"]["vocab_size"]})
    _, card = started(setup, tmp_path, max_loras=0, cuda_memory_fraction=0.5)
    assert 0.49 < card.memory.peak / card.memory.total <= 0.5


def test_the_media_encoder_keeps_its_memory_but_never_all(tmp_path):
    def cache_bytes(media_bytes):
        engine, _ = started(TIGHT, tmp_path, media_bytes, max_loras=0)
        return sum(cache.nbytes for cache in engine.runner.cache.tensors)

    whole = cache_bytes(0)
    assert cache_bytes(10**9) == pytest.approx(whole - 10**9, rel=0.001)
    assert cache_bytes(10**12) == pytest.approx(whole / 2, rel=0.001)
    asked = cache_tokens(started(TIGHT, tmp_path, max_loras=0)[0])
    assert cache_tokens(started(TIGHT, tmp_path, 10**9, max_batch_total_tokens=asked)[0]) == asked


def test_a_group_cannot_close_while_its_graphs_live(tmp_path):
    with StandIn(L4):
        engine = start(replace(SMALL, ranks=3), tmp_path)
        with pytest.raises(Fault, match="NCCL waits for its graphs"):
            torch.distributed.destroy_process_group()
        leave_group(engine)
