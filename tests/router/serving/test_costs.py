"""Requests that are cheap to send and could cost much. `benchmarks/costliest.py` has the times."""

import asyncio
import gc
import itertools
import json
import socket
import weakref

import httpx
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.models import save_tiny
from tests.support.server import Server, sse_events
from tokenloom_proto.errors import InvalidRequest, Overloaded
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.request import Request, ValidRequest
from tokenloom_router.serving.choice import Choice
from tokenloom_router.serving.sessions import TURN_TOKENS, Sessions
from tokenloom_text.stop_patterns import MAX_PATTERN_SIZE, StopPatterns
from tokenloom_text.tokenizer import Tokenizer

CONTEXT = 512
IDS = list(range(100, 16484))


@pytest.fixture(scope="module")
def small(tmp_path_factory, smol):
    folder = save_tiny(tmp_path_factory.mktemp("small"), tokenizer_from=smol, max_position_embeddings=CONTEXT)
    with Server(folder, "--num-threads", 1, "--max-concurrent-requests", 32) as server:
        yield server


def test_a_maximum_beyond_the_room_shrinks_on_openais_routes(small):
    long, endless = "1" * (CONTEXT - 50), {"logit_bias": {"81": 100}}
    asked = [{"role": "user", "content": long}]
    client = small.openai
    for reply in [
        client.completions.create(model="", prompt=long, max_tokens=32000, **endless),
        client.chat.completions.create(model="", messages=asked, max_tokens=32000, **endless),
        client.chat.completions.create(model="", messages=asked, max_completion_tokens=32000, **endless),
    ]:
        assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (CONTEXT, "length")
    reply = client.responses.create(model="", input=long, max_output_tokens=32000, extra_body=endless)
    assert (reply.usage.total_tokens, reply.status) == (CONTEXT, "incomplete")
    cut = client.completions.create(model="", prompt=long, max_tokens=32000, extra_body={"truncate_prompt_tokens": -1})
    assert cut.usage.prompt_tokens == len(long)
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        client.completions.create(model="", prompt="1" * CONTEXT, max_tokens=32000)
    for most, least in [(4, 5), (32000, 51)]:
        with pytest.raises(openai.BadRequestError, match="min_tokens"):
            client.completions.create(model="", prompt=long, max_tokens=most, extra_body={"min_tokens": least})


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/completions", {"prompt": "a", "n": 513, "logit_bias": dict.fromkeys(IDS, 1)}, "times the number"),
        ("/v1/completions", {"prompt": ["a"] * 513, "stop_token_ids": IDS}, "times the number"),
        ("/v1/completions", {"prompt": ["a"] * 4096, "bad_words": [f"w{i}" for i in range(1500)]}, "times the number"),
        ("/v1/completions", {"prompt": "a", "bad_words": ["1" * 1000] * 2048}, "`bad_words` may have 16384 tokens"),
        ("/v1/completions", {"prompt": "a" * 20_000, "n": 4096, "echo": True}, "`echo` would repeat"),
        ("/generate", {"text": "a", "sampling_params": {"stop_regex": "(.?){3000}"}}, "repetitions are written out"),
        (
            "/generate",
            {"text": "a", "sampling_params": {"stop_regex": [rf"\w{{200}}1-{i}" for i in range(64)]}},
            "`stop_regex` takes over 0.5 s to compile",
        ),
        (
            "/generate",
            {
                "text": "a",
                "sampling_params": {"stop_regex": [rf"(.?){{400}}\x00{i}" for i in range(64)], "max_new_tokens": 500},
            },
            "`stop_regex` takes over 0.5 ms a token",
        ),
        (
            "/generate",
            {
                "text": "a",
                "sampling_params": {"n": 4096, "max_new_tokens": 500},
                "return_logprob": True,
                "token_ids_logprob": IDS[:1024],
            },
            "alternatives of new tokens",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_products_of_sizes_are_bounded(small, path, body, cause):
    response = small.post(path, **body)
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


def test_clients_that_leave_during_validation_give_their_places_back(small):
    url = httpx.URL(small.url)
    body = json.dumps({"prompt": ["1" * 30_000] * 30, "truncate_prompt_tokens": 5}).encode()
    for _ in range(40):  # more than there are places
        with socket.create_connection((url.host, url.port)) as client:
            client.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % len(body) + body)
            small.post("/v1/completions", prompt="a", max_tokens=1).raise_for_status()
    assert len(small.post("/tokenize", prompt="1" * 70_000).json()["tokens"]) == 70_000


def test_json_lines_share_one_budget(small):
    def send(records):
        body = "\n".join(map(json.dumps, records))
        return small.http.post("/invocations", content=body, headers={"content-type": "application/jsonlines"})

    def stopped_by(pattern):
        return {"text": "a", "sampling_params": {"stop_regex": pattern, "max_new_tokens": 1}}

    refusal = send(stopped_by(rf"\w{{200}}-{number}") for number in range(200))
    assert refusal.status_code == 400 and "to compile" in refusal.text
    *good, bad = send([*[stopped_by(r"\w{200}")] * 50, stopped_by("(")]).text.splitlines()
    assert all("meta_info" in line for line in good) and len(good) == 50 and "cannot be used" in bad
    refusal = send([{"prompt": "a", "max_tokens": 1, "n": 300, "stop_token_ids": IDS}] * 2)
    assert refusal.status_code == 400 and "times the number" in refusal.text


def test_what_prompts_share_reaches_every_one(small):
    fields = {"allowed_token_ids": [81, 82, 83], "logit_bias": {81: 100, 82: 50}, "bad_words": ["a"]}
    reply = small.post("/v1/completions", prompt=["x", "y", "z"], n=2, max_tokens=2, **fields).json()
    assert [choice["text"] for choice in reply["choices"]] == ["bb"] * 6
    params = {"logit_bias": {81: 100}, "stop_regex": "a{3}"}
    others = {"logit_bias": {82: 100}, "stop_token_ids": [82]}
    for given_params, texts in [(params, ["aaa", "aaa"]), ([params, others], ["aaa", ""])]:
        replies = small.post("/generate", text=["x", "y"], sampling_params=given_params).json()
        assert [reply["text"] for reply in replies] == texts


def test_a_long_event_is_the_same_as_the_whole_reply(small):
    body = {"prompt": IDS[:400], "max_tokens": 1, "temperature": 0, "echo": True, "logprobs": 100}
    whole = small.post("/v1/completions", **body, prompt_logprobs=100)
    event, _ = sse_events(small.post("/v1/completions", **body, prompt_logprobs=100, stream=True).text)
    [choice] = whole.json()["choices"]
    assert len(whole.content) > 2**21 and event["choices"] == [choice]
    assert {len(values) for values in choice["logprobs"].values()} == {401}


def test_tgi_counts_a_long_text_in_bytes(small):
    text = "1é" * 33_000
    spans = small.post("/tokenize", inputs=text).json()
    assert "".join(text.encode()[span["start"] : span["stop"]].decode() for span in spans) == text


@pytest.mark.parametrize(
    "pattern",
    [
        r"[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}",
        r"(\d{1,3}\.){3}\d{1,3}",
        r"(?i)final answer:\s*[a-d]\b",
        r"\\boxed\{[^}]{1,500}\}",
        r"\p{L}{20}\x{2000}",
        "a" * 1000,
    ],
    ids=lambda pattern: pattern[:20],
)
def test_usual_patterns_are_taken(pattern):
    assert StopPatterns([pattern]).search("") is None


def test_usual_patterns_match_however_slow_the_machine_is(monkeypatch):
    usual = StopPatterns([r"(\b\w+\b\W+){20}\n\n"])
    large = StopPatterns([r"(\b\w+\b\W+){30}\n\n"])
    monkeypatch.setattr("time.thread_time", itertools.count().__next__)
    assert usual.search("été " * 19) is None
    assert usual.search("été " * 20 + "\n\n")
    with pytest.raises(InvalidRequest, match="a token to match"):
        large.search("été " * 19)


@given(st.lists(st.integers(2, 60), min_size=2, max_size=4), st.sampled_from(["(%s){%d}", "%s{1,%d}", "(?x)%s { %d }"]))
def test_nested_repetitions_multiply(counts, form):
    pattern, size = "a", 1
    for count in counts:
        pattern = form % (pattern, count)
        size *= count
    if size > MAX_PATTERN_SIZE:
        with pytest.raises(InvalidRequest, match="written out"):
            StopPatterns([pattern])


def test_a_session_keeps_and_counts_only_ids_and_expires_unasked(smol, monkeypatch):
    monkeypatch.setattr("tokenloom_router.serving.sessions.MAX_SESSIONS", 2)

    async def main():
        sessions = Sessions()
        sessions.open("", "brief", 0.01)
        sessions.open("", "long")
        with pytest.raises(Overloaded, match="2 sessions are open"):
            sessions.open("", "third")
        choice = Choice(
            0, ValidRequest(Request(prompt="", hidden_states=True), pb.Sequence(prompt_ids=[5, 6])), 0, Tokenizer(smol)
        )
        sessions.add(sessions.find("", "brief"), "turn", None, choice)
        choice.add(pb.Output(tokens=[pb.Token(id=7)], hidden_states=bytes(1000)))
        sessions.settle(choice)
        kept = weakref.ref(choice)
        del choice
        gc.collect()
        assert (kept(), sessions.num_tokens) == (None, TURN_TOKENS + 3)
        await asyncio.sleep(0.05)
        assert (sessions.num_tokens, sessions.find("", "brief")) == (0, None)
        sessions.open("", "third")

    asyncio.run(main())
