"""The queue, disconnects and bodies, on a server with small limits."""

import contextlib
import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.server import Server, wait_for

LONG = {"prompt": "Hi", "max_tokens": 8000, "ignore_eos": True}


@pytest.fixture(scope="module")
def small():
    with Server("--max-concurrent-requests", 4, "--max-batch-size", 1, "--payload-limit", 100_000) as running:
        yield running
        assert "Traceback" not in running.log


def test_a_full_queue_refuses_and_every_slot_returns(small):
    with contextlib.ExitStack() as connections:
        for stream in (True, False, True, False):  # running, waiting in the shard, and two in the router
            connections.enter_context(small.raw_post("/v1/completions", **LONG, stream=stream))
        wait_for(lambda: small.load()["open_sequences"] == 4)
        with ThreadPoolExecutor(10) as pool:
            refusals = list(pool.map(lambda _: small.post("/generate", inputs="Hi"), range(50)))
        assert {(r.status_code, r.json()["error_type"]) for r in refusals} == {(429, "overloaded")}
        for path, body, status in [
            ("/v1/completions", {"prompt": "Hi", "stream": True}, 429),
            *((path, {"never": "parsed"}, 429) for path in ("/v1/chat/completions", "/v1/messages", "/v1/responses")),
            ("/generate", {"text": "Hi"}, 503),  # as SGLang answers
            ("/generate_stream", {"inputs": "Hi"}, 200),  # as TGI does
        ]:
            reply = small.post(path, **body)
            assert (reply.status_code, reply.headers["retry-after"], "overloaded" in reply.text) == (status, "1", True)
        assert {small.http.get(path).status_code for path in ("/health", "/readyz", "/livez", "/ping")} == {200}
        before = small.load()["steps"]
    small.wait_until_idle()
    assert small.load()["steps"] < before + 2000


def test_streams_closed_before_their_first_byte(small):
    for _ in range(50):
        with small.raw_post("/v1/completions", **LONG, stream=True):
            pass
    wait_for(lambda: small.post("/generate", inputs="Hi").status_code == 200)
    small.wait_until_idle()


def test_a_call_larger_than_the_queue_is_fed_in_gradually(small):
    reply = small.post("/v1/completions", prompt=["a", "b", "c"], n=4, max_tokens=2, ignore_eos=True).json()
    assert (len(reply["choices"]), reply["usage"]["completion_tokens"]) == (12, 24)


def test_json_lines_wait_for_room(small):
    lines = json.dumps({"prompt": "Hi", "n": 3, "max_tokens": 1}) + "\n"
    with small.raw_post("/v1/completions", **LONG, priority=9), ThreadPoolExecutor() as pool:
        headers = {"content-type": "application/jsonlines"}
        replies = list(
            pool.map(lambda _: small.http.post("/invocations", content=lines * 3, headers=headers), range(3))
        )
    assert [reply.text.count("text_completion") for reply in replies] == [3] * 3
    small.wait_until_idle()


def test_lower_priority_numbers_go_first(small):
    def finish_time(priority):
        small.post("/v1/completions", prompt="Hi", max_tokens=40, ignore_eos=True, priority=priority)
        return time.monotonic()

    with ThreadPoolExecutor() as pool, small.raw_post("/v1/completions", **LONG, priority=-9, n=2) as blocker:
        wait_for(lambda: small.load()["open_sequences"] == 2)
        patient = pool.submit(finish_time, 5)
        wait_for(lambda: small.load()["open_sequences"] == 3)
        urgent = pool.submit(finish_time, -5)
        wait_for(lambda: small.load()["open_sequences"] == 4)
        blocker.close()
    assert urgent.result() < patient.result()


@pytest.mark.parametrize(
    ("content", "status", "named"),
    [
        (b"", 422, "not valid JSON"),
        (b'{"inputs": "Hi",}', 422, "not valid JSON"),
        (b'{"inputs": "\\ud800"}', 200, "generated_text"),
        (b'{"inputs": "Hi", "parameters": {"temperature": NaN}}', 422, "not valid JSON"),
        ('{"inputs": "Hi"}'.encode("utf-16"), 422, "UTF-8"),
        (b"[" * 50_000, 422, "recursion limit"),
        (b"[]", 422, "JSON object"),
        (b" " * 100_001, 413, "100000 bytes"),
        (iter([b" " * 60_000] * 2), 413, "100000 bytes"),
        (b'\xef\xbb\xbf{"inputs": "Hi"}\r\n', 200, "generated_text"),
    ],
    ids=range(10),
)
def test_bodies(small, content, status, named):
    response = small.http.post("/generate", content=content)
    assert (response.status_code, named in response.text) == (status, True)


def test_a_foreign_page_is_refused(small):
    def status(origin):
        return small.http.post(
            "/generate", content=json.dumps({"inputs": "Hi"}), headers={"origin": origin}
        ).status_code

    assert (status("https://example.org"), status(small.url)) == (403, 200)


def test_a_slow_reader_pauses_only_its_own_sequences(tiny_chat):
    with Server("--model-id", tiny_chat, "--max-batch-size", 4) as server:
        call = LONG | {"max_tokens": 2000, "stream": True, "logprobs": 100, "n": 8}
        with server.raw_post("/v1/completions", **call):

            def is_stalled():
                before = server.load()
                time.sleep(0.5)
                return before["steps"] and server.load() == before

            wait_for(is_stalled)
            assert server.load()["open_sequences"] == 8
            reply = server.post("/v1/completions", **LONG | {"max_tokens": 1000}).json()
            assert reply["usage"]["completion_tokens"] == 1000
        server.wait_until_idle()


@pytest.mark.slow
def test_a_reader_that_has_stopped_loses_its_place_but_one_that_pauses_does_not(tiny_chat):
    with Server(tiny_chat, "--max-concurrent-requests", 1, "--download-timeout", 2, "--num-threads", 1) as server:
        call = LONG | {"max_tokens": 1000, "stream": True, "logprobs": 100}
        with server.raw_post("/v1/completions", **call | {"n": 100}):
            wait_for(lambda: server.load()["open_sequences"])
            assert server.post("/generate", inputs="Hi").status_code == 429
            server.wait_until_idle()
            wait_for(lambda: "reason='download_timeout'" in server.log)
            assert server.post("/generate", inputs="Hi").status_code == 200
        with server.http.stream("POST", "/v1/completions", json=call | {"n": 2}) as reply:
            time.sleep(1)
            assert reply.read().endswith(b"data: [DONE]\n\n")
        assert "Traceback" not in server.log


def test_a_prompt_that_can_never_fit_does_not_block_the_queue(tiny_chat):
    with Server("--model-id", tiny_chat, "--max-batch-total-tokens", 256) as server:
        assert "is 256 tokens" in server.post("/v1/completions", prompt=[5] * 400).json()["error"]["message"]
        reply = server.post("/v1/completions", **LONG | {"max_tokens": 250, "n": 3}).json()
        assert reply["usage"]["completion_tokens"] == 750
        assert server.load()["preemptions"] > 0


def test_answers_are_the_same_alone_and_among_fifteen_others(server):
    def ask(i):
        call = {"prompt": f"Fact number {i}: " * (i + 1), "seed": 42, "temperature": i % 2, "logprobs": i % 4}
        return server.post("/v1/completions", **call).json()["choices"]

    alone = [ask(2), ask(13)]
    with ThreadPoolExecutor(16) as pool:
        together = list(pool.map(ask, range(16)))
    assert [together[2], together[13]] == alone
