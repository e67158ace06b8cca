"""The routes that fetch, list and delete what is stored under `/v1/responses/{response_id}`."""

import hashlib
from typing import Annotated, Literal

from pydantic import Field
from starlette.types import ASGIApp
from typing_extensions import TypedDict

from tokenloom_proto.errors import InvalidRequest, NotFound
from tokenloom_router.dialects.common.body import Body
from tokenloom_router.dialects.common.fields import JsonObject
from tokenloom_router.dialects.responses.body import LOGPROBS
from tokenloom_router.dialects.responses.history import why_missing
from tokenloom_router.dialects.responses.items import Item
from tokenloom_router.http.exchange import Exchange
from tokenloom_router.http.json_body import read_value
from tokenloom_router.http.replies import Json
from tokenloom_router.serving.response_store import Record
from tokenloom_router.workers import giving_way, off_loop


class Deletion(TypedDict):
    id: str
    object: Literal["response.deleted"]
    deleted: bool


class ItemPage(TypedDict):
    object: Literal["list"]
    data: list[Item]
    first_id: str | None
    last_id: str | None
    has_more: bool


class _PageQuery(Body):
    after: str | None = None
    limit: Annotated[int, Field(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


async def fetch_response(exchange: Exchange) -> ASGIApp:
    """A stored response."""
    query = exchange.http.query_params
    if query.get("stream", "false").lower() != "false":
        raise InvalidRequest("is not supported here: a stored response comes whole", "stream")
    if LOGPROBS in [*query.getlist("include"), *query.getlist("include[]")]:
        raise InvalidRequest(f"cannot have {LOGPROBS} here: logprobs are not stored", "include")
    record = _find(exchange)

    def reply() -> Json:
        output = [read_value(item.json) for item in giving_way(record.output)]
        return Json(read_value(record.settings) | read_value(record.outcome) | {"output": output})

    return await off_loop(reply)


async def delete_response(exchange: Exchange) -> ASGIApp:
    """Forget a stored response. Those that continue it keep its items."""
    id_ = exchange.http.path_params["response_id"]
    if not exchange.server.responses.delete(exchange.caller, id_):
        raise _not_found(exchange)
    return Json(Deletion(id=id_, object="response.deleted", deleted=True))


async def list_input_items(exchange: Exchange) -> ASGIApp:
    """The conversation that a stored response answered, a page at a time."""
    query = _PageQuery.parse(dict(exchange.http.query_params))
    record = _find(exchange)
    return await off_loop(lambda: Json(_page(record, query)))


def _find(exchange: Exchange) -> Record:
    record = exchange.server.responses.get(exchange.caller, exchange.http.path_params["response_id"])
    if record is None:
        raise _not_found(exchange)
    return record


def _not_found(exchange: Exchange) -> NotFound:
    id_ = exchange.http.path_params["response_id"]
    return NotFound(f"The response {id_[:200]} is not found: {why_missing(exchange.server.responses)}")


def _page(record: Record, query: _PageQuery) -> JsonObject:
    items = _with_ids(record)
    if query.order == "desc":
        items.reverse()
    start = 0
    if query.after is not None:
        ids = [item["id"] for item in items]
        if query.after not in ids:
            raise InvalidRequest("names no item of this response's input", "after")
        start = ids.index(query.after) + 1
    shown = [_as_listed(item) for item in items[start : start + query.limit]]
    return {
        "object": "list",
        "data": shown,
        "first_id": shown[0]["id"] if shown else None,
        "last_id": shown[-1]["id"] if shown else None,
        "has_more": start + query.limit < len(items),
    }


def _with_ids(record: Record) -> list[JsonObject]:
    """Pages are found by id, so an item that lacks one of its own gets one from its place and its content."""
    items = []
    taken = set()
    for index, stored in enumerate(giving_way(record.input)):
        item = read_value(stored.json)
        id_ = item.get("id")
        if not id_ or not isinstance(id_, str) or id_ in taken:
            id_ = "item_" + hashlib.sha256(b"%d %b" % (index, stored.json)).hexdigest()[:24]
        taken.add(id_)
        items.append(item | {"id": id_})
    return items


def _as_listed(item: JsonObject) -> JsonObject:
    """A listed message always has parts, and a listed item a status."""
    if item["type"] == "message" and isinstance(item.get("content"), str):
        part: JsonObject = {"type": "input_text", "text": item["content"]}
        if item["role"] == "assistant":
            part |= {"type": "output_text", "annotations": []}
        item = item | {"content": [part]}
    return {"status": "completed"} | item
