"""What the planner makes of the rule of fair shares, under floods. All of it is counted in steps and tokens."""

import random

import pytest

from tests.shard.scheduler.floods import Flood, Traffic
from tests.shard.scheduler.support import add_all, limits_for, make_sequence, planner_for, step
from tokenloom_proto.share_tree import LOW_PATIENCE, Requests
from tokenloom_shard.scheduler.sequence import State
from tokenloom_shard.scheduler.step_budget import SMALL_CHUNKS_A_STEP

BATCH = 16
PAGES = pytest.mark.parametrize("pages", [40, 2000], ids=["short of pages", "short of places"])


def traffic_for(pages, *floods, **options):
    return Traffic(planner_for(limits_for(pages, BATCH, prefill=128, adapters=1)), *floods, **options)


def steps_to_answer(traffic, most, prompt=10, new=4, **options):
    (sequence,) = add_all(traffic.planner, make_sequence([2] * prompt, new, **options))
    return traffic.steps_until(lambda: sequence.state is State.FINISHED, most)


@PAGES
@pytest.mark.parametrize("owner", ["flood", "other"])
@pytest.mark.parametrize("options", [{}, {"adapter_serial": 1}, {"has_heavy_draws": True}], ids=str)
def test_a_newcomer_is_answered_beside_two_wide_requests(pages, owner, options):
    traffic = traffic_for(pages, Flood("flood", 128, prompt=4, new=800, n=64, **options))
    if "adapter_serial" in options:
        options = {"adapter_serial": 2}  # and there is one slot
    for _ in range(3):
        traffic.run(1200)
        assert steps_to_answer(traffic, most=100, owner=owner, **options) < 100


@PAGES
def test_a_short_request_passes_a_crowd_of_its_owners_long_ones(pages):
    traffic = traffic_for(pages, Flood("one", 200, prompt=4, new=800, declared=1200))
    for _ in range(3):
        traffic.run(1200)
        assert steps_to_answer(traffic, most=20, owner="one") < 20


SHAPES = [
    {"width": 32, "prompt": 40, "new": 60, "declared": 1000},
    {"width": 16, "prompt": 400, "new": 4},
    {"width": 32, "prompt": 8, "new": 150},
    {"width": 64, "prompt": 30, "new": 100, "n": 32},
    {"width": 32, "prompt": 60, "new": 0},
]


@PAGES
@pytest.mark.parametrize("seed", range(5))
def test_two_floods_get_equal_tokens_whatever_their_shapes(pages, seed):
    first = Flood("first", priority=9, **SHAPES[seed])
    second = Flood("second", **SHAPES[(seed + 1) % len(SHAPES)])
    traffic = traffic_for(pages, first, seed=seed, overlaps=seed % 2)
    traffic.run(1000)
    traffic.floods.append(second)
    one, other = traffic.run(16_000)
    assert one == pytest.approx(other, rel=0.1)


@pytest.mark.parametrize("num_streams", [BATCH // 2, 2 * BATCH])
def test_equal_tokens_leave_no_step_with_both_places_and_prompt_tokens_to_spare(num_streams):
    traffic = traffic_for(2000, Flood("prompts", **SHAPES[1]), Flood("replies", num_streams, prompt=8, new=150))
    for _ in range(200):
        plan = traffic.step()
        assert len(plan) == BATCH or sum(chunk.num_tokens for chunk in plan.values()) >= 128


def test_fairness_costs_little_work_when_pages_are_short():
    def computed(owners):
        traffic = traffic_for(60, *(Flood(owner, **SHAPES[0]) for owner in owners))
        traffic.run(16_000)
        return traffic.planner.load().computed_tokens / traffic.num_tokens, traffic.num_steps

    assert computed("ab") == pytest.approx(computed("aa"), rel=0.05)


def test_a_sequence_that_loses_its_turn_keeps_its_pages():
    planner = planner_for(limits_for(999, batch=1))
    old, new = add_all(planner, make_sequence([1], 5000), make_sequence([2], 5000))
    served = [step(planner)[0][0] for _ in range(3 * Requests.turn)]
    assert served[: Requests.turn] == [old] * Requests.turn
    assert served.count(new) >= Requests.turn
    assert planner.load().computed_tokens == len(served) and not planner.load().preemptions


def test_ordinary_requests_of_one_owner_start_in_the_order_of_their_arrival():
    traffic = traffic_for(40, Flood("one", **SHAPES[0]))
    started = {}
    for _ in range(400):
        started.update(dict.fromkeys(sequence.spec.share.request for sequence in traffic.step()))
    assert len(started) > 40 and list(started) == sorted(started)


@PAGES
def test_a_high_priority_is_in_the_very_next_step(pages):
    traffic = traffic_for(pages, Flood("one", **SHAPES[0]))
    traffic.run(2000)
    (urgent,) = add_all(traffic.planner, make_sequence([2] * 500, owner="one", priority=1))
    assert urgent in traffic.step()


@PAGES
def test_a_high_priority_starts_soon_whatever_another_owner_waits_for(pages):
    traffic = traffic_for(pages, Flood("mine", **SHAPES[2]), Flood("other", 32, prompt=100, new=100))
    for _ in range(8):
        traffic.run(700)
        assert steps_to_answer(traffic, most=40, new=1, owner="mine", priority=1) < 40


@PAGES
def test_a_flood_of_higher_priority_starves_nobody_and_keeps_most_tokens(pages):
    low = Flood("one", 4, prompt=200, new=60, priority=-(2**63))
    traffic = traffic_for(pages, Flood("one", **SHAPES[0]), low)
    high_tokens, low_tokens = traffic.run(2.3 * LOW_PATIENCE.at_first + 4000)
    assert low.num_ended >= 2
    assert low_tokens < high_tokens / 10


@PAGES
def test_background_work_gets_a_hundredth_under_load_and_all_otherwise(pages):
    audit = Flood("audit", 1, prompt=40, new=0, is_background=True)
    traffic = traffic_for(pages, Flood("one", **SHAPES[0]), audit)
    served, audited = traffic.run(20_000)
    assert 0.005 < audited / served < 0.02

    alone = traffic_for(pages, Flood("audit", 8, prompt=100, new=0, is_background=True))
    alone.run(1280)
    assert alone.num_steps == 10


@pytest.mark.parametrize("overlaps", [False, True])
def test_background_prompts_do_not_fill_the_steps_of_a_few_streams(overlaps):
    audit = Flood("audit", 2, prompt=60, new=0, is_background=True)
    users = Flood("one", 4, prompt=40, new=100)
    traffic = traffic_for(2000, users, audit, overlaps=overlaps)
    chunks = []
    while users.num_tokens < 15_000:
        chunks += [chunk.num_tokens for each, chunk in traffic.step().items() if each.spec.share.is_background]
    assert 0.005 < audit.num_tokens / users.num_tokens < 0.02
    assert audit.num_ended and max(chunks) == 128 // SMALL_CHUNKS_A_STEP


def test_a_background_prompt_that_cannot_be_cut_has_its_turn_too():
    traffic = traffic_for(2000, Flood("one", 4, prompt=40, new=100))
    assert steps_to_answer(traffic, most=1000, prompt=100, new=0, is_bidirectional=True, is_background=True) > 100


def test_background_work_takes_nobodys_pages_and_blocks_nobody_for_them():
    traffic = traffic_for(8, Flood("one", 1, prompt=10, new=10))
    paused, audit = add_all(
        traffic.planner,
        make_sequence([1] * 100, owner="one", allowance=1),
        make_sequence([2] * 200, 0, is_background=True),
    )
    traffic.steps_until(lambda: traffic.num_tokens > 5000, most=5000)
    assert (paused.state, audit.state) == (State.RUNNING, State.WAITING)


@pytest.mark.parametrize("owners", ["aaaa", "abab", "abcd"])
def test_long_prompts_that_arrive_together_end_one_after_the_other(owners):
    planner = planner_for(limits_for(999, prefill=100))
    add_all(planner, *(make_sequence([index] * 1000, 1, owner=owner) for index, owner in enumerate(owners)))
    for num_left in (3, 2, 1, 0):
        for _ in range(10):
            step(planner)
        assert len(planner.sequences) == num_left


def test_a_short_prompt_passes_another_owners_long_one():
    traffic = traffic_for(999)
    add_all(traffic.planner, make_sequence([1] * 20_000, 1, owner="long"))
    traffic.step()
    assert steps_to_answer(traffic, most=10, prompt=300, new=1, owner="short") < 10


def test_owners_that_share_a_cache_compute_a_common_prefix_once():
    planner = planner_for(limits_for(999, prefill=128))
    add_all(planner, *(make_sequence([1] * 1024 + [2 + index], 1, owner=str(index)) for index in range(4)))
    while planner.sequences:
        step(planner)
    assert planner.load().computed_tokens == 1024 + 4


@pytest.mark.parametrize("seed", range(6))
def test_nobody_waits_for_ever(seed):
    """The one that is watched needs most of the cache, and has the lowest priority of an owner that floods too."""
    rng = random.Random(seed)
    floods = [Flood(owner, priority=rng.randrange(2), **rng.choice(SHAPES)) for owner in "aab"]
    traffic = Traffic(planner_for(limits_for(24, BATCH, 128), prefix_caching=seed % 2), *floods, seed=seed)
    traffic.run(500)
    assert steps_to_answer(traffic, most=20_000, prompt=600, new=100, owner="a", priority=-1)
