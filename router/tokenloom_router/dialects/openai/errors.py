"""Errors in OpenAI's form, with vLLM's types."""

from typing_extensions import TypedDict

from tokenloom_proto.errors import InvalidRequest, TokenloomError
from tokenloom_router.http.replies import ErrorFormat

_TYPES = {
    401: "AuthenticationError",
    403: "PermissionDeniedError",
    404: "NotFoundError",
    429: "RateLimitError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
    504: "GatewayTimeoutError",
}


class Problem(TypedDict):
    message: str
    type: str
    param: str | None
    code: int | str


class OpenAiError(TypedDict):
    error: Problem


def render(error: TokenloomError, status: int) -> OpenAiError:
    problem = Problem(
        message=str(error),
        type=_TYPES.get(status, "BadRequestError"),
        param=error.field if isinstance(error, InvalidRequest) else None,
        code=status,
    )
    return OpenAiError(error=problem)


ERRORS = ErrorFormat(render, statuses={}, schema=OpenAiError)
