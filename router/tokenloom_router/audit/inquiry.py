"""The audit of one answer: a second score, and after a mismatch as much further evidence as it takes."""

import asyncio
import contextlib
import random
from dataclasses import dataclass, field

from tokenloom_proto.errors import TokenloomError, Unavailable
from tokenloom_router.audit.record import Record
from tokenloom_router.audit.verdict import Cause, Evidence, judge
from tokenloom_router.audit.witness import Witness
from tokenloom_router.dispatch.fleet import Fleet


@dataclass
class Mismatch:
    """An answer that its second score has contradicted."""

    checker: Witness
    index: int  # of the first token, or pooled number, that differs
    evidence: Evidence[Witness]
    wrong: dict[Witness, Cause] = field(default_factory=dict)  # empty: it is undecided


class Inquiry:
    """Only asks. It restarts nothing, counts nothing and logs nothing."""

    def __init__(self, record: Record, fleet: Fleet) -> None:
        self._record = record
        self._fleet = fleet
        self._authors = [Witness(author.replica, author.instance) for author in record.authors]

    async def run(self) -> Mismatch | None:
        """Returns None if the bits match, and raises a `TokenloomError` if they cannot be compared."""
        record = self._record
        authors = [author for author in self._authors if author.can_score(record)]
        if not authors:
            raise Unavailable("The replica that gave the answer has gone, or its bits vary with the batch")
        checker = self._bystander() or authors[-1]
        score = await checker.score(record, is_background=True)
        if score == record.answer:
            return None

        index = record.first_difference(score)
        suspects = self._suspects(index)
        for suspect in suspects:
            if suspect.is_present:
                await suspect.confirm(record)
        evidence = Evidence(record.answer, suspects, scores=[(checker, score)])
        await self._gather(evidence, checker)
        return Mismatch(checker, index, evidence, judge(evidence))

    async def _gather(self, evidence: Evidence[Witness], checker: Witness) -> None:
        """Adds the checksums, and then further scores until there is a verdict. A witness may fail to answer.

        These scores are no background work: under load they would time out, while a wrong replica went on serving.
        """
        parties = list(dict.fromkeys([*evidence.authors, checker]))
        await asyncio.gather(*(_check_weights(party, evidence) for party in parties))
        third = self._bystander(but_not=checker)
        for witness in [third, *parties] if third else parties:
            if judge(evidence):
                return
            if witness.can_score(self._record):
                with contextlib.suppress(TokenloomError):
                    evidence.scores.append((witness, await witness.score(self._record, is_background=False)))

    def _bystander(self, but_not: Witness | None = None) -> Witness | None:
        """Returns any replica that had no part in the answer, and should compute the same."""
        witnesses = [Witness.of(replica) for replica in self._fleet.serving]
        others = [one for one in witnesses if one not in self._authors and one != but_not]
        able = [one for one in others if one.can_score(self._record)]
        return random.choice(able) if able else None

    def _suspects(self, index: int) -> list[Witness]:
        """Returns the authors that had begun by the token that differs."""
        pairs = zip(self._authors, self._record.authors, strict=True)
        return list(dict.fromkeys(witness for witness, author in pairs if author.first_token <= index))


async def _check_weights(witness: Witness, evidence: Evidence[Witness]) -> None:
    with contextlib.suppress(TokenloomError):
        if witness.is_present and await witness.find_damage():
            evidence.damaged.append(witness)
