"""Fair shares as clients see them. A sample of a flood outlasts the timeout of whoever would wait for it."""

import contextlib
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.models import save_tiny
from tests.support.server import Server, wait_for

CAPACITY = 24
CONTEXT = 2**17
ENDLESS = {"prompt": "a", "max_tokens": CONTEXT - 10, "ignore_eos": True}
SHORT = {"prompt": "b", "max_tokens": 4, "ignore_eos": True}


@pytest.fixture(scope="module")
def running(smol, tmp_path_factory):
    model = save_tiny(tmp_path_factory.mktemp("long"), tokenizer_from=smol, max_position_embeddings=CONTEXT)
    keys = tmp_path_factory.mktemp("keys") / "keys.yaml"
    keys.write_text("alice: alice-value\nbob: bob-value\n")
    flags = ["--max-concurrent-requests", CAPACITY, "--max-batch-size", 4, "--num-threads", 1]
    with Server(model, "--api-keys-file", keys, *flags) as server:
        server.http.headers["authorization"] = "Bearer alice-value"
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def shared(running):
    yield running
    running.wait_until_idle()


def ask(server, key, **body):
    return server.http.post("/v1/completions", json=body, headers={"authorization": f"Bearer {key}-value"})


@contextlib.contextmanager
def left_open(server, key, **body):
    url = httpx.URL(server.url)
    data = json.dumps(body)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nx-api-key: {key}-value\r\nContent-Length: {len(data)}"
    with socket.create_connection((url.host, url.port)) as connection:
        connection.sendall(f"{head}\r\n\r\n{data}".encode())
        yield


def metric(server, name):
    (line,) = [line for line in server.http.get("/metrics").text.splitlines() if line.startswith(f"{name} ")]
    return float(line.split()[1])


def test_a_newcomer_is_answered_beside_two_requests_of_512_long_samples(shared):
    with left_open(shared, "alice", **ENDLESS, n=512), left_open(shared, "alice", **ENDLESS, n=512):
        wait_for(lambda: shared.load()["open_sequences"] == CAPACITY)
        assert metric(shared, "tokenloom_queue_room") == CAPACITY - 2
        for key, fields in [("alice", {}), ("alice", {"priority": -1}), ("alice", {"n": 3}), ("bob", {})]:
            reply = ask(shared, key, **SHORT, **fields).json()
            assert reply["usage"]["completion_tokens"] == 4 * fields.get("n", 1)


def test_a_key_that_fills_the_queue_is_refused_and_another_is_answered(shared):
    with contextlib.ExitStack() as flood:
        for _ in range(CAPACITY):
            flood.enter_context(left_open(shared, "alice", **ENDLESS, n=64))
        wait_for(lambda: metric(shared, "tokenloom_queue_room") == 0)
        assert [ask(shared, key, **SHORT).status_code for key in ("alice", "bob", "alice")] == [429, 200, 429]


def test_a_key_gets_no_more_tokens_by_sending_more_requests(shared):
    """Bob's tokens only grow with any delay, so this bounds them from below. test_equal_tokens.py bounds both keys'."""
    (shard,) = shared.children("tokenloom_shard")
    before = shared.load()["computed_tokens"]
    with ThreadPoolExecutor(8) as pool, contextlib.ExitStack() as flood:
        shard.suspend()  # so that neither has a head start
        try:
            flood.enter_context(left_open(shared, "bob", **ENDLESS, n=4))
            wait_for(lambda: metric(shared, "tokenloom_queue_room") == CAPACITY - 1)
            replies = [pool.submit(ask, shared, "alice", **SHORT | {"max_tokens": 120}) for _ in range(8)]
            wait_for(lambda: metric(shared, "tokenloom_queue_room") == CAPACITY - 9)
        finally:
            shard.resume()
        for_alice = sum(reply.result().json()["usage"]["completion_tokens"] for reply in replies)
        for_bob = shared.load()["computed_tokens"] - before - for_alice
    assert for_alice == 8 * 120
    assert for_bob > 0.7 * for_alice  # keys take turns of 128 tokens
