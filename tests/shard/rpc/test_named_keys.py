"""The gRPC ports of a server that has only a key file."""

import contextlib
import json

import grpc
import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from tests.shard.rpc.test_ports import NO_PROXY, batch, collect, ids_of, numbered, refused, request
from tests.support.engines import random_ids, sequence
from tests.support.server import Server, wait_for
from tokenloom_proto.client import Client
from tokenloom_proto.tgi import generate_pb2 as tgi
from tokenloom_proto.tgi.generate_pb2_grpc import TextGenerationServiceStub
from tokenloom_proto.transport import bearer
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_proto.v1.shard_pb2_grpc import ShardStub

OPTIONS = {
    "alice": {},
    "bob": {},
    "guest": {"cache_group": "alice"},
    "single": {"max_open_requests": 1},
    "slow": {"tokens_per_minute": 60},
    "paid": {"tokens_per_minute": 1_000_000},
    "counted": {},
    "leaver": {},
    "raised": {"tokens_per_minute": 6},
}


def value_of(name):
    return f"secret-of-{name}"


def write_keys(path, options=OPTIONS):
    keys = {name: {"key": value_of(name)} | own for name, own in options.items()}
    path.write_text(json.dumps(keys))


@pytest.fixture(scope="module")
def served(tiny_chat, tmp_path_factory):
    path = tmp_path_factory.mktemp("keys") / "keys.yaml"
    write_keys(path)
    flags = ("--grpc-port", 0, "--tgi-grpc-port", 0, "--api-keys-file", path, "--num-threads", 1, "--log-requests")
    with Server(tiny_chat, *flags, env={"JSON_OUTPUT": "1"}) as server:
        server.key_file = path
        server.address, server.tgi_address = (address.rstrip('",') for address in server.grpc_addresses)
        yield server


@pytest.fixture
def connect(served):
    with contextlib.ExitStack() as stack:
        yield lambda name: stack.enter_context(Client(served.address, key=value_of(name)))


@pytest.fixture
def tgi_call(served):
    with grpc.insecure_channel(served.tgi_address, NO_PROXY) as channel:
        stub = TextGenerationServiceStub(channel)
        yield lambda name, method, message: getattr(stub, method)(message, metadata=bearer(value_of(name)))


def whole(prompt, new=2, **fields):
    return pb.GenerateRequest(sequence=numbered(0, sequence(prompt, new), **fields))


def is_let_in(client):
    try:
        client.info()
    except grpc.RpcError:
        return False
    return True


def logged(server, count, **fields):
    """Waits for so many request lines with these fields."""

    def find():
        lines = [json.loads(line) for line in server.log.splitlines(keepends=True) if line.endswith("}\n")]
        found = [line for line in lines if fields.items() <= line.items()]
        return found if len(found) >= count else None

    return wait_for(find)


def test_both_ports_are_closed_without_a_key_and_no_named_key_is_an_admin(served, tgi_call):
    with grpc.insecure_channel(served.address, NO_PROXY) as channel:
        assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 1
        for wrong in (None, "alice", value_of("nobody")):
            with refused(StatusCode.UNAUTHENTICATED):
                next(ShardStub(channel).Generate(whole([5]), metadata=bearer(wrong)))
        with refused(StatusCode.PERMISSION_DENIED, "--admin-key"):
            ShardStub(channel).FlushCache(pb.FlushCacheRequest(), metadata=bearer(value_of("alice")))
    with refused(StatusCode.UNAUTHENTICATED):
        tgi_call("nobody", "Info", tgi.InfoRequest())
    for line in logged(served, 3, route="/tokenloom.v1.Shard/Generate", status="UNAUTHENTICATED"):
        assert (line["outcome"], line["client"], "key" in line) == ("denied", "127.0.0.1", False)
    assert "secret-of" not in served.log


def test_a_key_has_one_prefix_cache_on_both_protocols(served, connect):
    def by_grpc(name, prompt, salt=""):
        first, _ = connect(name).generate(whole(prompt, cache_salt=salt.encode()))
        return first.output.cached_tokens

    def by_http(name, prompt, salt=""):
        body = {"prompt": prompt, "max_tokens": 1, "cache_salt": salt}
        reply = served.http.post("/v1/completions", json=body, headers=dict(bearer(value_of(name))))
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    one, other = random_ids(70, 1), random_ids(70, 2)
    assert [by_http("alice", one), by_grpc("alice", one), by_grpc("guest", one), by_grpc("bob", one)] == [0, 64, 64, 0]
    assert [by_grpc("alice", other, "x"), by_http("alice", other, "x"), by_http("alice", other)] == [0, 64, 0]
    with refused(StatusCode.INVALID_ARGUMENT, "`cache_salt`"):
        by_grpc("alice", one, "x" * 1025)


def test_a_key_cannot_touch_another_keys_stream_or_tgi_batch(served, tgi_call):
    with grpc.insecure_channel(served.address, NO_PROXY) as channel:
        stub = ShardStub(channel)
        stream = stub.Decode(pb.DecodeRequest(), metadata=bearer(value_of("alice")))
        with refused(StatusCode.PERMISSION_DENIED, "another key"):
            stub.Prefill(pb.PrefillRequest(handle=next(stream).handle), metadata=bearer(value_of("bob")))
    step = tgi.DecodeRequest(batches=[tgi_call("alice", "Prefill", batch(1, request(1, 2))).batch])
    with refused(StatusCode.NOT_FOUND):
        tgi_call("bob", "Decode", step)
    tgi_call("bob", "ClearCache", tgi.ClearCacheRequest())
    assert tgi_call("alice", "Decode", step).generations[0].generated_text.generated_tokens == 2


def test_every_kind_of_request_counts_against_a_keys_open_requests(connect, tgi_call):
    client = connect("single")
    with client.stream(timeout_s=60) as stream:
        stream.prefill([numbered(id_, sequence([5]), allowance=0) for id_ in (1, 2)])
        for attempt in (
            lambda: list(connect("single").generate([5])),
            lambda: client.pool([sequence([5])]),
            lambda: stream.prefill([numbered(3, sequence([5]))]),
            lambda: tgi_call("single", "Prefill", batch(1, request(1, 2))),
        ):
            with refused(StatusCode.RESOURCE_EXHAUSTED, "open requests"):
                attempt()
        assert len(list(connect("bob").generate(whole([5])))) == 2
        stream.release([1, 2])
        stream.prefill([numbered(3, sequence([5]))])  # the refusal has not used up the id
        assert len(collect(stream, 3)[3].tokens) == 8
    for _ in range(3):  # each has given its place back by the time that it is answered
        assert list(client.generate("Hi", grammar=pb.Grammar(regex="one two three"), stop=["two"]))[-1].stop == "two"
        with refused(StatusCode.INVALID_ARGUMENT):
            list(client.generate("Hi", adapter="absent"))


def test_a_key_out_of_tokens_is_paused_and_told_when_to_come_back(served, connect):
    client = connect("slow")
    with refused(StatusCode.INVALID_ARGUMENT, "60 tokens a minute"):
        list(client.generate(whole([5] * 61)))
    with client.stream(timeout_s=60) as stream:
        stream.prefill([numbered(1, sequence([5] * 50, 1000))])
        tokens = (token for output in stream for token in output.tokens)
        for _ in range(256):
            next(tokens)
        stream.allow({1: 1000})
        list(connect("bob").generate(whole([5], 20)))  # steps in which it would have gone on
        with pytest.raises(grpc.RpcError) as error:
            list(client.generate(whole([5] * 10)))
    hint = dict(error.value.trailing_metadata())
    assert error.value.code() == StatusCode.RESOURCE_EXHAUSTED
    assert 100 < int(hint["retry-after"]) <= 256
    assert int(hint["grpc-retry-pushback-ms"]) == 1000 * int(hint["retry-after"])
    assert logged(served, 1, key="slow", outcome="dropped")[0]["generated_tokens"] == 256


def test_a_limit_that_is_not_reached_changes_no_answer(connect):
    expected = ids_of(connect("bob").generate(whole([5], 300)))
    client = connect("paid")
    assert ids_of(client.generate(whole([5], 300))) == expected
    with client.stream(timeout_s=60) as stream:
        stream.prefill([numbered(1, sequence([5], 300)), numbered(2, sequence([5], 300), generated_ids=expected[:20])])
        outputs = collect(stream, 2)
    assert [[token.id for token in outputs[id_].tokens] for id_ in (1, 2)] == [expected, expected[20:]]


def test_a_keys_calls_reach_the_log_and_the_routers_metrics(served, connect, tgi_call):
    client = connect("counted")
    with grpc.insecure_channel(served.address, NO_PROXY) as channel:
        metadata = (*bearer(value_of("counted")), ("x-request-id", "mine"))
        list(ShardStub(channel).Generate(whole([7] * 40, 3), metadata=metadata))
    with client.stream(timeout_s=60) as stream:
        stream.prefill([numbered(1, sequence([7] * 40, 5)), numbered(2, sequence([8] * 2, 1))])
        collect(stream, 2)
    tgi_call("counted", "Prefill", batch(1, request(1, 1, "Hi")))
    with refused(StatusCode.INVALID_ARGUMENT):
        list(client.generate("Hi", adapter="a private word"))
    assert not client.info().key_usage

    lines = logged(served, 4, key="counted")
    names = ("route", "status", "outcome", "prompt_tokens", "cached_tokens", "generated_tokens")
    assert [tuple(map(line.get, names)) for line in lines] == [
        ("/tokenloom.v1.Shard/Generate", "OK", "ok", 40, 0, 3),
        ("/tokenloom.v1.Shard/Prefill", "OK", "ok", 42, 32, 6),
        ("/generate.v3.TextGenerationService/Prefill", "OK", "ok", 1, 0, 1),
        ("/tokenloom.v1.Shard/Generate", "INVALID_ARGUMENT", "validation", 0, 0, 0),
    ]
    assert lines[0]["id"] == "mine"
    assert 0 <= lines[0]["time_to_first_token"] <= lines[0]["seconds"]
    assert "a private word" not in served.log

    def scrape():
        families = text_string_to_metric_families(served.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.labels.get("key") == "counted"]
        assert {sample.labels["protocol"] for sample in samples} <= {"grpc"}
        return {(sample.name, sample.labels.get("outcome")): sample.value for sample in samples}

    expected = {
        ("tokenloom_key_requests_total", "ok"): 3,
        ("tokenloom_key_requests_total", "validation"): 1,
        ("tokenloom_key_prompt_tokens_total", None): 83,
        ("tokenloom_key_cached_prompt_tokens_total", None): 32,
        ("tokenloom_key_generated_tokens_total", None): 10,
    }
    assert wait_for(scrape) == expected
    assert scrape() == expected  # a second scrape adds nothing


def test_a_change_of_the_file_reaches_open_streams(served, connect):
    """One key is revoked. Another, whose sequence would wait for most of an hour, gets a new value and no limit."""
    client = connect("leaver")
    with client.stream(timeout_s=60) as stream, connect("raised").stream(timeout_s=60) as paused:
        stream.prefill([numbered(1, sequence([5]), allowance=0)])
        paused.prefill([numbered(1, sequence([5], 260))])
        kept = {name: {} for name in OPTIONS if name != "leaver"}
        write_keys(served.key_file, kept | {"raised": {"key": value_of("successor")}})
        try:
            with refused(StatusCode.UNAUTHENTICATED, "no longer valid"):
                list(stream)
            for name in ("leaver", "raised"):
                with refused(StatusCode.UNAUTHENTICATED):
                    connect(name).info()
            assert len(collect(paused, 1)[1].tokens) == 260
        finally:
            write_keys(served.key_file)
            wait_for(lambda: is_let_in(client))
