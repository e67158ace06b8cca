"""`/v1/responses`"""

import secrets

from starlette.types import ASGIApp

from tokenloom_router.dialects.common.submitting import submit
from tokenloom_router.dialects.responses.body import NAMES, ResponsesBody
from tokenloom_router.dialects.responses.reply import ResponseRenderer
from tokenloom_router.http.exchange import Exchange
from tokenloom_router.http.replies import EventStream, Json
from tokenloom_router.workers import off_loop


async def responses(exchange: Exchange) -> ASGIApp:
    """Continue a conversation that is sent whole, as a list of items."""
    exchange.reserve()
    body = await exchange.parse(ResponsesBody)
    request = await body.request(exchange.model, f"resp_{secrets.token_hex(16)}", NAMES)
    submission = await submit(exchange, [request])
    repeated = await off_loop(body.repeated_fields)
    renderer = ResponseRenderer(submission, repeated, model_name=exchange.model.check_name(body.model))
    if body.stream:
        return EventStream(renderer.stream(), is_named=True)
    await submission.finished()
    return Json(renderer.response())
