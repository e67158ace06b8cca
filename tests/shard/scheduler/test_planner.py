"""The planner's policy: who runs, who waits and who gives way."""

from hypothesis import given
from hypothesis import strategies as st

from tests.shard.scheduler.support import add_all, limits_for, make_sequence, planner_for, step
from tokenloom_shard.scheduler.sequence import Sequence, State


def test_decoding_goes_on_while_a_long_prompt_is_chunked():
    planner = planner_for(limits_for(20))
    short, long = add_all(planner, make_sequence([1] * 8), make_sequence([2] * 100))
    assert [step(planner) for _ in range(3)] == [
        [(short, 8), (long, 40)],
        [(short, 1), (long, 48)],
        [(short, 1), (long, 12)],
    ]


def test_the_newest_of_the_lowest_priority_gives_way_and_no_newer_equal_starts():
    planner = planner_for(limits_for(4, batch=3, prefill=96))
    sequences = [make_sequence([i + 1] * 32, priority=priority) for i, priority in enumerate([0, 0, 1, 0])]
    old, new, urgent, _ = add_all(planner, *sequences)
    assert step(planner) == [(urgent, 32), (old, 32), (new, 32)]
    assert step(planner) == [(urgent, 1), (old, 1)]
    assert planner.load().preemptions == 1


def test_a_paused_sequence_gives_way_first():
    planner = planner_for(limits_for(3))
    paused = make_sequence([1] * 8, priority=9, allowance=1)
    _, second, third = add_all(planner, paused, make_sequence([2] * 32), make_sequence([3]))
    step(planner)
    assert step(planner) == [(second, 1), (third, 1)]
    assert paused.state is State.WAITING


def test_a_step_does_not_look_at_all_that_wait(monkeypatch):
    planner = planner_for(limits_for(99))
    add_all(planner, *(make_sequence([i + 1] * 40) for i in range(900)))
    looked_at = set()
    num_wanted = Sequence.num_wanted.fget

    def watched(sequence):
        looked_at.add(sequence)
        return num_wanted(sequence)

    monkeypatch.setattr(Sequence, "num_wanted", property(watched))
    assert len(step(planner)) == len(looked_at) == 2


@given(st.lists(st.integers(1, 48), min_size=1, max_size=30), st.integers(2, 6))
def test_an_encoder_gets_every_input_whole_and_once_and_the_oldest_never_waits(lengths, pages):
    planner = planner_for(limits_for(pages), prefix_caching=False)
    add_all(planner, *(make_sequence([1] * length, new=0, is_bidirectional=True) for length in lengths))
    seen = []
    while planner.sequences:
        oldest = planner.sequences[0]
        chunks = step(planner)
        assert chunks[0][0] is oldest and sum(count for _, count in chunks) <= 48
        assert all(count == sequence.num_prompt for sequence, count in chunks)
        seen += [count for _, count in chunks]
    assert sorted(seen) == sorted(lengths)
    assert not planner.load().used_pages and not planner.load().cached_pages
