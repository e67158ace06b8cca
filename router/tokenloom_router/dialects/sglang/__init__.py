"""SGLang's native routes."""

from typing import Any, Literal

from starlette.types import ASGIApp
from typing_extensions import TypedDict

from tokenloom_proto.errors import Overloaded, TokenloomError
from tokenloom_router.dialects.sglang import control, generation
from tokenloom_router.http.endpoint import Endpoint, Exchange
from tokenloom_router.http.replies import ErrorFormat


class SglangError(TypedDict):
    """SGLang has a nested form and a flat one. This is both."""

    error: dict[str, str]
    object: Literal["error"]
    message: str
    type: str
    param: str | None
    code: int


async def generate(exchange: Exchange) -> ASGIApp:
    exchange.errors = ERRORS
    return await generation.generate(exchange)


def _error_body(error: TokenloomError, status: int) -> SglangError:
    kind, field = "Bad Request" if status == 400 else str(status), getattr(error, "field", None)
    return SglangError(
        error={"message": str(error)}, object="error", message=str(error), type=kind, param=field, code=status
    )


ERRORS = ErrorFormat(_error_body, {Overloaded: 503}, SglangError)

ENDPOINTS = [
    Endpoint("POST", "/open_session", generation.open_session, ERRORS, generation.OpenSession, str | None),
    Endpoint("POST", "/close_session", generation.close_session, ERRORS, generation.CloseSession),
    Endpoint("POST", "/abort_request", control.abort_request, ERRORS, control.AbortBody),
    Endpoint("GET", "/health_generate", generation.health_generate, ERRORS, access="anyone"),
    *(Endpoint("GET", f"/{get}model_info", control.model_info, ERRORS, reply=dict[str, Any]) for get in ("", "get_")),
    *(Endpoint("GET", f"/{get}server_info", control.server_info, ERRORS, reply=dict[str, Any]) for get in ("", "get_")),
    Endpoint("GET POST", "/flush_cache", control.flush_cache, ERRORS, reply=str),
    *(
        Endpoint("POST", path, handler, ERRORS, body, control.Outcome, other_errors=[control.Outcome], access="admin")
        for path, handler, body in [
            ("/update_weights_from_disk", control.update_weights, control.UpdateBody),
            ("/update_weight_version", control.update_weight_version, control.VersionBody),
        ]
    ),
]
