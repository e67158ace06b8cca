"""How keys and requests share the queue's places and a replica's budgets, on replicas that the tests answer for."""

import asyncio
import itertools
import random
from collections import Counter

import pytest

from tests.router.dispatch.scripted import dispatcher_over, serving_replica, until
from tokenloom_proto.errors import Overloaded
from tokenloom_proto.holdings import Holdings
from tokenloom_proto.shares import FairQueue, Share
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.dispatch import dispatcher as dispatching
from tokenloom_router.dispatch.places import MIN_LARGE_SEQUENCES, SEQUENCES_PER_PLACE, Places
from tokenloom_router.dispatch.ticket import Ticket
from tokenloom_router.request import ReplicaHint, SharedParts

BUDGET = 32  # runs in flight, on a replica with batches of 16
ROOMY = {"max_batch_size": 16, "max_stream_sequences": 4096, "max_total_tokens": 1000}


class Fleet:
    """A dispatcher, and replicas that keep all that they are sent until the test finishes it."""

    def __init__(self, num_replicas=1, **limits):
        self.replicas = [serving_replica(**ROOMY | limits) for _ in range(num_replicas)]
        self.dispatcher = dispatcher_over(self.replicas)
        self.sent = self.replicas[0].client.got
        self._numbers = itertools.count(1)

    async def send(self, key, requests=1, n=1, prompt_tokens=1, priority=0, replica=""):
        for _ in range(requests):
            share = pb.Share(owner=key, request=next(self._numbers))
            for _ in range(n):
                sequence = pb.Sequence(prompt_ids=[5] * prompt_tokens, priority=priority, share=share)
                self.dispatcher.add(Ticket(sequence, lambda _: None, hint=ReplicaHint(replica=replica)))
        await self.step()

    async def step(self, finished=(), num_tokens=0):
        final = {"finish": {"reason": pb.FINISH_REASON_LENGTH}, "tokens": [pb.Token()] * num_tokens}
        self.dispatcher.on_outputs(self.replicas[0], [pb.Output(id=one.id, **final) for one in finished])
        for ticket in [ticket for ticket in self.dispatcher.queue.tickets if ticket.is_finished]:
            self.dispatcher.remove(ticket)
        await asyncio.sleep(0)

    def sent_by_key(self):
        return Counter(sequence.share.owner for sequence in self.sent)


def take_all(places, key_name):
    taken = []
    with pytest.raises(Overloaded, match="requests are queued or running"):
        while True:
            taken.append(places.reserve(key_name))
    return taken


def test_a_place_counts_until_it_is_released_and_only_once():
    async def run():
        places = Places(1)
        (place,) = take_all(places, "a")
        waiter = asyncio.create_task(places.wait_for_room("a"))
        await asyncio.sleep(0)
        assert not waiter.done()
        place.release()
        place.release()
        await waiter
        assert places.room == 1

    asyncio.run(run())


def test_one_key_may_fill_the_queue_and_then_gets_nothing_back_until_it_is_within_its_share():
    places = Places(12)
    taken = {name: take_all(places, name) for name in "abc"}
    assert [len(each) for each in taken.values()] == [12, 6, 4]
    for place in taken["a"][:8]:
        place.release()
        assert not take_all(places, "a")
    taken["a"][8].release()
    assert len(take_all(places, "a")) == 1


def test_a_thousand_keys_that_each_take_all_they_can_hold_seven_times_the_places():
    places = Places(1024)
    assert sum(len(take_all(places, str(key))) for key in range(1000)) == 7238


def test_the_sequences_of_large_requests_are_bounded_but_keep_out_no_small_one_and_no_other_key():
    places = Places(10)
    large = places.reserve("a")
    places.count_sequences(large, MIN_LARGE_SEQUENCES)
    with pytest.raises(Overloaded, match=f"have {MIN_LARGE_SEQUENCES} together"):
        places.count_sequences(places.reserve("a"), SEQUENCES_PER_PLACE + 1)
    places.count_sequences(places.reserve("a"), SEQUENCES_PER_PLACE)
    places.count_sequences(places.reserve("b"), 4096)
    large.release()
    places.count_sequences(places.reserve("a"), 4096)


@pytest.mark.parametrize("seed", range(5))
def test_holdings_keep_count_and_stay_within_their_bound(seed):
    rng = random.Random(seed)
    holdings = Holdings()
    held = []
    for _ in range(2000):
        name = rng.choice("abcd"[: 1 + len(held) // 20])
        if held and rng.random() < 0.3:
            holdings.remove((held.pop(rng.randrange(len(held))),))
        elif holdings.allows((name,), 24):
            holdings.add((name,))
            held.append(name)
        else:
            assert len(held) >= 24 and held.count(name) >= 24 // len(set(held))
        assert (holdings.total, holdings.amount_of((name,))) == (len(held), held.count(name))
        assert len(held) <= 24 + 12 + 8 + 6


@pytest.mark.parametrize("batch_size", [1, 16])
@pytest.mark.parametrize("prompt_tokens", [1, 1000])
def test_a_newcomer_is_sent_past_requests_of_many_samples(batch_size, prompt_tokens):
    async def run():
        fleet = Fleet(max_batch_size=batch_size)
        for _ in range(3):
            await fleet.send("a", n=100, prompt_tokens=prompt_tokens)
        assert len(fleet.sent) < 2 * BUDGET
        await fleet.send("a", prompt_tokens=7)
        assert len(fleet.sent[-1].prompt_ids) == 7

    asyncio.run(run())


def test_a_flood_stays_within_the_budget_and_another_key_or_priority_gets_its_share():
    async def run():
        fleet = Fleet()
        await fleet.send("a", requests=100)
        assert [one.share.request - 1 for one in fleet.sent] == list(range(BUDGET))
        await fleet.send("b", requests=100)
        assert fleet.sent_by_key() == {"a": BUDGET, "b": BUDGET / 2}
        await fleet.send("a", priority=1)
        assert fleet.sent[-1].priority == 1

    asyncio.run(run())


def test_free_room_goes_to_the_key_that_was_served_the_fewest_tokens():
    async def run():
        fleet = Fleet(max_stream_sequences=1)
        lengths = {"a": 10, "b": 70}
        for key in lengths:
            await fleet.send(key, requests=200)
        for _ in range(200):
            await fleet.step(fleet.sent[-1:], lengths[fleet.sent[-1].share.owner])
        served = [count * (1 + lengths[key]) for key, count in fleet.sent_by_key().items()]
        assert min(served) > 0.9 * max(served)

    asyncio.run(run())


def test_urgent_requests_go_first_but_starve_no_other():
    async def run():
        fleet = Fleet(max_stream_sequences=1)
        await fleet.send("a", priority=2**63 - 1)
        await fleet.send("a", priority=-(2**63) + 1)
        for _ in range(60):
            await fleet.send("a", priority=2**63 - 1)
            await fleet.step(fleet.sent[-1:], 200)
        assert 10 < [one.priority for one in fleet.sent].index(-(2**63) + 1) < 60

    asyncio.run(run())


def test_a_short_request_passes_a_crowd_of_long_ones_though_its_ticket_is_in_parts():
    async def run():
        fleet = Fleet()
        for number, new_tokens in enumerate([900] * 3 * BUDGET + [4], start=1):
            prompt = pb.Sequence(prompt_ids=[5], stopping={"max_new_tokens": new_tokens})
            own = pb.Sequence(share={"request": number})
            fleet.dispatcher.add(Ticket(own, print, shared=SharedParts(pb.Sequence(), prompt)))
        await fleet.step()
        assert fleet.sent[0].stopping.max_new_tokens == 4

    asyncio.run(run())


def test_a_flood_costs_one_try_a_step(monkeypatch):
    async def run():
        fleet = Fleet()
        await fleet.send("a", requests=500)
        find = dispatching.find_destinations
        monkeypatch.setattr(dispatching, "find_destinations", lambda *args: tries.append(args) or find(*args))
        await fleet.step()

    tries = []
    asyncio.run(run())
    assert len(tries) == 1


def test_requests_that_wait_for_one_replica_hold_up_none_that_may_go_to_another():
    async def run():
        fleet = Fleet(num_replicas=2)
        await fleet.send("a", requests=100, replica=fleet.replicas[0].address)
        await fleet.send("a")
        assert [len(replica.client.got) for replica in fleet.replicas] == [BUDGET, 1]

    asyncio.run(run())


def test_a_flood_is_sent_in_groups_and_another_key_at_once(monkeypatch):
    def add(fleet, key):
        fleet.dispatcher.add(Ticket(pb.Sequence(prompt_ids=[5], share={"owner": key}), print))

    async def run():
        fleet = Fleet()
        await fleet.send("a", requests=24)
        monkeypatch.setattr(dispatching, "GATHER_S", 3600)
        for key, num_sent in [("a", 24), ("a", 24), ("b", 27)]:
            add(fleet, key)
            await asyncio.sleep(0)
            assert len(fleet.sent) == num_sent
        monkeypatch.undo()
        add(fleet, "a")
        await until(lambda: len(fleet.sent) == 28)  # though no step has ended

    asyncio.run(run())


def test_a_wide_request_takes_no_long_turn_though_few_of_its_sequences_are_present():
    order = FairQueue()
    order.add("wide", Share.of(pb.Sequence(share={"request": 1, "num_sequences": 512})))
    order.add("newcomer", Share())
    order.charge("wide", 8)
    assert list(order) == ["newcomer", "wide"]
