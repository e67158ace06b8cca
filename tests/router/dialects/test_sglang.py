import json
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file

from tests.support.prompts import COUNTING
from tests.support.server import sse_events, wait_for

FRANCE = [504, 3575, 282, 4649, 314]
ENDLESS = {"max_new_tokens": 5000, "ignore_eos": True}


def generate(server, params=None, **body):
    body.setdefault("sampling_params", {"temperature": 0, "max_new_tokens": 4} | (params or {}))
    response = server.post("/generate", **body)
    assert response.status_code == 200, response.text
    return sse_events(response.text) if body.get("stream") else response.json()


def test_a_whole_reply_and_its_cumulative_stream(server):
    whole = generate(server, text=COUNTING, rid="r1", return_logprob=True)
    meta = whole["meta_info"]
    assert (whole["text"], len(whole["output_ids"]), meta["id"]) == (" six seven eight nine", 4, "r1")
    assert (meta["finish_reason"], meta["weight_version"]) == ({"type": "length", "length": 4}, "default")
    assert (meta["prompt_tokens"], meta["completion_tokens"], meta["input_token_logprobs"]) == (16, 4, [])
    *events, last, done = generate(server, {"max_new_tokens": 20}, text=COUNTING, return_logprob=True, stream=True)
    assert done == "[DONE]" and events and last["meta_info"]["e2e_latency"] > 0
    assert last["meta_info"]["output_token_logprobs"][:4] == meta["output_token_logprobs"]
    for event in events:
        assert last["text"].startswith(event["text"]) and event["meta_info"]["finish_reason"] is None
        assert event["output_ids"] == last["output_ids"][: event["meta_info"]["completion_tokens"]]
    assert len(generate(server, {"max_new_tokens": 20, "stream_interval": 10}, text=COUNTING, stream=True)) <= 3


@pytest.mark.parametrize(
    ("params", "text", "matched"),
    [
        ({"stop": "ven"}, " six se", "ven"),
        ({"stop": ["ven"], "no_stop_trim": True, "min_new_tokens": 4}, " six seven", "ven"),
        ({"stop_regex": "s.v"}, " six seven", "s.v"),
        ({"logit_bias": {"30": 100}, "stop_token_ids": [30]}, "", 30),
        ({"logit_bias": {"2": 100}}, "", 2),
        ({"logit_bias": {"30": 100}, "stop_token_ids": [30], "ignore_eos": True}, "....", None),
    ],
)
def test_stops(server, params, text, matched):
    reply = generate(server, params, text=COUNTING)
    meta = reply["meta_info"]
    assert (reply["text"], meta["finish_reason"].get("matched"), meta["matched_stop"]) == (text, matched, matched)


def test_batches_and_n(server):
    params = [{"max_new_tokens": 1}, {"max_new_tokens": 3, "temperature": 0}]
    replies = generate(server, input_ids=[[5], FRANCE], sampling_params=params, rid="b", return_logprob=[False, True])
    assert [(r["meta_info"]["id"], len(r["output_ids"])) for r in replies] == [("b_0", 1), ("b_1", 3)]
    assert ["output_token_logprobs" in r["meta_info"] for r in replies] == [False, True]
    assert len(generate(server, text=["one"])) == 1
    events = generate(server, {"n": 2}, text=["a", COUNTING], stream=True)[:-1]
    assert [event["meta_info"]["prompt_tokens"] for _, event in sorted({e["index"]: e for e in events}.items())] == [
        1,
        1,
        16,
        16,
    ]


def test_logprob_options(server):
    options = {"return_logprob": True, "top_logprobs_num": 2, "token_ids_logprob": [7042, 314], "return_entropy": True}
    meta = generate(server, input_ids=FRANCE, logprob_start_len=3, return_text_in_logprobs=True, **options)["meta_info"]
    first, second = meta["input_token_logprobs"]
    assert (first, second[1:]) == ([None, 4649, " France"], [314, " is"])
    assert meta["input_top_logprobs"][0] is meta["input_token_ids_logprobs"][0] is None
    assert meta["input_token_ids_logprobs"][1][1] == second
    assert (
        meta["output_token_logprobs"][0] == meta["output_top_logprobs"][0][0] == meta["output_token_ids_logprobs"][0][0]
    )
    assert len(meta["output_token_entropy"]) == 4 and min(meta["output_token_entropy"]) > 0

    reply = generate(server, {"max_new_tokens": 0}, input_ids=FRANCE, **options)
    assert (reply["text"], reply["meta_info"]["finish_reason"]) == ("", {"type": "length", "length": 0})
    paris = reply["meta_info"]["output_token_ids_logprobs"][0][0][0]
    assert paris == pytest.approx(meta["output_token_logprobs"][0][0], abs=1e-5)
    call = {"query": "The capital of", "items": [" France is", " Spain is"], "label_token_ids": [7042, 314]}
    assert server.post("/v1/score", **call).json()["scores"][0][0] == pytest.approx(math.exp(paris), abs=1e-5)
    assert list(map(sum, server.post("/v1/score", **call, apply_softmax=True).json()["scores"])) == pytest.approx(
        [1, 1]
    )


def test_input_embeds_and_hidden_states(server, smol):
    rows = load_file(smol / "model.safetensors")["model.embed_tokens.weight"][FRANCE].float().tolist()
    by_ids = generate(server, input_ids=FRANCE, return_hidden_states=True)
    (by_rows,) = generate(server, input_embeds=[rows], return_hidden_states=True)
    prompt, *steps = by_rows["meta_info"]["hidden_states"]
    assert (by_rows["text"], [prompt, *steps]) == (by_ids["text"], by_ids["meta_info"]["hidden_states"])
    assert ([len(row) for row in prompt], [len(row) for row in steps]) == ([576] * 5, [576] * 3)


def test_extra_key_and_flushing_split_the_cache(server):
    def cached(**body):
        return generate(server, input_ids=list(range(900, 940)), **body)["meta_info"]["cached_tokens"]

    assert [cached(), cached(), cached(extra_key="a"), cached(extra_key="a")] == [0, 32, 0, 32]
    assert server.http.get("/flush_cache").status_code == 200
    assert cached() == 0


def test_sessions(server):
    session = server.post("/open_session", capacity_of_str_len=1000).json()
    assert server.post("/open_session", session_id=session).status_code == 400

    def turn(rid, parent=None, **params):
        body = {"input_ids": [5, 6], "rid": rid, "session_params": {"id": session, "rid": parent} | params}
        return server.post("/generate", **body, sampling_params={"max_new_tokens": 3, "temperature": 0}).json()

    first, second = turn("a"), turn("b", "a")
    assert second["output_ids"] == generate(server, input_ids=[5, 6, *first["output_ids"], 5, 6])["output_ids"][:3]
    assert "`rid`" in turn("a", "b", replace=True)["error"]["message"]
    refused = {"text": "a", "return_logprob": True, "logprob_start_len": 50}
    assert server.post("/generate", **refused, session_params={"id": session, "replace": True}).status_code == 400
    later = [
        turn("c", "b"),
        turn("d", "b", drop_previous_output=True),
        turn("e", "b", offset=-4),
        turn("f", "a", replace=True),
    ]
    assert [reply["meta_info"]["prompt_tokens"] for reply in later] == [12, 9, 8, 7]
    assert "session_params.rid" in turn("g", "c")["error"]["message"]
    assert server.post("/close_session", session_id=session).status_code == 200
    assert "session_params.id" in turn("h")["error"]["message"]


def test_abort_by_prefix(server):
    with ThreadPoolExecutor() as pool:
        replies = pool.submit(generate, server, ENDLESS, text=["a", "b"], rid="job")
        wait_for(lambda: server.load()["running_sequences"] == 2)
        assert server.post("/abort_request", rid="job").status_code == 200
    assert [reply["meta_info"]["finish_reason"]["type"] for reply in replies.result()] == ["abort"] * 2
    server.wait_until_idle()


def test_a_background_request_survives_its_client(server):
    before = server.load()["computed_tokens"]
    with server.raw_post("/generate", input_ids=[5], background=True, sampling_params=ENDLESS | {"max_new_tokens": 60}):
        wait_for(lambda: server.load()["open_sequences"])
    server.wait_until_idle()
    assert server.load()["computed_tokens"] == before + 60


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"text": ""}, "`text`"),
        ({"text": None, "input_ids": []}, "`input_ids`"),
        ({"input_ids": [5]}, "exactly one"),
        ({"text": None, "input_embeds": [[0.5]]}, "576 numbers"),
        ({"text": None, "input_embeds": [[], [[1.0]]]}, "576 numbers"),
        ({"sampling_params": {"max_tokens": 5}}, "max_tokens"),
        ({"sampling_params": {"surprise": 5}}, "sampling_params.surprise"),
        ({"sampling_params": {"json_schema": "{"}}, "`json_schema`"),
        ({"sampling_params": {"stop_regex": "("}}, "`stop_regex`"),
        ({"sampling_params": [{}, {}]}, "`sampling_params`"),
        ({"return_logprob": True, "logprob_start_len": 1}, "`logprob_start_len`"),
        ({"return_logprob": True, "token_ids_logprob": [10**6]}, "`token_ids_logprob`"),
        ({"custom_labels": {"team": "a"}}, "--custom-labels"),
        *[
            ({name: value}, f"`{name}`")
            for name, value in json.loads(
                '{"return_bytes": true, "image_data": "x", "lora_path": "a", "bootstrap_room": 0, '
                '"custom_logit_processor": "{}", "data_parallel_rank": 1}'
            ).items()
        ],
    ],
    ids=str,
)
def test_refusals(server, body, named):
    response = server.post("/generate", **{"text": "Hi"} | body)
    assert (response.status_code, named in response.json()["error"]["message"]) == (400, True), response.text


def test_a_streams_refusal_is_its_event(server):
    error, done = generate(server, {"max_new_tokens": 9000}, text="Hi", stream=True)
    assert "maximum context length" in error["error"]["message"] and done == "[DONE]"


def test_info_and_health(server):
    assert server.http.get("/get_model_info").json()["is_generation"]
    assert server.http.get("/server_info").json()["tp_size"] == 1
    assert server.http.get("/health_generate").status_code == 200
    assert server.post("/update_weights_from_disk", model_path=".").status_code == 403
