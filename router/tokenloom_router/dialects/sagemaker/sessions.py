"""SageMaker's stateful sessions. One only pins a caller to this instance, and holds no history."""

import uuid
from datetime import UTC, datetime, timedelta
from typing import Literal

from pydantic import ConfigDict
from starlette.responses import PlainTextResponse, Response

from tokenloom_proto.errors import InvalidRequest, TokenloomError
from tokenloom_router.dialects.common.body import Body
from tokenloom_router.dialects.sagemaker import headers
from tokenloom_router.http.exchange import Exchange

PREFIX = "sagemaker:"  # keeps these sessions apart from SGLang's


class SessionBody(Body):
    model_config = ConfigDict(extra="forbid")

    requestType: Literal["NEW_SESSION", "CLOSE"]


class NoSession(TokenloomError):
    """A request to close a session names none."""


async def handle_session(exchange: Exchange, is_about_session: bool) -> Response | None:
    """Answers a request that opens or closes a session. Any other only joins the session that it names, if any."""
    id_ = exchange.http.headers.get(headers.SESSION)
    if (id_ or is_about_session) and not exchange.settings.sagemaker_enable_stateful_sessions:
        raise InvalidRequest("Invalid payload. stateful sessions not enabled")
    if not is_about_session:
        if id_ and id_ != "NEW_SESSION":  # which names no session
            _join(exchange, id_)
        return None
    body = await exchange.parse(SessionBody)
    if body.requestType == "NEW_SESSION":
        return _open(exchange)
    return _close(exchange, id_)


def _open(exchange: Exchange) -> Response:
    id_ = str(uuid.uuid4())
    lifetime_s = exchange.settings.sagemaker_sessions_expiration
    exchange.server.sessions.open(exchange.sender.tenant, PREFIX + id_, lifetime_s)
    expiry = datetime.now(UTC) + timedelta(seconds=lifetime_s)
    header = f"{id_}; Expires={expiry:%Y-%m-%dT%H:%M:%SZ}"
    return PlainTextResponse(f"Session {id_} created", headers={headers.NEW_SESSION: header})


def _join(exchange: Exchange, id_: str) -> None:
    if not exchange.server.sessions.find(exchange.sender.tenant, PREFIX + id_):
        raise InvalidRequest(f"Bad request: session not found: {id_[:200]}")
    exchange.session = PREFIX + id_


def _close(exchange: Exchange, id_: str | None) -> Response:
    if not id_:
        raise NoSession("Failed to close session: invalid session_id: None")
    _join(exchange, id_)
    exchange.server.sessions.close(exchange.sender.tenant, PREFIX + id_)
    return PlainTextResponse(f"Session {id_} closed", headers={headers.CLOSED_SESSION: id_})
