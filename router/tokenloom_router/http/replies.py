"""The kinds of reply: JSON, and a stream of server-sent events or of JSON lines."""

import asyncio
import io
import math
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from tokenloom_proto.errors import (
    Forbidden,
    InvalidRequest,
    NotFound,
    Overloaded,
    RateLimited,
    TimedOut,
    TokenloomError,
    TooLarge,
    Unauthorized,
    Unavailable,
)
from tokenloom_router.http.long_json import PIECE_BYTES, json_pieces
from tokenloom_router.http.report import current_report
from tokenloom_router.workers import giving_way, off_loop

KEEP_ALIVE_S = 15
ON_LOOP_S = 0.005  # a group of events that takes longer to render is finished off the event loop
WRITE_BYTES = 2**20  # a longer group is sent in parts, each when the client has taken the last
DONE = b"data: [DONE]\n\n"

_COMMENT = b":\n\n"
_EVENT_END = b"\n\n"
_LINE_END = b"\n"
_OTHER_LINE_ENDS = "\x85\u2028\u2029"  # JSON leaves them unescaped, but some clients end lines at them
_STATUSES = {
    InvalidRequest: 400,
    Unauthorized: 401,
    Forbidden: 403,
    NotFound: 404,
    TooLarge: 413,
    Overloaded: 429,
    RateLimited: 429,  # also in dialects that report an overload as 503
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
        """Returns the status of the nearest of the error's classes that has one."""
        table = {**_STATUSES, **self.statuses}
        return next((table[kind] for kind in type(error).__mro__ if kind in table), 500)

    def body(self, error: TokenloomError) -> object:
        return self.render(error, self.status(error))


class Json(JSONResponse):
    """A JSON reply. Make one that may be long within `off_loop`, and give it its long lists as `long_list`s."""

    def render(self, content: object) -> bytes:
        body = io.BytesIO()
        body.writelines(giving_way(json_pieces(content)))
        return body.getvalue()


class EventStream:
    """A reply of server-sent events, which come in groups. An error becomes the last event before `end`.

    A short group is one write. One that may be long should be a generator, and is then rendered only as fast as the
    client reads. With `keeps_alive` a silent stream gets a comment now and then, and with `is_named` each event is
    preceded by an `event:` line with its `type`. Some clients time out unless they get events, whatever comments come;
    for their dialects, `heartbeat` makes an event to send in the comment's place.
    """

    media_type = "text/event-stream"
    errors: ErrorFormat  # set by the endpoint

    def __init__(
        self,
        groups: AsyncIterator[Iterable[object]],
        end: bytes = b"",
        keeps_alive: bool = True,
        is_named: bool = False,
        heartbeat: Callable[[], object] | None = None,
    ) -> None:
        self.headers = {"content-type": self.media_type, "cache-control": "no-cache", "x-accel-buffering": "no"}
        self._groups = groups
        self._end = end
        self._keeps_alive = keeps_alive
        self._is_named = is_named
        self._heartbeat = heartbeat
        self._is_within_group = False
        self._is_silent = True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [(name.encode(), value.encode()) for name, value in self.headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        keep_alive = asyncio.create_task(self._keep_alive(send))
        end = self._end
        try:
            async for events in self._groups:
                await self._send_group(self._pieces(events), send)
        except TokenloomError as error:
            current_report().note_error(error)
            end = b"".join(self._pieces([self.errors.body(error)])) + end
        finally:
            keep_alive.cancel()
        await send({"type": "http.response.body", "body": end})

    async def _send_group(self, pieces: Iterator[bytes], send: Send) -> None:
        body, has_more = _take(pieces, time.monotonic() + ON_LOOP_S)
        self._is_within_group = True
        while True:
            if body:
                self._is_silent = False
                await send({"type": "http.response.body", "body": body, "more_body": True})
            if not has_more:
                break
            body, has_more = await off_loop(_take, giving_way(pieces))
        self._is_within_group = False

    def _pieces(self, events: Iterable[object]) -> Iterator[bytes]:
        for event in events:
            if self._is_named:
                assert isinstance(event, dict)
                yield f"event: {event['type']}\n".encode()
            yield b"data: "
            yield from map(_on_one_line, json_pieces(event))
            yield _EVENT_END

    async def _keep_alive(self, send: Send) -> None:
        while self._keeps_alive:
            self._is_silent = True
            await asyncio.sleep(KEEP_ALIVE_S)
            if self._is_silent and not self._is_within_group:
                body = b"".join(self._pieces([self._heartbeat()])) if self._heartbeat else _COMMENT
                await send({"type": "http.response.body", "body": body, "more_body": True})


class LineStream(EventStream):
    """A stream with one JSON value on each line. Every line must parse, so a silent one gets only its `heartbeat`."""

    media_type = "application/x-ndjson"

    def __init__(self, groups: AsyncIterator[Iterable[object]], heartbeat: Callable[[], object] | None = None) -> None:
        super().__init__(groups, keeps_alive=heartbeat is not None, heartbeat=heartbeat)

    def _pieces(self, events: Iterable[object]) -> Iterator[bytes]:
        for event in events:
            yield from map(_on_one_line, json_pieces(event))
            yield _LINE_END


def _take(pieces: Iterator[bytes], deadline: float = math.inf) -> tuple[bytes, bool]:
    """Returns the next part of a group, and whether there may be more."""
    body = bytearray()
    for piece in pieces:
        body += piece
        # Short events stay whole, for clients that expect an event in each chunk.
        may_cut = piece is _EVENT_END or piece is _LINE_END or len(body) >= PIECE_BYTES
        if may_cut and (len(body) >= WRITE_BYTES or time.monotonic() > deadline):
            return bytes(body), True
    return bytes(body), False


def _on_one_line(data: bytes) -> bytes:
    if not data.isascii():
        for character in _OTHER_LINE_ENDS:
            data = data.replace(character.encode(), b"\\u%04x" % ord(character))
    return data
