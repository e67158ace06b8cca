"""A batch transform job's body: JSON Lines, each line a request of its own."""

import asyncio
import contextlib
from collections import defaultdict

from starlette.responses import Response
from starlette.types import ASGIApp

from tokenloom_proto.errors import InvalidRequest, NotFound, Overloaded, RateLimited, TooCostly
from tokenloom_router.dialects.common.choosing import has_several
from tokenloom_router.dialects.common.fields import JsonObject
from tokenloom_router.dialects.sagemaker.any_dialect import answer_in_its_dialect, model_for
from tokenloom_router.http.exchange import Exchange
from tokenloom_router.http.replies import Json
from tokenloom_router.prompts.cost_limits import one_budget
from tokenloom_router.serving.listed_model import ListedModel
from tokenloom_router.workers import off_loop

MEDIA_TYPES = {"application/jsonlines", "application/x-jsonlines", "application/jsonl", "application/x-ndjson"}
MAX_LINES = 200_000
LINES_AT_ONCE = 128
QUEUE_SHARE = 4  # a body's lines take at most one in so many of the queue's places
BACK_OFF_S = 0.05


def is_json_lines(exchange: Exchange) -> bool:
    media_type, _, _ = exchange.http.headers.get("content-type", "").partition(";")
    return media_type.strip().lower() in MEDIA_TYPES


async def answer_lines(exchange: Exchange) -> ASGIApp:
    """Replies with a line for each record, in order. A bad record gets its error there, and harms no other."""
    if exchange.body.count(b"\n") > MAX_LINES:
        raise InvalidRequest(f"The body may have {MAX_LINES} lines")
    records = [line for line in exchange.body.split(b"\n") if line.strip()]
    replies = [b""] * len(records)
    with one_budget():
        for listed, indices in (await _lines_by_model(exchange, records)).items():
            await _answer_group(exchange, listed, indices, records, replies)
    return Response(await off_loop(b"".join, replies), media_type="application/jsonlines")


async def _lines_by_model(exchange: Exchange, records: list[bytes]) -> dict[ListedModel, list[int]]:
    """Each model answers its lines in one stretch, so that models which take turns in memory load once each."""
    first = exchange.server.models.choose("any")
    if not has_several(exchange):
        return {first: list(range(len(records)))}
    groups = defaultdict[ListedModel, list[int]](list)
    for index, record in enumerate(records):
        with contextlib.closing(exchange.part(record)) as line:
            await line.load_json()
            try:
                groups[model_for(line)].append(index)
            except (InvalidRequest, NotFound):  # it meets the same error again, before any model is loaded
                groups[first].append(index)
        await asyncio.sleep(0)
    return groups


async def _answer_group(
    exchange: Exchange, listed: ListedModel, indices: list[int], records: list[bytes], replies: list[bytes]
) -> None:
    unanswered = iter(indices)  # the workers share it

    async def work() -> None:
        for index in unanswered:
            replies[index] = await _answer_when_possible(exchange, listed, records[index])
            await asyncio.sleep(0)  # a run of bad records would otherwise hold the loop

    share = listed.listing.settings.max_concurrent_requests // QUEUE_SHARE
    workers = [asyncio.create_task(work()) for _ in range(max(1, min(LINES_AT_ONCE, share, len(indices))))]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()


async def _answer_when_possible(exchange: Exchange, listed: ListedModel, record: bytes) -> bytes:
    """An overload does not fail a line, since the other lines may be its cause."""
    while True:
        if listed.served:
            await listed.served.wait_for_room(exchange.sender)
        try:
            return await _answer_line(exchange, record)
        except RateLimited as error:
            wait_s: float = error.retry_after_s
        except Overloaded:
            wait_s = BACK_OFF_S  # the cause may be a shard, and no event says when that has room again
        await asyncio.sleep(wait_s)


async def _answer_line(exchange: Exchange, record: bytes) -> bytes:
    line = exchange.part(record)
    try:
        await line.load_json()
        _check_fits_a_line(line.json)
        reply = await answer_in_its_dialect(line)
    except TooCostly:  # which line passes the sum is a matter of timing, so the whole is refused
        raise
    except (InvalidRequest, NotFound) as error:  # any other is the server's, and fails the whole for a retry
        reply = line.refusal(error)
    finally:
        line.close()
    assert isinstance(reply, Json)
    return bytes(reply.body) + b"\n"


def _check_fits_a_line(body: JsonObject) -> None:
    """Refuses a request whose reply would not be one JSON value."""
    if body.get("stream"):
        raise InvalidRequest("cannot be used in JSON Lines", "stream")
    encoding = body.get("encoding_format")
    if isinstance(encoding, str) and encoding.startswith("bytes"):
        raise InvalidRequest("cannot be bytes in JSON Lines", "encoding_format")
