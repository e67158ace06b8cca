"""Where a model with recurrent layers leaves snapshots, what they spare, and what they cost."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.shard.scheduler.support import RECURRENT, add_all, layout_for, limits_for, make_sequence, planner_for, step
from tokenloom_proto.pages import PAGE_SIZE
from tokenloom_shard.scheduler.sequence import State

HYBRID = (RECURRENT, RECURRENT, RECURRENT, 0)
MODELS = [HYBRID, (RECURRENT, 40, 0), (RECURRENT,)]


def roomy_planner(windows=HYBRID, prefill=4096, **options):
    return planner_for(limits_for(999, batch=8, prefill=prefill), windows, **options)


def run(planner, *sequences, most_drafts=0):
    """Run the sequences to their ends, and give the sizes of the first one's chunks."""
    add_all(planner, *sequences)
    sizes = []
    while planner.sequences:
        sizes += [size for sequence, size in step(planner, most_drafts) if sequence in sequences[:1]]
    return sizes


def count_snapshots(planner):
    return sum(len(page) == planner.cache.layout.state_frames for page in planner.cache.pool.cached)


@pytest.mark.parametrize(("length", "sizes"), [(20, [20]), (64, [64]), (65, [32, 33]), (512, [480, 32])])
def test_a_cold_prompt_is_cut_once_unless_it_is_short(length, sizes):
    assert run(roomy_planner(), make_sequence([1] * length, new=1)) == sizes


def test_a_prompt_is_not_cut_if_nothing_could_follow_from_its_snapshot():
    assert run(roomy_planner(prefix_caching=False), make_sequence([1] * 512, new=1)) == [512]
    assert run(roomy_planner(), make_sequence([1] * 512, new=0)) == [512]


def test_no_cut_lies_in_a_bidirectional_span():
    spans = (range(90, 150), range(155, 200))
    assert run(roomy_planner(), make_sequence([1] * 210, new=1, spans=spans)) == [64, 146]


def test_a_long_reply_leaves_one_snapshot_beside_its_prompts():
    planner = roomy_planner(prefill=64)
    run(planner, make_sequence([1] * 500, new=300))
    assert count_snapshots(planner) == 2


def test_a_snapshot_that_another_has_started_from_is_not_replaced():
    planner = roomy_planner()
    (writer,) = add_all(planner, make_sequence([1] * 10, new=200))
    while len(writer.transcript.tokens) < 70:
        step(planner)
    first, second = (make_sequence([*writer.transcript.tokens, ending], new=1) for ending in (2, 3))
    run(planner, first)
    run(planner, second)
    assert (first.cached_tokens, second.cached_tokens) == (64, 64)


TURNS = st.lists(st.tuples(st.integers(17, 150), st.integers(1, 100)), min_size=10, max_size=10)


@settings(max_examples=40)
@given(st.sampled_from(MODELS), TURNS, st.sampled_from([0, 0, 3, 16]), st.sampled_from([48, 256]), st.booleans())
def test_each_turn_of_a_chat_computes_what_changed_and_at_most_64_tokens(windows, turns, num_dropped, prefill, drafts):
    """A template that drops reasoning also drops the last tokens of the prompt before, which had opened it."""
    planner = roomy_planner(windows, prefill, most_drafts=15)
    unchanged = []
    for message_length, reply_length in turns:
        sequence = make_sequence(unchanged + [2] * (message_length - 16) + [3] * 16, new=reply_length)
        run(planner, sequence, most_drafts=15 if drafts else 0)
        assert len(unchanged) - sequence.cached_tokens <= 64
        tokens = list(sequence.transcript.tokens)
        unchanged = tokens[: sequence.num_prompt - num_dropped] if num_dropped else tokens


@settings(max_examples=40)
@given(st.sampled_from(MODELS), st.integers(32, 700), st.integers(1, 200), st.sampled_from([48, 256]), st.booleans())
def test_eight_clients_compute_their_system_prompt_at_most_twice(windows, shared, own, prefill, arrive_together):
    planner = roomy_planner(windows, prefill)
    clients = [make_sequence([1] * shared + [10 + client] * own, new=3) for client in range(8)]
    for arrivals in [clients] if arrive_together else [[client] for client in clients]:
        run(planner, *arrivals)
    assert sum(client.cached_tokens < shared // PAGE_SIZE * PAGE_SIZE for client in clients) <= 2


@pytest.mark.parametrize("windows", [HYBRID, (RECURRENT,)])
@pytest.mark.parametrize("num_states", [6, 9, 12])
def test_a_system_prompt_keeps_its_snapshot_while_states_fill_the_cache(windows, num_states):
    windows = (RECURRENT,) * 20 + windows  # so that a state outweighs a client's own tokens, as in real models
    system = [1] * (10 * PAGE_SIZE)
    planner = planner_for(limits_for(20 + num_states * layout_for(windows).state_pages, batch=8), windows)
    clients = [make_sequence(system + [10 + client] * (70 + client), new=40 + client) for client in range(24)]
    run(planner, *clients)
    assert sum(client.cached_tokens < len(system) for client in clients) <= 2
    assert planner.load().used_pages == 0


def test_the_longest_sequence_fits_even_if_it_holds_a_common_snapshot():
    planner = planner_for(limits_for(8 + 3 * layout_for(HYBRID).state_pages), HYBRID)
    first = make_sequence([1] * 32 + [2] * 40, new=9)
    longest = make_sequence([1] * 33, new=(8 + 2 * layout_for(HYBRID).state_pages) * PAGE_SIZE - 33)
    add_all(planner, first, longest)
    while not longest.allocation:
        step(planner)
    assert longest.allocation.state.common_snapshot
    run(planner)
    assert (longest.state, planner.load().preemptions) == (State.FINISHED, 0)


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(1, 130), st.integers(1, 70)), min_size=2, max_size=4))
def test_sequences_that_fit_without_snapshots_are_never_preempted_for_them(lengths):
    layout = layout_for(HYBRID)
    pages = sum(layout.state_pages + -(-(prompt + new - 1) // PAGE_SIZE) for prompt, new in lengths)
    planner = planner_for(limits_for(pages), HYBRID)
    sequences = [make_sequence([10 + index] * prompt, new) for index, (prompt, new) in enumerate(lengths)]
    run(planner, *sequences)
    assert planner.load().preemptions == 0
    assert planner.load().computed_tokens == sum(prompt + new - 1 for prompt, new in lengths)


def test_the_longest_sequence_fits_even_if_it_starts_from_a_snapshot():
    planner = planner_for(limits_for(8 + layout_for(HYBRID).state_pages), HYBRID)
    run(planner, make_sequence([1] * 32, new=1))
    longest = make_sequence([1] * 250, new=6)
    run(planner, longest)
    assert (longest.state, longest.cached_tokens, planner.load().preemptions) == (State.FINISHED, 32, 0)


def test_a_preempted_sequence_resumes_from_its_last_boundary():
    planner = roomy_planner()
    (sequence,) = add_all(planner, make_sequence([1] * 10, allowance=100))
    while step(planner):
        pass
    planner.preempt_paused({"owner"})
    planner.allow(sequence, 101)
    assert step(planner) == [(sequence, 110 - 96)]
