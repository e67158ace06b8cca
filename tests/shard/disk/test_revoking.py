"""What a replica that is found to be wrong has saved is never served again."""

import time
from dataclasses import replace

import pytest

from tests.shard.disk.support import NO_LIMIT, answers, cached, cold, entries, served
from tests.support.corruption.agent import corrupt_pages
from tests.support.engines import engine_for, random_ids, replanned, sequence
from tests.support.models import save_tiny
from tokenloom_shard.disk.page_store import open_folder


@pytest.fixture(scope="module")
def other(tiny, tmp_path_factory):
    """A second replica, with memory of its own."""
    return engine_for(tiny, prefix_cache_dir=tmp_path_factory.mktemp("unused"))


def started(loaded, folder):
    store = replace(loaded.disk.store, folder=open_folder(folder, NO_LIMIT), trusted_since_ns=time.time_ns())
    return replanned(loaded, store=store)


def request(length=100):
    return sequence(random_ids(length), 4)


def with_wrong_pages_on_disk(loaded, folder):
    """The pages go wrong in memory, and are then saved with valid checksums."""
    wrong = started(loaded, folder)
    served(wrong, request())
    corrupt_pages(wrong)
    for entry in entries(folder):
        entry.unlink()
    served(wrong, request())
    return wrong


def revoke(engine):
    removed = engine.disk.revoke()
    engine.finish_saving(60)
    removed.result()


def test_a_sibling_forgets_the_wrong_pages_that_it_has_read(loaded, other, tmp_path):
    expected = cold(other, request())
    wrong = with_wrong_pages_on_disk(loaded, tmp_path)
    sibling = started(other, tmp_path)
    assert answers(served(sibling, request())) != expected

    revoke(wrong)
    served(wrong, request(200))  # for as long as it lives, it saves nothing more
    assert entries(tmp_path) == []
    assert answers(served(sibling, request())) == expected

    outputs = served(started(loaded, tmp_path), request())  # the sibling has saved the right ones
    assert (answers(outputs), cached(outputs)) == (expected, [96])


def test_a_sibling_does_not_write_them_back(loaded, other, tmp_path):
    wrong = with_wrong_pages_on_disk(loaded, tmp_path)
    sibling = started(other, tmp_path)

    sibling.add("reader", [sequence(random_ids(100), 70)])
    while not sibling.step():
        pass
    revoke(wrong)
    while sibling.planner.sequences:
        sibling.step()
    sibling.finish_saving(60)

    expected = cold(loaded, request())
    assert answers(served(started(loaded, tmp_path), request())) == expected
    assert answers(served(sibling, request())) == expected


def test_the_writer_of_wrong_pages_forgets_them_when_their_reader_is_blamed(loaded, other, tmp_path):
    expected = cold(other, request())
    writer = with_wrong_pages_on_disk(loaded, tmp_path)
    reader = started(other, tmp_path)
    assert answers(served(reader, request())) != expected
    revoke(reader)

    for _ in range(2):  # it learns of the revocation when it tries to save them again
        outputs = served(writer, request())
    assert answers(served(started(other, tmp_path), request())) == expected
    assert answers(outputs) == expected


def test_the_pages_of_earlier_weights_go_too_and_another_models_stay(tiny, tmp_path):
    folder = tmp_path / "cache"
    served(engine_for(tiny, prefix_cache_dir=folder, dtype="float16"), request())
    others = entries(folder)
    engine = engine_for(tiny, prefix_cache_dir=folder)
    served(engine, request())
    engine.update_weights(str(save_tiny(tmp_path / "new", seed=1)))
    served(engine, request())
    assert len(entries(folder)) == 9
    revoke(engine)
    assert entries(folder) == others


def test_a_sequence_that_bypasses_the_cache_neither_reads_nor_writes_the_disk(loaded, tmp_path):
    expected = cold(loaded, request(200))
    with_wrong_pages_on_disk(loaded, tmp_path)
    engine = started(loaded, tmp_path)
    uncached = request(200)
    uncached.bypass_cache = True
    assert answers(served(engine, uncached)) == expected
    assert (len(entries(tmp_path)), engine.load().cached_pages) == (3, 0)
