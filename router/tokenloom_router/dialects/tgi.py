"""Text Generation Inference's own routes."""

from collections.abc import AsyncIterator
from importlib.metadata import version
from typing import Literal, NotRequired, cast

from pydantic import Field
from starlette.responses import Response
from starlette.types import ASGIApp
from typing_extensions import TypedDict

from tokenloom_proto.errors import GenerationFailed, InvalidRequest, TokenloomError
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.call import Call
from tokenloom_router.choice import Choice, Event
from tokenloom_router.dialects.body import Body, Count, Positive, SamplingBody
from tokenloom_router.endpoint import Endpoint, Exchange
from tokenloom_router.replies import ErrorFormat, EventStream, Json
from tokenloom_router.request import Request, max_input_tokens
from tokenloom_text.tokenizer import Tokenizer

DEFAULT_NEW_TOKENS = 20


class Parameters(SamplingBody):
    do_sample: bool = False
    max_new_tokens: Positive | None = None
    truncate: Positive | None = None
    return_full_text: bool = False
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: Count = 0

    @property
    def is_sampling(self) -> bool:
        shapes = self.temperature not in (None, 1) or (self.top_k or 0) > 0 or self.top_p not in (None, 1) or self.min_p
        return bool(self.do_sample or shapes) and self.temperature != 0


class GenerateBody(Body):
    inputs: str
    parameters: Parameters = Field(default_factory=Parameters)
    stream: bool = False


class PrefillToken(TypedDict):
    id: int
    text: str
    logprob: float | None


class Token(PrefillToken):
    special: bool


class Summary(TypedDict):
    finish_reason: Literal["length", "eos_token", "stop_sequence"]
    generated_tokens: int
    seed: int | None


class Details(Summary):
    prefill: list[PrefillToken]
    tokens: list[Token]
    top_tokens: NotRequired[list[list[Token]]]


class StreamDetails(Summary):
    input_length: int


class Generated(TypedDict):
    generated_text: str
    details: NotRequired[Details]


class StreamEvent(TypedDict):
    index: int
    token: Token
    top_tokens: NotRequired[list[Token]]
    generated_text: str | None
    details: StreamDetails | None


class Generation:
    """Translates one generate body, and its results."""

    def __init__(self, body: GenerateBody, tokenizer: Tokenizer) -> None:
        self._parameters = body.parameters
        self._inputs = body.inputs
        self._tokenizer = tokenizer
        self._has_details = body.parameters.details or body.parameters.decoder_input_details

    def request(self, is_stream: bool) -> Request:
        p = self._parameters
        if p.frequency_penalty:
            raise InvalidRequest("is not supported here", "frequency_penalty")
        if is_stream and p.decoder_input_details:
            raise InvalidRequest("cannot be used in a stream", "decoder_input_details")
        logprobs = pb.Logprobs(
            top=p.top_n_tokens, stage=pb.LOGPROB_STAGE_SAMPLED, prompt_from=1 if p.decoder_input_details else None
        )
        sampling = p.sampling(temperature=1)
        if not p.is_sampling:
            sampling.temperature = 0
        return Request(
            prompt=self._inputs,
            names={"prompt": "inputs", "top_logprobs": "top_n_tokens"},
            truncate=p.truncate,
            seed=p.seed,
            sampling=sampling,
            stopping=pb.Stopping(max_new_tokens=p.max_new_tokens),
            default_max_new_tokens=DEFAULT_NEW_TOKENS,
            logprobs=logprobs if is_stream or self._has_details else None,
            stop=p.stop,
            keep_stop=True,
        )

    def whole(self, choice: Choice) -> Generated:
        reply = Generated(generated_text=self._text(choice))
        if self._has_details:
            tokens = list(map(self._token, choice.events))
            details = cast(Details, {**self._summary(choice), "prefill": self._prefill(choice), "tokens": tokens})
            if self._parameters.top_n_tokens:
                details["top_tokens"] = list(map(self._top_tokens, choice.events))
            reply["details"] = details
        return reply

    async def stream(self, call: Call) -> AsyncIterator[list[StreamEvent]]:
        async for events in call:
            yield list(map(self._stream_event, events))

    def _stream_event(self, event: Event) -> StreamEvent:
        choice = event.choice
        reply = StreamEvent(index=event.position, token=self._token(event), generated_text=None, details=None)
        if self._parameters.top_n_tokens:
            reply["top_tokens"] = self._top_tokens(event)
        if event.finish:
            reply["generated_text"] = self._text(choice)
            if self._has_details:
                reply["details"] = StreamDetails(**self._summary(choice), input_length=len(choice.prompt_ids))
        return reply

    def _text(self, choice: Choice) -> str:
        return self._inputs + choice.text if self._parameters.return_full_text else choice.text

    def _summary(self, choice: Choice) -> Summary:
        reason = choice.finish
        return Summary(
            finish_reason="length" if reason == "length" else "eos_token" if reason == "eos" else "stop_sequence",
            generated_tokens=choice.num_tokens,
            seed=choice.seed if self._parameters.is_sampling else None,
        )

    def _token(self, event: Event) -> Token:
        assert event.token is not None  # at least one token is always asked for
        token = self._any_token(event.token.id, event.token.logprob)
        return token if token["special"] else token | {"text": event.text}

    def _top_tokens(self, event: Event) -> list[Token]:
        assert event.token is not None
        return list(map(self._any_token, event.token.top_ids, event.token.top_logprobs))

    def _any_token(self, id_: int, logprob: float) -> Token:
        special = id_ in self._tokenizer.special_ids
        return Token(id=id_, text=self._tokenizer.token_text(id_), logprob=logprob, special=special)

    def _prefill(self, choice: Choice) -> list[PrefillToken]:
        if not self._parameters.decoder_input_details:
            return []
        logprobs = [None, *(token.logprob for token in choice.prompt_tokens)]
        return [
            PrefillToken(id=id_, text=self._tokenizer.token_text(id_), logprob=logprob)
            for id_, logprob in zip(choice.prompt_ids, logprobs, strict=True)
        ]


async def _generate(exchange: Exchange, is_stream: bool | None, as_list: bool = False) -> ASGIApp:
    body = GenerateBody.parse(exchange.json())
    is_stream = body.stream if is_stream is None else is_stream
    generation = Generation(body, exchange.model.tokenizer)
    call = await exchange.submit([generation.request(is_stream)])
    if is_stream:
        return EventStream(generation.stream(call))
    reply = generation.whole((await call.finished())[0])
    return Json([reply] if as_list else reply)


async def root(exchange: Exchange) -> ASGIApp:
    return await _generate(exchange, None, as_list=True)


async def generate(exchange: Exchange) -> ASGIApp:
    return await _generate(exchange, False)


async def generate_stream(exchange: Exchange) -> ASGIApp:
    return await _generate(exchange, True)


async def health(exchange: Exchange) -> ASGIApp:
    if exchange.model.link.connected.is_set():
        return Response()
    return Json({"error": "unhealthy", "error_type": "healthcheck"}, 503)


async def info(exchange: Exchange) -> ASGIApp:
    model, shard, settings = exchange.model, exchange.model.link.info, exchange.model.settings
    load = await model.link.load()
    return Json(
        {
            "model_id": model.id,
            "model_sha": model.revision,
            "model_pipeline_tag": "text-generation",
            "max_concurrent_requests": settings.max_concurrent_requests,
            "max_best_of": 1,
            "max_stop_sequences": settings.max_stop_sequences,
            "max_input_tokens": min(max_input_tokens(shard, settings), shard.limits.max_total_tokens - 1),
            "max_total_tokens": shard.limits.max_total_tokens,
            "validation_workers": 1,
            "max_client_batch_size": settings.max_client_batch_size,
            "router": "tokenloom",
            "version": version("tokenloom"),
            "sha": None,
            "docker_label": None,
            "model_dtype": shard.dtype,
            "model_device_type": shard.device,
            "kernels": shard.kernels,
            "batch_invariant": shard.batch_invariant,
            "fingerprint": shard.fingerprint,
            "load": {
                "open_sequences": len(model.queue.tickets),
                **{field.name: getattr(load, field.name) for field in load.DESCRIPTOR.fields},
            },
        }
    )


def _error_body(error: TokenloomError, status: int) -> object:
    kind, prefix = {
        424: ("generation", "Request failed during generation: "),
        429: ("overloaded", ""),
        500: ("incomplete_generation", ""),
        503: ("healthcheck", ""),
    }.get(status, ("validation", "Input validation error: "))
    return {"error": f"{prefix}{error}", "error_type": kind}


ERRORS = ErrorFormat(_error_body, {InvalidRequest: 422, GenerationFailed: 424})

ENDPOINTS = [
    Endpoint("/", ["POST"], root, ERRORS),
    Endpoint("/generate", ["POST"], generate, ERRORS),
    Endpoint("/generate_stream", ["POST"], generate_stream, ERRORS),
    Endpoint("/", ["GET"], health, ERRORS),
    Endpoint("/health", ["GET"], health, ERRORS),
    Endpoint("/info", ["GET"], info, ERRORS),
]
