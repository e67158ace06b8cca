"""The public gRPC ports, beside a router."""

import asyncio
import contextlib
import json
import math
import re
import shutil
import socket
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support import manual
from tests.support.engines import random_ids, sequence
from tests.support.server import Server, wait_for
from tokenloom_proto.client import AsyncClient, Client
from tokenloom_proto.errors import StartupError
from tokenloom_proto.tgi import generate_pb2 as tgi
from tokenloom_proto.tgi.generate_pb2_grpc import TextGenerationServiceStub
from tokenloom_proto.transport import bearer
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_proto.v1.shard_pb2_grpc import ShardStub
from tokenloom_shard.rpc.ports import check_ports
from tokenloom_shard.settings import GrpcSettings

ROOT = Path(__file__).parents[3]
PROMPT = "The capital of France is"
PORTS = ("--grpc-port", 0, "--tgi-grpc-port", 0, "--admin-key", "admin", "--num-threads", 1)
NO_PROXY = [("grpc.enable_http_proxy", 0)]


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


def addresses(server):
    return re.findall(r"gRPC at (\S+)", server.log)


@pytest.fixture(scope="module")
def served(tiny_chat):
    limits = ("--max-concurrent-requests", 12, "--max-batch-size", 4, "--max-batch-total-tokens", 4096)
    with Server(tiny_chat, *PORTS, *limits, "--max-input-tokens", 1000, "--grpc-idle-timeout", 1) as server:
        server.address, server.tgi_address = addresses(server)
        yield server


@pytest.fixture
def client(served):
    with Client(served.address) as opened:
        yield opened
    served.wait_until_idle()


@pytest.fixture
def shard(served):
    with grpc.insecure_channel(served.tgi_address, NO_PROXY) as channel:
        yield (stub := TextGenerationServiceStub(channel))
        stub.ClearCache(tgi.ClearCacheRequest())
    served.wait_until_idle()


@contextlib.contextmanager
def refused(code, words=""):
    with pytest.raises(grpc.RpcError) as error:
        yield
    assert error.value.code() == code
    assert words in error.value.details()


def numbered(id_, request, **fields):
    request.MergeFrom(pb.Sequence(id=id_, **fields))
    return request


def collect(stream, count):
    merged = {}
    while sum(output.HasField("finish") for output in merged.values()) < count:
        output = next(iter(stream))
        merged.setdefault(output.id, pb.Output()).MergeFrom(output)
    return merged


def ids_of(responses):
    return [token.id for response in responses for token in response.output.tokens]


def text_of(responses):
    return "".join(response.text for response in responses)


def by_http(server, inputs=PROMPT, **parameters):
    return server.post("/generate", inputs=inputs, parameters={"details": True} | parameters).json()


def test_generate_takes_text_or_tokens_and_answers_as_http_does(served, client):
    """The reply is longer than a sequence may run ahead. Where it would end by itself depends on the kernels."""
    asked = {"max_tokens": 300, "ignore_eos": True, "temperature": 0.5, "seed": 7, "return_token_ids": True}
    (expected,) = served.post("/v1/completions", prompt=PROMPT, **asked).json()["choices"]
    options = {"max_new_tokens": 300, "sampling": pb.Sampling(temperature=0.5, seed=7)}
    endless = {"stopping": {"ignore_eos": True}}
    from_text = list(client.generate(pb.GenerateRequest(text=PROMPT, sequence=endless), **options))
    by_ids = pb.GenerateRequest(sequence=endless | {"prompt_ids": from_text[0].prompt_ids})
    for responses in (from_text, list(client.generate(by_ids, **options))):
        assert text_of(responses) == expected["text"]
        assert ids_of(responses) == expected["token_ids"]
        assert [r.output.finish.reason for r in responses] == [0] * 299 + [pb.FINISH_REASON_LENGTH]


def test_generate_keeps_characters_whole_and_ends_at_stop_strings(client):
    forced = pb.Grammar(regex="很好 🦜 one two three")
    assert text_of(client.generate("Hi", grammar=forced, stop=["three!"])) == "很好 🦜 one two three"
    *early, last = client.generate("Hi", grammar=forced, stop=["two thr"])
    assert (text_of([*early, last]), last.stop) == ("很好 🦜 one ", "two thr")
    assert last.output.finish.reason == pb.FINISH_REASON_STOP_STRING
    special = {"sampling": pb.Sampling(logit_bias={1: 100}), "max_new_tokens": 2}
    assert [r.stop for r in client.generate("Hi", stop=["<|im_start|>"], **special)] == ["<|im_start|>"]
    shown = pb.GenerateRequest(text=PROMPT, skip_special_tokens=False, truncate=2)
    first, second = client.generate(shown, **special)
    assert (second.text, list(first.prompt_ids)) == ("<|im_start|>", [4649, 314])


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({}, "`text` or"),
        ({"text": "a", "sequence": sequence([5])}, "not both"),
        ({"text": "a" * 1_000_000}, "characters"),
        ({"text": "a", "stop": [""]}, "`stop`"),
        ({"text": "a", "stop": ["a"] * 65}, "`stop` may have 64"),
        ({"text": "a", "sequence": {"allowance": 1}}, "allowance"),
        ({"text": "a", "sequence": {"grammar": {"regex": "("}}}, "`grammar`"),
        ({"text": "a", "sequence": {"adapter": "很" * 20_000}}, "adapter"),
        ({"sequence": sequence([2**32 - 1])}, "`prompt_ids`"),
        ({"sequence": sequence([5] * 1001)}, "may have 1000 tokens"),
    ],
)
def test_generate_refuses_by_name(client, fields, words):
    with refused(StatusCode.INVALID_ARGUMENT, words):
        list(client.generate(pb.GenerateRequest(**fields)))


def test_the_async_client_answers_the_same(served, client):
    async def run():
        async with AsyncClient(served.address) as other, other.stream() as stream:
            responses = [response async for response in other.generate([5, 6], max_new_tokens=3)]
            await stream.prefill([numbered(1, sequence([5, 6]), allowance=1)])
            await stream.allow({1: 3})
            streamed = [(await anext(aiter(stream))).tokens[0].id for _ in range(3)]
            await stream.release([1])
            assert (await anext(aiter(stream))).finish.reason == pb.FINISH_REASON_RELEASED
            assert (await other.pool([sequence([5])]))[0].finish.reason == pb.FINISH_REASON_INVALID
            return ids_of(responses), streamed, (await other.info()).limits

    expected = ids_of(client.generate([5, 6], max_new_tokens=3))
    assert asyncio.run(run()) == (expected, expected, client.info().limits)


def test_direct_callers_neither_starve_http_nor_change_any_answer(served, client):
    """Twelve older sequences of the highest priority want every slot of a step, and more than the whole cache."""

    def ask(seed):
        return by_http(served, f"{seed} " * 200, max_new_tokens=20, do_sample=True, seed=seed)

    crowd = [sequence(random_ids(990, i), 1000, temperature=1, seed=i) for i in range(12)]
    alone = [ask(seed) for seed in range(4)]
    first = [r.output.tokens[0] for r in client.generate(pb.GenerateRequest(sequence=crowd[3]), max_new_tokens=60)]
    with client.stream() as stream, ThreadPoolExecutor(4) as clients:
        stream.prefill([numbered(i, request, priority=2**63 - 1) for i, request in enumerate(crowd)])
        before = wait_for(lambda: (load := client.info().load).running_sequences == 4 and load)
        assert list(clients.map(ask, range(4))) == alone
        after = client.info().load
        assert after.running_sequences + after.waiting_sequences == 12
        assert after.preemptions > before.preemptions
        tokens = (token for output in stream if output.id == 3 for token in output.tokens)
        assert [next(tokens) for _ in first] == first


def test_one_caller_may_take_all_places_and_a_router_is_apart(served, client):
    held = [numbered(i, sequence([5]), allowance=0) for i in range(12)]
    with client.stream() as one, client.stream() as other, Client(served.address, key="admin") as router:
        assert (client.info().limits.max_stream_sequences, router.info().limits.max_stream_sequences) == (12, 4096)
        one.prefill(held[:11])
        other.prefill(held[:2])
        assert collect(other, 1)[1].finish.reason == pb.FINISH_REASON_OVERLOADED
        with refused(StatusCode.RESOURCE_EXHAUSTED):
            list(client.generate([5]))
        assert len(list(router.generate([5] * 1001, max_new_tokens=2))) == 2
        assert by_http(served, max_new_tokens=2)["details"]["generated_tokens"] == 2
        with contextlib.ExitStack() as stack, refused(StatusCode.RESOURCE_EXHAUSTED, "streams open"):
            for _ in range(11):
                stack.enter_context(client.stream())


@pytest.mark.parametrize("kind", ["Generate", "Decode"])
def test_a_flood_neither_turns_away_nor_holds_up_another_program_on_its_host(served, client, shard, kind):
    """The flood takes every place, has the highest priority, and never reads."""
    crowd = [numbered(i, sequence([5, i], 2000), priority=2**63 - 1) for i in range(12)]
    expected = ids_of(client.generate([5], max_new_tokens=4))
    served.wait_until_idle()
    with grpc.insecure_channel(served.address, NO_PROXY) as channel:
        flood = ShardStub(channel)
        if kind == "Generate":
            calls = [flood.Generate(pb.GenerateRequest(sequence=one)) for one in crowd]
        else:
            calls = [flood.Decode(pb.DecodeRequest()) for _ in crowd]
            for call, one in zip(calls, crowd, strict=True):
                flood.Prefill(pb.PrefillRequest(handle=next(call).handle, sequences=[one]))
        wait_for(lambda: (load := client.info().load).running_sequences + load.waiting_sequences == 12)
        with refused(StatusCode.RESOURCE_EXHAUSTED, "its share"):
            next(flood.Generate(pb.GenerateRequest(text="a")))
        assert ids_of(client.generate([5], max_new_tokens=4)) == expected
        assert shard.Prefill(batch(1, request(1, 1))).generations
        load = client.info().load
        assert load.running_sequences + load.waiting_sequences == 12


def test_a_direct_caller_cannot_touch_a_routers_stream_even_with_its_handle(served):
    with grpc.insecure_channel(served.address, NO_PROXY) as channel:
        stream = ShardStub(channel).Decode(pb.DecodeRequest(), metadata=bearer("admin"))
        with refused(StatusCode.PERMISSION_DENIED):
            ShardStub(channel).Release(pb.ReleaseRequest(handle=next(stream).handle, ids=[0]))


def test_a_deadline_a_cancellation_and_a_killed_caller_end_the_work(served, client):
    endless, before = pb.GenerateRequest(sequence=sequence([5], 2000)), client.info().load.computed_tokens
    with refused(StatusCode.DEADLINE_EXCEEDED):
        list(client.generate(endless, timeout_s=0.05))
    with contextlib.closing(client.generate(endless)) as responses:
        next(responses)
    served.wait_until_idle()
    assert client.info().load.computed_tokens - before < 2000
    code = f"""from tokenloom_proto.client import Client, pb
with Client("{served.address}").stream() as stream:
    stream.prefill([pb.Sequence(prompt_ids=[5], allowance=1)])
    input()"""
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE) as caller:
        wait_for(lambda: client.info().load.used_pages)
        caller.kill()
    served.wait_until_idle()


def test_callers_that_never_read_lose_their_pages(client, shard):
    def paused():
        return numbered(1, sequence([5] * 40, 6), allowance=3)

    expected = ids_of(client.generate([5] * 40, max_new_tokens=6))
    shard.Prefill(batch(1, request(1, 20)))
    with client.stream() as quiet, client.stream() as flooded:
        quiet.prefill([paused()])
        heavy = [numbered(i, sequence([5] * 900, 9, 100, prompt_from=1), allowance=1) for i in range(3)]
        for one in heavy:
            one.logprobs.token_ids.extend(range(1024))  # 4 MB each, to get past the buffers on the way
        flooded.prefill(heavy)
        wait_for(lambda: client.info().load.running_sequences > 2)
        wait_for(lambda: (load := client.info().load).waiting_sequences == 2 and not load.used_pages)
        with refused(StatusCode.RESOURCE_EXHAUSTED, "not being read"):
            list(flooded)
        quiet.allow({1: 6})
        assert [token.id for token in collect(quiet, 1)[1].tokens] == expected
    assert len(shard.Decode(tgi.DecodeRequest(batches=[{"id": 1}])).generations) == 1


@pytest.mark.parametrize("example", [each for each in manual.RUNNABLE if each.is_grpc], ids=str)
def test_the_manuals_examples(served, example):
    printed = example.run(served.address)
    if "grpcurl" in example.code and PROMPT in example.code:
        assert "tokenloom.v1.Shard\n" in printed
        assert '"status": "SERVING"' in printed
        texts = map(json.loads, re.findall(r'"text": (".*")', printed))
        assert "".join(texts) == by_http(served, max_new_tokens=2)["generated_text"]
    elif PROMPT in example.code:
        assert printed.startswith(by_http(served, max_new_tokens=8)["generated_text"].split(".")[0])


@needs("npm")
def test_the_node_example_needs_only_the_proto_file(served, client, tmp_path):
    shutil.copytree(ROOT / "examples/node", tmp_path / "examples/node", ignore=shutil.ignore_patterns("node_modules"))
    (proto := tmp_path / "proto" / pb.DESCRIPTOR.name).parent.mkdir(parents=True)
    shutil.copy(ROOT / "proto" / pb.DESCRIPTOR.name, proto)
    run = {"cwd": tmp_path / "examples/node", "capture_output": True, "text": True, "timeout": 120}
    install = ["npm", "install", "--prefer-offline", "--ignore-scripts", "--no-audit", "--fetch-retries=0"]
    if (installed := subprocess.run(install, **run)).returncode:
        pytest.skip(f"npm cannot install the example's packages: {installed.stderr[:200]}")
    printed = subprocess.run(["node", "client.js", served.address, "5,6", "7"], check=True, **run).stdout
    assert {reply["id"]: reply["tokens"] for reply in map(json.loads, printed.splitlines())} == {
        id_: ids_of(client.generate(prompt, max_new_tokens=8)) for id_, prompt in enumerate([[5, 6], [7]])
    }


def request(id_, new, text=PROMPT, stops=(), top_n_tokens=0, prefill_logprobs=False, **parameters):
    """As TGI's router sends it."""
    return tgi.Request(
        id=id_,
        input_chunks={"chunks": [{"text": text}]},
        truncate=1000,
        add_special_tokens=True,
        parameters={"temperature": 1, "top_p": 1, "typical_p": 1, "repetition_penalty": 1} | parameters,
        stopping_parameters={"max_new_tokens": new, "stop_sequences": stops},
        top_n_tokens=top_n_tokens,
        prefill_logprobs=prefill_logprobs,
        blocks=[0],
        slots=[0],
    )


def batch(id_, *requests):
    return tgi.PrefillRequest(batch=tgi.Batch(id=id_, requests=requests, size=len(requests)))


def test_tgi_start_up(served, shard):
    assert shard.ServiceDiscovery(tgi.ServiceDiscoveryRequest()).urls == [served.tgi_address]
    shard.ClearCache(tgi.ClearCacheRequest(id=404))
    shard.Health(tgi.HealthRequest())
    info = tgi.InfoResponse(dtype="torch.float32", device_type="cpu", attention_impl="paged", block_size=32)
    assert shard.Info(tgi.InfoRequest()) == info
    limits = tgi.WarmupResponse(max_supported_total_tokens=4096, max_input_tokens=1000, max_total_tokens=1500)
    assert shard.Warmup(tgi.WarmupRequest(max_total_tokens=1500)) == limits
    with refused(StatusCode.INVALID_ARGUMENT, "max_total_tokens"):
        shard.Warmup(tgi.WarmupRequest(max_total_tokens=2049))
    probe = shard.Prefill(batch(2**64 - 1, request(2**64 - 1, 1)))
    assert (probe.generations[0].generated_text.generated_tokens, probe.HasField("batch")) == (1, False)


def test_tgi_batches_merge_and_give_the_answers_of_http(served, shard):
    sampled = {"temperature": 0.5, "top_k": 40, "seed": 3, "repetition_penalty": 1.5, "watermark": True}
    forced = {"grammar": "one two three", "grammar_type": tgi.GRAMMAR_TYPE_REGEX, "stops": ["two"]}
    steps = [shard.Prefill(batch(1, request(1, 12, top_n_tokens=2, prefill_logprobs=True), request(2, 99, **forced)))]
    steps.append(shard.Prefill(batch(2, request(3, 20, "Hi", **sampled), request(4, 99))))
    live = [steps[0].batch, shard.FilterBatch(tgi.FilterBatchRequest(batch_id=2, request_ids=[3])).batch]
    while live:
        steps.append(step := shard.Decode(tgi.DecodeRequest(batches=live)))
        live = [step.batch] * step.HasField("batch")
        assert all((one.id, list(one.request_ids)) == (1, [1, 2, 3]) for one in live)
    got = {id_: [g for step in steps for g in step.generations if g.request_id == id_] for id_ in (1, 2, 3, 4)}
    greedy = by_http(served, max_new_tokens=12, top_n_tokens=2, decoder_input_details=True)
    for id_, expected in ((1, greedy), (3, by_http(served, "Hi", max_new_tokens=20, **sampled))):
        tokens = [(token["id"], token["text"], token["logprob"]) for token in expected["details"]["tokens"]]
        assert [(*g.tokens.ids, *g.tokens.texts, *g.tokens.logprobs) for g in got[id_]] == tokens
        assert got[id_][-1].generated_text.text == expected["generated_text"]
    assert (got[1][-1].generated_text.HasField("seed"), got[3][-1].generated_text.seed, len(got[4])) == (False, 3, 1)
    nan, *scores = got[1][0].prefill_tokens.logprobs
    assert math.isnan(nan)
    assert scores == [token["logprob"] for token in greedy["details"]["prefill"][1:]]
    assert list(got[1][5].top_tokens[0].ids) == [token["id"] for token in greedy["details"]["top_tokens"][5]]
    end = got[2][-1].generated_text
    assert (end.text, end.finish_reason) == ("one two", tgi.FINISH_REASON_STOP_SEQUENCE)


def test_tgi_errors_and_clearing_leave_other_callers_alone(shard, client):
    with client.stream() as stream:
        stream.prefill([numbered(1, sequence([5], 4), allowance=1)])
        kept = shard.Prefill(batch(1, request(1, 99))).batch
        with refused(StatusCode.INVALID_ARGUMENT, "`frequency_penalty`"):
            shard.Prefill(batch(2, request(2, 99), request(3, 99, frequency_penalty=9)))
        with refused(StatusCode.INVALID_ARGUMENT, "request_ids"):
            shard.FilterBatch(tgi.FilterBatchRequest(batch_id=1))
        with refused(StatusCode.NOT_FOUND):
            shard.Decode(tgi.DecodeRequest(batches=[kept, {"id": 2}]))
        assert shard.Decode(tgi.DecodeRequest(batches=[kept])).batch == kept
        shard.ClearCache(tgi.ClearCacheRequest())
        wait_for(lambda: (load := client.info().load).running_sequences + load.waiting_sequences == 1)
        stream.allow({1: 4})
        assert len(collect(stream, 1)[1].tokens) == 4


def test_bad_ports_and_certificates_are_named():
    with socket.create_server(("127.0.0.1", 0)) as busy:
        for settings, words in [
            ({"tgi_grpc_port": busy.getsockname()[1]}, "in use on 127.0.0.1; choose another with --tgi-grpc-port"),
            ({"grpc_port": 0, "hostname": "127.0..1"}, "Cannot listen on 127.0..1"),
            ({"grpc_tls_cert": __file__}, "together"),
            ({"grpc_tls_cert": __file__, "grpc_tls_key": __file__}, "not a PEM pair"),
        ]:
            with pytest.raises(StartupError, match=words):
                check_ports(GrpcSettings(**settings))


@needs("openssl")
def test_keys_and_tls_and_then_sigterm(tiny_chat, tmp_path):
    cert, key = tmp_path / "cert", tmp_path / "key"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
    flags = ("--api-key", "key", "--grpc-tls-cert", cert, "--grpc-tls-key", key, "--max-restarts", 0)
    with Server(tiny_chat, *PORTS, *flags) as server, contextlib.ExitStack() as stack:
        trust, address = grpc.ssl_channel_credentials(cert.read_bytes()), addresses(server)[0]
        main, other = (stack.enter_context(grpc.secure_channel(at, trust, NO_PROXY)) for at in addresses(server))
        client = stack.enter_context(Client(address, key="key", tls_ca=cert))

        def health():
            return health_pb2_grpc.HealthStub(main).Check(health_pb2.HealthCheckRequest()).status

        assert health() == health_pb2.HealthCheckResponse.SERVING
        with refused(StatusCode.UNAVAILABLE), Client(address, key="key") as plain:
            plain.info()
        for wrong in (None, "ke"):
            with refused(StatusCode.UNAUTHENTICATED):
                next(ShardStub(main).Generate(pb.GenerateRequest(text="a"), metadata=bearer(wrong)))
        with refused(StatusCode.UNAUTHENTICATED):
            TextGenerationServiceStub(other).Info(tgi.InfoRequest())
        with refused(StatusCode.UNAUTHENTICATED):
            ShardStub(main).Ping(pb.PingRequest())
        ShardStub(main).Ping(pb.PingRequest(), metadata=bearer("key"))
        for name in ("LoadAdapter", "UnloadAdapter", "FlushCache", "UpdateWeights"):
            with refused(StatusCode.PERMISSION_DENIED, "admin key"):
                getattr(ShardStub(main), name)(getattr(pb, f"{name}Request")(), metadata=bearer("key"))
        ShardStub(main).FlushCache(pb.FlushCacheRequest(), metadata=bearer("admin"))

        with client.stream() as stream:
            stream.prefill([numbered(1, sequence([5]), allowance=1)])
            server.children("tokenloom_shard")[0].terminate()
            wait_for(lambda: health() == health_pb2.HealthCheckResponse.NOT_SERVING)
            with refused(StatusCode.UNAVAILABLE, "stopping"):
                list(client.generate([5]))
            stream.prefill([numbered(2, sequence([5]))])
            stream.allow({1: 8})
            outputs = collect(stream, 2)
            assert (len(outputs[1].tokens), outputs[2].finish.reason) == (8, pb.FINISH_REASON_UNAVAILABLE)
            with refused(StatusCode.UNAVAILABLE, "stopping"):
                list(stream)
        wait_for(lambda: "ended with status 0" in server.log)


def test_bytes_are_not_taken_for_token_ids(client):
    with pytest.raises(TypeError, match="not bytes"):
        next(client.generate(b"hello"))


def test_embeddings_that_are_not_finite_are_an_invalid_argument(client):
    request = pb.GenerateRequest(sequence=sequence([0]))
    request.sequence.embeddings.add(values=struct.pack("<f", math.nan) * client.info().hidden_size)
    with pytest.raises(grpc.RpcError) as raised:
        next(client.generate(request))
    assert raised.value.code() == StatusCode.INVALID_ARGUMENT
    assert raised.value.details().startswith("`embeddings`")
