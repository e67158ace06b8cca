"""SGLang's routes that run the model."""

import asyncio
import math
import secrets
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field
from starlette.responses import Response
from starlette.types import ASGIApp
from typing_extensions import TypedDict

from tokenloom_proto.errors import InvalidRequest, Overloaded, TokenloomError, Unavailable
from tokenloom_proto.rules import MAX_SCORED_TOKENS, check_num_tokens
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.dialects.common.body import Body, Many, Name, TokenId
from tokenloom_router.dialects.sglang.body import Item, NativeBody, SessionParams, split_items
from tokenloom_router.dialects.sglang.reply import Renderer, Reply
from tokenloom_router.http.endpoint import Exchange
from tokenloom_router.http.long_json import long_list
from tokenloom_router.http.replies import DONE, EventStream, Json
from tokenloom_router.request import Pooling, Request, Tag
from tokenloom_router.serving.choice import Choice, Event
from tokenloom_router.serving.submission import Submission
from tokenloom_router.workers import giving_way, off_loop

PROBE_TIMEOUT_S = 20
PREFIX = "sglang:"  # keeps these sessions apart from SageMaker's


class OpenSession(Body):
    session_id: Name | None = None


class CloseSession(Body):
    session_id: Name


class ScoreBody(Body):
    query: str | Many[TokenId]
    items: str | Many[str] | Many[Many[TokenId]]
    label_token_ids: Annotated[Many[TokenId], Field(min_length=1)]
    apply_softmax: bool = False
    item_first: bool = False
    model: str = ""


class Scores(TypedDict):
    object: Literal["scoring"]
    model: str
    scores: list[list[float]]
    usage: dict[str, int]


async def generate(exchange: Exchange) -> ASGIApp:
    body, model = await exchange.parse(NativeBody), exchange.model
    exchange.error_stream_end = DONE if body.stream else None
    exchange.survives_disconnect = body.background and not body.stream

    def prepare() -> tuple[list[Item], bool, list[Request]]:
        items, is_array = split_items(body, model)
        return items, is_array, [item.request(model) for item in giving_way(items)]

    items, is_array, requests = await off_loop(prepare)
    if body.session_params and (is_array or requests[0].embeddings):
        raise InvalidRequest("needs one prompt of text or ids, and `n` of 1", "session_params")
    call = await (
        _take_turn(exchange, requests[0], body.session_params) if body.session_params else exchange.submit(requests)
    )

    owners = [item for item in items for _ in range(item.params.n)]
    renderers = [
        Renderer(item, choice, model, call.received_at) for item, choice in zip(owners, call.choices, strict=True)
    ]

    def due_replies(events: list[Event]) -> Iterator[Reply]:
        for index in dict.fromkeys(event.index for event in events):
            choice, renderer = call.choices[index], renderers[index]
            if choice.finish or len(choice.events) - renderer.num_rendered >= renderer.item.params.stream_interval:
                yield renderer.reply() | {"index": choice.index} if is_array else renderer.reply()

    if body.stream:
        return EventStream((due_replies(events) async for events in call), end=DONE)
    await call.finished()
    replies = map(Renderer.reply, renderers)
    return await off_loop(lambda: Json(long_list(replies) if is_array else next(replies)))


async def _take_turn(exchange: Exchange, request: Request, params: SessionParams) -> Submission:
    model, id_ = exchange.model, request.tag.id
    session = model.sessions.find(PREFIX + params.id)
    if session is None:
        raise InvalidRequest("names no open session", "session_params.id")
    if id_ in session.turns and not (params.replace and params.rid in (None, session.turns[id_].parent)):
        raise InvalidRequest("is already a turn of this session", "rid")
    if params.rid is not None:
        parent = session.turns.get(params.rid)
        if parent is None or (parent.live and not parent.live.finish and not params.replace):
            raise InvalidRequest("names no finished turn of this session", "session_params.rid")
        output = [token.id for token in parent.live.tokens] if parent.live else parent.output
        history = [*parent.prompt, *([] if params.drop_previous_output else output)][: params.offset or None]
        prompt, bos = request.prompt, model.tokenizer.token_id(model.tokenizer.named_tokens.get("bos_token", ""))
        if isinstance(prompt, list) and prompt[:1] == [bos] == model.tokenizer.encode("", True):
            prompt = prompt[1:]
        request = replace(request, prompt=prompt, history=history, add_special_tokens=False)
    model.sessions.extend(session)
    exchange.session = PREFIX + params.id
    call = await exchange.submit([request])  # a turn that is refused changes nothing
    if params.replace:
        model.abort(model.sessions.prune(session, params.rid).__contains__)
    model.sessions.add(session, id_, params.rid, call.choices[0])
    return call


async def open_session(exchange: Exchange) -> ASGIApp:
    """Open a session, in which a prompt can extend an earlier turn's tokens. Gives its id."""
    id_ = (await exchange.parse(OpenSession)).session_id or secrets.token_hex(16)
    exchange.model.sessions.open(PREFIX + id_)
    return Json(id_)


async def close_session(exchange: Exchange) -> ASGIApp:
    """Forget a session."""
    exchange.model.sessions.close(PREFIX + (await exchange.parse(CloseSession)).session_id)
    return Response()


async def score(exchange: Exchange) -> ASGIApp:
    body = await exchange.parse(ScoreBody)
    name = exchange.model.check_name(body.model)
    items: list[Any] = [body.items] if isinstance(body.items, str) else body.items
    exchange.model.check_count(len(items), "items")
    if not items or type(items[0]) is not type(body.query):
        raise InvalidRequest("must have an item, and be text or token ids as `query` is", "items")
    if len(items) * len(body.query) > exchange.settings.payload_limit:
        raise InvalidRequest("times the query's length is over the payload limit", "items")
    check_num_tokens("label_token_ids", body.label_token_ids, MAX_SCORED_TOKENS)
    common = Request(
        prompt="",
        names={"prompt": "items", "logprobs.token_ids": "label_token_ids"},
        logprobs=pb.Logprobs(token_ids=body.label_token_ids),
        scores_only=True,
        adapter=exchange.model.adapter_for(body.model),
    )

    def requests() -> list[Request]:
        prompts = (item + body.query if body.item_first else body.query + item for item in giving_way(items))
        return [replace(common, prompt=prompt) for prompt in prompts]

    choices = await (await exchange.submit(await off_loop(requests))).finished()
    rows = long_list(_label_scores(choice, body.apply_softmax) for choice in choices)
    count = sum(len(choice.prompt_ids) for choice in choices)
    usage = {"prompt_tokens": count, "completion_tokens": 0, "total_tokens": count}
    return await off_loop(Json, Scores(object="scoring", model=name, scores=rows, usage=usage))


def _label_scores(choice: Choice, applies_softmax: bool) -> list[float]:
    assert choice.next_token is not None
    logprobs = choice.next_token.token_logprobs[:]
    peak = max(logprobs) if applies_softmax else 0
    weights = [math.exp(logprob - peak) for logprob in logprobs]
    total = sum(weights) if applies_softmax else 1
    return [weight / total for weight in weights]


async def health_generate(exchange: Exchange) -> ASGIApp:
    """200 if the model can run a token within 20 s, and otherwise 503."""
    if not exchange.server.is_ready:
        raise Unavailable("The model is not ready: its shard is starting or stuck, or the server is stopping")
    tag, one = Tag(is_logged=False, is_counted=False), pb.Stopping(max_new_tokens=1)
    try:
        task = exchange.model.require_info().tasks[0]
        pooling = None if task == pb.TASK_GENERATE else Pooling(asked=pb.Pooling(task=task))
        request = Request(prompt=[0], stopping=one, pooling=pooling, priority=2**63 - 1, tag=tag)
        async with asyncio.timeout(PROBE_TIMEOUT_S):
            await (await exchange.submit([request])).finished()
    except Overloaded:
        pass  # busy, not broken
    except TimeoutError:
        raise Unavailable(f"The model does not generate. No token came within {PROBE_TIMEOUT_S} s") from None
    except TokenloomError as error:
        raise Unavailable(f"The model does not generate. {error}") from None
    return Response()
