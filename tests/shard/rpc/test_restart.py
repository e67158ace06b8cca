"""A real group of two ranks checks its weights, and is restarted by its launcher."""

import grpc
import pytest

from tests.support.corruption import Corruptor
from tests.support.engines import answer, random_ids, sequence
from tests.support.server import ADMIN_KEY, SHARD, Server, wait_for
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_proto.v1.shard_pb2_grpc import ShardStub

ADMIN = [("authorization", f"Bearer {ADMIN_KEY}")]


def status_of(call, request, metadata=None):
    with pytest.raises(grpc.RpcError) as raised:
        call(request, metadata=metadata)
    return raised.value.code()


def generated(shard):
    replies = list(shard.Generate(pb.GenerateRequest(sequence=sequence(random_ids(70), 2))))
    return [token for reply in replies for token in answer(reply.output)]


def test_a_group_with_a_corrupt_rank_says_so_and_comes_back_right(tiny_chat, tmp_path):
    corruptor = Corruptor(tmp_path)
    flags = ["--num-shard", 2, "--weight-checksums", "--admin-key", ADMIN_KEY, "--max-restarts", 0]
    flags += ["--prefix-cache-dir", tmp_path, "--weight-cache-dir", tmp_path, "--weight-cache-gb", 1]
    with Server(tiny_chat, *flags, command=SHARD, env=corruptor.variables) as server:
        with grpc.insecure_channel(server.grpc_addresses[0]) as channel:
            shard = ShardStub(channel)
            instance = shard.Info(pb.InfoRequest()).instance
            assert shard.CheckWeights(pb.CheckWeightsRequest(), metadata=ADMIN) == pb.CheckWeightsResponse(
                instance=instance
            )
            restart = pb.RestartRequest(instance=instance, reason="it was\n wrong")
            assert status_of(shard.CheckWeights, pb.CheckWeightsRequest()) == grpc.StatusCode.PERMISSION_DENIED
            assert status_of(shard.Restart, restart) == grpc.StatusCode.PERMISSION_DENIED
            stale = pb.RestartRequest(instance="an earlier one")
            assert status_of(shard.Restart, stale, ADMIN) == grpc.StatusCode.FAILED_PRECONDITION

            corruptor.corrupt_weights(corruptor.pid_of(rank=1))
            wrong = generated(shard)
            wait_for(lambda: len(list(tmp_path.glob("*/*.page"))) == 2 and len(list(tmp_path.glob("*.packed"))) == 2)
            assert shard.CheckWeights(pb.CheckWeightsRequest(), metadata=ADMIN).damaged == ["the weights of rank 1"]
            findings = shard.Restart(restart, metadata=ADMIN).findings
            assert [finding.endswith("been removed") for finding in findings] == [True] * 3

        wait_for(lambda: len(server.grpc_addresses) == 2, 180)
        assert "was told to restart: it was wrong. Restarting it now" in server.log
        with grpc.insecure_channel(server.grpc_addresses[1]) as channel:
            shard = ShardStub(channel)
            assert generated(shard) != wrong
            assert shard.Info(pb.InfoRequest()).load.prefix_hit_tokens == 0
            assert not shard.CheckWeights(pb.CheckWeightsRequest(), metadata=ADMIN).damaged
