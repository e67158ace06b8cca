"""The sampling fields that mean the same in every dialect. docs/contributing.md has the steps for adding one."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from tokenloom_proto.rules import MAX_LISTED_TOKENS
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.dialects.common.body import Body
from tokenloom_router.dialects.common.fields import Count, Seed, Strings


def _check_size(value: object) -> object:
    if isinstance(value, dict) and len(value) > MAX_LISTED_TOKENS:
        raise ValueError(f"it may have {MAX_LISTED_TOKENS} tokens")
    return value


class SamplingBody(Body):
    """Only types are checked here. Ranges are checked with the rest of the sequence."""

    temperature: float | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**32)] | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float | None = None
    repeat_last_n: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: Annotated[dict[Count, float], BeforeValidator(_check_size)] = {}
    seed: Seed | None = None
    stop: Strings = []

    def sampling(self, **defaults: Any) -> pb.Sampling:
        """Returns the message for the shard. `defaults` are for the fields of it that the body leaves unset."""
        values = defaults | self.model_dump(include=_SAMPLING_FIELDS, exclude_none=True)
        if values.get("repeat_last_n") == 0:  # the penalty would see no token
            values.pop("repetition_penalty", None)
        for name in ("top_k", "repeat_last_n"):  # clients write -1 for no limit, and the shard 0
            values[name] = max(0, values.get(name, 0))
        return pb.Sampling(**values)


_SAMPLING_FIELDS = set(SamplingBody.model_fields) - {"seed", "stop"}  # those two are fields of `Request`
