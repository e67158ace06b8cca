"""Several shard groups behind one router."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.router.dispatch.scripted import supervised, until
from tests.support.engines import random_ids
from tests.support.models import save_adapter, save_tiny
from tests.support.server import ROUTER, SHARD, Server, is_gone, sse_events, wait_for
from tokenloom_router.dispatch import supervisor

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
        def serves(*addresses):
            return tuple(one.address for one in fleet.serving) == addresses and len(fleet.replicas) == len(hosts)

        async with supervised([f"dns:///shards.test:{port}"]) as (fleet, _):
            await until(serves)
            hosts[:] = ["127.0.0.1"]
            await until(lambda: serves(f"127.0.0.1:{port}"))
            hosts[:] = ["127.0.0.2"]  # nothing listens there
            await until(serves)
            hosts[:] = ["127.0.0.2", "127.0.0.1"]
            await until(lambda: serves(f"127.0.0.1:{port}"))

    with Server(tiny_chat, command=SHARD) as shard:
        hosts = []
        monkeypatch.setattr(supervisor, "LOOKUP_S", 0.02)
        monkeypatch.setattr(supervisor.socket, "getaddrinfo", lambda *_, **__: [(0, 0, 0, "", (h, 0)) for h in hosts])
        asyncio.run(follow(shard.grpc_addresses[0].rpartition(":")[2]))
