"""Errors in Anthropic's form."""

from typing import Literal

from typing_extensions import TypedDict

from tokenloom_proto.errors import ContextOverflow, PromptOverKeyLimit, TokenloomError
from tokenloom_router.dialects.openai.history import UnreadableImage
from tokenloom_router.http.replies import ErrorFormat

_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    405: "invalid_request_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
}


class AnthropicError(TypedDict):
    type: Literal["error"]
    error: dict[Literal["type", "message"], str]


def _render(error: TokenloomError, status: int) -> AnthropicError:
    return AnthropicError(type="error", error={"type": _TYPES.get(status, "api_error"), "message": _message(error)})


def _message(error: TokenloomError) -> str:
    """Claude Code knows some errors by Anthropic's words, and then compacts its history or drops the image."""
    if isinstance(error, ContextOverflow):
        cause = ", which is what this key may use in a minute" if isinstance(error, PromptOverKeyLimit) else ""
        return f"prompt is too long: {error.num_tokens} tokens > {error.max_tokens} maximum{cause}"
    if isinstance(error, UnreadableImage):
        return f"Could not process image: {error}"
    return str(error)


ERRORS = ErrorFormat(_render, statuses={}, schema=AnthropicError)
