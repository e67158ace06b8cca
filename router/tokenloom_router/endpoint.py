"""What every route shares: reading the body, mapping errors, and stopping work when the client goes away."""

import asyncio
import codecs
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any

import pydantic_core
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenloom_proto.errors import InvalidRequest, Overloaded, TokenloomError, TooLarge, Unavailable
from tokenloom_router.access import Access, check_access
from tokenloom_router.call import Call, time_left, timed_out
from tokenloom_router.model import Model
from tokenloom_router.replies import ErrorFormat, EventStream, Json
from tokenloom_router.request import Request
from tokenloom_router.routing import routed

log = logging.getLogger(__name__)

MAX_BRACKETS = 1_000_000  # each can become an object of thirty times its size
RETRY_AFTER_S = 1
STOPPING = "The server is shutting down"


@dataclass(eq=False)
class Exchange:
    """One HTTP request, for its handler. Close it in the end."""

    model: Model
    http: HttpRequest
    errors: ErrorFormat  # a route that several dialects share changes it once it knows which
    body: bytes = b""
    error_stream_end: bytes | None = None  # if set, a refusal is a 200 whose stream has the error, and then this
    survives_disconnect: bool = False
    adapter: str = ""  # from a header; it beats the body's
    session: str = ""
    _received_at: float = field(default_factory=time.monotonic)
    _calls: list[Call] = field(default_factory=list)
    _num_bytes: int = 0

    async def read_body(self) -> None:
        model, limit, chunks = self.model, self.model.settings.payload_limit, []
        too_large = f"The body is over the limit of {limit} bytes"
        if int(self.http.headers.get("content-length", 0)) > limit:
            raise TooLarge(too_large)
        async for chunk in self.http.stream():
            chunks.append(chunk)
            self._num_bytes += len(chunk)
            model.body_bytes += len(chunk)
            if self._num_bytes > limit:
                raise TooLarge(too_large)
            if chunk and model.body_bytes > max(limit, model.settings.max_body_memory):
                raise Overloaded("Model is overloaded: the bodies of open requests fill --max-body-memory")
        self.body, self._received_at = b"".join(chunks).removeprefix(codecs.BOM_UTF8), time.monotonic()

    @cached_property
    def json(self) -> dict[str, Any]:
        if len(self.body) > MAX_BRACKETS and self.body.count(b"[") + self.body.count(b"{") > MAX_BRACKETS:
            raise TooLarge(f"The body is over the limit of {MAX_BRACKETS} opening brackets and braces")
        try:
            data = pydantic_core.from_json(self.body, allow_inf_nan=False)
        except ValueError as error:
            raise InvalidRequest(f"The body is not valid JSON in UTF-8: {error}") from None
        if not isinstance(data, dict):
            raise InvalidRequest("The body must be a JSON object")
        return data

    def has(self, *keys: str) -> bool:
        """Whether the body sets any of these."""
        return any(self.json.get(key) is not None for key in keys)

    def reserve(self) -> None:
        """Refuse now if the queue is full. For a handler that has costly work to do before `submit`."""
        self.model.reserve(self, [])

    async def submit(self, requests: Sequence[Request]) -> Call:
        requests = [replace(request, adapter=self.adapter) for request in requests] if self.adapter else requests
        requests = routed(requests, vars(self).get("json", {}), self.session, self.model.fleet)  # if the body is JSON
        try:
            async with asyncio.timeout(time_left(self.model.settings, self._received_at)):
                self._calls.append(await self.model.submit(requests, self._received_at, self))
        except TimeoutError:
            raise timed_out(self.model.settings) from None
        return self._calls[-1]

    def refusal(self, error: TokenloomError) -> ASGIApp:
        async def events() -> AsyncIterator[list[object]]:
            yield [self.errors.body(error)]

        headers = {"retry-after": str(RETRY_AFTER_S)} if isinstance(error, Overloaded | Unavailable) else {}
        if self.model.is_stopping:
            headers["connection"] = "close"
        if self.error_stream_end is None:
            return Json(self.errors.body(error), self.errors.status(error), headers)
        stream = EventStream(events(), self.error_stream_end)
        stream.headers |= headers
        return stream

    def close(self) -> None:
        self.model.queue.reserved.discard(self)
        self.model.body_bytes, self._num_bytes = self.model.body_bytes - self._num_bytes, 0
        while self._calls:
            self.model.close(self._calls.pop())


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
        model: Model = http.app.state.model
        exchange = Exchange(model, http, self.errors)
        try:
            check_access(http, self.access, model.settings)
            if model.is_stopping and self.body is not None:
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
