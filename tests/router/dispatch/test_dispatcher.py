"""Flow control, failover and joining, on replicas whose answers the tests write."""

import asyncio

import pytest

from tests.router.dispatch.scripted import dispatcher_over, scripted_shard, serving_replica
from tokenloom_proto.errors import GenerationFailed, InvalidRequest
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.dispatch.fleet import Fleet
from tokenloom_router.dispatch.replica import Replica
from tokenloom_router.dispatch.shard_client import ShardClient
from tokenloom_router.dispatch.synchronizer import Synchronizer
from tokenloom_router.dispatch.ticket import Ticket
from tokenloom_router.settings import RouterSettings


def ticket(deliver=lambda _: None, **fields):
    return Ticket(pb.Sequence(**{"prompt_ids": [5]} | fields), deliver)


async def dispatch(replicas, count, **fields):
    dispatcher = dispatcher_over(replicas)
    for _ in range(count):
        dispatcher.add(ticket(**fields))
    await asyncio.sleep(0)
    return dispatcher


async def lose(dispatcher, replica):
    replica.stop_serving()
    dispatcher.on_lost(replica)
    await asyncio.sleep(0.05)


@pytest.mark.parametrize("fingerprints", ["aaa", "aba", "ab"])
def test_a_sequence_resumes_once_on_the_same_fingerprint_and_repeats_nothing(fingerprints):
    def answer(dispatcher, replica, **fields):
        dispatcher.on_outputs(replica, [pb.Output(id=replica.client.got[0].id, **fields)])

    async def run():
        dispatcher = await dispatch(
            replicas, 1, deliver=seen.append, prompt_ids=[5, 6, 7, 8], logprobs={"prompt_from": 1}
        )
        scored = [pb.Token(id=id_) for id_ in (6, 7, 8)]
        answer(dispatcher, replicas[0], prompt_tokens=scored[:2], hidden_states=b"ab")
        await lose(dispatcher, replicas[0])
        if fingerprints != "ab":
            [second] = [replica for replica in replicas[1:] if replica.client.got]
            assert second.info.fingerprint == "a"
            answer(dispatcher, second, prompt_tokens=scored, hidden_states=b"abc")
            await asyncio.sleep(0.05)
            assert (list(seen[1].prompt_tokens), seen[1].hidden_states) == (scored[2:], b"c")
            await lose(dispatcher, second)
        assert isinstance(seen[-1], GenerationFailed)
        assert not any(replica.client.got for replica in replicas if replica.is_serving)

    replicas = list(map(serving_replica, fingerprints))
    seen = []
    asyncio.run(run())


def test_each_replica_gets_ids_without_gaps():
    pair = [serving_replica(), serving_replica()]
    asyncio.run(dispatch(pair, 6))
    for replica in pair:
        sent = replica.client.got
        assert [one.id - sent[0].id for one in sent] == [0, 1, 2]


def test_a_stuck_replica_gets_work_only_if_there_is_no_other():
    stuck = serving_replica()
    stuck.is_stuck = True
    sound = serving_replica()
    for replicas in ([stuck, sound], [stuck]):
        asyncio.run(dispatch(replicas, 3))
    assert (len(stuck.client.got), len(sound.client.got)) == (3, 3)


def test_sequences_that_wait_for_their_reader_leave_room_also_after_a_failover():
    async def run():
        first = serving_replica()
        second = serving_replica()
        second.stop_serving()
        dispatcher = await dispatch([first, second], 16)
        unread = [pb.Output(id=one.id, tokens=[pb.Token()] * 256) for one in first.client.got]
        dispatcher.on_outputs(first, unread)
        second.start_serving()
        dispatcher.on_joined(second)
        dispatcher.add(ticket())
        await lose(dispatcher, first)
        assert len(second.client.got) == 17

    asyncio.run(run())


def test_sequences_that_wait_for_another_server_leave_room():
    decode = serving_replica(role="decode")
    asyncio.run(dispatch([decode], 17, transfer={"room": "r", "source": "prefill:1"}))
    assert len(decode.client.got) == 17


def test_an_allowance_waits_for_its_own_sequence_and_for_no_other():
    async def prefill(request, context):
        await may_answer.wait()
        await handled.put(request)
        return pb.PrefillResponse()

    async def allow(request, context):
        await handled.put(request)
        return pb.AllowResponse()

    async def run():
        async with scripted_shard(Prefill=prefill, Allow=allow) as address, asyncio.timeout(30):
            client = ShardClient(address, RouterSettings())
            client.prefill([pb.Sequence(id=2)])
            client.allow({1: 5, 2: 6})
            assert await handled.get() == pb.AllowRequest(allowances={1: 5})
            await asyncio.sleep(0.02)
            may_answer.set()
            assert await handled.get() == pb.PrefillRequest(sequences=[pb.Sequence(id=2)])
            assert await handled.get() == pb.AllowRequest(allowances={2: 6})
            await client.close()

    handled = asyncio.Queue()
    may_answer = asyncio.Event()
    asyncio.run(run())


def test_another_model_is_kept_out_while_the_others_are_away():
    def shard(vocab_size):
        async def info(request, context):
            return pb.InfoResponse(tasks=[pb.TASK_GENERATE], vocab_size=vocab_size)

        async def decode(request, context):
            yield pb.DecodeResponse()

        return scripted_shard(Info=info, Decode=decode)

    async def run():
        async with shard(300) as first, shard(400) as second:
            ours, other = (Replica(address, ShardClient(address, RouterSettings())) for address in (first, second))
            synchronizer = Synchronizer(Fleet([ours, other]), {})
            await synchronizer.join(ours)
            ours.drop()
            with pytest.raises(InvalidRequest, match="vocab_size"):
                await synchronizer.join(other)
            await ours.client.close()
            await other.client.close()

    asyncio.run(run())
