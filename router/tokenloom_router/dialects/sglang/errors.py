"""Errors in SGLang's form."""

from typing import Literal

from typing_extensions import TypedDict

from tokenloom_proto.errors import InvalidRequest, Overloaded, TokenloomError
from tokenloom_router.http.replies import ErrorFormat


class SglangError(TypedDict):
    """SGLang has a nested form and a flat one. This is both."""

    error: dict[str, str]
    object: Literal["error"]
    message: str
    type: str
    param: str | None
    code: int


def _render(error: TokenloomError, status: int) -> SglangError:
    return SglangError(
        error={"message": str(error)},
        object="error",
        message=str(error),
        type="Bad Request" if status == 400 else str(status),
        param=error.field if isinstance(error, InvalidRequest) else None,
        code=status,
    )


ERRORS = ErrorFormat(_render, statuses={Overloaded: 503}, schema=SglangError)
