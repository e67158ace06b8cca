"""OpenAI's routes, with vLLM's extensions."""

from starlette.types import ASGIApp

from tokenloom_proto.errors import InvalidRequest, TokenloomError
from tokenloom_router.dialects.openai.chat import chat
from tokenloom_router.dialects.openai.completions import completions
from tokenloom_router.endpoint import Endpoint, Exchange
from tokenloom_router.replies import ErrorFormat, Json

_ERROR_TYPES = {
    403: "PermissionDeniedError",
    404: "NotFoundError",
    429: "RateLimitError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
}


async def models(exchange: Exchange) -> ASGIApp:
    model = exchange.model
    card = {
        "id": model.id,
        "object": "model",
        "created": model.created,
        "owned_by": "tokenloom",
        "root": model.id,
        "parent": None,
        "max_model_len": model.link.info.limits.max_total_tokens,
    }
    return Json({"object": "list", "data": [card]})


def _error_body(error: TokenloomError, status: int) -> object:
    kind = _ERROR_TYPES.get(status, "BadRequestError")
    field = error.field if isinstance(error, InvalidRequest) else None
    return {"error": {"message": str(error), "type": kind, "param": field, "code": status}}


ERRORS = ErrorFormat(_error_body, {})

ENDPOINTS = [
    Endpoint("/v1/models", ["GET"], models, ERRORS),
    Endpoint("/v1/chat/completions", ["POST"], chat, ERRORS),
    Endpoint("/v1/completions", ["POST"], completions, ERRORS),
]
