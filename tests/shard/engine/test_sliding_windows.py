"""Layers with a sliding window give back the pages behind it, and no bit of an answer changes for that."""

import gc
import math
import weakref

import pytest

from tests.support.checks import SEEDED, check_against_transformers
from tests.support.engines import (
    FLOAT_KERNELS,
    answer,
    engine_for,
    generate,
    random_ids,
    ranks_for,
    replanned,
    sequence,
)
from tests.support.models import save_five_windows_in_six
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.hardware.device import Device
from tokenloom_shard.model import network
from tokenloom_shard.scheduler.cache_layout import lay_out_cache
from tokenloom_shard.scheduler.cache_specs import CacheSpec, FullContext
from tokenloom_shard.settings import ShardSettings
from tokenloom_shard.startup import sizing

SMALL_STEPS = {"max_batch_prefill_tokens": 45, "max_batch_size": 8}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_five_windows_in_six(tmp_path_factory.mktemp("gemma3"))


def keeping_every_page(folder, **settings):
    """Load the model with one page table for all its layers."""

    def lay_out_as_one(specs, itemsize, *_):
        return lay_out_cache([CacheSpec(FullContext(), spec.page_shape) for spec in specs], itemsize)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(network, "lay_out_cache", lay_out_as_one)
        return engine_for(folder, **settings)


def requests():
    shared = random_ids(300)
    return [
        sequence([*shared, *random_ids(150, 1)], 50),
        sequence([*shared, *random_ids(33, 2)], 90, **SEEDED),
        sequence(random_ids(9), 150, allowed_token_ids=range(5, 9)),
        sequence(random_ids(280, 3), 5, prompt_from=100),
    ]


def answers(engine):
    return list(map(answer, generate(engine, requests())))


def test_the_context_may_be_longer_than_the_cache_since_windows_give_pages_back(folder):
    engine = engine_for(folder, **SMALL_STEPS)
    limits = pb.Limits()
    limits.CopyFrom(engine.info.limits)
    layout = engine.runner.cache.layout
    sizing.size_cache(limits, layout, fitting_pages=24, settings=ShardSettings(), device=Device())
    assert limits.num_pages == 12 and 3 * 12 * 32 < limits.max_total_tokens < 2048

    longest = [sequence(random_ids(limits.max_total_tokens - 40, seed), 40) for seed in (1, 2)]
    tight = replanned(engine, num_pages=limits.num_pages, max_total_tokens=limits.max_total_tokens)
    assert list(map(answer, generate(tight, longest))) == list(map(answer, generate(replanned(engine), longest)))


def spoil_unheld_frames(engine):
    """Make each of the engine's steps begin by filling every frame that is free with NaN."""
    step = engine.step

    def spoil_and_step():
        for tensor in engine.runner.cache.tensors:
            tensor[engine.planner.cache.pool.free.tolist()] = math.nan
        return step()

    engine.step = spoil_and_step
    return engine


def test_it_matches_transformers(folder):
    engine = engine_for(folder, **SMALL_STEPS)
    assert sorted(group.frames_per_page for group in engine.runner.cache.layout.groups) == [2, 11]
    check_against_transformers(engine, folder)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kernels", FLOAT_KERNELS)
def test_the_bits_are_those_of_a_cache_that_keeps_every_page(folder, kernels, dtype, monkeypatch):
    expected = answers(keeping_every_page(folder, kernels=kernels, dtype=dtype))
    engine = engine_for(folder, kernels=kernels, dtype=dtype, **SMALL_STEPS)
    assert answers(engine) == expected
    assert answers(engine) == expected
    assert engine.load().prefix_hit_tokens == 288 + (448 + 320 + 96)

    assert answers(spoil_unheld_frames(replanned(engine, prefix_caching=False, num_pages=40))) == expected
    monkeypatch.setattr(engine.runner.kernels, "overlaps", True)
    tight = replanned(engine, num_pages=12)  # the longest alone would take 16 pages in every layer
    assert answers(tight) == expected
    assert tight.load().preemptions > 0
    assert tight.load().used_pages == 0


@pytest.mark.parametrize("drafts", ["ngrams", "model"])
def test_drafts_change_nothing(folder, drafts):
    flags = {"draft_model": str(folder)} if drafts == "model" else {"speculate": 8}
    engine = engine_for(folder, **flags, **SMALL_STEPS, max_batch_total_tokens=512)
    assert answers(engine) == answers(keeping_every_page(folder))
    load = engine.load()
    assert load.accepted_tokens > 30
    assert drafts == "ngrams" or load.accepted_tokens == load.drafted_tokens  # so its own windows are whole too


def test_on_two_shards(folder):
    with ranks_for(folder, 2, **SMALL_STEPS) as engine:
        check_against_transformers(engine, folder)
        assert answers(replanned(engine, num_pages=12)) == answers(engine)


def test_the_same_memory_holds_more_long_sequences(folder):
    def count_held_at_once(engine):
        paused = [sequence(random_ids(990, seed), 9) for seed in range(12)]
        for id_, request in enumerate(paused):
            request.id = id_
            request.allowance = 1
        most = 0
        for request in paused:
            engine.add("test", [request])
            while not engine.step():
                pass
            most = max(most, engine.load().running_sequences)
        return most

    settings = {"max_batch_total_tokens": 2048, **SMALL_STEPS}
    before = keeping_every_page(folder, **settings)
    after = engine_for(folder, **settings)
    assert before.info.limits == after.info.limits
    assert len({sum(tensor.nbytes for tensor in each.runner.cache.tensors) for each in (before, after)}) == 1
    assert count_held_at_once(before) == 2
    assert count_held_at_once(after) >= 8


def test_nothing_keeps_a_finished_sequence(folder):
    engine = engine_for(folder, draft_model=str(folder))
    engine.add("first", [sequence(random_ids(50), 30)])
    transcript = engine.planner.sequences[0].transcript
    references = [weakref.ref(transcript), weakref.ref(engine.runner.sampler.state_of(transcript))]
    del transcript
    gc.disable()  # a cycle would hold a long prompt's memory until a full collection
    try:
        (output,) = generate(engine, [sequence([5], 60)])
        assert output.finish.reason == pb.FINISH_REASON_LENGTH
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
