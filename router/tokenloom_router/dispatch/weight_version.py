"""The label that SGLang's replies call `weight_version`, and the weights that it stands for."""

from collections.abc import Iterable

from tokenloom_proto.fingerprints import weights_of
from tokenloom_proto.v1 import shard_pb2 as pb

FIRST_LABEL = "default"
UNLABELLED_DIGITS = 12


class WeightVersion:
    """The label stays with the weights that it was given to. Any others go by the start of their fingerprint."""

    def __init__(self, label: str | None = FIRST_LABEL, holders: Iterable[pb.InfoResponse] = ()) -> None:
        self._label = label
        self._weights: set[str] = set()  # the fingerprints' halves that the label stands for, one for each shard count
        self._shard_counts: set[int] = set()
        self.relabel(label, holders)

    def of(self, fingerprint: str) -> str:
        """Returns the version of the weights that have this fingerprint."""
        if self._label is not None and weights_of(fingerprint) in self._weights:
            return self._label
        return fingerprint[:UNLABELLED_DIGITS]

    def relabel(self, label: str | None, holders: Iterable[pb.InfoResponse]) -> None:
        """Changes the label, and lets it stand for these replicas' weights too."""
        self._label = label
        for info in holders:
            self._add(info)

    def covers(self, info: pb.InfoResponse) -> bool:
        """Says whether a replica that joins has the labelled weights.

        Groups of different shard counts cannot be compared, so the first of each count is taken at its word.
        """
        if info.num_shards not in self._shard_counts:
            self._add(info)
        return weights_of(info.fingerprint) in self._weights

    def _add(self, info: pb.InfoResponse) -> None:
        self._weights.add(weights_of(info.fingerprint))
        self._shard_counts.add(info.num_shards)
