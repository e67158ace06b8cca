"""SGLang's sessions, in which a prompt extends the tokens of an earlier turn."""

import secrets
from dataclasses import replace

from starlette.responses import Response
from starlette.types import ASGIApp

from tokenloom_proto.errors import InvalidRequest
from tokenloom_router.dialects.common.choosing import OneModelBody, first_possible, models_meant, name_given
from tokenloom_router.dialects.common.fields import Name
from tokenloom_router.dialects.common.submitting import submit
from tokenloom_router.dialects.sglang.body import SessionParams
from tokenloom_router.http.exchange import Exchange
from tokenloom_router.http.replies import Json
from tokenloom_router.request import Request
from tokenloom_router.serving.sessions import Session
from tokenloom_router.serving.submission import Submission
from tokenloom_text.tokenizer import Tokenizer

PREFIX = "sglang:"  # keeps these sessions apart from SageMaker's


class OpenSession(OneModelBody):
    session_id: Name | None = None


class CloseSession(OneModelBody):
    session_id: Name


async def open_session(exchange: Exchange) -> ASGIApp:
    """Open a session, in which a prompt can extend an earlier turn's tokens. Gives its id."""
    body = await exchange.parse(OpenSession)
    await exchange.choose_model(first_possible(exchange, "generate", "any"), loads=False)
    id_ = body.session_id or secrets.token_hex(16)
    exchange.model.sessions.open(exchange.sender.tenant, PREFIX + id_)
    return Json(id_)


async def close_session(exchange: Exchange) -> ASGIApp:
    """Forget a session."""
    body = await exchange.parse(CloseSession)
    for listed in models_meant(exchange):
        if listed.served:
            listed.served.sessions.close(exchange.sender.tenant, PREFIX + body.session_id)
    return Response()


def session_holder(exchange: Exchange) -> str | None:
    """Returns the name of the model that has a body's session, unless the body names a model itself."""
    params = exchange.json.get("session_params")
    id_ = params.get("id") if isinstance(params, dict) else None
    if not isinstance(id_, str) or name_given(exchange):
        return None
    for listed in exchange.server.models:
        if listed.served and listed.served.sessions.find(exchange.sender.tenant, PREFIX + id_):
            return listed.names[0]
    return None


async def submit_turn(exchange: Exchange, request: Request, params: SessionParams) -> Submission:
    """Submits the request as a new turn of its session. `params.rid` is the turn that it follows, if any."""
    model = exchange.model
    turn_id = request.tag.id
    session = model.sessions.find(exchange.sender.tenant, PREFIX + params.id)
    if session is None:
        raise InvalidRequest("names no open session", "session_params.id")
    if turn_id in session.turns:
        is_replaced = params.replace and params.rid in (None, session.turns[turn_id].parent)
        if not is_replaced:
            raise InvalidRequest("is already a turn of this session", "rid")
    if params.rid is not None:
        request = replace(
            request,
            history=_history(session, params.rid, params),
            prompt=_without_bos(request.prompt, model.tokenizer),
            add_special_tokens=False,
        )
    model.sessions.extend(session)
    exchange.session = PREFIX + params.id
    submission = await submit(exchange, [request])  # first, so that a turn which is refused changes nothing
    if params.replace:
        replaced = model.sessions.prune(session, params.rid)
        model.abort(lambda choice: choice in replaced)
    model.sessions.add(session, turn_id, params.rid, submission.choices[0])
    return submission


def _history(session: Session, parent_id: str, params: SessionParams) -> list[int]:
    """Returns the tokens of the parent turn that the new one builds on."""
    parent = session.turns.get(parent_id)
    is_running = parent and parent.live and not parent.live.finish
    if parent is None or (is_running and not params.replace):
        raise InvalidRequest("names no finished turn of this session", "session_params.rid")
    history = list(parent.prompt)
    if not params.drop_previous_output:
        history += [token.id for token in parent.live.tokens] if parent.live else parent.output
    return history[: params.offset] if params.offset else history


def _without_bos(prompt: str | list[int], tokenizer: Tokenizer) -> str | list[int]:
    """A client that tokenizes each turn by itself gets a BOS token before each, if the tokenizer adds one."""
    bos = tokenizer.token_id(tokenizer.named_tokens.get("bos_token", ""))
    if isinstance(prompt, list) and prompt[:1] == [bos] and tokenizer.encode("", True) == [bos]:
        return prompt[1:]
    return prompt
