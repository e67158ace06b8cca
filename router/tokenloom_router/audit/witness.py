"""One start of one replica, and what the audit can ask of it."""

from dataclasses import dataclass
from typing import Self

from tokenloom_proto.errors import GenerationFailed, Unavailable
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.audit.record import Record
from tokenloom_router.dispatch.replica import Fingerprints, Replica

PASS_TIMEOUT_S = 600  # under load, a pass gets only a small share of the tokens
CHECKSUMS_TIMEOUT_S = 3600  # under load, a replica reads its weights in a small share of its time


@dataclass(frozen=True)
class Witness:
    """What one start has computed says nothing of the next, so a replica that has restarted is another witness.

    Its calls raise a `TokenloomError` if it cannot answer, or is no longer what the router took it for.
    """

    replica: Replica
    instance: str

    @classmethod
    def of(cls, replica: Replica) -> Self:
        return cls(replica, replica.info.instance)

    def __str__(self) -> str:
        return self.replica.address

    @property
    def is_present(self) -> bool:
        return self.replica.is_serving and self.replica.info.instance == self.instance

    def can_score(self, record: Record) -> bool:
        """Says whether it should compute the very bits of the answer, as far as the router knows."""
        replica = self.replica
        return (
            self.is_present
            and not replica.is_stuck
            and replica.info.batch_invariant
            and replica.fingerprints(record.sequence.adapter) == record.fingerprints
            and len(record.sequence.prompt_ids) <= replica.info.limits.max_total_tokens
        )

    async def score(self, record: Record, is_background: bool) -> bytes:
        sequence = pb.Sequence(share=pb.Share(background=is_background))
        sequence.MergeFrom(record.sequence)
        outputs = await self.replica.client.run_apart(sequence, PASS_TIMEOUT_S)
        score = record.read_score(outputs)
        finish = outputs[-1].finish
        if finish.reason != pb.FINISH_REASON_LENGTH or len(score) != len(record.answer):
            raise GenerationFailed(finish.message or "The shard has not scored all of the sequence")
        await self.confirm(record)
        return score

    async def confirm(self, record: Record) -> None:
        """Asks the shard itself whether it has the answer's weights, since any admin may call it past this router."""
        info = await self.replica.client.ask_info()
        adapters = {adapter.name: adapter.fingerprint for adapter in info.adapters}
        fingerprints = Fingerprints(info.fingerprint, adapters.get(record.sequence.adapter, ""))
        if info.instance != self.instance or fingerprints != record.fingerprints:
            raise Unavailable("The shard has restarted, or has other weights than the answer had")

    async def find_damage(self) -> list[str]:
        """Returns, in words, the weights in its memory that no longer have their checksums."""
        response = await self.replica.client.ask("CheckWeights", pb.CheckWeightsRequest(), CHECKSUMS_TIMEOUT_S)
        if response.instance != self.instance:
            raise Unavailable("The shard has restarted")
        return list(response.damaged)
