"""The line of each request, each key's usage and vLLM's metrics, of one small server with named keys."""

import ast
import re
import secrets
import socket

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.server import Server, wait_for

SECRET = "Zanzibar"
KEYS = {"alice": "first-key-value", "bob": "second-key-value"}
ASK = {"prompt": f"{SECRET} " * 20, "max_tokens": 5, "ignore_eos": True}
FIELD = re.compile(r"""(\w+)=('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\S+)""")


@pytest.fixture(scope="module")
def server(tiny_chat, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys.yaml"
    keys.write_text("".join(f"{name}: {value}\n" for name, value in KEYS.items()))
    flags = ["--api-keys-file", keys, "--served-model-name", "tiny", "--max-total-tokens", 512, "--max-batch-size", 1]
    flags += ["--payload-limit", 10_000, "--disable-access-log-for-endpoints", "/version"]
    with Server(tiny_chat, *flags, env={"LOG_LEVEL": "WARN,text_generation_router=info"}) as running:
        running.http.headers["authorization"] = f"Bearer {KEYS['alice']}"
        yield running


def fields_of(line):
    return {name: ast.literal_eval(text) if text[0] in "'\"" else text for name, text in FIELD.findall(line)}


def lines(server, **wanted):
    whole = server.log.rpartition("\n")[0].split("\n")
    found = [fields_of(line) for line in whole if " Request " in line]
    return [fields for fields in found if wanted.items() <= fields.items()]


def all_lines_so_far(server, **wanted):
    """Lines are written in order, so those of earlier requests precede that of a new one."""
    marker = server.http.get("/v1/models").headers["x-request-id"]
    wait_for(lambda: lines(server, request_id=marker))
    return lines(server, **wanted)


def line_of(server, method, path, **options):
    reply = server.http.request(method, path, **options)
    request_id = reply.headers["x-request-id"]
    wait_for(lambda: lines(server, request_id=request_id))
    [line] = all_lines_so_far(server, request_id=request_id)
    assert line["status"] == str(reply.status_code)
    return line


def samples(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {(one.name, *one.labels.values()): one.value for family in families for one in family.samples}


def growth(server, before):
    return {series: value - before.get(series, 0) for series, value in samples(server).items()}


def send_raw(server, data):
    url = httpx.URL(server.url)
    connection = socket.create_connection((url.host, url.port), timeout=60)
    connection.sendall(data)
    return connection


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_says_who_what_and_how_long(server, stream):
    line = line_of(server, "POST", "/v1/completions", json=ASK | {"prompt": [5, 6, 7], "stream": stream})
    expected = {"outcome": "ok", "route": "/v1/completions", "model": "tiny", "key": "alice", "client": "127.0.0.1"}
    assert line.items() >= (expected | {"tokens": "3+5"}).items() and "reason" not in line
    assert 0 <= float(line["time_to_first_token"]) <= float(line["seconds"])


@pytest.mark.parametrize(
    ("path", "body", "reason"),
    [
        ("/v1/completions", ASK | {"temperature": SECRET}, "invalid_request in temperature"),
        ("/v1/completions", ASK | {"logit_bias": {SECRET: 1}}, r"invalid_request in logit_bias(\.\*)?"),
        ("/v1/completions", ASK | {"guided_regex": f"({SECRET}"}, r"invalid_request in \w+"),
        ("/v1/completions", ASK | {"model": SECRET}, "not_found"),
        ("/v1/completions", ASK | {"prompt": [1] * 600}, "context_overflow: at least 600 tokens, of at most 512"),
        ("/v1/completions", ASK | {"prompt": SECRET * 2000}, "too_large: The body is over the limit of 10000 bytes"),
        ("/v1/chat/completions", {"messages": [{"role": [SECRET]}]}, r"invalid_request in messages\.0.*"),
        ("/generate", {"text": SECRET, "sampling_params": {SECRET: 1}}, r"invalid_request in sampling_params\.\*"),
        ("/v1/models", {}, "method_not_allowed"),
    ],
)
def test_a_refusal_says_why_without_quoting(server, path, body, reason):
    line = line_of(server, "POST", path, json=body)
    assert re.fullmatch(reason, line["reason"]) and (line["route"], line["outcome"]) == (path, "validation")
    assert SECRET not in server.log


def test_no_key_is_logged_wherever_it_is_put(server):
    line = line_of(server, "POST", "/v1/completions", json=ASK, headers={"authorization": f"Bearer {SECRET}"})
    assert (line["status"], line["outcome"], "key" in line) == ("401", "denied", False)
    assert line_of(server, "POST", f"/v1/v1/{KEYS['bob']}/completions?key={SECRET}")["route"] == "/v1/v1/*/completions"
    assert line_of(server, "GET", f"/v1/responses/{KEYS['bob']}")["route"] == "/v1/responses/{response_id}"
    assert not any(secret in server.log + server.http.get("/metrics").text for secret in (SECRET, *KEYS.values()))


def test_a_clients_text_cannot_pass_for_a_field_or_a_line(server):
    forged = "a' key='bob\n12:00:00 INFO Request \"\x1b"
    body = {"text": "Hi", "rid": forged, "sampling_params": {"max_new_tokens": 1}}
    line = line_of(server, "POST", "/generate", json=body, headers={"x-forwarded-for": "x key=bob"})
    assert (line["id"], line["client"], line["key"]) == (forged, "x key=bob", "alice")


def test_the_lines_of_a_batch_are_one_request(server):
    records = '{"prompt": [5, 6], "max_tokens": 2, "ignore_eos": true}\n' * 3 + "{bad"
    line = line_of(server, "POST", "/invocations", content=records, headers={"content-type": "application/jsonl"})
    assert (line["outcome"], line["tokens"]) == ("ok", "6+6")


def test_a_client_that_leaves_is_logged(server):
    ask = ASK | {"n": 100, "max_tokens": 400, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=ask) as reply:
        next(reply.iter_lines())
    [line] = wait_for(lambda: lines(server, request_id=reply.headers["x-request-id"]))
    assert (line["status"], line["outcome"], line["reason"]) == ("200", "dropped", "client_left")
    server.wait_until_idle()


def test_what_the_connection_refuses_is_logged_once(server):
    for start in (SECRET, "GET http://a HTTP/1.1", "GET http://a:99999999/ HTTP/1.1", "CONNECT a:443 HTTP/1.1"):
        with send_raw(server, f"{start}\r\n\r\n".encode()) as connection:
            assert b" 400 " in connection.recv(1000)
    assert len(all_lines_so_far(server, reason="bad_request: This is not valid HTTP")) == 4

    request_id = secrets.token_hex(8)
    head = f"POST /generate HTTP/1.1\r\nx-api-key: {KEYS['bob']}\r\nx-request-id: {request_id}\r\n"
    with send_raw(server, f"{head}transfer-encoding: chunked\r\n\r\n{SECRET}\r\n".encode()):
        [line] = wait_for(lambda: lines(server, request_id=request_id))
    assert (line["status"], line["key"], line["route"]) == ("400", "bob", "/generate")
    assert len(all_lines_so_far(server, reason="bad_request: This is not valid HTTP")) == 5


def test_a_named_key_can_hide_its_ids_but_not_its_request(server):
    body = {"text": "Hi", "rid": SECRET, "conversation_id": SECRET, "sampling_params": {"max_new_tokens": 1}}
    line = line_of(server, "POST", "/generate", json=body | {"no_logs": True})
    assert line["key"] == "alice" and SECRET not in server.log


def test_probes_and_scrapes_are_neither_logged_nor_a_keys_usage(server):
    before = samples(server)
    paths = ["/health", "/health_generate", "/livez", "/metrics", "/ping", "/version"]
    assert all(server.http.get(path).is_success for path in paths)
    assert not {line.get("route") for line in all_lines_so_far(server)} & {*paths}
    grown = [series for series, value in growth(server, before).items() if value]
    assert not [series for series in grown if series[0].startswith(("tokenloom_key_", "vllm:request", "vllm:gen"))]


def test_each_process_has_its_own_level(server):
    assert "Reply format" in server.log and "runs this" not in server.log  # the router's, and the shard's


def test_usage_by_key_agrees_with_the_replies_and_cannot_be_evaded(server):
    before = samples(server)
    as_bob = {"authorization": f"Bearer {KEYS['bob']}"}
    usage = server.http.post("/v1/completions", json=ASK | {"n": 3}, headers=as_bob).json()["usage"]
    hidden = {"input_ids": [5, 6], "sampling_params": {"max_new_tokens": 4, "ignore_eos": True}}
    server.http.post("/generate", json=hidden | {"log_metrics": False, "no_logs": True}, headers=as_bob)
    refused = line_of(server, "POST", "/v1/completions", json=ASK | {"n": 0}, headers=as_bob)
    grown = {series: value for series, value in growth(server, before).items() if value and "_key_" in series[0]}
    assert refused["key"] == "bob" and grown == {
        ("tokenloom_key_requests_total", "bob", "tiny", "ok", "http"): 2,
        ("tokenloom_key_requests_total", "bob", "tiny", "validation", "http"): 1,
        ("tokenloom_key_prompt_tokens_total", "bob", "tiny", "http"): usage["prompt_tokens"] + 2,
        ("tokenloom_key_generated_tokens_total", "bob", "tiny", "http"): usage["completion_tokens"] + 4,
    }


def test_vllms_metrics_count_samples_and_their_phases_add_up(server):
    before = samples(server)
    line_of(server, "POST", "/v1/completions", json=ASK | {"prompt": [8] * 10, "n": 2, "max_tokens": 30})
    grown = growth(server, before)

    def vllm(name, *labels):
        return grown[f"vllm:{name}", "0", *labels, "tiny"]

    assert (vllm("prompt_tokens_total"), vllm("generation_tokens_total")) == (20, 60)
    assert vllm("request_success_total", "length") == vllm("time_to_first_token_seconds_count") == 2
    assert vllm("inter_token_latency_seconds_count") == 58
    assert (vllm("request_params_n_sum"), vllm("request_max_num_generation_tokens_sum")) == (2, 30)
    assert [vllm("request_generation_tokens_bucket", bound) for bound in ("20.0", "50.0", "500.0")] == [0, 2, 2]
    assert ("vllm:request_generation_tokens_bucket", "0", "1000.0", "tiny") not in grown  # above the context
    phases = ("queue", "prefill", "decode", "inference")
    queue, prefill, decode, inference = (vllm(f"request_{phase}_time_seconds_sum") for phase in phases)
    assert min(queue, prefill, decode) > 0 and prefill + decode == pytest.approx(inference)
    assert queue + inference < vllm("e2e_request_latency_seconds_sum")
    assert decode == pytest.approx(vllm("inter_token_latency_seconds_sum"))
