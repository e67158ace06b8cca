"""Who is wrong, given what is known of a mismatch. It is plain data, and asks no replica anything."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar

Who = TypeVar("Who", bound=Hashable)
Cause = Literal["weights", "inconsistent", "outvoted"]


@dataclass
class Evidence(Generic[Who]):
    """What the replicas have computed for one sequence, which should be the same bytes each time."""

    answer: bytes  # what they computed for the client
    authors: list[Who]  # those that can have caused the first difference from it
    scores: list[tuple[Who, bytes]] = field(default_factory=list)  # from passes without the prefix cache
    damaged: list[Who] = field(default_factory=list)  # those whose weights no longer have their checksums


def judge(evidence: Evidence[Who]) -> dict[Who, Cause]:
    """Returns the replicas that are shown to be wrong. If there are none, the mismatch is undecided.

    Checksums count before votes, since replicas that map the same damaged file could outvote a healthy one.
    """
    if evidence.damaged:
        return dict.fromkeys(evidence.damaged, "weights")

    results: defaultdict[Who, set[bytes]] = defaultdict(set)
    if len(evidence.authors) == 1:  # the joint work of several says nothing of any one of them
        results[evidence.authors[0]].add(evidence.answer)
    for replica, score in evidence.scores:
        results[replica].add(score)

    inconsistent = [replica for replica, its_results in results.items() if len(its_results) > 1]
    if inconsistent:
        return dict.fromkeys(inconsistent, "inconsistent")

    votes = Counter(result for its_results in results.values() for result in its_results)
    for result, count in votes.items():
        if count > len(results) / 2:
            return {replica: "outvoted" for replica, its_results in results.items() if result not in its_results}
    return {}
