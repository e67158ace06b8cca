"""Text Generation Inference's own routes."""

import itertools
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.metadata import version
from typing import Annotated, Any, NotRequired

from pydantic import Field
from starlette.responses import Response
from starlette.types import ASGIApp
from typing_extensions import TypedDict

from tokenloom_proto.errors import GenerationFailed, InvalidRequest, TokenloomError
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.dialects.common.body import Body, Fields, Many
from tokenloom_router.dialects.common.timing import timing_headers
from tokenloom_router.dialects.openai.chat import ChatBody, chat_request
from tokenloom_router.dialects.tgi.compat import COMPAT
from tokenloom_router.dialects.tgi.generation import (
    GenerateBody,
    Generated,
    Generation,
    Parameters,
    StreamEvent,
    split_images,
)
from tokenloom_router.dialects.tokenization import check_length
from tokenloom_router.http.endpoint import Endpoint, Exchange
from tokenloom_router.http.long_json import long_list
from tokenloom_router.http.replies import ErrorFormat, EventStream, Json
from tokenloom_router.prompts.capabilities import task_name
from tokenloom_router.prompts.chat_template import TemplateRefused
from tokenloom_router.request import Request
from tokenloom_router.serving.descriptions import ReplicaStatus, load_fields
from tokenloom_router.serving.served_model import ServedModel
from tokenloom_router.workers import giving_way, off_loop
from tokenloom_text.tokenizer import Tokenizer

__all__ = ["GenerateBody", "Generated", "StreamEvent"]

PIPELINE_TAGS = {
    pb.TASK_GENERATE: "text-generation",
    pb.TASK_EMBED: "feature-extraction",
    pb.TASK_CLASSIFY: "text-classification",
    pb.TASK_TOKEN_CLASSIFY: "token-classification",
}


class TgiError(TypedDict):
    error: str
    error_type: NotRequired[str]


class Span(TypedDict):
    id: int
    text: str
    start: int
    stop: int


class ChatSpans(TypedDict):
    tokenize_response: list[Span]
    templated_text: str


class VertexBody(Body):
    instances: Annotated[Many[dict[str, Any]], Field(min_length=1)]


class Predictions(TypedDict):
    predictions: list[str]


async def root(exchange: Exchange) -> ASGIApp:
    return await generate(exchange, is_root=True)


async def generate_stream(exchange: Exchange) -> ASGIApp:
    """Generate, with an event per token."""
    return await generate(exchange, is_stream=True)


async def generate(exchange: Exchange, is_stream: bool = False, is_root: bool = False) -> ASGIApp:
    exchange.errors = errors_for(exchange)
    body = await exchange.parse(GenerateBody)
    is_stream = is_stream or (is_root and body.stream)
    exchange.error_stream_end = b"" if is_stream else None

    def prepare() -> tuple[Generation, Request]:
        generation = Generation(body, exchange.model, is_root)
        return generation, generation.request(is_stream)

    generation, request = await off_loop(prepare)
    call = await exchange.submit([request])
    shard = exchange.model.require_info()
    headers = {"x-compute-type": f"{shard.num_shards}-{shard.device}", "x-compute-characters": str(len(body.inputs))}
    if is_stream:
        stream = EventStream(generation.stream(call), keeps_alive=not generation.compat.streams_are_terse)
        stream.headers |= headers
        return stream
    choices = await call.finished()
    headers |= timing_headers(call)

    def render() -> Json:
        reply = generation.whole(choices)
        return Json([reply] if is_root and generation.compat.root_lists else reply, headers=headers)

    return await off_loop(render)


async def vertex(exchange: Exchange) -> ASGIApp:
    """Vertex AI's prediction route."""
    exchange.reserve()
    instances = (await exchange.parse(VertexBody)).instances
    exchange.model.check_count(len(instances), "instances")
    requests, echoes = await off_loop(_vertex_requests, instances, exchange.model)
    choices = await (await exchange.submit(requests)).finished()
    predictions = long_list(echoes[choice.index] + choice.text for choice in choices)
    return await off_loop(Json, Predictions(predictions=predictions))


def _vertex_requests(instances: list[dict[str, Any]], model: ServedModel) -> tuple[list[Request], list[str]]:
    """A request for each instance, and the text that its prediction begins with."""
    requests = []
    echoes = [""] * len(instances)
    for index, instance in enumerate(map(Fields.screened, giving_way(instances))):
        if "messages" in instance:
            extra = instance.get("parameters")
            flat = instance | Fields.screened(extra) if isinstance(extra, dict) else instance
            if (chat := ChatBody.parse(flat)).tools or not chat.include_reasoning:
                field = "tools" if chat.tools else "include_reasoning"
                raise InvalidRequest("is not supported here, where a prediction is the reply's whole text", field)
            requests.append(chat_request(chat, model))
        else:
            body = GenerateBody.parse(instance)
            body.parameters = body.parameters or Parameters()
            body.parameters.do_sample |= "do_sample" not in body.parameters.model_fields_set
            echoes[index] = body.inputs if body.parameters.return_full_text else ""
            requests.append(Generation(body, model).request(False))
        if requests[-1].n > 1:
            raise InvalidRequest("must each ask for one sequence, without `n` or `best_of`", "instances")
    return requests, echoes


async def tokenize(exchange: Exchange) -> ASGIApp:
    inputs, model = (await exchange.parse(GenerateBody)).inputs, exchange.model
    prompt, images = await off_loop(split_images, inputs, model)
    text = check_length(await model.expand(prompt, images, "inputs"), "inputs")
    return await off_loop(Json, long_list(_spans(model.tokenizer, text, True)))


async def chat_tokenize(exchange: Exchange) -> ASGIApp:
    """The prompt that a chat body makes, and its tokens."""
    body = await exchange.parse(ChatBody)
    text = check_length(await body.expanded(exchange.model), "messages")
    spans = long_list(_spans(exchange.model.tokenizer, text, body.add_special_tokens))
    return await off_loop(Json, ChatSpans(tokenize_response=spans, templated_text=text))


async def health(exchange: Exchange) -> ASGIApp:
    """200 if the model is ready. 503 while it is starting or stuck, or the server is stopping."""
    if exchange.server.is_ready:
        return Response()
    return Json(TgiError(error="unhealthy", error_type="healthcheck"), 503)


async def alive(exchange: Exchange) -> ASGIApp:
    """200 for as long as the router runs."""
    return Response()


async def info(exchange: Exchange) -> ASGIApp:
    """The model, its limits and its load."""
    model, shard, settings = exchange.model, exchange.model.require_info(), exchange.settings
    model_load = await model.load()
    limits = {"max_concurrent_requests", "max_best_of", "max_stop_sequences", "max_client_batch_size"}
    longest = min(model.max_input_tokens(), shard.limits.max_total_tokens - (pb.TASK_GENERATE in shard.tasks))
    return Json(
        {
            "model_id": model.id,
            "model_sha": model.revision,
            "model_pipeline_tag": PIPELINE_TAGS[shard.tasks[0]],
            "modalities": sorted(shard.modalities),
            "tasks": list(map(task_name, shard.tasks)),
            **({"labels": list(shard.labels)} if shard.labels else {}),
            **settings.model_dump(include=limits),
            "max_input_tokens": longest,
            "max_input_length": longest,
            "max_total_tokens": shard.limits.max_total_tokens,
            "validation_workers": 1,
            "router": "text-generation-router" if settings.compat == "tgi" else "tokenloom",
            "version": version("tokenloom"),
            "sha": None,
            "docker_label": None,
            "model_dtype": shard.dtype,
            "model_device_type": shard.device,
            "kernels": shard.kernels,
            "batch_invariant": shard.batch_invariant,
            "fingerprint": shard.fingerprint,
            "load": {"open_sequences": model_load.num_open_sequences, **model_load.total()},
            "replicas": [_describe(replica, load) for replica, load in model_load.replicas],
        }
    )


def _describe(replica: ReplicaStatus, load: pb.Load | None) -> dict[str, object]:
    about: dict[str, object] = {"address": replica.address, "role": replica.role, "serving": load is not None}
    if load is not None:
        about |= {"fingerprint": replica.fingerprint, "load": load_fields(load)}
    return about


def errors_for(exchange: Exchange) -> ErrorFormat:
    return ERRORS if COMPAT[exchange.model.options.compat].errors_have_type else CLASSIC_ERRORS


def _spans(tokenizer: Tokenizer, text: str, add_special_tokens: bool) -> Iterator[Span]:
    """TGI counts in bytes."""
    offsets = _byte_offsets(text)
    for id_, start, end in tokenizer.each_span(text, add_special_tokens):
        yield {"id": id_, "text": text[start:end], "start": offsets[start], "stop": offsets[end]}


def _byte_offsets(text: str) -> Sequence[int]:
    """Where each character starts in UTF-8, and where the last one ends."""
    if text.isascii():
        return range(len(text) + 1)
    return array("I", itertools.accumulate((len(character.encode()) for character in text), initial=0))


def _error_body(error: TokenloomError, status: int) -> TgiError:
    kind, prefix = {
        401: ("unauthorized", ""),
        404: ("not_found", ""),
        405: ("validation", ""),
        424: ("generation", "Request failed during generation: "),
        429: ("overloaded", ""),
        500: ("incomplete_generation", "Incomplete generation: "),
        503: ("healthcheck", ""),
        504: ("incomplete_generation", "Incomplete generation: "),
    }.get(status, ("validation", "Input validation error: "))
    if isinstance(error, TemplateRefused):
        kind, prefix = "template_error", "Template error: "
    return TgiError(error=f"{prefix}{error}", error_type=kind)


ERRORS = ErrorFormat(_error_body, {InvalidRequest: 422, GenerationFailed: 424}, TgiError)
CLASSIC_ERRORS = replace(ERRORS, render=lambda *error: TgiError(error=_error_body(*error)["error"]))
VERTEX_ERRORS = replace(ERRORS, statuses={InvalidRequest: 422})

ENDPOINTS = [
    Endpoint("POST", "/generate_stream", generate_stream, ERRORS, GenerateBody, event=StreamEvent),
    Endpoint("POST", "/vertex", vertex, VERTEX_ERRORS, VertexBody, Predictions),
    Endpoint("POST", "/chat_tokenize", chat_tokenize, ERRORS, ChatBody, ChatSpans),
    *(Endpoint("GET", path, health, ERRORS, access="anyone") for path in ("/", "/health", "/readyz")),
    Endpoint("GET", "/livez", alive, ERRORS, access="anyone"),
    Endpoint("GET", "/info", info, ERRORS, reply=dict[str, Any]),
]
