"""Keys, logs, labels, names and weight updates, on one server that has them all."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file, save_file

from tests.support.models import edit_json
from tests.support.server import Server, wait_for

ADMIN = {"authorization": "Bearer root"}
ASK = {"input_ids": list(range(100, 140)), "sampling_params": {"max_new_tokens": 5, "temperature": 0}}


@pytest.fixture(scope="module")
def guarded(tiny_chat, tmp_path_factory):
    folder = shutil.copytree(tiny_chat, tmp_path_factory.mktemp("guarded") / "model")
    edit_json(folder / "generation_config.json", top_k=1, max_new_tokens=3)
    (folder / "mine.jinja").write_bytes(b"\xef\xbb\xbf{{ messages[0].content }}\r\n{{ mood }}")
    flags = ["--api-key", "key", "--admin-key", "root", "--log-requests", "--custom-labels", "team"]
    flags += [
        "--served-model-name",
        "a",
        "b",
        "--chat-template",
        folder / "mine.jinja",
        "--cors-allow-origin",
        "http://ok",
    ]
    with Server(folder, *flags) as server:
        server.http.headers["authorization"] = "Bearer key"
        yield server


def test_keys(guarded):
    def status(path, key):
        return guarded.http.get(path, headers={"authorization": key}).status_code

    assert [status("/v1/models", key) for key in ("", "Bearer no", "Bearer key", "bearer root")] == [401, 401, 200, 200]
    assert {status(path, "") for path in ("/health", "/ping", "/metrics", "/health_generate", "/livez", "/readyz")} == {
        200
    }
    assert guarded.post("/update_weight_version", new_version="x").status_code == 401


def test_every_route_but_the_probes_and_metrics_needs_a_key(guarded):
    def status(method, path, key):
        return guarded.http.request(method, path, headers={"authorization": key}).status_code

    routes = [
        (method, path) for path, entry in guarded.http.get("/openapi.json").json()["paths"].items() for method in entry
    ]
    probes = {"/", "/health", "/health_generate", "/livez", "/readyz", "/ping", "/metrics", "/execution-parameters"}
    assert {path for method, path in routes if status(method, path, "Bearer ke") != 401} == probes
    assert {path for method, path in routes if method != "get" and status(method, path, "") != 401} == {"/ping"}
    changes = [(method, path) for method, path in routes if "adapter" in path or "update_weight" in path]
    assert (len(changes), {status(*route, "Bearer key") for route in changes}) == (8, {401})


def test_cors(guarded):
    asks = {"origin": "http://ok", "access-control-request-method": "POST"}
    assert guarded.http.options("/generate", headers=asks).headers["access-control-allow-origin"] == "http://ok"
    assert guarded.http.post("/generate", json=ASK, headers={"origin": "http://ok"}).status_code == 200
    assert guarded.http.options("/generate", headers=asks | {"origin": "http://no"}).status_code == 400


def test_names_template_and_generation_config(guarded):
    chat = {"model": "b", "messages": [{"role": "user", "content": "Hi"}], "chat_template_kwargs": {"mood": "calm"}}
    assert [card["id"] for card in guarded.http.get("/v1/models").json()["data"]] == ["a", "b"]
    assert guarded.post("/chat_tokenize", **chat).json()["templated_text"] == "Hi\ncalm"
    reply = guarded.post("/v1/chat/completions", **chat, n=4).json()
    assert (reply["model"], reply["usage"]["completion_tokens"]) == ("b", 12)
    assert len({choice["message"]["content"] for choice in reply["choices"]}) == 1  # top_k is 1


def test_logs_and_metrics(guarded):
    quiet = guarded.post("/generate", **ASK, no_logs=True, log_metrics=False, custom_labels={"team": "hidden"})
    guarded.post("/generate", **ASK, rid="loud", conversation_id="c\n1", custom_labels={"team": 'a"b'})
    wait_for(lambda: "id='loud' conversation_id='c\\n1' outcome=ok tokens=40+5" in guarded.log)
    metrics = guarded.http.get("/metrics").text
    assert 'tokenloom_generated_tokens_total{team="a\\"b"} 5.0' in metrics
    assert "\ntgi_request_success " in metrics
    assert quiet.headers["x-request-id"] not in guarded.log and "hidden" not in metrics


def test_weight_updates_drain_relabel_and_outlast_a_restart(guarded, tiny_chat, tmp_path):
    def ask():
        reply = guarded.post("/generate", **ASK).json()
        return reply["output_ids"], reply["meta_info"]["weight_version"], reply["meta_info"]["cached_tokens"]

    def update(path="/update_weights_from_disk", **body):
        return guarded.http.post(path, json=body, headers=ADMIN)

    folder = shutil.copytree(tiny_chat, tmp_path / "new")
    save_file(
        {k: t.flip(-1) for k, t in load_file(tiny_chat / "model.safetensors").items()}, folder / "model.safetensors"
    )
    old, *_ = ask()
    failed = update(model_path=str(tmp_path))
    assert (failed.status_code, failed.json()["success"], ask()) == (400, False, (old, "default", 32))

    long = ASK | {"sampling_params": {"max_new_tokens": 1500, "temperature": 0, "ignore_eos": True}}
    with ThreadPoolExecutor() as pool:
        running = pool.submit(guarded.post, "/generate", **long)
        wait_for(lambda: guarded.load()["running_sequences"])
        assert update(model_path=str(folder)).json()["success"]
    meta = running.result().json()["meta_info"]
    assert (meta["completion_tokens"], meta["weight_version"]) == (1500, "default")
    new, version, cached = ask()
    assert (new != old, version != "default", cached) == (True, True, 0)

    assert update("/update_weight_version", new_version="v2").json()["new_version"] == "v2"
    guarded.children("tokenloom_shard")[0].kill()
    wait_for(lambda: guarded.http.get("/health").status_code == 503)
    wait_for(lambda: guarded.http.get("/health").status_code == 200)
    assert ask() == (new, "v2", 0)
