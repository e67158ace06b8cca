"""The reply to a request that has failed before any of its answer was sent."""

from collections.abc import AsyncIterator

from starlette.types import ASGIApp

from tokenloom_proto.errors import Overloaded, RateLimited, TokenloomError, Unavailable
from tokenloom_router.http.compression import ACCEPTED_ENCODINGS, UnknownEncoding
from tokenloom_router.http.replies import ErrorFormat, EventStream, Json

RETRY_AFTER_S = 1


def refusal(error: TokenloomError, errors: ErrorFormat, stream_end: bytes | None, is_stopping: bool) -> ASGIApp:
    """With a `stream_end`, the reply is a 200 whose stream has the error, and then that."""
    headers = {}
    if isinstance(error, RateLimited):
        headers["retry-after"] = str(error.retry_after_s)
    elif isinstance(error, Overloaded | Unavailable):
        headers["retry-after"] = str(RETRY_AFTER_S)
    if is_stopping:
        headers["connection"] = "close"
    if isinstance(error, UnknownEncoding):
        headers["accept-encoding"] = ACCEPTED_ENCODINGS
        return Json(errors.render(error, 415), 415, headers)
    if stream_end is None or isinstance(error, RateLimited):  # clients back off only on a 429
        return Json(errors.body(error), errors.status(error), headers)

    async def events() -> AsyncIterator[list[object]]:
        yield [errors.body(error)]

    stream = EventStream(events(), stream_end)
    stream.headers |= headers
    return stream
