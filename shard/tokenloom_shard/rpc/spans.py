"""The shard's part of a trace: a span for each call that comes with a context, and for each sequence."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from tokenloom_proto import tracing
from tokenloom_proto.v1 import shard_pb2 as pb

_ERRORS = ("invalid", "failed", "overloaded", "unavailable")


class CallSpans(grpc.aio.ServerInterceptor):
    """Makes a span the current one for each call. It runs in the task that answers the call, and ends with it."""

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], call: Any) -> Any:
        handler = await continuation(call)
        parent = tracing.carrier_of(dict(call.invocation_metadata))
        is_traced = handler and "traceparent" in parent
        name = call.method.removeprefix("/") if is_traced else ""  # a span without a name is not sent
        span = tracing.Span(name, parent, "SERVER")
        tracing.current.set(span)
        span.attributes["rpc.system"] = "grpc"
        if task := asyncio.current_task():
            task.add_done_callback(lambda _: span.end())
        return handler


class SequenceSpan(tracing.Span):
    """Times one sequence by its outputs, with a phase for its prefill and one for its decode."""

    def __init__(self, sequence: pb.Sequence, parent: tracing.Carrier) -> None:
        super().__init__("sequence", parent)
        self.attributes["gen_ai.usage.input_tokens"] = len(sequence.prompt_ids)
        self._started_at = time.monotonic()
        self._first_token_at = 0.0
        self._num_tokens = 0
        self._cached_tokens = 0

    def add(self, output: pb.Output) -> None:
        if output.tokens:
            self._first_token_at = self._first_token_at or time.monotonic()
            self._num_tokens += len(output.tokens)
        self._cached_tokens = output.cached_tokens

    def finish(self, reason: pb.FinishReason) -> None:
        now = time.monotonic()
        name = pb.FinishReason.Name(reason).removeprefix("FINISH_REASON_").lower()
        self.add_phase("prefill", self._started_at, self._first_token_at or now)
        if self._num_tokens > 1:
            self.add_phase("decode", self._first_token_at, now)
        self.error = name if name in _ERRORS else ""
        self.attributes |= {
            "gen_ai.usage.output_tokens": self._num_tokens,
            "tokenloom.cached_tokens": self._cached_tokens,
            "tokenloom.finish_reason": name,
        }
        self.end()
