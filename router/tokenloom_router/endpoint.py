"""What every route shares: reading the body, mapping errors, and stopping work when the client goes away."""

import asyncio
import codecs
import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import pydantic_core
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenloom_proto.errors import Forbidden, InvalidRequest, TokenloomError, TooLarge
from tokenloom_router.call import Call
from tokenloom_router.model import Model
from tokenloom_router.replies import ErrorFormat, EventStream, Json
from tokenloom_router.request import Request

log = logging.getLogger(__name__)


@dataclass
class Exchange:
    """One HTTP request, for its handler."""

    model: Model
    headers: Headers
    errors: ErrorFormat
    body: bytes = b""
    calls: list[Call] = field(default_factory=list)

    def json(self) -> Any:
        try:
            return pydantic_core.from_json(self.body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
        except ValueError as error:
            raise InvalidRequest(f"The body is not valid JSON in UTF-8: {error}") from None

    async def submit(self, requests: Sequence[Request]) -> Call:
        """The call is closed when the exchange ends, however it ends."""
        self.calls.append(await self.model.submit(requests))
        return self.calls[-1]


Handler = Callable[[Exchange], Awaitable[ASGIApp]]


@dataclass(frozen=True)
class Endpoint:
    path: str
    methods: list[str]
    handler: Handler
    errors: ErrorFormat

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = HttpRequest(scope, receive)
        exchange = Exchange(http.app.state.model, http.headers, self.errors)
        try:
            _check_origin(http)
            exchange.body = await _read_body(http, exchange.model.settings.payload_limit)
            await _until_disconnect(self._answer(exchange, scope, receive, send), receive)
        except ClientDisconnect:
            pass
        except TokenloomError as error:
            await Json(exchange.errors.body(error), exchange.errors.status(error))(scope, receive, send)
        finally:
            for call in exchange.calls:
                call.close()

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


def _check_origin(http: HttpRequest) -> None:
    """Any page may post a form or plain text to localhost without asking. JSON needs our consent, by CORS."""
    origin = http.headers.get("origin")
    is_foreign = origin is not None and origin.partition("://")[2] != http.headers.get("host")
    is_json = http.headers.get("content-type", "").partition(";")[0].strip().lower() == "application/json"
    if http.method == "POST" and is_foreign and not is_json:
        raise Forbidden("A page from another origin must send Content-Type: application/json")


async def _read_body(http: HttpRequest, limit: int) -> bytes:
    too_large = TooLarge(f"The body is over the limit of {limit} bytes")
    if int(http.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    async for chunk in http.stream():
        body += chunk
        if len(body) > limit:
            raise too_large
    return bytes(body)


async def _until_disconnect(work: Awaitable[None], receive: Receive) -> None:
    task, watch = asyncio.ensure_future(work), asyncio.ensure_future(receive())  # after the body, only a disconnect
    try:
        await asyncio.wait([task, watch], return_when=asyncio.FIRST_COMPLETED)
        if task.done():
            task.result()
    finally:
        task.cancel()
        watch.cancel()
