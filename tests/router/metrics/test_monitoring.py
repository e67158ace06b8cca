"""Metrics, traces and logs, of one small server that has them all on."""

import json
import logging
import re
import secrets
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import grpc
import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from tests.support.collector import Collector
from tests.support.server import SERVE, Server, wait_for
from tokenloom_launcher.logs import TextFormatter
from tokenloom_proto.client import Client
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_proto.v1.shard_pb2_grpc import ShardStub
from tokenloom_router.metrics.replica_loads import SHARD_TOTALS
from tokenloom_router.metrics.token_times import ModelTokenTimes, SequenceTimer, TokenTimes

ROOT = Path(__file__).parents[3]
SECRET = "Zanzibar"
ASK = {"prompt": f"{SECRET} " * 20, "max_tokens": 5, "ignore_eos": True, "temperature": 0}
TURNS = [{"role": "user", "content": "Hi"}]
PARENT = "b7ad6b7169203331"
GENERATED = ["", " > validation", " > queue", " > sequence", " > sequence > prefill", " > sequence > decode"]


@pytest.fixture(scope="module")
def collector():
    with Collector() as running:
        yield running


@pytest.fixture(scope="module")
def watched(tiny_chat, collector):
    flags = ["--log-requests", "--grpc-port", 0, "--max-batch-total-tokens", 1024, "--served-model-name", 'a"b']
    flags += ["--custom-labels", "team"]
    variables = {"JSON_OUTPUT": "true", "OTLP_ENDPOINT": collector.url, "OTLP_SERVICE_NAME": "loom"}
    with Server(tiny_chat, *flags, env=variables | {"OTEL_BSP_SCHEDULE_DELAY": "50"}) as server:
        yield server


def families(server):
    return list(text_string_to_metric_families(server.http.get("/metrics").text))


def scrape(server):
    """By name, and then the values of any labels that are set, but the model's."""
    return {
        " ".join([sample.name, *(v for name, v in sample.labels.items() if v and name != "model_name")]): sample.value
        for family in families(server)
        for sample in family.samples
    }


def records(server, **wanted):
    lines = server.log.rpartition("\n")[0].split("\n")
    return [record for record in map(json.loads, lines) if wanted.items() <= record.items()]


def context(flags="01"):
    trace = secrets.token_hex(16)
    return trace, f"00-{trace}-{PARENT}-{flags}"


def test_counters_agree_with_the_replies(watched):
    before = scrape(watched)
    usages = [watched.post("/v1/completions", **ASK).json()["usage"] for _ in range(2)]
    watched.post("/v1/completions", **ASK | {"temperature": "hot"})
    watched.post("/v1/completions", **ASK | {"prompt": [1] * 2000})
    watched.post(f"/{SECRET}")
    after = scrape(watched)
    prompt, cached = usages[0]["prompt_tokens"], usages[1]["prompt_tokens_details"]["cached_tokens"]
    expected = {
        "tgi_request_count": 4,
        "tgi_request_success": 2,
        "tgi_request_failure validation": 2,
        "tgi_request_max_new_tokens_sum": 10,
        "tokenloom_http_requests_total /v1/completions 400": 2,
        "tokenloom_http_requests_total other 404": 1,
        "tokenloom_time_to_first_token_seconds_count": 2,
        "tokenloom_time_between_tokens_seconds_count": 8,
        "tokenloom_output_tokens_total": 10,
        "tokenloom_prompt_tokens_total": 2 * prompt,
        "tokenloom_cached_prompt_tokens_total": cached,
        "tokenloom_prefix_hit_tokens_total": cached,
        "tokenloom_computed_tokens_total": 2 * (prompt + 4) - cached,
    }
    grown = {name: after[name] - before.get(name, 0) for name in after}
    assert cached and {name: grown[name] for name in expected} == expected
    timed = sum(grown[f"tokenloom_time_{name}_seconds_sum"] for name in ("to_first_token", "between_tokens"))
    assert 0 < timed <= grown["tgi_request_duration_sum"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "Hi", "max_tokens": 2}),
        ("/v1/chat/completions", {"messages": TURNS, "max_tokens": 2}),
        ("/v1/responses", {"input": TURNS, "max_output_tokens": 2}),
        ("/v1/messages", {"messages": TURNS, "max_tokens": 2}),
        ("/api/chat", {"messages": TURNS, "options": {"num_predict": 2}}),
    ],
)
def test_custom_labels_count_on_every_route_that_takes_them(watched, path, body):
    labels = {"team": path, "undeclared": "a"}
    assert watched.post(path, **body, temperature=0, custom_labels=labels).status_code == 200
    assert wait_for(lambda: scrape(watched).get(f"tokenloom_generated_tokens_total {path}"), 5) == 2
    assert "undeclared" not in watched.http.get("/metrics").text


def test_preemptions_are_counted_and_gauges_return_to_zero(watched):
    watched.post("/v1/completions", **ASK | {"n": 8, "max_tokens": 200, "temperature": 1})
    watched.wait_until_idle()
    now = scrape(watched)
    assert now["tokenloom_preemptions_total"] == watched.load()["preemptions"] > 0
    assert not any(
        now[f"vllm:{name}"] for name in ("num_requests_waiting", "num_requests_running", "kv_cache_usage_perc")
    )
    assert now["tokenloom_cache_pages cached"] + now["tokenloom_cache_pages free"] == 1024 / 32
    assert now["vllm:cache_config_info 32 32"] == 1


def test_gauges_show_a_sequence_that_is_under_way(watched):
    with Client(watched.grpc_addresses[0]) as client, client.stream() as stream:
        stream.prefill([pb.Sequence(id=1, prompt_ids=range(100, 350), allowance=1, stopping={"ignore_eos": True})])
        next(iter(stream))
        now = scrape(watched)
    assert (now["tgi_batch_current_size"], now["vllm:num_requests_running"], now["tgi_queue_size"]) == (1, 1, 0)
    assert (now["vllm:kv_cache_usage_perc"], now["tgi_batch_current_max_tokens"]) == (0.25, 256)


@pytest.mark.parametrize("reports_wait", [False, True])
def test_a_shard_gives_the_wait_for_the_first_step_once_if_asked(watched, reports_wait):
    stopping = {"max_new_tokens": 3, "ignore_eos": True}
    request = pb.GenerateRequest(sequence={"prompt_ids": [5, 6], "stopping": stopping, "reports_wait": reports_wait})
    with grpc.insecure_channel(watched.grpc_addresses[0], [("grpc.enable_http_proxy", 0)]) as channel:
        first, *later = (reply.output for reply in ShardStub(channel).Generate(request))
    assert (first.waited_s > 0) == reports_wait and not any(output.waited_s for output in later)


def test_a_step_of_several_tokens_is_shared_out_and_a_pause_is_not_timed():
    times = ModelTokenTimes()
    timer = SequenceTimer(times, TokenTimes(), 1.0)
    for count, pauses in (2, False), (3, True), (7, False), (1, False):
        timer.add(count, pauses)
    assert (sum(times.first_token.counts), sum(times.between_tokens.counts)) == (1, 4)
    assert sum(times.between_outputs.counts) == 2


def test_the_manual_and_the_dashboard_name_what_is_exported(watched, several):
    watched.post("/v1/completions", **ASK)
    names = r"\b(?:tgi_|tokenloom_|vllm:)\w+"
    table = "".join(re.findall(r"^\| `.*?\|", (ROOT / "docs/monitoring.md").read_text(), re.MULTILINE))
    by_model = {f"tokenloom_model_{name}_total" for name in SHARD_TOTALS}  # one sentence covers them
    assert set(re.findall(names, table)) | by_model == set(
        re.findall(r"# TYPE (\S+)", watched.http.get("/metrics").text)
    )
    assert {field.name for field in pb.Load.DESCRIPTOR.fields if field.type == field.TYPE_UINT64} == {*SHARD_TOTALS}

    exported = families(several) + families(watched)  # a sole model has no budget
    labels = {sample.name: {*sample.labels} for family in exported for sample in family.samples}
    board = json.loads((ROOT / "deploy/grafana.json").read_text())
    queries = [target["expr"] + target["legendFormat"] for panel in board["panels"] for target in panel["targets"]]
    for query in queries + [variable["query"] for variable in board["templating"]["list"][1:]]:
        asked = re.findall(
            r"\w+", " ".join(re.findall(r"by \(([^)]*)\)|$", query) + re.findall(r"(\w+)(?:=~|}})", query))
        )
        assert (metrics := re.findall(names, query))
        assert all({*asked} <= labels[metric] | {"job", "instance"} for metric in metrics), query


def test_one_id_and_one_trace_from_the_request_to_the_shard(watched, collector):
    trace, parent = context()
    headers = {"traceparent": parent, "x-request-id": "mine"}
    reply = watched.http.post("/v1/completions", json=ASK | {"guided_regex": "[a-z ]{200}"}, headers=headers)
    spans, root, rpc = collector.trace(trace, 9), "POST /v1/completions", " > tokenloom.v1.Shard/Prepare"
    assert spans.keys() == {root, root + rpc, root + rpc * 2, *(f"{root} > call{path}" for path in GENERATED)}
    assert (spans[root].parent, spans[root].values["http.response.status_code"]) == (PARENT, 200)
    assert {(span.values["tokenloom.request_id"], span.values["service.name"]) for span in spans.values()} == {
        ("mine", "loom")
    }
    sequence = spans[f"{root} > call > sequence"]
    assert (sequence.values["tokenloom.process"], sequence.values["gen_ai.usage.output_tokens"]) == ("shard", 5)
    assert (
        spans[root].times[0]
        < sequence.times[0]
        < spans[f"{root} > call > sequence > decode"].times[0]
        < spans[root].times[1]
    )
    [record] = wait_for(partial(records, watched, request_id="mine"))
    assert (reply.headers["x-request-id"], record["id"], record["trace_id"]) == ("mine", reply.json()["id"], trace)
    assert (record["outcome"], record["generated_tokens"], record["source"]) == ("ok", 5, "router")


def test_requests_in_one_batch_keep_their_own_traces(watched, collector):
    def ask(parent, length):
        watched.http.post("/v1/completions", json=ASK | {"max_tokens": length}, headers={"traceparent": parent})

    (unsampled, off), (traces, parents) = context("00"), zip(*(context() for _ in range(6)), strict=True)
    ask(off, 2)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(ask, parents, range(2, 8)))
    sequences = [collector.trace(trace, 7)["POST /v1/completions > call > sequence"] for trace in traces]
    assert [span.values["gen_ai.usage.output_tokens"] for span in sequences] == [*range(2, 8)]
    assert not any(span.trace == unsampled or span.name.startswith("GET") for span in collector.spans)


def test_direct_callers_are_traced_by_metadata_or_by_sequence(watched, collector):
    (first, parent), (second, own), (third, bad) = context(), context(), context()
    sequence = pb.Sequence(prompt_ids=[5, 6], stopping={"max_new_tokens": 3, "ignore_eos": True})
    with grpc.insecure_channel(watched.grpc_addresses[0], [("grpc.enable_http_proxy", 0)]) as channel:
        generate = ShardStub(channel).Generate
        list(generate(pb.GenerateRequest(sequence=sequence), metadata=[("traceparent", parent), ("x-request-id", "g")]))
        with pytest.raises(grpc.RpcError):
            list(generate(pb.GenerateRequest(), metadata=[("traceparent", bad)]))
    with Client(watched.grpc_addresses[0]) as client, client.stream() as stream:
        sequence.MergeFrom(pb.Sequence(allowance=2, trace={"traceparent": own}))
        stream.prefill([sequence])
        next(iter(stream))
    call = "tokenloom.v1.Shard/Generate"
    assert collector.trace(first, 4)[f"{call} > sequence"].values["tokenloom.request_id"] == "g"
    assert collector.trace(second, 2)["sequence > prefill"]
    wait_for(lambda: "sequence" in collector.trace(second, 2))
    assert collector.trace(second, 2)["sequence"].values["tokenloom.finish_reason"] == "released"
    assert collector.trace(third, 1)[call].values["error.type"] == "INVALID_ARGUMENT"


@pytest.mark.parametrize(
    ("sent", "pattern"),
    [(b"x" * 5000, "x{256}"), (b"", "[0-9a-f]{32}"), (b"a\x85b", "[0-9a-f]{32}"), (b'"} {', '"} {')],
)
def test_request_ids_are_bounded_and_a_bad_context_is_ignored(watched, sent, pattern):
    headers = {"x-request-id": sent, "traceparent": b"00-\xff", "tracestate": b"\xff"}
    for body, status in (ASK | {"guided_regex": "a+"}, 200), ({}, 400):
        reply = watched.http.post("/v1/completions", json=body, headers=headers)
        assert reply.status_code == status and re.fullmatch(pattern, reply.headers["x-request-id"])
        wait_for(partial(records, watched, request_id=reply.headers["x-request-id"]))


def test_a_stuck_shard_does_not_stop_scrapes_and_its_totals_outlast_it(watched, collector):
    watched.post("/v1/completions", **ASK)
    before, [shard], (trace, parent) = scrape(watched), watched.children("tokenloom_shard"), context()
    shard.suspend()
    with ThreadPoolExecutor() as pool:
        headers = {"x-request-id": "doomed", "traceparent": parent}
        doomed = pool.submit(watched.http.post, "/v1/completions", json=ASK, headers=headers)
        try:
            wait_for(lambda: scrape(watched)["vllm:num_requests_waiting"] == 1, 5)
            assert scrape(watched)["tokenloom_replicas down"] == 1
        finally:
            shard.kill()
    assert doomed.result().status_code == 500
    assert collector.trace(trace, 4)["POST /v1/completions > call"].is_error
    [record] = wait_for(partial(records, watched, request_id="doomed"))
    assert record["level"] == "WARNING" and "shard stopped" in record["reason"]
    assert scrape(watched)["tokenloom_steps_total"] == before["tokenloom_steps_total"]
    wait_for(lambda: watched.http.get("/health").status_code == 200)
    watched.post("/v1/completions", **ASK)
    assert scrape(watched)["tokenloom_steps_total"] == before["tokenloom_steps_total"] + watched.load()["steps"]


def test_every_line_is_json_and_no_prompt_is_kept(watched, collector):
    trace, parent = context()
    forged = {
        "text": SECRET,
        "rid": 'a\n{"level": "FORGED"}',
        "sampling_params": {"max_new_tokens": 2, "ignore_eos": True},
    }
    watched.http.post("/generate", json=forged, headers={"traceparent": parent})
    collector.trace(trace, 7)
    assert wait_for(partial(records, watched, id=forged["rid"])) and not records(watched, level="FORGED")
    assert {record["source"] for record in records(watched)} == {"launcher", "router", "shard"}
    assert SECRET not in watched.log + watched.http.get("/metrics").text and SECRET.encode() not in collector.raw


@given(st.text(st.characters() | st.sampled_from("\n\r\x1b\x85\u2028")))
def test_no_text_starts_a_line_of_a_text_log(text):
    error = ValueError(text)
    record = logging.makeLogRecord({"msg": text, "request_id": text, "exc_info": (ValueError, error, None)})
    first, *rest = TextFormatter("> %(message)s").format(record).splitlines()
    assert rest[0].startswith("  ValueError") and all(line.startswith("  ") for line in rest) and "\x1b" not in first


def test_spans_are_flushed_at_exit(tiny_chat, collector):
    trace, parent = context()
    with Server(tiny_chat, env={"OTLP_ENDPOINT": collector.url, "OTEL_BSP_SCHEDULE_DELAY": "600000"}) as server:
        server.http.post("/v1/completions", json=ASK, headers={"traceparent": parent})
    assert (sum(span.trace == trace for span in collector.spans), server.process.returncode) == (7, 0), server.log


def test_the_flags_reach_the_logs_even_of_a_failed_start():
    result = subprocess.run([*SERVE, "/none", "--json-output", "--seed", "1"], capture_output=True, text=True)
    warning, error = (json.loads(line)["message"] for line in result.stderr.splitlines())
    assert (result.returncode, "--seed has no effect" in warning, "is not a folder" in error) == (1, True, True)


def test_nothing_is_loaded_or_sent_unasked():
    code = """
import sys, tokenloom_launcher.processes.child, tokenloom_launcher.serve, tokenloom_router.main
import huggingface_hub.utils as hub
print([name for name in sys.modules if name.startswith(("opentelemetry", "pythonjsonlogger"))])
print(hub.build_hf_headers()["user-agent"])
"""
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.startswith("[]") and "torch" not in printed  # with telemetry, the Hub is told what is installed
