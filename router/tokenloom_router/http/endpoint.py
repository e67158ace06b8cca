"""What every route shares: reading the body, mapping errors, and stopping work when the client goes away."""

import asyncio
import codecs
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenloom_proto.errors import Overloaded, TokenloomError, TooLarge, Unavailable
from tokenloom_router.dialects.common.body import Body
from tokenloom_router.dialects.common.replica_hints import routed
from tokenloom_router.dispatch.queue import Place
from tokenloom_router.http.access import Access, check_access
from tokenloom_router.http.compression import ACCEPTED_ENCODINGS, UnknownEncoding, expanded
from tokenloom_router.http.json_body import read_object
from tokenloom_router.http.replies import ErrorFormat, EventStream, Json
from tokenloom_router.request import Request
from tokenloom_router.serving.served_model import ServedModel
from tokenloom_router.serving.server import STOPPING, Server
from tokenloom_router.serving.submission import Submission, time_left, timed_out
from tokenloom_router.settings import RouterSettings
from tokenloom_router.workers import off_loop

log = logging.getLogger(__name__)

T = TypeVar("T")
B = TypeVar("B", bound=Body)

INLINE_BYTES = 2**14  # a body up to this size is read and checked on the event loop
RETRY_AFTER_S = 1


@dataclass(eq=False)
class Exchange:
    """One HTTP request, for its handler. Close it in the end."""

    server: Server
    http: HttpRequest
    errors: ErrorFormat  # a route that several dialects share changes it once it knows which
    body: bytes = b""
    error_stream_end: bytes | None = None  # if set, a refusal is a 200 whose stream has the error, and then this
    survives_disconnect: bool = False
    adapter: str = ""  # from a header; it beats the body's
    session: str = ""
    _received_at: float = field(default_factory=time.monotonic)
    _calls: list[Submission] = field(default_factory=list)
    _place: Place | None = None
    _num_bytes: int = 0
    _json: dict[str, Any] | TokenloomError = field(default_factory=dict)
    _json_source: bytes | None = None

    @property
    def model(self) -> ServedModel:
        """The model that the request is for."""
        return self.server.model

    @property
    def settings(self) -> RouterSettings:
        return self.server.settings

    async def read_body(self) -> None:
        """The limits apply to what a compressed body expands to, as well as to what is sent."""
        encoding = ", ".join(self.http.headers.getlist("content-encoding"))
        pieces = []
        self._check_size(int(self.http.headers.get("content-length", 0)))
        async for piece in expanded(self._received_chunks(), encoding):
            pieces.append(piece)
            self._check_size(self._num_bytes + len(piece))
            self._num_bytes += len(piece)
            self.server.hold_body_bytes(len(piece))
        self.body = b"".join(pieces).removeprefix(codecs.BOM_UTF8)
        self._received_at = time.monotonic()

    async def _received_chunks(self) -> AsyncIterator[bytes]:
        num_received = 0
        async for chunk in self.http.stream():
            num_received += len(chunk)
            self._check_size(num_received)
            yield chunk

    def _check_size(self, num_bytes: int) -> None:
        limit = self.settings.payload_limit
        if num_bytes > limit:
            raise TooLarge(f"The body is over the limit of {limit} bytes")

    async def load_json(self) -> None:
        """Reads a large body off the event loop. A mistake waits for `json`, since not every body need be JSON."""
        self._json = await self._at_body_size(_object_or_error, self.body)
        self._json_source = self.body

    @property
    def json(self) -> dict[str, Any]:
        if self._json_source is not self.body:  # not loaded, or a SageMaker handler has put another body there
            self._json = _object_or_error(self.body)
            self._json_source = self.body
        if isinstance(self._json, TokenloomError):
            raise self._json
        return self._json

    async def parse(self, kind: type[B]) -> B:
        """Checks the body against a dialect's type."""
        return await self._at_body_size(kind.parse, self.json)

    async def _at_body_size(self, work: Callable[..., T], *args: Any) -> T:
        """Runs work whose cost grows with the body. For a small one, a thread would cost more than the work."""
        if len(self.body) <= INLINE_BYTES:
            return work(*args)
        return await off_loop(work, *args)

    def has(self, *keys: str) -> bool:
        """Whether the body sets any of these."""
        return any(self.json.get(key) is not None for key in keys)

    def reserve(self) -> None:
        """Refuse now if the queue is full. For a handler that has costly work to do before `submit`."""
        self._place = self._place or self.model.reserve()

    async def submit(self, requests: Sequence[Request]) -> Submission:
        requests = [replace(request, adapter=self.adapter) for request in requests] if self.adapter else requests
        data = self._json if isinstance(self._json, dict) else {}
        requests = await self._at_body_size(routed, requests, data, self.session, self.model)
        place = self._place or self.model.reserve(requests)
        self._place = None  # `submit` takes it over
        try:
            async with asyncio.timeout(time_left(self.settings, self._received_at)):
                self._calls.append(await self.model.submit(requests, place, self._received_at))
        except TimeoutError:
            raise timed_out(self.settings) from None
        return self._calls[-1]

    def refusal(self, error: TokenloomError) -> ASGIApp:
        async def events() -> AsyncIterator[list[object]]:
            yield [self.errors.body(error)]

        headers = {"retry-after": str(RETRY_AFTER_S)} if isinstance(error, Overloaded | Unavailable) else {}
        if self.server.is_stopping:
            headers["connection"] = "close"
        if isinstance(error, UnknownEncoding):
            return Json(self.errors.render(error, 415), 415, headers | {"accept-encoding": ACCEPTED_ENCODINGS})
        if self.error_stream_end is None:
            return Json(self.errors.body(error), self.errors.status(error), headers)
        stream = EventStream(events(), self.error_stream_end)
        stream.headers |= headers
        return stream

    def close(self) -> None:
        if isinstance(self._json, TokenloomError):
            _forget_frames(self._json)
        if self._place:
            self._place.release()
        self.server.release_body_bytes(self._num_bytes)
        self._num_bytes = 0
        while self._calls:
            self.model.close(self._calls.pop())


def _object_or_error(body: bytes) -> dict[str, Any] | TokenloomError:
    try:
        return read_object(body)
    except TokenloomError as error:
        _forget_frames(error)
        return error


Handler = Callable[[Exchange], Awaitable[ASGIApp]]


@dataclass(frozen=True, eq=False)
class Endpoint:
    """A route. Its handler's docstring and its types make its entry in the OpenAPI document."""

    methods: str  # separated by spaces
    path: str
    handler: Handler
    errors: ErrorFormat
    body: Any = None
    reply: Any = None  # of a JSON reply; `str` for plain text; None for an empty one
    _: KW_ONLY
    event: Any = None  # if it can stream
    other_errors: Sequence[type] = ()  # the schemas of the other dialects that share it
    access: Access = "user"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = HttpRequest(scope, receive)
        server: Server = http.app.state.server
        exchange = Exchange(server, http, self.errors)
        try:
            check_access(http, self.access, server.settings)
            if server.is_stopping and self.body is not None:
                raise Unavailable(STOPPING)
            await exchange.read_body()
            await _until_disconnect(self._answer(exchange, scope, receive, send), receive, exchange)
        except ClientDisconnect:
            pass
        except TokenloomError as error:
            await exchange.refusal(error)(scope, receive, send)
            _forget_frames(error)
        finally:
            exchange.close()

    async def _answer(self, exchange: Exchange, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if self.body is not None:
                await exchange.load_json()
            reply = await self.handler(exchange)
        except TokenloomError:
            raise
        except Exception:
            log.exception(f"Failed to answer {self.path}")
            raise TokenloomError("Internal error; the server's log has the cause") from None
        if isinstance(reply, EventStream):
            reply.errors = exchange.errors
        await reply(scope, receive, send)


def _forget_frames(error: BaseException) -> None:
    """They are in cycles with the error, and would keep a refused body until the next collection."""
    cause: BaseException | None = error
    while cause:
        cause.__traceback__, cause = None, cause.__context__


async def _until_disconnect(work: Awaitable[None], receive: Receive, exchange: Exchange) -> None:
    """The work stays in this task, so that a refusal goes out in the turn of the loop in which it began."""

    async def watch() -> None:
        await receive()  # after the body, only a disconnect
        if not exchange.survives_disconnect:
            limit.reschedule(0)

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(None) as limit:
            watcher = asyncio.create_task(watch())
            try:
                await work
            finally:
                watcher.cancel()
