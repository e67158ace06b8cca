"""What is kept of an answer until it is audited, and the bounded backlog of those records."""

import itertools
from array import array
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.dispatch.replica import Fingerprints
from tokenloom_router.dispatch.ticket import Author, Ticket

MAX_RECORDS = 256
MAX_BYTES = 2**26  # of all the records of one model; most of that would be the embeddings of media


@dataclass(frozen=True)
class Record:
    """One finished answer, and the sequence that computes it again in one pass."""

    request_id: str
    sequence: pb.Sequence
    answer: bytes  # float32: the raw logprob of each token, or all that was pooled
    authors: list[Author]
    fingerprints: Fingerprints
    begun_at: float
    num_bytes: int

    @property
    def is_pooled(self) -> bool:
        return self.sequence.HasField("pooling")

    def read_score(self, outputs: list[pb.Output]) -> bytes:
        """Returns the part of the sequence's outputs that should equal `answer`."""
        if self.is_pooled:
            return b"".join(output.pooled for output in outputs)
        return _packed(token.logprob for output in outputs for token in output.prompt_tokens)

    def first_difference(self, score: bytes) -> int:
        """Returns the index of the first token, or pooled number, at which another score differs from the answer."""
        pairs = zip(memoryview(self.answer).cast("I"), memoryview(score).cast("I"), strict=True)
        return next(index for index, (answered, scored) in enumerate(pairs) if answered != scored)


def make_record(request_id: str, ticket: Ticket, tokens: list[pb.Token], pooled: bytes) -> Record | None:
    """Returns None if the answer has nothing that one pass would compute in the same way."""
    prompt = ticket.prompt_part
    sequence = pb.Sequence(prompt_ids=prompt.prompt_ids, embeddings=prompt.embeddings, adapter=ticket.sequence.adapter)
    sequence.bypass_cache = True
    if prompt.HasField("pooling"):
        sequence.pooling.CopyFrom(prompt.pooling)
        answer = pooled
    else:
        comparable = list(itertools.takewhile(lambda token: token.HasField("raw_logprob"), tokens))
        sequence.prompt_ids.extend(token.id for token in comparable)
        sequence.logprobs.prompt_from = len(prompt.prompt_ids)
        sequence.stopping.max_new_tokens = 0
        answer = _packed(token.raw_logprob for token in comparable)
    if not answer:
        return None
    assert ticket.fingerprints and ticket.first_sent_at
    num_bytes = sequence.ByteSize() + len(answer) + len(request_id)
    return Record(request_id, sequence, answer, ticket.authors, ticket.fingerprints, ticket.first_sent_at, num_bytes)


class Backlog:
    """The records that wait. The newest goes first and the oldest is dropped, so a backlog never delays a finding."""

    def __init__(self) -> None:
        self._records: deque[Record] = deque()
        self._num_bytes = 0

    def __len__(self) -> int:
        return len(self._records)

    def add(self, record: Record) -> int:
        """Returns how many records were dropped for want of room. This one is, if it is too large by itself."""
        if record.num_bytes > MAX_BYTES:
            return 1
        self._records.append(record)
        self._num_bytes += record.num_bytes
        num_dropped = 0
        while len(self._records) > MAX_RECORDS or self._num_bytes > MAX_BYTES:
            self._num_bytes -= self._records.popleft().num_bytes
            num_dropped += 1
        return num_dropped

    def pop(self) -> Record:
        record = self._records.pop()
        self._num_bytes -= record.num_bytes
        return record


def _packed(values: Iterable[float]) -> bytes:
    return array("f", values).tobytes()
