"""A key's limits on a clock of our own, and what keys share of the router's memory."""

import asyncio
import random
from dataclasses import replace

import pytest

from tokenloom_proto.allowances import ALLOWANCE_TOKENS
from tokenloom_proto.errors import InvalidRequest, Overloaded, RateLimited
from tokenloom_proto.key_file import Key
from tokenloom_proto.key_limits import Limiter
from tokenloom_router.memory_pool import MemoryPool
from tokenloom_router.serving.response_store import Item, Record, ResponseStore
from tokenloom_router.serving.sessions import Sessions

KEY = Key("alice", tokens_per_minute=6000)  # 100 a second


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def wait_for_tokens(account, num_prompt_tokens, max_new_tokens=(0,)):
    with pytest.raises(RateLimited) as raised:
        account.admit(num_prompt_tokens, max_new_tokens)
    return raised.value.retry_after_s


def test_retry_after_is_the_first_second_at_which_the_request_passes():
    clock = Clock()
    account = Limiter(clock).account(KEY)
    account.admit(6000, [0]).close()
    assert wait_for_tokens(account, 1050) == 11
    clock.now += 10
    assert wait_for_tokens(account, 1050) == 1
    clock.now += 1
    account.admit(1050, [0])
    clock.now += 3600  # idling earns a minute's worth at most
    account.admit(6000, [0])
    assert wait_for_tokens(account, 100) == 1


def test_only_what_was_used_is_charged():
    account = Limiter(Clock()).account(KEY)
    meter = account.admit(1000, [32000, 32000])
    meter.finish(0, 40)
    assert meter.advance(1, 60) == 0
    meter.close()
    meter.close(is_refused=True)
    account.admit(2000, [500]).close(is_refused=True)
    assert wait_for_tokens(account, 6000) == 11


@pytest.mark.parametrize(("num_prompt_tokens", "max_new_tokens"), [(6001, [1]), (10, [1000] * 512)])
def test_a_request_that_could_never_start_is_not_told_to_wait(num_prompt_tokens, max_new_tokens):
    with pytest.raises(InvalidRequest, match="6000 tokens a minute"):
        Limiter(Clock()).account(KEY).admit(num_prompt_tokens, max_new_tokens)


@pytest.mark.parametrize("seed", range(3))
def test_many_long_streams_stay_within_one_lead_of_the_limit_and_use_it_all(seed):
    rng = random.Random(seed)
    clock = Clock()
    account = Limiter(clock).account(KEY)
    streams = []  # each a meter, an index, and the tokens generated
    num_tokens = 0
    while clock.now < 180:
        clock.now += rng.random()
        num_prompt_tokens, n = rng.randint(1, 300), rng.randint(1, 8)
        try:
            meter = account.admit(num_prompt_tokens, [10**6] * n)
        except RateLimited:
            pass
        else:
            streams += [[meter, index, ALLOWANCE_TOKENS] for index in range(n)]  # each runs to its allowance at once
            num_tokens += num_prompt_tokens + n * ALLOWANCE_TOKENS
        for stream in rng.sample(streams, len(streams)):
            if not stream[0].advance(stream[1], stream[2]):
                stream[2] += ALLOWANCE_TOKENS
                num_tokens += ALLOWANCE_TOKENS
        assert num_tokens <= 6000 + 100 * clock.now + ALLOWANCE_TOKENS
    assert num_tokens >= 6000 + 100 * 178


def test_an_account_outlasts_changes_to_its_key():
    limiter = Limiter(Clock())
    limiter.account(KEY).open_request()
    limiter.account(KEY).admit(6000, [0])
    account = limiter.account(replace(KEY, max_open_requests=1))
    with pytest.raises(RateLimited, match="open requests"):
        account.open_request()
    account.close_request()
    account.open_request()
    assert wait_for_tokens(account, 500) == 5
    assert wait_for_tokens(limiter.account(replace(KEY, tokens_per_minute=60)), 1) <= ALLOWANCE_TOKENS + 1
    assert limiter.account(Key("alice")).admit(10**9, [1]) is None


def test_one_key_cannot_fill_the_memory_of_open_requests():
    pool = MemoryPool(100)
    assert sum(pool.try_hold("alice", 10, 0) for _ in range(10)) == 5
    assert pool.try_hold("bob", 50, 0)
    assert not pool.try_hold("carol", 1, 0)
    pool = MemoryPool(100)
    assert sum(pool.try_hold("", 10, 0) for _ in range(11)) == 10


def test_a_busy_key_pushes_out_only_its_own_responses():
    store = ResponseStore(20_000, 100, evicts_by_owner=True)
    for number, owner in enumerate(["quiet"] + ["busy"] * 50):
        assert store.add(owner, str(number), Record(b"{}", b"{}", [Item(b"%d" % number)], []))
    assert store.get("quiet", "0") and store.get("busy", "50") and not store.get("busy", "1")
    assert not store.add("busy", "large", Record(b"{}", b"{}", [Item(bytes(17_000))], []))
    assert store.delete("quiet", "0")
    assert store.num_bytes == 0


def test_a_key_with_all_the_sessions_makes_room_for_another(monkeypatch):
    monkeypatch.setattr("tokenloom_router.serving.sessions.MAX_SESSIONS", 4)

    async def main():
        sessions = Sessions()
        for tenant, id_ in [*(("alice", id_) for id_ in "abcd"), ("bob", "a"), ("bob", "b")]:
            sessions.open(tenant, id_)
        assert [id_ for id_ in "abcd" if sessions.find("alice", id_)] == ["c", "d"]
        for tenant in ("alice", "bob"):
            with pytest.raises(Overloaded):
                sessions.open(tenant, "e")

    asyncio.run(main())
