"""The two things that keep long work away from the event loop: the workers, and JSON that is written in pieces."""

import asyncio
import json
import threading

import pydantic_core
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenloom_router import workers
from tokenloom_router.http.long_json import PIECE_BYTES, growing_list, json_pieces, long_list
from tokenloom_router.workers import TIER_SLOTS, give_way, off_loop, work_for


def test_short_jobs_pass_long_ones_and_cancelled_ones_end():
    started, ended = [], []

    def endless(number):
        started.append(number)
        try:
            while True:
                give_way(expected_s=10)
        finally:
            ended.append(number)

    async def main():
        jobs = [asyncio.create_task(off_loop(endless, number)) for number in range(20)]
        assert await off_loop(sum, [1, 2]) == 3
        while len(started) < 20:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        assert not ended
        for job in jobs:
            job.cancel()
        while len(ended) < 20:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        await off_loop(give_way, 10)  # the last tier's slot is free again

    asyncio.run(asyncio.wait_for(main(), 60))


@pytest.mark.parametrize(("tier", "expected_s"), [(0, 0), (1, 0.005)])
def test_jobs_that_stop_giving_way_do_not_keep_others_out(tier, expected_s):
    release = threading.Event()
    stuck = []

    def block():
        give_way(expected_s)
        stuck.append(True)
        release.wait()

    def fail():
        give_way(expected_s)
        raise ZeroDivisionError

    async def main():
        jobs = [asyncio.create_task(off_loop(block)) for _ in range(TIER_SLOTS[tier])]
        try:
            while len(stuck) < len(jobs):  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            with pytest.raises(ZeroDivisionError):
                await off_loop(fail)
            assert not any(job.done() for job in jobs)
        finally:
            release.set()
        await asyncio.gather(*jobs)

    asyncio.run(asyncio.wait_for(main(), 60))


def test_many_tiny_jobs_start_in_one_iteration_of_the_event_loop():
    together = threading.Barrier(17)

    async def main():
        jobs = [asyncio.create_task(off_loop(together.wait, 60)) for _ in range(16)]
        await asyncio.sleep(0)
        together.wait(60)
        await asyncio.gather(*jobs)

    asyncio.run(main())


def test_keys_take_turns_and_a_cancelled_job_keeps_no_slot(monkeypatch):
    monkeypatch.setattr(workers, "TIER_SLOTS", (1, 1, 1, 1))
    monkeypatch.setattr(workers, "OVERSTAY_S", 3600)
    ran = []

    async def job(key_name):
        work_for(key_name)
        await off_loop(ran.append, key_name)

    async def main():
        jobs = [asyncio.create_task(job(key_name)) for key_name in "aaaaacbb"]
        await asyncio.sleep(0)
        jobs[5].cancel()
        await asyncio.wait(jobs)

    asyncio.run(asyncio.wait_for(main(), 60))
    assert "".join(ran) == "aababaa"


def lazily(value):
    if isinstance(value, list):
        return long_list(map(lazily, value))
    return {key: lazily(item) for key, item in value.items()} if isinstance(value, dict) else value


LEAVES = st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()


@given(st.recursive(LEAVES, lambda values: st.lists(values) | st.dictionaries(st.text(), values)))
def test_long_lists_are_written_as_lists(value):
    assert b"".join(json_pieces(lazily(value))) == pydantic_core.to_json(value)


def test_a_growing_list_renders_each_item_once_and_in_small_pieces():
    items, rendered = [], []
    growing = growing_list(items, lambda item: rendered.append(item) or [item])
    for count in (0, 1, 0, 100_000, 3):
        items += range(count)
        pieces = list(json_pieces({"all": growing}))
        assert json.loads(b"".join(pieces)) == {"all": [[item] for item in items]}
        assert max(map(len, pieces)) < 4 * PIECE_BYTES
    assert rendered == items
