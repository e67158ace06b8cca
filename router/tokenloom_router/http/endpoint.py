"""A route, with what every route does: checking the key, mapping errors, and stopping when the client goes away."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenloom_proto.errors import TokenloomError, Unavailable
from tokenloom_router.http.access import Access
from tokenloom_router.http.exchange import Exchange, forget_frames
from tokenloom_router.http.replies import ErrorFormat, EventStream
from tokenloom_router.http.report import current_report
from tokenloom_router.serving.registry import Task
from tokenloom_router.serving.server import STOPPING, Server

log = logging.getLogger(__name__)

Handler = Callable[[Exchange], Awaitable[ASGIApp]]


@dataclass(frozen=True, eq=False)
class Endpoint:
    """A route. Its handler's docstring and its types make its entry in the OpenAPI document."""

    methods: str  # separated by spaces
    path: str
    handler: Handler
    errors: ErrorFormat
    body: Any = None  # the type of its JSON body; None if it takes none
    reply: Any = None  # the type of a JSON reply; `str` for plain text; None for an empty one
    _: KW_ONLY
    event: Any = None  # the type of a stream's events, if it can stream
    stream: type[EventStream] = EventStream  # how those are sent
    other_errors: Sequence[type] = ()  # the schemas of the other dialects that share it
    access: Access = "user"
    is_limited: bool = True  # if it takes a body, it counts toward its key's open requests
    task: Task | None = None  # what its model must be able to do; None if it needs none, or its handler chooses

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = HttpRequest(scope, receive)
        server: Server = http.app.state.server
        exchange = Exchange(server, http, self.errors)
        try:
            exchange.authorize(self.access)
            if server.is_stopping and self.body is not None:
                raise Unavailable(STOPPING)
            if self.is_limited and self.body is not None:
                exchange.count_as_open()
            await exchange.read_body()
            await _until_disconnect(self._answer(exchange, scope, receive, send), receive, exchange)
        except ClientDisconnect:
            pass
        except TokenloomError as error:
            current_report().note_error(error)
            await exchange.refusal(error)(scope, receive, send)
            forget_frames(error)
        finally:
            current_report().line.key = exchange.sender.name or None
            exchange.close()

    async def _answer(self, exchange: Exchange, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if self.body is not None:
                await exchange.load_json()
            if self.task:
                if self.body is not None and exchange.body and not exchange.server.models.is_sole:
                    _ = exchange.json  # a body whose `model` cannot be read is refused, and loads none
                await exchange.choose_model(self.task)
            reply = await self.handler(exchange)
        except TokenloomError:
            raise
        except Exception:
            log.exception(f"Failed to answer {self.path}")
            raise TokenloomError("Internal error; the server's log has the cause") from None
        if isinstance(reply, EventStream):
            reply.errors = exchange.errors
        await reply(scope, receive, send)


async def _until_disconnect(work: Awaitable[None], receive: Receive, exchange: Exchange) -> None:
    """Runs the work, and cancels it if the client goes away.

    The work stays in this task, so that a refusal goes out in the iteration of the event loop in which it began. A
    timeout without a deadline is the way to cancel part of one's own task.
    """

    async def watch() -> None:
        await receive()  # after the body, only a disconnect
        if not exchange.survives_disconnect:
            cancellation.reschedule(0)

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(None) as cancellation:
            watcher = asyncio.create_task(watch())
            try:
                await work
            finally:
                watcher.cancel()
