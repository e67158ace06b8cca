"""Direct callers among themselves: their shares, their places and their turns. `test_named_keys.py` has real ports."""

import asyncio
import threading
from collections import Counter

import pytest

from tests.support.engines import engine_for, replanned
from tokenloom_proto.errors import Overloaded
from tokenloom_proto.key_file import NO_KEY, Key
from tokenloom_proto.key_limits import Limiter
from tokenloom_proto.rotation import RotatingSemaphore, RotatingWorker
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.rpc.callers import ROUTER, Call, Caller
from tokenloom_shard.rpc.pacing import WRITES_PER_PASS, WritePacer
from tokenloom_shard.rpc.paid_allowances import PaidAllowances
from tokenloom_shard.rpc.streams import Streams
from tokenloom_shard.settings import GrpcSettings

# A backlog of one connection, then a second connection of the same owner, and then another owner.
ARRIVALS = [("a", "1")] * 3 + [("a", "2"), ("b", "3")]
IN_ROTATION = [("a", "1"), ("b", "3"), ("a", "2"), ("a", "1"), ("a", "1")]


@pytest.fixture(scope="module")
def loaded(tiny):
    return engine_for(tiny, max_batch_size=4)


@pytest.fixture
def engine(loaded):
    return replanned(loaded)


def endless(count, **fields):
    return [pb.Sequence(id=id_, prompt_ids=[5], stopping={"ignore_eos": True}, **fields) for id_ in range(count)]


@pytest.mark.parametrize(
    ("peer", "shares_by_key", "path"),
    [
        ("ipv4:10.0.0.1:5000", False, ("grpc 10.0.0.1", "10.0.0.1:5000")),
        ("ipv6:%5B::1%5D:5000", False, ("grpc ::1", "[::1]:5000")),
        ("ipv4:10.0.0.1:5000", True, ("default", "10.0.0.1:5000")),
    ],
)
def test_a_caller_is_a_connection_of_a_key_or_else_of_a_host(peer, shares_by_key, path):
    assert Call(key=NO_KEY, shares_by_key=shares_by_key).caller(peer).path == path


def test_a_caller_cannot_send_the_salt_under_which_a_key_is_cached():
    """Not even without a group of its own, as on a shard whose router alone has the key file."""

    def cached_under(key, salt):
        sequence = pb.Sequence(cache_salt=salt)
        Caller("owner", "host:1", key).claim(sequence, request=1)
        return sequence.cache_salt

    of_alice = cached_under(Key("alice", cache_group="alice"), b"")
    for key in (NO_KEY, Key("bob", cache_group="bob")):
        assert cached_under(key, of_alice) != of_alice
    assert cached_under(NO_KEY, b"mine") == b"mine"


def test_more_calls_more_connections_and_a_claimed_share_buy_nothing(engine):
    """Alice has two connections, one of which tries everything. Bob comes through the router."""
    streams = Streams(engine, GrpcSettings(log_requests=False))
    names = {}

    def send(name, caller, sequences):
        stream = streams.open(caller)
        names[stream.handle] = name
        streams.prefill(stream, sequences)

    for call in range(20):
        claimed = {"owner": f"owner {call}", "client": f"client {call}", "crosses_priority": True}
        send("greedy", Caller("alice", "host:1"), endless(2, priority=2**63 - 1, share=claimed))
    send("modest", Caller("alice", "host:2"), endless(8))
    send("bob", ROUTER, endless(8, share={"owner": "bob", "request": 1}))
    tokens = Counter()
    for _ in range(400):
        for handle, outputs in engine.step().items():
            tokens[names[handle]] += sum(len(output.tokens) for output in outputs)
    shares = {name: count / tokens.total() for name, count in tokens.items()}
    assert shares == pytest.approx({"greedy": 0.25, "modest": 0.25, "bob": 0.5}, abs=0.05)


def test_a_flood_of_connections_leaves_another_owner_its_places_and_returns_its_own(engine):
    streams = Streams(engine, GrpcSettings(max_concurrent_requests=8, log_requests=False))

    def fill(caller):
        """Opens calls of one sequence each until one is refused."""
        opened = []
        with pytest.raises(Overloaded):
            while True:
                opened.append(streams.open(caller))
                streams.prefill(opened[-1], endless(1))
        return opened

    flood = [stream for port in range(100) for stream in fill(Caller("flood", f"host:{port}"))]
    newcomer = fill(Caller("newcomer", "other:1"))
    assert len(flood) <= 3 * 8
    assert len(newcomer) == 4
    assert streams.load().waiting_sequences == len(flood) + 4
    for stream in flood + newcomer:
        streams.close(stream)
    assert len(fill(Caller("flood", "host:0"))) == streams.load().waiting_sequences == 8


def test_a_worker_serves_callers_in_rotation_and_skips_what_was_cancelled():
    worker = RotatingWorker()
    started, may_go_on = threading.Event(), threading.Event()
    worker.submit(("first", ""), lambda: (started.set(), may_go_on.wait()))
    started.wait()
    order = []
    jobs = [worker.submit(path, lambda path=path: order.append(path)) for path in ARRIVALS]
    worker.submit(("c", ""), lambda: order.append("cancelled")).cancel()
    failing = worker.submit(("d", ""), lambda: 1 / 0)
    may_go_on.set()
    assert isinstance(failing.exception(), ZeroDivisionError)
    for job in jobs:
        job.result()
    assert order == IN_ROTATION


def test_a_lock_goes_round_the_callers_and_outlasts_those_that_leave():
    lock = RotatingSemaphore(1)
    order = []

    async def work(path):
        async with lock.held_by(path):
            order.append(path)
            await asyncio.sleep(0)

    async def play():
        async with lock.held_by(("first", "")):
            leaves_waiting, leaves_with_it = (asyncio.create_task(work((name, ""))) for name in "cd")
            tasks = [asyncio.create_task(work(path)) for path in ARRIVALS]
            await asyncio.sleep(0)
            leaves_waiting.cancel()
        leaves_with_it.cancel()
        await asyncio.wait_for(asyncio.gather(*tasks), 60)

    asyncio.run(play())
    assert order == IN_ROTATION


def test_a_newcomers_message_is_written_before_a_floods_backlog():
    pacer = WritePacer()
    order = []

    async def write(owner):
        await pacer.wait((owner, ""))
        order.append(owner)

    async def play():
        tasks = [asyncio.create_task(write(owner)) for owner in ["flood"] * 100 + ["newcomer"]]
        await asyncio.sleep(0)
        assert len(order) == WRITES_PER_PASS
        tasks.pop(50).cancel()
        await asyncio.wait_for(asyncio.gather(*tasks), 60)

    asyncio.run(play())
    assert (order.index("newcomer"), len(order)) == (WRITES_PER_PASS + 1, 100)


def test_a_sequence_waits_while_its_key_has_no_tokens_and_goes_on_by_itself():
    now = [0]
    account = Limiter(lambda: now[0]).account(Key("alice", tokens_per_minute=60_000))
    sequences = [pb.Sequence(id=7), pb.Sequence(id=8, generated_ids=[5] * 10, allowance=12)]

    async def play():
        granted = asyncio.Queue()
        allowances = PaidAllowances(account.admit(60_000 - 511, [9000, 9000]), sequences, granted.put_nowait)
        assert [sequence.allowance for sequence in sequences] == [256, 12]
        allowances.count(7, 200)
        assert allowances.ask(8, 9000) == 266
        assert granted.empty()
        now[0] = 1
        assert await asyncio.wait_for(granted.get(), 60) == {7: 456}
        allowances.close(is_refused=False)

    asyncio.run(play())
    spent = 60_000 - 511 + 200 - 1000  # the prompt and the reply, less a second's worth
    assert account.seconds_until(60_000) == pytest.approx(spent / 1000)
