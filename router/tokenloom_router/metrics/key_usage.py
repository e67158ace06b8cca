"""What each key has used, by model."""

from collections import Counter
from collections.abc import Iterator
from typing import Literal, NamedTuple, get_args

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily

TokenKind = Literal["prompt", "cached_prompt", "generated"]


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
