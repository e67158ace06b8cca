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
    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], call: Any) -> Any:
        """It runs in the task that answers the call."""
        handler, parent = await continuation(call), tracing.carrier_of(dict(call.invocation_metadata))
        name = call.method.removeprefix("/") if handler and "traceparent" in parent else ""
        tracing.current.set(span := tracing.Span(name, parent, "SERVER"))
        span.attributes["rpc.system"] = "grpc"
        if task := asyncio.current_task():
            task.add_done_callback(lambda _: span.end())
        return handler


class SequenceSpan(tracing.Span):
    def __init__(self, sequence: pb.Sequence, parent: tracing.Carrier) -> None:
        super().__init__("sequence", parent)
        self.attributes["gen_ai.usage.input_tokens"] = len(sequence.prompt_ids)
        self._started_at, self._first_token_at = time.monotonic(), 0.0
        self._num_tokens = self._cached_tokens = 0

    def add(self, output: pb.Output) -> None:
        if output.tokens:
            self._first_token_at = self._first_token_at or time.monotonic()
            self._num_tokens += len(output.tokens)
        self._cached_tokens = output.cached_tokens

    def finish(self, reason: pb.FinishReason) -> None:
        now, name = time.monotonic(), pb.FinishReason.Name(reason).removeprefix("FINISH_REASON_").lower()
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
