"""Errors in OpenAI's form. Those that clients recover from have OpenAI's word for a code, in place of the status."""

from pydantic_core import PydanticCustomError

from tokenloom_proto.errors import ContextOverflow, InvalidRequest, TokenloomError
from tokenloom_router.dialects.openai import errors as openai_errors
from tokenloom_router.http.replies import ErrorFormat


class PreviousResponseNotFound(InvalidRequest):
    """The client may send the whole conversation instead."""


_CODES: dict[type[TokenloomError], str] = {
    ContextOverflow: "context_length_exceeded",
    PreviousResponseNotFound: "previous_response_not_found",
}


def refusal(problem: str) -> PydanticCustomError:
    """Returns an error for a validator to raise. Its message follows the field's path, with nothing added."""
    return PydanticCustomError("refused", "{problem}", {"problem": problem})


def _render(error: TokenloomError, status: int) -> openai_errors.OpenAiError:
    body = openai_errors.render(error, status)
    body["error"]["code"] = _CODES.get(type(error), status)
    return body


ERRORS = ErrorFormat(_render, statuses={}, schema=openai_errors.OpenAiError)
