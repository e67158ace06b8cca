"""The response store, as plain data."""

import tracemalloc

from hypothesis import given
from hypothesis import strategies as st

from tokenloom_router.serving.response_store import Item, Record, ResponseStore


class Clock:
    now = 0

    def __call__(self):
        return self.now


def record(texts, output_id, settings=b"{}"):
    return Record(b"{}", settings, [Item(text) for text in texts], [Item(output_id.encode(), output_id)])


def test_a_long_conversation_costs_its_length_and_about_what_is_counted():
    """The client sends the whole history and the same tools in every turn, so each arrives as new bytes."""
    store = ResponseStore(2**30, 100)
    sizes = []
    tracemalloc.start()
    try:
        for turn in range(1, 301):
            texts = [b"%500d" % number for number in range(turn)]
            store.add("me", f"resp_{turn}", record(texts, f"msg_{turn}", settings=b"%20000d" % 0))
            sizes.append(store.num_bytes)
        del texts
        used, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert sizes[-1] - sizes[-2] == sizes[101] - sizes[100] < 3000
    assert 0.5 * store.num_bytes < used < 1.1 * store.num_bytes


def test_a_response_expires_unless_it_is_used_and_its_items_outlive_it_in_later_ones():
    clock = Clock()
    store = ResponseStore(2**20, 10, clock)
    store.add("me", "first", record([b"a"], "msg_1"))
    store.add("me", "idle", record([b"b"], "msg_2"))
    clock.now = 9
    first = store.get("me", "first")
    clock.now = 18
    assert store.get("me", "idle") is None and store.find_items("me", ["msg_2"]) == [None]
    store.add("me", "second", Record(b"{}", b"{}", [*first.input, *first.output], []))
    clock.now = 20
    assert store.get("me", "first") is None and store.find_items("me", ["msg_1"]) == first.output
    clock.now = 28
    assert store.get("me", "second") is None and store.num_bytes == 0


OWNERS = st.sampled_from(["me", "you"])
TEXTS = st.lists(st.sampled_from([b"a", b"b", b"c" * 3000]), min_size=1, max_size=5)


@given(st.lists(st.tuples(st.sampled_from(["add", "add", "get", "delete"]), OWNERS, TEXTS, st.integers(0, 20))))
def test_whatever_happens_it_keeps_its_bound_and_gives_each_owner_only_its_own(steps):
    store = ResponseStore(15_000, 100)
    added = {}
    for number, (action, owner, texts, earlier) in enumerate(steps):
        if action == "add" and store.add(owner, str(number), record(texts, f"msg_{number}")):
            added[owner, str(number)] = record(texts, f"msg_{number}")
            assert store.get(owner, str(number)) == added[owner, str(number)]
        elif action == "get":
            assert store.get(owner, str(earlier)) in (None, added.get((owner, str(earlier))))
            assert store.find_items(owner, [f"msg_{earlier}"]) == [None] or (owner, str(earlier)) in added
        elif action == "delete":
            store.delete(owner, str(earlier))
            added.pop((owner, str(earlier)), None)
        assert store.num_bytes <= store.max_bytes
    for key in added:
        store.delete(*key)
    assert (store.num_bytes, store.num_responses) == (0, 0)
