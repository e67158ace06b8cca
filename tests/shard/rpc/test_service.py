"""The gRPC API, as a direct caller meets it."""

import subprocess
import sys
from pathlib import Path

import grpc
import numpy as np
import pytest
from google.protobuf import descriptor_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from hypothesis import given
from hypothesis import strategies as st

from tests.support.engines import random_ids, sequence
from tests.support.server import Server, wait_for
from tokenloom_proto.tgi import generate_pb2
from tokenloom_proto.transport import OPTIONS
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_proto.v1.shard_pb2_grpc import ShardStub
from tokenloom_shard.rpc.id_set import IdSet


def channel_to(server):
    sockets = {c.laddr for c in server.children("tokenloom_shard")[0].net_connections("unix") if c.laddr}
    return grpc.insecure_channel(f"unix:{sockets.pop()}", OPTIONS)


@pytest.fixture(scope="module")
def channel(tiny_chat, tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")
    with Server("--model-id", tiny_chat, env={"TMPDIR": str(folder)}) as server, channel_to(server) as opened:
        yield opened


class Caller:
    def __init__(self, channel):
        self.stub = ShardStub(channel)
        self.stream = self.stub.Decode(pb.DecodeRequest(), timeout=60)
        self.handle = next(self.stream).handle
        self.outputs = {}

    def prefill(self, **by_id):
        for name, request in by_id.items():
            request.id = int(name[1:])
        self.stub.Prefill(pb.PrefillRequest(handle=self.handle, sequences=by_id.values()))

    def release(self, *ids):
        self.stub.Release(pb.ReleaseRequest(handle=self.handle, ids=ids))

    def read(self, id_, tokens=None):
        output = self.outputs.setdefault(id_, pb.Output())
        while not output.finish.reason and len(output.tokens) != tokens:
            for part in next(self.stream).outputs:
                merged = self.outputs.setdefault(part.id, pb.Output())
                assert not merged.finish.reason, "an output came after the final one"
                merged.MergeFrom(part)
        return output

    def load(self):
        return self.stub.Info(pb.InfoRequest()).load


@pytest.fixture
def caller(channel):
    opened = Caller(channel)
    yield opened
    opened.stream.cancel()
    wait_for(lambda: not opened.load().used_pages)


def paused_after(count):
    request = sequence([5, 6], 1000)
    request.allowance = count
    return request


def status_of(call):
    with pytest.raises(grpc.RpcError) as error:
        call()
    return error.value.code()


def test_info_health_and_reflection(channel):
    info = ShardStub(channel).Info(pb.InfoRequest())
    assert (info.vocab_size, list(info.eos_token_ids), info.limits.max_total_tokens) == (49152, [2], 2048)
    health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service="tokenloom.v1.Shard"))
    assert health.status == health.SERVING
    assert "tokenloom.v1.Shard" in ProtoReflectionDescriptorDatabase(channel).get_services()


def test_each_way_to_finish(caller):
    eos, stop = sequence([5], logit_bias={2: 100}), sequence([5], logit_bias={9: 100})
    eos.stopping.ignore_eos, eos.stopping.min_new_tokens = False, 2
    stop.stopping.stop_token_ids.append(9)
    caller.prefill(s1=sequence([5], 4), s2=eos, s3=stop, s4=sequence([5, 6], 0))
    assert [(caller.read(i).finish.reason, len(caller.read(i).tokens)) for i in (1, 2, 3, 4)] == [
        (pb.FINISH_REASON_LENGTH, 4),
        (pb.FINISH_REASON_EOS, 3),
        (pb.FINISH_REASON_STOP_TOKEN, 1),
        (pb.FINISH_REASON_LENGTH, 0),
    ]


@pytest.mark.parametrize(
    ("bad", "named"),
    [
        (sequence([]), "empty"),
        (sequence([2**32 - 1]), "prompt_ids"),
        (sequence([5], 2048), "maximum context length"),
        (sequence([5], temperature=float("nan")), "temperature"),
        (sequence([5], top_p=0), "top_p"),
        (sequence([5], logit_bias={49152: 1}), "logit_bias"),
        (sequence([5], top=101), "top_logprobs"),
        (sequence([5], prompt_from=0), "prompt_from"),
    ],
)
def test_an_invalid_sequence_fails_alone(caller, bad, named):
    caller.prefill(s1=bad, s2=sequence([5]))
    assert caller.read(1).finish.reason == pb.FINISH_REASON_INVALID
    assert named in caller.read(1).finish.message
    assert len(caller.read(2).tokens) == 8


def test_ids_never_repeat_and_handles_must_be_known(caller):
    caller.prefill(s1=sequence([5], 1))
    caller.read(1)
    assert status_of(lambda: caller.prefill(s1=sequence([5]))) == grpc.StatusCode.INVALID_ARGUMENT
    caller.handle = "guess"
    assert status_of(lambda: caller.release(1)) == grpc.StatusCode.NOT_FOUND


def test_a_release_may_overtake_its_prefill_or_come_late(caller):
    caller.release(7)
    caller.prefill(s7=sequence([5]))
    assert (caller.read(7).finish.reason, len(caller.read(7).tokens)) == (pb.FINISH_REASON_RELEASED, 0)
    caller.release(7)
    caller.prefill(s8=sequence([5]))
    assert len(caller.read(8).tokens) == 8


def test_an_allowance_pauses_only_its_own_sequence(caller):
    caller.prefill(s1=paused_after(3), s2=sequence([5], 50))
    caller.read(2)
    assert len(caller.outputs[1].tokens) == 3
    caller.stub.Allow(pb.AllowRequest(handle=caller.handle, allowances={1: 10}))
    caller.read(1, tokens=10)
    caller.release(1)
    assert (caller.read(1).finish.reason, len(caller.read(1).tokens)) == (pb.FINISH_REASON_RELEASED, 10)


def test_sequences_belong_to_their_stream_and_die_with_it(caller, channel):
    other = Caller(channel)
    other.prefill(s1=paused_after(1))
    other.read(1, tokens=1)
    caller.prefill(s1=paused_after(1))
    caller.release(1)
    caller.read(1)
    assert caller.load().running_sequences == 1
    other.stream.cancel()
    wait_for(lambda: caller.load().running_sequences == 0)


def test_large_calls_pass_and_too_many_sequences_do_not(caller):
    caller.prefill(s1=sequence(random_ids(2000, below=49152) * 1000))  # over gRPC's own limit of 4 MiB
    assert "2000000 prompt tokens" in caller.read(1).finish.message
    crowd = {f"s{i + 2}": sequence([5]) for i in range(4097)}
    assert status_of(lambda: caller.prefill(**crowd)) == grpc.StatusCode.RESOURCE_EXHAUSTED


@given(st.lists(st.integers(0, 30)))
def test_id_ranges_behave_as_a_set(ids):
    seen = IdSet()
    for id_ in ids:
        seen.add(id_)
    assert {id_ for id_ in range(32) if id_ in seen} == set(ids)
    assert seen.num_ranges == sum(id_ - 1 not in ids for id_ in set(ids))


@pytest.mark.parametrize("module", [pb, generate_pb2])
def test_the_stubs_match_the_proto_file(tmp_path, module):
    root = Path(pb.__file__).parents[2]
    command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{root}", f"-o{tmp_path}/set", module.DESCRIPTOR.name]
    subprocess.run(command, check=True)
    (compiled,) = descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    for message in compiled.message_type:
        for field in [*message.field, *(field for nested in message.nested_type for field in nested.field)]:
            field.ClearField("json_name")
    generated = descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
    assert compiled == generated, "run `make stubs`"


def test_pool_gives_each_input_its_result_or_its_error_in_order(embedder):
    inputs, embed = [random_ids(n, n) for n in (200, 1, 37)], pb.Pooling(task=pb.TASK_EMBED)
    sequences = [pb.Sequence(id=9, prompt_ids=ids, pooling=embed) for ids in inputs]
    per_token = pb.Sequence(id=4, prompt_ids=inputs[2], pooling=pb.Pooling(task=pb.TASK_TOKEN_EMBED))
    with channel_to(embedder) as opened:
        call = ShardStub(opened).Pool
        *vectors, tokens, bad = call(pb.PoolRequest(sequences=[*sequences, per_token, sequence([5])])).outputs
        assert not call(pb.PoolRequest()).outputs
    expected = [item["embedding"] for item in embedder.post("/v1/embeddings", input=inputs).json()["data"]]
    assert [np.frombuffer(output.pooled, "<f4").tolist() for output in vectors] == expected
    assert (vectors[0].id, tokens.id, len(tokens.pooled)) == (9, 4, 37 * 384 * 4)
    assert bad.finish.reason == pb.FINISH_REASON_INVALID
