"""The batches of one client of TGI's shard service."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from tokenloom_proto.errors import NotFound
from tokenloom_proto.pages import PAGE_SIZE
from tokenloom_proto.tgi import generate_pb2 as tgi
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.rpc.caller_stream import CallerStream
from tokenloom_shard.scheduler.pages import pages_for


@dataclass
class BatchEntry:
    """One request of a TGI batch. It is a sequence on a stream of its own, and is read one token for each call."""

    id: int
    request: pb.GenerateRequest
    stream: CallerStream
    responses: AsyncIterator[pb.GenerateResponse] = field(init=False)
    texts: list[str] = field(default_factory=list)  # one for each token
    is_finished: bool = False


class Batches:
    """One key's batches. Every request in them has an open stream, until it finishes or is dropped."""

    def __init__(self) -> None:
        self.by_id: dict[int, list[BatchEntry]] = {}
        self.lock = asyncio.Lock()  # calls that touch batches run one at a time, as on TGI's shard

    def find(self, batch_id: int) -> list[BatchEntry]:
        if batch_id not in self.by_id:
            raise NotFound(f"There is no batch {batch_id}")
        return self.by_id[batch_id]

    def describe(self, batch_id: int) -> tgi.CachedBatch:
        entries = self.by_id[batch_id]
        sequences = [entry.request.sequence for entry in entries]
        # The last token is never computed, and so needs no place in the cache.
        num_pages = sum(pages_for(len(each.prompt_ids) + each.stopping.max_new_tokens - 1) for each in sequences)
        return tgi.CachedBatch(
            id=batch_id,
            request_ids=[entry.id for entry in entries],
            size=len(entries),
            max_tokens=num_pages * PAGE_SIZE,
            current_tokens=len(entries),
        )
