"""What each key has used, by model."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple, get_args

from cachetools import LRUCache
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily

from tokenloom_proto.v1 import shard_pb2 as pb

TokenKind = Literal["prompt", "cached_prompt", "generated"]
_TOKEN_FIELDS: dict[TokenKind, str] = {  # of pb.KeyUsage
    "prompt": "prompt_tokens",
    "cached_prompt": "cached_tokens",
    "generated": "generated_tokens",
}
MAX_INSTANCES = 4096  # starts of shards whose last totals are remembered


class Account(NamedTuple):
    """The labels of a series. The operator chooses all their values, so clients cannot multiply them."""

    key: str  # its name
    model_name: str  # empty if the request was refused before a model was chosen
    protocol: Literal["http", "grpc"]


class KeyUsage:
    """A Prometheus collector. It is the server's, so a key's usage outlasts both the key and the model."""

    def __init__(self) -> None:
        self._requests = Counter[tuple[Account, str]]()
        self._tokens = Counter[tuple[Account, TokenKind]]()

    def count_request(self, account: Account, outcome: str, count: int = 1) -> None:
        self._requests[account, outcome] += count

    def count_tokens(self, account: Account, kind: TokenKind, count: int) -> None:
        self._tokens[account, kind] += count

    def collect(self) -> Iterator[Metric]:
        requests = CounterMetricFamily("tokenloom_key_requests", "Requests", labels=[*Account._fields, "outcome"])
        for (account, outcome), count in self._requests.items():
            requests.add_metric([*account, outcome], count)
        yield requests
        tokens = {
            kind: CounterMetricFamily(f"tokenloom_key_{kind}_tokens", f"{kind} tokens", labels=Account._fields)
            for kind in get_args(TokenKind)
        }
        for (account, kind), count in self._tokens.items():
            tokens[kind].add_metric(account, count)
        yield from tokens.values()


class DirectUsage:
    """Adds to the server's usage what one model's shards have served their direct callers. Shards report totals."""

    def __init__(self, usage: KeyUsage, model_name: str) -> None:
        self._usage = usage
        self._model_name = model_name
        self._counted = LRUCache[str, dict[str, pb.KeyUsage]](MAX_INSTANCES)  # by instance, and then by key

    def follow(self, instance: str, totals: Mapping[str, pb.KeyUsage]) -> None:
        """Counts what is new. The answers to two scrapes may overtake each other, so a lower total is passed over."""
        counted_by_key = self._counted.setdefault(instance, {})
        for key, total in totals.items():
            account = Account(key, self._model_name, "grpc")
            counted = counted_by_key.setdefault(key, pb.KeyUsage())
            for outcome, count in total.requests.items():
                new = max(0, count - counted.requests[outcome])
                counted.requests[outcome] += new
                self._usage.count_request(account, outcome, new)
            for kind, field in _TOKEN_FIELDS.items():
                new = max(0, getattr(total, field) - getattr(counted, field))
                setattr(counted, field, getattr(counted, field) + new)
                self._usage.count_tokens(account, kind, new)
