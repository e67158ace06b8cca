"""The two kinds of reply: JSON, and server-sent events."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from dataclasses import dataclass

import pydantic_core
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from tokenloom_proto.errors import (
    Forbidden,
    InvalidRequest,
    NotFound,
    Overloaded,
    TimedOut,
    TokenloomError,
    TooLarge,
    Unauthorized,
    Unavailable,
)

KEEP_ALIVE_S = 15
DONE = b"data: [DONE]\n\n"

_STATUSES = {
    InvalidRequest: 400,
    Unauthorized: 401,
    Forbidden: 403,
    NotFound: 404,
    TooLarge: 413,
    Overloaded: 429,
    Unavailable: 503,
    TimedOut: 504,
}


@dataclass(frozen=True)
class ErrorFormat:
    """How a dialect reports errors."""

    render: Callable[[TokenloomError, int], object]
    statuses: Mapping[type[TokenloomError], int]  # where it departs from the usual ones
    schema: type  # of what `render` gives

    def status(self, error: TokenloomError) -> int:
        table = {**_STATUSES, **self.statuses}
        return next((table[kind] for kind in type(error).__mro__ if kind in table), 500)

    def body(self, error: TokenloomError) -> object:
        return self.render(error, self.status(error))


class Json(JSONResponse):
    def render(self, content: object) -> bytes:
        """An array becomes Python's numbers only for as long as it takes to write them."""
        return pydantic_core.to_json(content, inf_nan_mode="null", fallback=lambda array: array.tolist())


class EventStream:
    """Each group of events is one write. An error becomes the last event before `end`."""

    errors: ErrorFormat  # set by the endpoint

    def __init__(
        self,
        groups: AsyncIterator[Iterable[object]],
        end: bytes = b"",
        keeps_alive: bool = True,
        is_named: bool = False,
    ) -> None:
        self.headers = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}
        self._groups = groups
        self._end = end
        self._keeps_alive = keeps_alive
        self._encode = _encode_named if is_named else _encode
        self._is_silent = True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [(name.encode(), value.encode()) for name, value in self.headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        keep_alive, end = asyncio.create_task(self._keep_alive(send)), self._end
        try:
            async for events in self._groups:
                if body := b"".join(map(self._encode, events)):
                    self._is_silent = False
                    await send({"type": "http.response.body", "body": body, "more_body": True})
        except TokenloomError as error:
            end = self._encode(self.errors.body(error)) + end
        finally:
            keep_alive.cancel()
        await send({"type": "http.response.body", "body": end})

    async def _keep_alive(self, send: Send) -> None:
        while self._keeps_alive:
            self._is_silent = True
            await asyncio.sleep(KEEP_ALIVE_S)
            if self._is_silent:
                await send({"type": "http.response.body", "body": b":\n\n", "more_body": True})


def _encode_named(event: object) -> bytes:
    assert isinstance(event, dict)
    return f"event: {event['type']}\n".encode() + _encode(event)


def _encode(event: object) -> bytes:
    data = pydantic_core.to_json(event, inf_nan_mode="null")
    if not data.isascii():  # some clients end lines at these too
        for character in "\x85\u2028\u2029":
            data = data.replace(character.encode(), b"\\u%04x" % ord(character))
    return b"data: " + data + b"\n\n"
