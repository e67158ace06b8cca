"""Gives each HTTP request an id and a span, and reports how it was answered."""

import secrets
from collections.abc import Awaitable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenloom_proto import tracing
from tokenloom_router.metrics.monitor import Monitor

POLLING_METHODS = ("GET", "HEAD", "OPTIONS")
KNOWN_METHODS = (*POLLING_METHODS, "POST", "PUT", "DELETE")
CLIENT_LEFT = 499  # nginx's status for a request that got no reply
ID_HEADER = tracing.REQUEST_ID.encode()


class MonitoringMiddleware:
    def __init__(self, app: ASGIApp, monitor: Monitor) -> None:
        self._app = app
        self._monitor = monitor

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        parent = {tracing.REQUEST_ID: secrets.token_hex(16)} | tracing.carrier_of(Headers(scope=scope))
        method = scope["method"] if scope["method"] in KNOWN_METHODS else "_OTHER"
        is_poll = method in POLLING_METHODS and "traceparent" not in parent  # probes and scrapes would bury the rest
        span = tracing.Span("" if is_poll else method, parent, "SERVER")
        tracing.current.set(span)
        status = CLIENT_LEFT

        def send_with_id(message: Message) -> Awaitable[None]:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                others = [(name, value) for name, value in message.get("headers", ()) if name != ID_HEADER]
                message["headers"] = [*others, (ID_HEADER, parent[tracing.REQUEST_ID].encode())]
            return send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception:
            status = 500
            raise
        finally:
            route = getattr(scope.get("endpoint"), "path", "other")
            self._monitor.answered(method, route, status, span)
