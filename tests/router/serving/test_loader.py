"""Which model loads and which gives way, on a simulated clock. Times are in seconds, and a load takes 4."""

import asyncio
import contextlib
import functools
import math

import pytest

from tests.router.serving.simulation import World, simulate
from tokenloom_proto.errors import NotFound, Overloaded, Unavailable
from tokenloom_router.serving import residency
from tokenloom_router.serving.residency import now


def simulated(test):
    @functools.wraps(test)
    def run(**arguments):
        simulate(test(**arguments))

    return run


async def keep_busy(model, until, seconds=0.5, gap_s=0.01):
    """One client that sends a request as soon as it has the last one's reply. Gives how long each waited."""
    waits = []
    while now() < until:
        waits.append(await model.request(seconds))
        await asyncio.sleep(gap_s)
    return waits


@simulated
async def test_a_model_loads_at_first_use_and_unloads_when_it_has_been_idle():
    world = World(2)
    model, pinned = world.add(idle_unload=30), world.add(pinned=True, idle_unload=1)
    async with world.running():
        await asyncio.sleep(10)
        assert (model.state, pinned.state) == ("unloaded", "loaded")
        assert await asyncio.gather(model.request(), model.request(100)) == [4, 4]
        await asyncio.sleep(29)
        assert model.state == "loaded"
        await asyncio.sleep(2)
        assert (model.state, pinned.state, model.events) == ("unloaded", "loaded", {"loaded": 1, "idle": 1})


@simulated
async def test_keep_for_lasts_until_the_unload_and_never_blocks_another_model():
    world = World(1)
    first, second = world.add(idle_unload=5), world.add()
    async with world.running():
        await first.request()
        first.residency.keep_for(math.inf)
        await asyncio.sleep(1000)
        assert first.state == "loaded"
        assert await second.request() == 4
        second.residency.keep_for(0)
        await asyncio.sleep(0.1)
        assert second.state == "unloaded"
        await first.request()
        await asyncio.sleep(6)
        assert first.state == "unloaded"


@simulated
async def test_a_model_that_is_told_to_go_while_it_loads_goes_after_its_request():
    world = World(1)
    model = world.add()
    async with world.running():
        request = asyncio.create_task(model.request())
        await model.residency.wait_until(lambda: model.state == "loading")
        model.residency.keep_for(0)
        await request
        await asyncio.sleep(10)
        assert model.state == "unloaded"


@simulated
async def test_the_least_recently_used_idle_model_goes_and_not_a_busy_one():
    world = World(3)
    busy, recent, old, new = (world.add() for _ in range(4))
    async with world.running() as tasks:
        tasks.create_task(busy.request(500))
        for model in (recent, old, recent):
            await model.request(10)
        await asyncio.sleep(5)
        assert await new.request() == 4
        assert [model.state for model in world.models] == ["loaded", "loaded", "unloaded", "loaded"]


@simulated
async def test_two_busy_models_take_turns_that_are_worth_a_load():
    world = World(1)
    models = world.add(), world.add()
    async with world.running():
        waits = await asyncio.gather(*(keep_busy(model, until=600) for model in models))
    for model, its_waits in zip(models, waits, strict=True):
        assert len(its_waits) / model.events["loaded"] > 12
        assert max(its_waits) < 4 + 8 + 0.6 + 4  # the other's load, turn and last request, and then its own load


@simulated
async def test_one_client_that_alternates_does_not_wait_out_the_turns():
    world = World(1)
    models = world.add(), world.add()
    async with world.running():
        assert max([await model.request(0.1) for model in models * 5]) == pytest.approx(5)


@simulated
async def test_a_model_that_always_has_open_requests_still_gives_way():
    world = World(1)
    popular, rare = world.add(), world.add()
    async with world.running() as tasks:
        for _ in range(5):
            tasks.create_task(keep_busy(popular, until=200, seconds=7, gap_s=0))
            await asyncio.sleep(5)
        assert await rare.request() <= 7 + 4


@simulated
async def test_a_large_model_is_not_starved_by_small_ones_that_come_and_go():
    world = World(3)
    small, large = [world.add(idle_unload=0) for _ in range(3)], world.add(size=3)
    async with world.running() as tasks:
        for model in small:
            tasks.create_task(keep_busy(model, until=500, seconds=0.1, gap_s=0.1))
            await asyncio.sleep(1.3)
        assert await large.request() < 15


@simulated
async def test_a_model_that_fits_does_not_wait_for_another_ones_victim():
    world = World(3)
    slow, waiting, small = world.add(size=2), world.add(size=2), world.add(idle_unload=0)
    async with world.running() as tasks:
        tasks.create_task(slow.request(300))
        await asyncio.sleep(20)
        tasks.create_task(waiting.request())
        for _ in range(3):
            await asyncio.sleep(1)
            assert await small.request() == 4
        assert (slow.state, waiting.state) == ("loaded", "loading")


@simulated
async def test_a_victim_is_spared_when_another_goes_idle_or_nobody_waits_any_more():
    world = World(2)
    slow, quick, new = world.add(), world.add(), world.add()
    async with world.running() as tasks:
        tasks.create_task(slow.request(1000))
        tasks.create_task(quick.request(96))
        await asyncio.sleep(20)

        impatient = tasks.create_task(new.request())
        await asyncio.sleep(1)
        held_up = tasks.create_task(slow.request())
        await asyncio.sleep(9)
        impatient.cancel()
        assert await held_up == 9
        assert new.state == "unloaded"

        await quick.request()
        assert await new.request() == 70 + 4
        assert slow.events == {"loaded": 1}
        assert await slow.request() == 0


@pytest.mark.parametrize("is_by_admin", [False, True])
@simulated
async def test_one_stalled_request_does_not_shut_out_the_others_of_a_model_that_is_to_go(is_by_admin):
    world = World(1)
    stalled, new = world.add(), world.add()
    async with world.running() as tasks:
        tasks.create_task(stalled.request(600))
        await asyncio.sleep(20)
        tasks.create_task(stalled.residency.unload() if is_by_admin else new.request())
        await asyncio.sleep(1)
        assert max(await keep_busy(stalled, until=600)) == 29
        await asyncio.sleep(10)
        assert stalled.state == "unloaded"


@simulated
async def test_a_model_whose_requests_are_all_long_gives_way_after_two_of_them():
    world = World(1)
    popular, rare = world.add(), world.add()
    async with world.running() as tasks:
        for _ in range(5):
            tasks.create_task(keep_busy(popular, until=2000, seconds=100, gap_s=0))
            await asyncio.sleep(20)
        assert await rare.request() <= 2 * 100 + 4


@simulated
async def test_waiting_requests_are_bounded_and_one_that_leaves_frees_its_place():
    world = World(1)
    model = world.add(max_concurrent_requests=2)
    async with world.running() as tasks:
        waiting = [tasks.create_task(model.request()) for _ in range(2)]
        await asyncio.sleep(1)
        with pytest.raises(Overloaded):
            await model.request()
        waiting[0].cancel()
        await asyncio.sleep(1)
        assert await model.request() == 2


@simulated
async def test_a_key_that_fills_the_line_for_a_load_leaves_another_its_share():
    world = World(1)
    model = world.add(max_concurrent_requests=4)
    async with world.running():
        requests = [model.request(key_name=name) for name in "aaaaabbb"]
        results = await asyncio.gather(*requests, return_exceptions=True)
    assert [isinstance(result, Overloaded) for result in results] == [False] * 4 + [True, False, False, True]


@simulated
async def test_a_failed_model_refuses_with_the_cause_until_its_back_off_has_passed():
    world = World(2)
    broken, pinned = world.add(), world.add(pinned=True)
    broken.is_broken = True
    async with world.running():
        for _ in range(200):
            with pytest.raises(Unavailable, match="`m0` has failed: a bad tokenizer"):
                await broken.request()
            await asyncio.sleep(0.1)
        assert (broken.state, broken.events) == ("failed", {"load_failed": 5})

        broken.is_broken = False
        pinned.kill()
        await asyncio.sleep(60)
        assert pinned.events == {"loaded": 2, "failure": 1}  # it came back with no request
        await broken.request()
        assert broken.residency.error is None


@simulated
async def test_removal_and_unloading_let_open_and_waiting_requests_finish():
    world = World(2)
    removed, unloaded = world.add(), world.add()
    async with world.running() as tasks:
        requests = [tasks.create_task(model.request(10)) for model in world.models]
        await asyncio.sleep(1)
        changes = [tasks.create_task(world.remove(removed)), tasks.create_task(unloaded.residency.unload())]
        await asyncio.sleep(5)
        with pytest.raises(NotFound):
            await removed.request()
        later = tasks.create_task(unloaded.request())
        await asyncio.gather(*changes)
        assert (now(), [request.result() for request in requests]) == (14, [4, 4])
        assert await later == 8 + 4


@simulated
async def test_removal_cuts_short_a_load_that_nobody_waits_for():
    world = World(1)
    model = world.add(load_s=500)
    async with world.running():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(model.request(), 10)
        await world.remove(model)
        assert (now(), model.events) == (10, {})


@pytest.mark.parametrize("failure_rate", [0, 0.05])
@pytest.mark.parametrize("seed", range(12))
@simulated
async def test_random_traffic_never_hangs_starves_or_loses_its_model(seed, failure_rate, monkeypatch):
    """The world itself checks the budget, and that no model is unloaded under a request."""
    monkeypatch.setattr(residency, "MAX_DRAIN_S", 2)  # which the longest requests outlast
    world = World(6, seed, failure_rate)
    random = world.random
    for _ in range(random.randint(2, 6)):
        world.add(random.randint(1, 5), random.uniform(0.1, 4), idle_unload=random.choice([None, None, 0, 3]))
    if random.random() < 0.3:
        world.add(pinned=True)
    longest_wait_s = 2 * len(world.models) * (4 + 8 + 2 * 3 + 2)  # two rounds of loads, turns, requests and delays
    served = []

    async def client(favourites):
        while now() < 300:
            model = random.choice(favourites)
            request = asyncio.create_task(model.request(random.choice([0, 0.2, 3])))
            if random.random() < 0.1:  # it leaves just as the model's state changes, before or after it is let in
                await asyncio.sleep(0)
                change = asyncio.create_task(model.residency.wait_until(lambda m=model, s=model.state: m.state != s))
                change.add_done_callback(lambda _, request=request: request.cancel())
            elif random.random() < 0.1:
                asyncio.get_running_loop().call_later(random.uniform(0, 6), request.cancel)
            await asyncio.wait([request], timeout=longest_wait_s + 3)
            assert request.done(), "it starves"
            refusals = (NotFound, Unavailable) if failure_rate else NotFound
            with contextlib.suppress(asyncio.CancelledError, refusals):
                served.append(request.result())
            await asyncio.sleep(random.choice([0, 0.01, 1, 5]))

    async def admin():
        while now() < 300:
            await asyncio.sleep(random.uniform(0, 30))
            model = random.choice(world.models)
            if failure_rate and random.random() < 0.5:
                model.kill()
            elif model is not world.models[0] and not model.residency.is_removed and random.random() < 0.15:
                await world.remove(model)
            elif not model.residency.is_pinned:
                await model.residency.unload()

    async with world.running():
        clients = [client(random.choice([world.models, [model]])) for model in world.models * 2]
        await asyncio.gather(admin(), *clients)
        await asyncio.sleep(100)
        assert len(served) > 20
        for model in world.models:
            assert not model.residency.is_in_use
            assert bool(model.death) == model.is_connected == (model.state == "loaded") or model.residency.is_pinned
        held = sum(model.size for model in world.models if model.state in ("loaded", "loading"))
        assert sum(world.budget.promised().values()) == held
