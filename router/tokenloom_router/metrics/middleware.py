"""Gives each HTTP request an id, a span and a report, and reports how it was answered."""

import asyncio
import secrets
import time
from collections.abc import Awaitable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenloom_proto import tracing
from tokenloom_proto.request_line import RequestLine
from tokenloom_router.http import report as reports
from tokenloom_router.metrics.monitor import Monitor
from tokenloom_router.metrics.request_log import UNKNOWN_ROUTE

POLLING_METHODS = ("GET", "HEAD", "OPTIONS")
KNOWN_METHODS = (*POLLING_METHODS, "POST", "PUT", "DELETE")
CLIENT_LEFT = 499  # nginx's status for a request that got no reply
REASONS = {404: "not_found", 405: "method_not_allowed"}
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
        report = reports.report_in(scope)
        reports.current.set(report)
        started_at = time.monotonic()
        status = CLIENT_LEFT
        is_complete = False

        def send_with_id(message: Message) -> Awaitable[None]:
            nonlocal status, is_complete
            if message["type"] == "http.response.start":
                status = message["status"]
                others = [(name, value) for name, value in message.get("headers", ()) if name != ID_HEADER]
                message["headers"] = [*others, (ID_HEADER, parent[tracing.REQUEST_ID].encode())]
            else:
                is_complete = not message.get("more_body")
            return send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except asyncio.CancelledError:
            report.note_drop(reports.SERVER_STOPPED)
            raise
        except Exception:
            status = 500
            raise
        finally:
            line = report.line
            line.method = method
            line.route = getattr(scope.get("endpoint"), "path", UNKNOWN_ROUTE)
            line.status = line.status or status
            line.client = scope["client"][0] if scope.get("client") else None
            line.seconds = time.monotonic() - started_at
            if not line.reason:
                _explain(line, status, is_complete)
            self._monitor.answered(report, scope["path"], span)


def _explain(line: RequestLine, status: int, is_complete: bool) -> None:
    """Gives a reason to a request that went wrong without an error of ours."""
    if status >= 500:
        line.outcome = "unavailable" if status == 503 else "generation"
        line.reason = "unavailable" if status == 503 else "internal_error"
    elif not is_complete:
        line.outcome = "dropped"
        line.reason = "client_left"
    elif status >= 400:
        line.outcome = "validation"
        line.reason = REASONS.get(status, "invalid_request")
    elif line.outcome == "dropped":
        line.reason = "aborted"
