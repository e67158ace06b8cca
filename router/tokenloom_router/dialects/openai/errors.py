"""Errors in OpenAI's form, with vLLM's types."""

from typing_extensions import TypedDict

from tokenloom_proto.errors import ContextOverflow, InvalidRequest, TokenloomError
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
    message = str(error)
    if isinstance(error, ContextOverflow) and error.field:
        # It is over --max-input-tokens. OpenCode and Aider know an overflow by these words, which the others have.
        message += f". For a prompt, this model's maximum context length is {error.max_tokens} tokens"
    problem = Problem(
        message=message,
        type=_TYPES.get(status, "BadRequestError"),
        param=error.field if isinstance(error, InvalidRequest) else None,
        code=status,
    )
    return OpenAiError(error=problem)


ERRORS = ErrorFormat(render, statuses={}, schema=OpenAiError)
