"""Several shard groups behind one router."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from tests.support.engines import random_ids
from tests.support.models import save_adapter, save_tiny
from tests.support.server import ROUTER, SHARD, Server, is_gone, sse_events, wait_for
from tokenloom_proto.errors import GenerationFailed, InvalidRequest
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.dispatch import fleet as fleet_module
from tokenloom_router.dispatch.fleet import Fleet
from tokenloom_router.dispatch.queue import Queue
from tokenloom_router.dispatch.replica import Replica
from tokenloom_router.request import Route
from tokenloom_router.settings import RouterSettings

ADMIN = {"Authorization": "Bearer boss"}


@pytest.fixture(scope="module")
def pair(tiny_chat):
    with Server(tiny_chat, "--replicas", 2, "--admin-key", "boss") as server:
        yield server


def ask(server, ids, new=4, seed=0, **fields):
    params = {"max_new_tokens": new, "ignore_eos": True, "sampling_seed": seed, "repetition_penalty": 1.3}
    return server.post("/generate", input_ids=ids, sampling_params=params, **fields)


def replicas(server):
    return server.http.get("/info").json()["replicas"]


def steps_taken(server, work):
    before = [each["load"]["steps"] for each in replicas(server)]
    work()
    return [each["load"]["steps"] - steps for each, steps in zip(replicas(server), before, strict=True)]


def test_prefixes_find_their_replica_and_spread_over_both(pair):
    prompts = [random_ids(640, i % 8) + random_ids(20, 100 + i) for i in range(64)]

    def hit_rate(**fields):
        assert pair.http.post("/flush_cache", headers=ADMIN).status_code == 200
        with ThreadPoolExecutor(8) as pool:
            replies = list(pool.map(lambda ids: ask(pair, ids, **fields).json()["meta_info"], prompts))
        rates.append(sum(reply["cached_tokens"] for reply in replies) / sum(map(len, prompts)))

    rates = []
    assert all(steps_taken(pair, hit_rate))
    assert steps_taken(pair, lambda: hit_rate(data_parallel_rank=1))[0] == 0
    print(f"hit rates: {rates[0]:.3f} on two replicas, {rates[1]:.3f} on one")
    assert rates[0] > rates[1] - 0.05 > 0.75
    assert "must be below 2" in ask(pair, [5], data_parallel_rank=2).text
    assert "--role prefill" in ask(pair, [5], bootstrap_room=1).text


def test_a_session_stays_on_its_replica(pair):
    def converse():
        id_ = pair.post("/open_session", capacity_of_str_len=100).json()
        for turn in range(4):  # too short for their prefixes to count
            assert ask(pair, [5 + turn], session_params={"id": id_}).status_code == 200

    assert steps_taken(pair, converse).count(0) == 1
    assert all(steps_taken(pair, lambda: [ask(pair, [5 + turn]) for turn in range(4)]))


def test_killing_a_replica_changes_no_answer_and_it_returns_up_to_date(pair, tiny_chat, smol, tmp_path):
    (tmp_path / "new").mkdir()
    weights, adapter = save_tiny(tmp_path / "new", tokenizer_from=smol, seed=1), save_adapter(tmp_path / "a", tiny_chat)
    for path, body in [
        ("/update_weights_from_disk", {"model_path": str(weights)}),
        ("/load_lora_adapter", {"lora_name": "a", "lora_path": str(adapter)}),
    ]:
        assert pair.http.post(path, json=body, headers=ADMIN).status_code == 200

    def run(i, new=200, **fields):
        fields |= {"return_logprob": True, "logprob_start_len": 0, "lora_path": "a" * (i % 2), "stream": i % 4 < 2}
        reply = ask(pair, random_ids(30 + 40 * i, i), new, i, **fields)
        assert reply.status_code == 200, reply.text
        meta = (sse_events(reply.text)[-2] if fields["stream"] else reply.json())["meta_info"]
        return meta["input_token_logprobs"], meta["output_token_logprobs"], meta["finish_reason"]

    with ThreadPoolExecutor(12) as pool:
        expected, victim = list(pool.map(run, range(12))), pair.children("tokenloom_shard")[0]
        first = [each["load"]["steps"] for each in replicas(pair)]
        answers = pool.map(run, range(12))
        wait_for(
            lambda: all(each["load"]["steps"] > steps + 10 for each, steps in zip(replicas(pair), first, strict=True))
        )
        victim.kill()
        wait_for(lambda: is_gone(victim) and not all(each["serving"] for each in replicas(pair)))
        assert pair.http.get("/health").status_code == 200
        assert list(answers) == expected
    wait_for(lambda: all(each["serving"] for each in replicas(pair)))
    assert [run(1, 5, data_parallel_rank=rank)[1] for rank in (0, 1)] == [expected[1][1][:5]] * 2
    pair.wait_until_idle()
    assert "Traceback" not in pair.log


@pytest.mark.slow
def test_a_shard_that_stops_under_load_fails_no_request(tiny_chat):
    starting = [Server(tiny_chat, command=SHARD) for _ in range(2)]
    with starting[0] as first, starting[1] as second:
        shards = ",".join(first.grpc_addresses + second.grpc_addresses)
        with Server(tiny_chat, "--shards", shards, command=ROUTER) as router, ThreadPoolExecutor(6) as pool:
            wait_for(lambda: all(each["serving"] for each in replicas(router)))
            texts = pool.map(lambda i: ask(router, [5, 6], 40).json()["text"], range(60))
            wait_for(lambda: replicas(router)[0]["load"]["steps"] > 40)
            first.process.terminate()
            assert len(set(texts)) == 1
            assert first.process.wait(20) == 0


def test_a_dns_name_is_followed_as_it_changes(tiny_chat, monkeypatch):
    async def follow(port):
        async def until(addresses):
            async with asyncio.timeout(30):
                while [replica.address for replica in fleet.serving] != addresses or len(fleet.replicas) != len(hosts):  # noqa: ASYNC110
                    await asyncio.sleep(0.01)

        fleet = Fleet([f"dns:///shards.test:{port}"], {}, RouterSettings())
        running = asyncio.create_task(fleet.run(Queue(fleet, 8)))
        await until([])
        hosts[:] = ["127.0.0.1"]
        await until([f"127.0.0.1:{port}"])
        hosts[:] = ["127.0.0.2"]  # nothing listens there
        await until([])
        hosts[:] = ["127.0.0.2", "127.0.0.1"]
        await until([f"127.0.0.1:{port}"])
        running.cancel()

    with Server(tiny_chat, command=SHARD) as shard:
        hosts = []
        monkeypatch.setattr(fleet_module, "LOOKUP_S", 0.02)
        monkeypatch.setattr(fleet_module.socket, "getaddrinfo", lambda *_, **__: [(0, 0, 0, "", (h, 0)) for h in hosts])
        asyncio.run(follow(shard.grpc_addresses[0].rpartition(":")[2]))


class Scripted:
    """A replica whose outputs the test writes."""

    def __init__(self, fingerprint, role="both"):
        limits = pb.Limits(max_batch_size=8, max_stream_sequences=64, max_total_tokens=99)
        self.info, self.address, self.got = pb.InfoResponse(fingerprint=fingerprint, limits=limits), str(id(self)), []
        self.info.role = role
        self.prefill = self.got.extend
        self.fingerprint = lambda adapter: (fingerprint, adapter)


@pytest.mark.parametrize("fingerprints", ["aaa", "aba", "ab"])
def test_a_sequence_resumes_once_on_the_same_fingerprint_and_repeats_nothing(fingerprints):
    async def lose(replica):
        fleet.serving.remove(replica)
        queue.on_lost(replica)
        await asyncio.sleep(0.05)

    async def run():
        for replica in fleet.serving:
            queue.on_joined(replica)
        queue.add(pb.Sequence(prompt_ids=[5, 6, 7, 8], logprobs=pb.Logprobs(prompt_from=1)), Route(), seen.append)
        await asyncio.sleep(0)
        first, scored = fleet.serving[0], [pb.Token(id=id_) for id_ in (6, 7, 8)]
        queue.on_outputs(first, [pb.Output(id=first.got[0].id, prompt_tokens=scored[:2], hidden_states=b"ab")])
        await lose(first)
        if fingerprints != "ab":
            [second] = [replica for replica in fleet.serving if replica.got]
            assert second.info.fingerprint == "a"
            queue.on_outputs(second, [pb.Output(id=second.got[0].id, prompt_tokens=scored, hidden_states=b"abc")])
            await asyncio.sleep(0.05)
            assert (list(seen[1].prompt_tokens), seen[1].hidden_states) == (scored[2:], b"c")
            await lose(second)
        assert isinstance(seen[-1], GenerationFailed)
        assert not any(replica.got for replica in fleet.serving)

    fleet = SimpleNamespace(serving=list(map(Scripted, fingerprints)), replicas=fingerprints, stuck=set())
    queue, seen = Queue(fleet, 8), []
    asyncio.run(run())


async def scripted(replicas, sequences, deliver=lambda _: None, stuck=()):
    fleet = SimpleNamespace(serving=list(replicas), replicas=replicas, stuck=set(stuck))
    queue = Queue(fleet, 64)
    for replica in replicas:
        queue.on_joined(replica)
    for sequence in sequences:
        queue.add(sequence, Route(), deliver)
    await asyncio.sleep(0)
    return fleet, queue


def test_each_replica_gets_ids_without_gaps():
    pair = [Scripted("a"), Scripted("a")]
    asyncio.run(scripted(pair, [pb.Sequence(prompt_ids=[5]) for _ in range(6)]))
    assert [[one.id - replica.got[0].id for one in replica.got] for replica in pair] == [[0, 1, 2]] * 2


def test_a_stuck_replica_gets_work_only_if_there_is_no_other():
    stuck, sound = Scripted("a"), Scripted("a")
    for replicas in ([stuck, sound], [stuck]):
        asyncio.run(scripted(replicas, [pb.Sequence(prompt_ids=[5]) for _ in range(3)], stuck=[stuck]))
    assert (len(stuck.got), len(sound.got)) == (3, 3)


def test_sequences_that_wait_for_others_leave_room():
    async def run():
        first, second, decode = Scripted("a"), Scripted("a"), Scripted("a", "decode")
        fleet, queue = await scripted([first], [pb.Sequence(prompt_ids=[5]) for _ in range(16)])
        queue.on_outputs(first, [pb.Output(id=one.id, tokens=[pb.Token()] * 256) for one in first.got])  # never read
        fleet.serving[:] = [second]
        queue.on_joined(second)
        queue.on_lost(first)
        queue.add(pb.Sequence(prompt_ids=[5]), Route(), print)
        half = pb.Transfer(room="r", source="prefill:1")
        await scripted([decode], [pb.Sequence(prompt_ids=[5], transfer=half) for _ in range(17)])
        assert (len(second.got), len(decode.got)) == (17, 17)

    asyncio.run(run())


def test_an_allowance_waits_for_its_own_sequence_and_for_no_other():
    async def arrive(delay_s, request, metadata):
        await asyncio.sleep(delay_s)
        await arrived.put(request)

    async def run():
        replica = Replica("unix:unused", "", RouterSettings())
        replica._stub = SimpleNamespace(Prefill=partial(arrive, 0.02), Allow=partial(arrive, 0))
        replica.prefill([pb.Sequence(id=2)])
        replica.allow({1: 5, 2: 6})
        assert [await arrived.get() for _ in range(3)] == [
            pb.AllowRequest(allowances={1: 5}),
            pb.PrefillRequest(sequences=[pb.Sequence(id=2)]),
            pb.AllowRequest(allowances={2: 6}),
        ]

    arrived = asyncio.Queue()
    asyncio.run(run())


def test_another_model_is_kept_out_while_the_others_are_away():
    def replica(vocab_size):
        info = pb.InfoResponse(tasks=[pb.TASK_GENERATE], vocab_size=vocab_size)
        return SimpleNamespace(
            address="a:1",
            is_local=False,
            adapters={},
            is_serving=False,
            is_leaving=False,
            ask_info=AsyncMock(return_value=info),
            open=AsyncMock(),
        )

    fleet = Fleet([], {}, RouterSettings())
    fleet.replicas = ours, other = [replica(300), replica(400)]
    asyncio.run(fleet._join(ours))
    ours.is_serving = False
    with pytest.raises(InvalidRequest, match="vocab_size"):
        asyncio.run(fleet._join(other))
