"""SageMaker's container contract: `/ping`, and `/invocations` in any dialect."""

import asyncio
import inspect
import runpy
import uuid
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any, Literal

import pydantic_core
from pydantic import ConfigDict
from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import ASGIApp, Message

from tokenloom_proto.errors import InvalidRequest, NotFound, Overloaded, StartupError, TokenloomError, TooCostly
from tokenloom_router.dialects import openai, sglang, shared_paths, tgi
from tokenloom_router.dialects.common.body import Body
from tokenloom_router.dialects.openai import chat, completions
from tokenloom_router.dialects.pooling import tei, vllm
from tokenloom_router.dialects.pooling.sglang import EncodeBody, Encoded, encode
from tokenloom_router.dialects.sglang import body as native
from tokenloom_router.dialects.sglang import reply as render
from tokenloom_router.http.endpoint import Endpoint, Exchange, Handler
from tokenloom_router.http.replies import Json
from tokenloom_router.prompts.capabilities import Capability, capabilities
from tokenloom_router.prompts.cost_limits import one_budget
from tokenloom_router.settings import RouterSettings
from tokenloom_router.workers import off_loop

HEADER = "x-amzn-sagemaker-"
PREFIX = "sagemaker:"  # keeps these sessions apart from SGLang's
LINES_TYPES = {f"application/{name}" for name in ("jsonlines", "x-jsonlines", "jsonl", "x-ndjson")}
MAX_LINES = 200_000
LINES_AT_ONCE = 128

# Each kind of body: what the model must be able to do, the keys that show it, and its handler.
KINDS: dict[str, tuple[Capability, tuple[str, ...], Handler]] = {
    "TGI generate": ("generate", ("inputs",), tgi.root),
    "SGLang generate": ("generate", native.PROMPT_FIELDS, sglang.generate),
    "chat": ("generate", ("messages",), chat.chat),
    "completion": ("generate", ("prompt",), completions.completions),
    "the model's task": ("pool", ("inputs",), tei.root),
    "SGLang encode": ("pool", ("text", "input_ids"), encode),
    "embedding, classify or pooling": ("pool", ("input", "messages"), vllm.by_task),
    "score": ("score", ("queries", "data_1", "text_1"), vllm.score),
    "rerank": ("score", ("query",), shared_paths.rerank),
}


class SessionBody(Body):
    model_config = ConfigDict(extra="forbid")

    requestType: Literal["NEW_SESSION", "CLOSE"]


class NoSession(TokenloomError):
    pass


async def ping(exchange: Exchange) -> ASGIApp:
    """SageMaker's health check."""
    return await tgi.health(exchange)


async def execution_parameters(exchange: Exchange) -> ASGIApp:
    """What suits this server in a batch transform job."""
    megabytes = max(1, min(6, exchange.settings.payload_limit // 2**20))
    return Json({"MaxConcurrentTransforms": 2, "BatchStrategy": "MULTI_RECORD", "MaxPayloadInMB": megabytes})


async def invocations(exchange: Exchange) -> ASGIApp:
    """Any body that the model can serve, told apart by its keys; JSON Lines of them; or a session request."""
    headers = exchange.http.headers
    exchange.adapter = headers.get(HEADER + "adapter-identifier", "")
    if exchange.adapter and exchange.adapter not in exchange.model.adapters:
        raise NotFound(f"The adapter {exchange.adapter[:200]!r} is not loaded")
    is_lines = headers.get("content-type", "").partition(";")[0].strip().lower() in LINES_TYPES
    if reply := await _handle_session(exchange, not is_lines and exchange.has("requestType")):
        return reply
    return await (_answer_lines if is_lines else _dispatch)(exchange)


async def _dispatch(exchange: Exchange) -> ASGIApp:
    ours = capabilities(exchange.model.require_info())
    kinds = {kind: (keys, handler) for kind, (capability, keys, handler) in KINDS.items() if capability in ours}
    handlers = [handler for keys, handler in kinds.values() if exchange.has(*keys)]
    if len(handlers) != 1:
        expected = ", ".join(f"{kind} ({' or '.join(keys)})" for kind, (keys, _) in kinds.items())
        raise InvalidRequest(f"Cannot find suitable handler for request. Expected one of: {expected}")
    # The endpoint has one model, whatever the caller calls it, unless the name might be meant for an adapter.
    if not exchange.adapter and exchange.model.require_info().limits.max_batch_adapters:
        name = exchange.json.get("model") or ""
        if not isinstance(name, str):
            raise InvalidRequest("must be a string", "model")
        exchange.model.check_name(name)
        exchange.adapter = exchange.model.adapter_for(name)
    exchange.json["model"] = exchange.adapter
    return await handlers[0](exchange)


async def _answer_lines(exchange: Exchange) -> ASGIApp:
    """A line for each record, in order. A bad record gets its error there, and harms no other."""
    records = [line for line in exchange.body.split(b"\n", MAX_LINES) if line.strip()]
    if exchange.body.count(b"\n") > MAX_LINES:
        raise InvalidRequest(f"The body may have {MAX_LINES} lines")
    replies, todo = [b""] * len(records), enumerate(records)

    async def work() -> None:
        for index, record in todo:
            while not (reply := await _answer_line(exchange, record)):  # noqa: ASYNC110
                await asyncio.sleep(0.05)  # a back-off: no event says when a shard is no longer overloaded
            replies[index] = reply
            await asyncio.sleep(0)  # a run of bad records would otherwise hold the loop

    count = max(1, min(LINES_AT_ONCE, exchange.model.queue_capacity // 4, len(records)))
    with one_budget():
        workers = [asyncio.create_task(work()) for _ in range(count)]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
    return Response(await off_loop(b"".join, replies), media_type="application/jsonlines")


async def _answer_line(exchange: Exchange, record: bytes) -> bytes | None:
    """None if the server is overloaded, which the other lines may be the cause of."""
    await exchange.model.wait_for_room()
    line = Exchange(exchange.server, exchange.http, exchange.errors, record, adapter=exchange.adapter)
    try:
        await line.load_json()
        if line.json.get("stream"):
            raise InvalidRequest("cannot be used in JSON Lines", "stream")
        encoding = line.json.get("encoding_format")
        if isinstance(encoding, str) and encoding.startswith("bytes"):
            raise InvalidRequest("cannot be bytes in JSON Lines", "encoding_format")
        reply = await _dispatch(line)
    except Overloaded:
        return None
    except TooCostly:  # which line passes the sum is a matter of timing, so the whole is refused
        raise
    except InvalidRequest as error:  # any other is the server's, and fails the whole so that the job retries
        reply = line.refusal(error)
    finally:
        line.close()
    assert isinstance(reply, Json)
    return bytes(reply.body) + b"\n"


async def _handle_session(exchange: Exchange, is_about_session: bool) -> Response | None:
    """A session only pins a caller to this instance. It holds no history."""
    model, id_ = exchange.model, exchange.http.headers.get(HEADER + "session-id")
    if not exchange.settings.sagemaker_enable_stateful_sessions and (id_ or is_about_session):
        raise InvalidRequest("Invalid payload. stateful sessions not enabled")
    kind = (await exchange.parse(SessionBody)).requestType if is_about_session else None
    if kind == "NEW_SESSION":
        id_, lifetime_s = str(uuid.uuid4()), exchange.settings.sagemaker_sessions_expiration
        model.sessions.open(PREFIX + id_, lifetime_s)
        header = f"{id_}; Expires={datetime.now(UTC) + timedelta(seconds=lifetime_s):%Y-%m-%dT%H:%M:%SZ}"
        return Response(f"Session {id_} created", headers={HEADER + "new-session-id": header}, media_type="text/plain")
    if id_ == "NEW_SESSION" and not kind:  # names no session
        return None
    if id_ and not model.sessions.find(PREFIX + id_):
        raise InvalidRequest(f"Bad request: session not found: {id_[:200]}")
    exchange.session = PREFIX + id_ if id_ else ""
    if kind != "CLOSE":
        return None
    if not id_:
        raise NoSession("Failed to close session: invalid session_id: None")
    model.sessions.close(PREFIX + id_)
    return Response(f"Session {id_} closed", headers={HEADER + "closed-session-id": id_}, media_type="text/plain")


def _customised(function: Callable[[HttpRequest], Any] | None, default: Handler) -> Handler:
    """The operator's function gets a Starlette request, and returns a response or anything that JSON can hold."""
    if not function:
        return default

    async def handler(exchange: Exchange) -> ASGIApp:
        async def body() -> Message:
            return {"type": "http.request", "body": exchange.body}

        async def run_default(data: object = None) -> ASGIApp:
            if data is not None:
                exchange.body = pydantic_core.to_json(data)
                await exchange.load_json()
            return await default(exchange)

        http = HttpRequest(exchange.http.scope, body)
        http.state.default_handler = run_default
        try:
            is_async = inspect.iscoroutinefunction(function)
            reply = await (function(http) if is_async else asyncio.to_thread(function, http))
        except HTTPException as error:
            return Json({"detail": error.detail}, error.status_code, error.headers)
        return reply if callable(reply) else Json(reply)

    handler.__doc__ = default.__doc__
    return handler


def _load_handlers(path: str | None) -> tuple[Handler, Handler]:
    names = ("custom_sagemaker_ping_handler", "custom_sagemaker_invocation_handler")
    try:
        script = runpy.run_path(path) if path else {}
    except Exception as error:
        raise StartupError(f"Cannot load the handler script {path}: {type(error).__name__}: {error}") from None
    if path and not script.keys() & names:
        raise StartupError(f"{path} defines neither {' nor '.join(names)}")
    return _customised(script.get(names[0]), ping), _customised(script.get(names[1]), invocations)


def endpoints(settings: RouterSettings) -> list[Endpoint]:
    on_ping, on_invocation = _load_handlers(settings.sagemaker_handler_script)
    generated = list[tgi.Generated] | tgi.Generated | render.Reply | list[render.Reply]
    pooling = tei.RootBody | EncodeBody | vllm.EmbeddingBody | vllm.PoolingBody | vllm.ScoreBody | vllm.RerankBody
    pooled = tei.RootReply | Encoded | list[Encoded] | vllm.Items | vllm.Ranking
    return [
        Endpoint("GET POST", "/ping", on_ping, tgi.ERRORS, access="anyone"),
        Endpoint(
            "GET", "/execution-parameters", execution_parameters, openai.ERRORS, reply=dict[str, Any], access="anyone"
        ),
        Endpoint(
            "POST",
            "/invocations",
            on_invocation,
            replace(openai.ERRORS, statuses={NoSession: 424}),
            tgi.GenerateBody | native.NativeBody | chat.ChatBody | completions.CompletionBody | pooling | SessionBody,
            generated | chat.ChatCompletion | completions.Completion | pooled,
            event=tgi.StreamEvent | render.Reply | chat.ChatChunk | completions.Completion,
            other_errors=[tgi.TgiError, sglang.SglangError],
        ),
    ]
