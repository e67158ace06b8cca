"""Clients of the shard API. A call that fails raises `grpc.RpcError`, whose `code()` and `details()` say why."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack, cast

import grpc

from tokenloom_proto import transport
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_proto.v1.shard_pb2_grpc import ShardStub

__all__ = ["AsyncClient", "AsyncStream", "Client", "Stream"]

Prompt = str | Sequence[int] | pb.GenerateRequest


class Options(TypedDict, total=False):
    """The keyword arguments of `generate`. They are merged into a prompt that is a whole request."""

    max_new_tokens: int
    sampling: pb.Sampling
    logprobs: pb.Logprobs
    grammar: pb.Grammar
    adapter: str
    stop: list[str]


def _request(prompt: Prompt, options: Options) -> pb.GenerateRequest:
    request = pb.GenerateRequest()
    if isinstance(prompt, pb.GenerateRequest):
        request.CopyFrom(prompt)
    elif isinstance(prompt, str):
        request.text = prompt
    elif isinstance(prompt, bytes | bytearray):  # to Python, these are sequences of integers too
        raise TypeError("`prompt` must be text, token ids or a GenerateRequest, not bytes: decode it first")
    else:
        request.sequence.prompt_ids.extend(prompt)
    fields: dict[str, Any] = dict(options)
    stop = fields.pop("stop", [])
    stopping = pb.Stopping(max_new_tokens=fields.pop("max_new_tokens", None))
    request.stop.extend([stop] if isinstance(stop, str) else stop)
    request.sequence.MergeFrom(pb.Sequence(stopping=stopping, **fields))
    return request


class _Caller:
    """Calls the shard's methods by name, with the key. The result is awaitable if the channel is asynchronous."""

    def __init__(self, channel: grpc.Channel | grpc.aio.Channel, key: str | None) -> None:
        self._stub = ShardStub(channel)
        self._metadata = transport.bearer(key)

    def __call__(self, method: str, request: object, timeout_s: float | None = None) -> Any:
        return getattr(self._stub, method)(request, timeout=timeout_s, metadata=self._metadata)


class Stream:
    """An open `Decode` call, which runs any number of sequences.

    Iterate over it for the outputs of all its sequences. That goes on until you stop.
    """

    def __init__(self, call: _Caller, messages: Iterator[pb.DecodeResponse]) -> None:
        self._call = call
        self._handle = next(messages).handle
        self._outputs = (output for message in messages for output in message.outputs)

    def __iter__(self) -> Iterator[pb.Output]:
        return self._outputs

    def prefill(self, sequences: Iterable[pb.Sequence]) -> None:
        self._call("Prefill", pb.PrefillRequest(handle=self._handle, sequences=sequences))

    def release(self, ids: Iterable[int]) -> None:
        self._call("Release", pb.ReleaseRequest(handle=self._handle, ids=ids))

    def allow(self, allowances: Mapping[int, int]) -> None:
        self._call("Allow", pb.AllowRequest(handle=self._handle, allowances=allowances))


class AsyncStream:
    """An open `Decode` call for asyncio. It works as `Stream` does."""

    def __init__(self, call: _Caller, handle: str, messages: AsyncIterator[pb.DecodeResponse]) -> None:
        self._call = call
        self._handle = handle
        self._outputs = (output async for message in messages for output in message.outputs)

    def __aiter__(self) -> AsyncIterator[pb.Output]:
        return self._outputs

    async def prefill(self, sequences: Iterable[pb.Sequence]) -> None:
        await self._call("Prefill", pb.PrefillRequest(handle=self._handle, sequences=sequences))

    async def release(self, ids: Iterable[int]) -> None:
        await self._call("Release", pb.ReleaseRequest(handle=self._handle, ids=ids))

    async def allow(self, allowances: Mapping[int, int]) -> None:
        await self._call("Allow", pb.AllowRequest(handle=self._handle, allowances=allowances))


class Client:
    """A blocking client of the shard at `address`, which is host:port.

    With `tls_ca`, a PEM file of certificates to trust, it connects by TLS.
    """

    def __init__(self, address: str, *, key: str | None = None, tls_ca: str | Path | None = None) -> None:
        options = [*transport.OPTIONS, *transport.PING_OPTIONS, transport.OWN_CONNECTION, ("grpc.enable_http_proxy", 0)]
        if tls_ca:
            credentials = grpc.ssl_channel_credentials(Path(tls_ca).read_bytes())
            self._channel = grpc.secure_channel(address, credentials, options)
        else:
            self._channel = grpc.insecure_channel(address, options)
        self._call = _Caller(self._channel, key)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

    def info(self, *, timeout_s: float | None = None) -> pb.InfoResponse:
        return cast(pb.InfoResponse, self._call("Info", pb.InfoRequest(), timeout_s))

    def pool(self, sequences: Iterable[pb.Sequence], *, timeout_s: float | None = None) -> list[pb.Output]:
        return list(self._call("Pool", pb.PoolRequest(sequences=sequences), timeout_s).outputs)

    def generate(
        self, prompt: Prompt, *, timeout_s: float | None = None, **options: Unpack[Options]
    ) -> Generator[pb.GenerateResponse, None, None]:
        """Generate from text, token ids or a whole request. Closing the generator ends the sequence."""
        with _cancelling(self._call("Generate", _request(prompt, options), timeout_s)) as responses:
            yield from responses

    @contextlib.contextmanager
    def stream(self, *, timeout_s: float | None = None) -> Iterator[Stream]:
        with _cancelling(self._call("Decode", pb.DecodeRequest(), timeout_s)) as messages:
            yield Stream(self._call, messages)


class AsyncClient:
    """A client for asyncio, which works as `Client` does. Make it within the event loop that uses it."""

    def __init__(self, address: str, *, key: str | None = None, tls_ca: str | Path | None = None) -> None:
        self._channel = transport.open_channel(address, Path(tls_ca) if tls_ca else None)
        self._call = _Caller(self._channel, key)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._channel.close(None)

    async def info(self, *, timeout_s: float | None = None) -> pb.InfoResponse:
        return cast(pb.InfoResponse, await self._call("Info", pb.InfoRequest(), timeout_s))

    async def pool(self, sequences: Iterable[pb.Sequence], *, timeout_s: float | None = None) -> list[pb.Output]:
        response = await self._call("Pool", pb.PoolRequest(sequences=sequences), timeout_s)
        return list(response.outputs)

    async def generate(
        self, prompt: Prompt, *, timeout_s: float | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[pb.GenerateResponse, None]:
        with _cancelling(self._call("Generate", _request(prompt, options), timeout_s)) as responses:
            async for response in responses:
                yield response

    @contextlib.asynccontextmanager
    async def stream(self, *, timeout_s: float | None = None) -> AsyncIterator[AsyncStream]:
        with _cancelling(self._call("Decode", pb.DecodeRequest(), timeout_s)) as call:
            messages = aiter(call)
            first = await anext(messages)
            yield AsyncStream(self._call, first.handle, messages)


@contextlib.contextmanager
def _cancelling(call: Any) -> Iterator[Any]:
    try:
        yield call
    finally:
        call.cancel()
