"""The rule of fair shares by itself, with numbers for sequences."""

import itertools
import random
from collections import Counter

import pytest

from tokenloom_proto.share_tree import MOST_LEAD, Peers
from tokenloom_proto.shares import FairQueue, Share


def queue_of(*shares):
    queue = FairQueue()
    for item, share in enumerate(shares):
        queue.add(item, share)
    return queue


def serve(queue, num_turns, sizes=None):
    """Serve whoever is first, again and again, and count each item's tokens."""
    served = Counter()
    for _ in range(num_turns):
        item = queue.next_waiting()
        size = sizes[item] if sizes else 32
        queue.charge(item, size)
        served[item] += size
    return served


def test_owners_are_even_whatever_their_clients_requests_and_priorities():
    many = [Share("many", client=str(index % 2), priority=7) for index in range(6)]
    served = serve(queue_of(Share("one"), *many), 2000, sizes=[8] + [100] * 6)
    assert served[0] == pytest.approx(served.total() / 2, rel=0.02)
    assert served[1] + served[3] + served[5] == pytest.approx(served.total() / 4, rel=0.05)


def test_a_priority_crosses_owners_only_if_it_may():
    queue = queue_of(
        Share("a", is_background=True, priority=9, crosses_priority=True),
        Share("b", priority=-1, crosses_priority=True),
        Share("c"),
        Share("d", priority=5),
        Share("e", priority=1, crosses_priority=True),
    )
    assert list(queue) == [4, 2, 3, 1, 0]
    assert queue.outranks(4, 3) and not queue.outranks(3, 2) and not queue.outranks(2, 3)


def test_an_owner_that_asked_for_little_has_saved_up_only_so_much():
    queue = queue_of(Share("light"), Share("heavy"))
    for _ in range(1000):
        queue.charge(0, 1)
        queue.charge(1, 1000)
    served = serve(queue, 2000)
    assert served[0] - served[1] <= MOST_LEAD + Peers.most_credit + 2 * Peers.turn


@pytest.mark.parametrize("newcomers", ["owners", "requests"])
def test_an_endless_stream_of_newcomers_starves_nobody(newcomers):
    queue = queue_of(Share("old"))
    items = itertools.count(1)
    num_served = 0
    for _ in range(3000):
        while len(queue) < 4:
            item = next(items)
            queue.add(item, Share(str(item) if newcomers == "owners" else "old"))
        first = queue.next_waiting()
        queue.charge(first, 100)
        if first:
            queue.remove(first)
        else:
            num_served += 1
    assert num_served > 3000 / 5


def test_each_of_many_lower_priorities_gets_a_turn_and_the_highest_keeps_most():
    served = serve(queue_of(*(Share(priority=-index) for index in range(20))), 3000)
    assert len(served) == 20
    assert served[0] > 0.9 * served.total()


@pytest.mark.parametrize("seed", range(5))
def test_all_views_of_the_order_agree_and_nothing_is_left_behind(seed):
    rng = random.Random(seed)
    queue = FairQueue()
    present, running = [], set()
    for number in range(600):
        item = rng.choice(present) if present else None
        action = rng.random()
        if item is None or action < 0.25:
            flags = (rng.random() < 0.2, rng.random() < 0.1)
            queue.add(number, Share(rng.choice("ab"), rng.choice("xy"), rng.randrange(3), rng.randrange(3), *flags))
            present.append(number)
        elif action < 0.45:
            queue.remove(item)
            present.remove(item)
            running.discard(item)
        elif action < 0.6:
            (queue.stop if item in running else queue.start)(item)
            running ^= {item}
        else:
            queue.charge(item, rng.choice([1, 200, 5000]), is_prompt=rng.random() < 0.5)

        order = list(queue)
        lines = [(list(line), num_running) for line, num_running in queue.lines()]
        assert sorted(order) == present and queue.running == running
        assert [each for line, _ in lines for each in line] == order
        assert all(len(running.intersection(line)) == num_running for line, num_running in lines)
        assert queue.next_waiting() == next((each for each in order if each not in running), None)
        assert not any(queue.outranks(later, earlier) for earlier, later in itertools.pairwise(order))
        if running:
            assert not queue.outranked_by(queue.weakest(running))
    root = queue.path(present[0]).root if present else None
    for item in present:
        queue.remove(item)
    assert not queue and not (root and (root.children or root.order or root.running or root.guest))
