"""Logit processors that the operator has installed. A request can only name one; it never carries code."""

import json
from collections.abc import Callable, Sequence
from importlib.metadata import entry_points
from typing import Any

from torch import Tensor

from tokenloom_proto.errors import InvalidRequest, StartupError
from tokenloom_proto.v1 import shard_pb2 as pb

GROUP = "tokenloom.logit_processors"  # of entry points

Processor = Callable[[Tensor, Sequence[int], Sequence[int]], Tensor | None]  # logits, prompt ids, generated ids


class Processors:
    """Holds a factory for each installed processor. A factory takes one sequence's parameters."""

    def __init__(self) -> None:
        self.factories: dict[str, Callable[[dict[str, Any]], Processor]] = {}
        for entry in entry_points(group=GROUP):
            try:
                self.factories[entry.name] = entry.load()
            except Exception as error:
                raise StartupError(f"Cannot load the logit processor {entry.name}: {describe(error)}") from None

    def start(self, asked: pb.Processor) -> Processor:
        try:
            params = json.loads(asked.params or "{}")
            if not isinstance(params, dict):
                raise TypeError("they must be a JSON object")
            return self.factories[asked.name](params)
        except Exception as error:
            raise InvalidRequest(f"do not suit {asked.name}: {describe(error)}", "processor.params") from None


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:500]
