"""Two keys that flood the real dispatcher in front of a real planner, with no model and no clock between them."""

import asyncio
import itertools
from collections import Counter

import pytest

from tests.router.dispatch.scripted import dispatcher_over, serving_replica
from tests.shard.scheduler.support import limits_for, make_sequence, planner_for
from tokenloom_proto.shares import Share
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.dispatch.ticket import Ticket
from tokenloom_shard.scheduler.chunk import ChunkResult

BATCH_SIZE = 128
PREFILL_TOKENS = 256
CHATS = {"requests": 200, "n": 1, "prompt": 8, "new": 32}
TOKEN = pb.Token(id=5)


class Floods:
    """Follows each request that ends with another of the same key and shape."""

    def __init__(self):
        limits = {"max_batch_size": BATCH_SIZE, "max_stream_sequences": 4096, "max_total_tokens": 2048}
        self.served = Counter()
        self._replica = serving_replica(**limits)
        self._dispatcher = dispatcher_over([self._replica])
        self._planner = planner_for(limits_for(20_000, BATCH_SIZE, PREFILL_TOKENS), prefix_caching=False)
        self._numbers = itertools.count(1)
        self._shapes = {}
        self._open = {}  # the tickets of each request that have not ended, by its number

    def begin(self, key, shape):
        self._shapes[key] = shape
        for _ in range(shape["requests"]):
            self._send(key)

    async def serve(self, num_tokens):
        self.served.clear()
        while self.served.total() < num_tokens:
            await asyncio.sleep(0)
            self._step()

    def _send(self, key):
        shape = self._shapes[key]
        share = pb.Share(owner=key, request=next(self._numbers), num_sequences=shape["n"])
        sequence = pb.Sequence(prompt_ids=[5] * shape["prompt"], stopping={"max_new_tokens": shape["new"]}, share=share)
        self._open[share.request] = {Ticket(sequence, lambda _: None) for _ in range(shape["n"])}
        for ticket in self._open[share.request]:
            self._dispatcher.add(ticket)

    def _step(self):
        for sent in self._replica.client.got:
            share = Share.of(sent)._asdict()
            del share["most_tokens"]  # `make_sequence` works it out
            self._planner.add(make_sequence(sent.prompt_ids[:], sent.stopping.max_new_tokens, sent.id, **share))
        self._replica.client.got.clear()

        plan = self._planner.plan()
        for sequence, chunk in plan.items():
            self.served[sequence.spec.share.owner] += chunk.num_tokens
        outputs = self._planner.commit(plan, [ChunkResult([TOKEN] * chunk.num_draws) for chunk in plan.values()])
        self._dispatcher.on_outputs(self._replica, [output for _, output in outputs])

        for share in [sequence.spec.share for sequence, output in outputs if output.finish.reason]:
            tickets = self._open[share.request]
            ended = next(ticket for ticket in tickets if ticket.is_finished)
            tickets.remove(ended)
            self._dispatcher.remove(ended)
            if not tickets:
                self._send(share.owner)


@pytest.mark.parametrize(
    "shape", [{"requests": 1000}, {"requests": 2, "n": 512}, {"new": 400}, {"prompt": 400, "new": 4}], ids=str
)
def test_a_key_that_comes_later_gets_equal_tokens_whatever_the_other_sends(shape):
    async def run():
        floods = Floods()
        floods.begin("first", CHATS | shape)
        await floods.serve(10_000)
        floods.begin("second", CHATS)
        await floods.serve(20_000)
        await floods.serve(50_000)
        return floods.served

    served = asyncio.run(run())
    assert served["first"] == pytest.approx(served["second"], rel=0.1)
