"""How much the KV cache holds when layers have windows, and which prefixes it can serve."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.shard.scheduler.support import add_all, limits_for, make_sequence, planner_for, step
from tokenloom_proto.pages import PAGE_SIZE
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.scheduler.cache_specs import SlidingWindow
from tokenloom_shard.scheduler.sequence import State


def gemma_3(num_layers, window):
    return [0 if layer % 6 == 5 else window for layer in range(num_layers)]


GEMMA_3 = {"1B": gemma_3(26, 512), "4B": gemma_3(34, 1024), "12B": gemma_3(48, 1024), "27B": gemma_3(62, 1024)}


def count_held_at_once(windows, limits, length):
    """Add sequences of that length until one has to wait, or takes another's pages. Give how many came before it."""
    planner = planner_for(limits, windows)
    while True:
        count = len(planner.sequences)
        (sequence,) = add_all(planner, make_sequence([count] * (length - 1), allowance=1, is_exported=True))
        while step(planner):
            pass
        if not sequence.num_generated or planner.load().preemptions:
            return count


@pytest.mark.parametrize("step_tokens", [256, 4096])
@pytest.mark.parametrize("size", GEMMA_3)
def test_gemma_3_holds_four_times_as_many_long_sequences(size, step_tokens):
    limits = limits_for(2 * 32768 // PAGE_SIZE, batch=256, prefill=step_tokens)
    assert count_held_at_once([0], limits, 32768) == 2
    assert count_held_at_once(GEMMA_3[size], limits, 32768) >= 8


@pytest.mark.parametrize("length", [20, 100, 500, 1100])
@pytest.mark.parametrize("size", GEMMA_3)
def test_gemma_3_holds_no_fewer_short_sequences(size, length):
    limits = limits_for(140, prefill=256)
    assert count_held_at_once(GEMMA_3[size], limits, length) >= count_held_at_once([0], limits, length) > 0


@given(st.integers(1, 200), st.lists(st.booleans(), max_size=20))
def test_a_windows_hit_is_the_longest_whose_last_window_is_cached(size, is_cached):
    def can_serve(num_pages):
        position = num_pages * PAGE_SIZE
        return all(is_cached[key // PAGE_SIZE] for key in range(max(0, position + 1 - size), position))

    longest = max(filter(can_serve, range(len(is_cached) + 1)))
    assert SlidingWindow(size).longest_hit(is_cached.__getitem__, len(is_cached)) == longest


def test_a_prefix_far_behind_the_window_is_computed_once_by_sequences_that_arrive_together():
    planner = planner_for(limits_for(99), gemma_3(6, 40))
    sequences = add_all(planner, *(make_sequence([1] * 320 + [2 + i] * 200, new=2) for i in range(4)))
    while step(planner):
        pass
    assert [sequence.cached_tokens for sequence in sequences] == [0, 320, 320, 320]


def test_a_prompt_that_has_started_is_not_stalled_by_one_that_came_later():
    planner = planner_for(limits_for(12), gemma_3(6, 40))
    sequences = add_all(planner, *(make_sequence([i] * 380, new=1) for i in range(6)))
    while step(planner):
        pass
    assert all(sequence.state is State.FINISHED for sequence in sequences)
    assert planner.load().computed_tokens == 6 * 380


@pytest.mark.parametrize("prefix_caching", [True, False])
@pytest.mark.parametrize("windows", [gemma_3(6, 512), [512]])
def test_a_prompt_does_not_start_until_its_whole_window_fits(windows, prefix_caching):
    planner = planner_for(limits_for(32, prefill=32), windows, prefix_caching)
    holder = make_sequence([1] * 600, allowance=1, is_exported=True)
    _, waiting = add_all(planner, holder, make_sequence([2] * 900, new=1))
    for _ in range(100):
        step(planner)
    assert (planner.load().computed_tokens, planner.load().preemptions) == (600, 0)

    planner.finish(holder, pb.FINISH_REASON_RELEASED)
    while step(planner):
        pass
    assert waiting.state is State.FINISHED


def test_a_prefix_that_was_computed_again_is_cached_as_long_as_what_follows_it():
    planner = planner_for(limits_for(64), gemma_3(6, 64))

    def count_cached(prompt):
        (sequence,) = add_all(planner, make_sequence(prompt, new=1))
        while step(planner):
            pass
        return sequence.cached_tokens

    shared = [1] * 64
    count_cached(shared + [2] * 1400)
    count_cached([3] * 800)  # evicts the window's pages of the shared prefix, but not the full layer's
    assert count_cached(shared + [4] * 200) == 0
    count_cached([5] * 1700)  # evicts all that the first two left
    assert count_cached(shared + [4] * 200) == 256
