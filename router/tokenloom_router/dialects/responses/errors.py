"""Errors in OpenAI's form. Their `code` is the status, as on other routes, but for two that clients recover from."""

from pydantic_core import PydanticCustomError

from tokenloom_proto.errors import ContextOverflow, InvalidRequest, TokenloomError
from tokenloom_router.dialects.openai import errors as openai_errors
from tokenloom_router.http.replies import ErrorFormat


class PreviousResponseNotFound(InvalidRequest):
    """The client may send the whole conversation instead."""


def refusal(problem: str) -> PydanticCustomError:
    """Returns an error for a validator to raise. Its message follows the field's path, with nothing added."""
    return PydanticCustomError("refused", "{problem}", {"problem": problem})


def _with_codes(codes: dict[type[TokenloomError], str]) -> ErrorFormat:
    def render(error: TokenloomError, status: int) -> openai_errors.OpenAiError:
        body = openai_errors.render(error, status)
        body["error"]["code"] = next((code for kind, code in codes.items() if isinstance(error, kind)), status)
        return body

    return ErrorFormat(render, statuses={}, schema=openai_errors.OpenAiError)


_CODES: dict[type[TokenloomError], str] = {PreviousResponseNotFound: "previous_response_not_found"}
ERRORS = _with_codes(_CODES)
# Codex knows an overflow only by this word. Other programs may count on the number that it has always had here.
CODEX_ERRORS = _with_codes(_CODES | {ContextOverflow: "context_length_exceeded"})
