"""Every dialect chooses among several models."""

import json
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families
from starlette.routing import compile_path

from tests.support.models import save_adapter
from tests.support.server import ADMIN_KEY, wait_for
from tokenloom_router.app import api_endpoints
from tokenloom_router.dialects.common.openapi.routes import DIALECTS
from tokenloom_router.settings import RouterSettings

NAMES = ["chat", "other", "embedder", "reranker"]
ADMIN = {"authorization": f"Bearer {ADMIN_KEY}"}
TURNS = [{"role": "user", "content": "Hi"}]
TEXTS = ["A bolt", "Green tea"]
GREEDY = {"max_new_tokens": 6, "temperature": 0}
TARGET = "x-amzn-sagemaker-target-model"

# The routes that are about no one model. Any other must choose.
ABOUT_THE_SERVER = {
    *("GET /", "GET /health", "GET /readyz", "GET /livez", "GET /ping", "POST /ping", "GET /execution-parameters"),
    *("GET /version", "GET /v1/models", "POST /models/add", "GET /api/tags", "GET /api/ps", "GET /api/version"),
    *("GET /v1/responses/{response_id}", "DELETE /v1/responses/{response_id}"),
    "GET /v1/responses/{response_id}/input_items",
}
RUNS_NO_MODEL = re.compile("token|session|abort|show|pull")


def requests_to_all_routes():
    """Yields each route with each of its examples, or with None."""
    for endpoint in api_endpoints(RouterSettings()):
        _, path, _ = compile_path(endpoint.path)
        for method in endpoint.methods.split():
            route = f"{method} {path}"
            examples = [example for dialect in DIALECTS for example in dialect.routes.get(route, [])]
            for example in examples or [None]:
                yield endpoint, route, example


def samples(server, prefix=""):
    lines = [line for line in server.http.get("/metrics").text.split("\n") if line.startswith(prefix)]
    families = text_string_to_metric_families("\n".join(lines))
    return [sample for family in families for sample in family.samples]


def by_model(server, metric, **labels):
    found = [one for one in samples(server, metric) if one.name == metric and labels.items() <= one.labels.items()]
    return {one.labels.get("model_name"): one.value for one in found}


def who_answers(server, method, path, **options):
    """Sends a request, and gives the names of the models that computed something for it."""
    before = by_model(server, "tokenloom_model_steps_total")
    reply = server.http.request(method, path, **options)
    assert reply.status_code == 200, (path, reply.text)
    after = by_model(server, "tokenloom_model_steps_total")
    return [name for name in after if after[name] > before[name]]


def states(server):
    return {card.id: card.state for card in server.openai.models.list()}


def test_every_route_refuses_a_model_that_is_not_listed(several):
    forgetful = []
    for endpoint, route, example in requests_to_all_routes():
        if route in ABOUT_THE_SERVER:
            continue
        method, path = route.split()
        path = path.format(model="nobody", name="an-adapter")
        options = {"json": example.body | {"model": "nobody"}} if example else {"params": {"model": "nobody"}}
        reply = several.http.request(method, path, headers=ADMIN if endpoint.access == "admin" else {}, **options)
        if reply.status_code not in (400, 404) or "`nobody` does not exist" not in reply.text:
            forgetful.append((route, reply.status_code, reply.text[:100]))
    assert forgetful == []


def test_every_route_that_runs_a_model_runs_the_one_that_is_named(several):
    named_for = {"generate": "other", "embed": "embedder", "classify": "reranker"}  # none of them is the first
    num_runs = 0
    for endpoint, route, example in requests_to_all_routes():
        if not example or endpoint.access == "admin" or RUNS_NO_MODEL.search(route) or "keep_alive" in example.body:
            continue
        for name in [named_for[task] for task in example.tasks if task in named_for]:
            answering = who_answers(several, *route.split(), json=example.body | {"model": name})
            assert answering == [name], (route, example.summary)
            num_runs += 1
    assert num_runs > 50


@pytest.mark.parametrize(
    ("path", "body", "name"),
    [
        ("/v1/chat/completions", {"messages": TURNS, "max_tokens": 1}, "chat"),
        ("/v1/chat/completions?model=other", {"messages": TURNS, "max_tokens": 1, "model": "tgi"}, "other"),
        ("/v1/embeddings", {"input": TEXTS}, "embedder"),
        ("/encode", {"text": "Tea"}, "embedder"),
        ("/pooling", {"input": "Tea", "task": "classify"}, "reranker"),
        ("/predict", {"inputs": "Tea"}, "reranker"),
        ("/rerank", {"query": "Tea", "texts": TEXTS}, "reranker"),
        ("/similarity", {"inputs": {"source_sentence": "Tea", "sentences": TEXTS}}, "embedder"),
        ("/v1/score", {"queries": "Tea", "documents": TEXTS}, "reranker"),
        ("/v1/score", {"query": "Tea", "items": TEXTS, "label_token_ids": [5]}, "chat"),
        ("/", {"inputs": "Tea"}, "chat"),
        ("/", {"inputs": TEXTS}, "embedder"),
        ("/?model=tgi", {"inputs": TEXTS}, "embedder"),
        ("/", {"inputs": "Tea", "normalize": True}, "embedder"),
        ("/", {"inputs": {"text": "Tea", "text_pair": "Tea"}}, "reranker"),
        ("/", {"query": "Tea", "texts": TEXTS}, "reranker"),
        ("/invocations", {"messages": TURNS, "max_tokens": 1}, "chat"),
        ("/invocations", {"input": TEXTS}, "embedder"),
        ("/invocations", {"inputs": TEXTS}, "embedder"),
        ("/invocations", {"query": "Tea", "documents": TEXTS}, "reranker"),
        ("/vertex", {"instances": [{"messages": TURNS, "max_tokens": 1, "model": "other"}]}, "other"),
    ],
)
def test_without_a_name_the_body_says_which_model_suits(several, path, body, name):
    assert who_answers(several, "POST", path, json=body) == [name]


def test_a_refusal_is_in_the_dialect_and_says_why(several):
    wrong_task = several.post("/v1/embeddings", model="chat", input="Tea")
    assert wrong_task.status_code == 400 and "`chat` cannot embed" in wrong_task.json()["error"]["message"]
    assert several.post("/generate", inputs="Hi", model="nobody").json()["error_type"] == "not_found"
    assert several.post("/generate", inputs="Hi", model=5).status_code == 422
    mixed = several.post("/vertex", instances=[{"inputs": "Hi", "model": name} for name in ("chat", "other")])
    assert mixed.status_code == 422 and "one model" in mixed.text


def test_one_model_ignores_the_name_where_it_always_has(server):
    assert server.post("/generate", inputs="Hi", parameters={"max_new_tokens": 1}, model=5).status_code == 200
    assert server.post("/detokenize", tokens=[5], model="nobody").status_code == 200
    body = {"prompt": "Hi", "max_tokens": 1, "model": "nobody"}
    assert server.http.post("/invocations", json=body, headers={TARGET: "nobody.tar.gz"}).status_code == 200


def test_a_conversation_stays_with_its_model(several):
    first = several.post("/v1/responses", model="other", input="Hi", max_output_tokens=2).json()
    more = {"previous_response_id": first["id"], "input": "More", "max_output_tokens": 2}
    assert who_answers(several, "POST", "/v1/responses", json=more) == ["other"]
    assert who_answers(several, "POST", "/v1/responses", json=more | {"model": "chat"}) == ["chat"]

    session = several.post("/open_session", model="other").json()
    turn = {"text": "Hi", "sampling_params": GREEDY, "session_params": {"id": session}}
    assert who_answers(several, "POST", "/generate", json=turn) == ["other"]
    several.post("/close_session", session_id=session)
    assert "no open session" in several.post("/generate", **turn, model="other").text


def test_an_abort_reaches_every_model_unless_it_names_one(several):
    def num_open():
        return by_model(several, "tokenloom_model_open_requests")["other"]

    endless = {"max_new_tokens": 2000, "ignore_eos": True, "n": 64}  # nobody reads it, so it cannot end by itself
    with several.raw_post("/generate", model="other", text="Hi", sampling_params=endless, stream=True):
        wait_for(lambda: several.http.get("/info?model=other").json()["load"]["open_sequences"])
        several.post("/abort_request", abort_all=True, model="chat")
        assert several.http.get("/info?model=other").json()["load"]["open_sequences"]
        several.post("/abort_request", abort_all=True)
        wait_for(lambda: not several.http.get("/info?model=other").json()["load"]["open_sequences"])
    wait_for(lambda: not num_open())


def test_sagemaker_takes_a_target_and_lines_for_several_models(several):
    ask = {"prompt": "Hi", "max_tokens": 1}
    assert who_answers(several, "POST", "/invocations", json=ask, headers={TARGET: "other.tar.gz"}) == ["other"]

    lines = [ask | {"model": "other"}, {"input": "Tea"}, ask | {"model": "nobody"}, ask, {"model": "other"}, ask]
    content = "\n".join([*map(json.dumps, lines), "{"])
    reply = several.http.post("/invocations", content=content, headers={"content-type": "application/jsonlines"})
    replies = [json.loads(line) for line in reply.text.splitlines()]
    outcomes = [one.get("model") or one["error"]["code"] for one in replies]
    assert outcomes == ["other", "embedder", 404, "chat", 400, "chat", 400]


def test_each_call_of_a_handler_script_reaches_its_own_model(several):
    asks = [{"model": name, "prompt": "Hi", "max_tokens": 6, "temperature": 0} for name in ("chat", "other")]
    alone = [several.post("/invocations", **ask).json()["choices"] for ask in asks]
    together = several.http.post("/invocations", json=asks, headers={"calls": "together"}).json()
    assert [reply["choices"] for reply in together] == alone
    assert alone[0] != alone[1]
    assert who_answers(several, "POST", "/invocations", json=asks[1], headers={"calls": "twice"}) == ["other"]


def test_a_sagemaker_session_serves_for_every_model(several):
    opened = several.post("/invocations", requestType="NEW_SESSION").headers["x-amzn-sagemaker-new-session-id"]
    session = {"x-amzn-sagemaker-session-id": opened.split(";")[0]}
    assert who_answers(several, "POST", "/invocations", json={"input": "Tea"}, headers=session) == ["embedder"]
    several.http.post("/invocations", json={"requestType": "CLOSE"}, headers=session).raise_for_status()
    assert "session not found" in several.http.post("/invocations", json={"input": "Tea"}, headers=session).text


def test_the_deep_probe_does_not_wait_for_a_stuck_model_if_another_answers(several):
    for name in ("chat", "other"):
        several.admin("/models/load", model=name).raise_for_status()
    (shard,) = [child for child in several.children("tokenloom_shard") if child.cmdline()[-1] == "chat"]
    shard.suspend()
    try:
        assert several.http.get("/health_generate").status_code == 200
    finally:
        shard.resume()  # this fails if the probe has waited until the launcher killed it
    wait_for(lambda: not several.load()["open_sequences"])


def test_describing_and_tokenizing_load_nothing_and_agree_with_the_loaded_model(several):
    def tokenized():
        asks = {
            "/v1/tokenize": {"messages": TURNS},
            "/tokenize": {"inputs": "Green tea"},
            "/detokenize": {"tokens": [200, 201]},
            "/chat_tokenize": {"messages": TURNS},
            "/v1/messages/count_tokens": {"messages": TURNS},
            "/v1/responses/input_tokens": {"input": "Hi", "truncation": "auto"},
        }
        return {
            path: several.post(path, **body, model="other").raise_for_status().json() for path, body in asks.items()
        }

    def described():
        paths = ("/info", "/model_info", "/server_info", "/tokenizer_info", "/v1/models/other")
        return {path: several.http.get(path, params={"model": "other"}).raise_for_status().json() for path in paths}

    several.post("/v1/completions", model="other", prompt="Hi", max_tokens=2)
    loaded_tokens, loaded = tokenized(), described()
    several.post("/v1/completions", model="other", prompt="Hi", max_tokens=2)  # no scrape sees this one
    computed = several.http.get("/info?model=other").json()["load"]["computed_tokens"]
    several.admin("/models/unload", model="other").raise_for_status()

    assert tokenized() == loaded_tokens
    unloaded = described()
    assert {path: about.keys() for path, about in unloaded.items()} == {
        path: about.keys() for path, about in loaded.items()
    }
    for key in ("name", "task", "model_id", "max_total_tokens", "max_input_tokens", "model_dtype", "model_device_type"):
        assert unloaded["/info"][key] == loaded["/info"][key], key
    assert unloaded["/v1/models/other"] == loaded["/v1/models/other"] | {"state": "unloaded", "unloads_at": None}
    image = several.post("/tokenize", model="other", inputs="![](data:image/png;base64,AAAA)")
    assert image.status_code == 422

    for path in ("/health", "/ping", "/health_generate", "/health_generate?model=other", "/flush_cache"):
        assert several.http.get(path).status_code == 200
    for path, key in ("/info", "models"), ("/server_info", "models"), ("/openapi.json", "x-models"):
        summaries = several.http.get(path).json()[key]
        assert [one["name"] for one in summaries] == NAMES
        assert [one["task"] for one in summaries] == ["generate", "generate", "embed", "classify"]
    assert by_model(several, "tokenloom_model_state", state="unloaded")["other"] == 1
    assert by_model(several, "tokenloom_model_unloads_total", reason="admin")["other"] >= 1
    assert by_model(several, "tokenloom_model_computed_tokens_total")["other"] >= computed
    assert states(several)["other"] == "unloaded"


def test_the_budget_is_the_sum_of_the_loaded_shares_and_totals_have_no_label(several):
    several.post("/v1/embeddings", input="Tea")
    before = by_model(several, "tokenloom_model_requests_total", outcome="validation")
    several.post("/v1/embeddings", input=5)
    wait_for(lambda: by_model(several, "tokenloom_model_requests_total", outcome="validation") != before)
    after = by_model(several, "tokenloom_model_requests_total", outcome="validation")
    assert after == before | {"embedder": before["embedder"] + 1}

    shares = by_model(several, "tokenloom_model_memory_bytes")
    held = sum(shares[name] for name, state in states(several).items() if state == "loaded")
    assert by_model(several, "tokenloom_memory_promised_bytes", device="host") == {None: held}
    assert by_model(several, "tokenloom_memory_budget_bytes", device="host")[None] >= held > 0
    assert [*by_model(several, "tgi_queue_size")] == [None]
    assert [*by_model(several, "vllm:num_requests_running")] == NAMES


@pytest.mark.slow
def test_an_adapter_chooses_its_model_and_a_removed_model_leaves_only_its_totals(several, tiny_chat, tmp_path):
    name = 'a"b\\ {é}'
    folder = save_adapter(tmp_path, tiny_chat, strength=1)
    entry = {"model-id": str(tiny_chat), "served-model-name": name, "max-loras": 1}
    several.admin("/models/add", **entry).raise_for_status()
    try:
        several.admin("/v1/load_lora_adapter", model=name, lora_name="tuned", lora_path=str(folder)).raise_for_status()
        assert several.openai.models.retrieve("tuned").parent == name

        def text(**fields):
            return several.post("/generate", text="Hi", sampling_params=GREEDY, **fields).json()["text"]

        tuned = text(lora_path="tuned")
        assert tuned == text(model="tuned") != text(model=name)
        assert several.post("/generate", inputs="Hi", parameters={"max_new_tokens": 6}, model="tuned").json() == {
            "generated_text": tuned
        }
        ask = {"prompt": "Hi", "max_tokens": 6, "temperature": 0}
        assert (
            several.http.post("/invocations", json=ask, headers={TARGET: "tuned"}).json()["choices"][0]["text"] == tuned
        )
        assert several.http.delete("/adapters/tuned", headers=ADMIN).status_code == 200
        assert "tuned" not in states(several)

        assert by_model(several, "tokenloom_model_loads_total", outcome="ok")[name] == 1
        totals = {one.name: one.value for one in samples(several) if one.name.endswith("_total") and not one.labels}
    finally:
        several.admin("/models/remove", model=name)
    after = samples(several)
    assert all(one.name.startswith("tokenloom_key_") for one in after if one.labels.get("model_name") == name)
    assert all(one.value >= totals[one.name] for one in after if one.name in totals)
