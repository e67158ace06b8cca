"""What chat and completions share: most request fields, and the envelope around the choices."""

import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Annotated, Any, Literal, NotRequired

from pydantic import Field
from starlette.types import ASGIApp
from typing_extensions import TypedDict

from tokenloom_proto.errors import InvalidRequest
from tokenloom_proto.tracing import MAX_ID_CHARACTERS, REQUEST_ID
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.dialects.common.body import (
    Body,
    Count,
    Labels,
    Many,
    Name,
    Positive,
    Priority,
    SamplingBody,
    TokenId,
)
from tokenloom_router.dialects.common.guidance import PROCESSOR_NAMES, GuidedBody, processor_of
from tokenloom_router.dialects.common.timing import timing_headers
from tokenloom_router.http.endpoint import Exchange
from tokenloom_router.http.replies import DONE, EventStream, Json
from tokenloom_router.request import Request, Tag
from tokenloom_router.serving.choice import Choice, Event
from tokenloom_router.serving.served_model import ServedModel
from tokenloom_router.serving.submission import Submission
from tokenloom_router.workers import off_loop

NAMES = {"truncate": "truncate_prompt_tokens", "min_new_tokens": "min_tokens"}
MODEL_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class OpenAiBody(Body):
    """Also of the routes that pool."""

    model: str = ""
    truncate_prompt_tokens: Positive | Literal[-1] | None = None
    request_id: Name | None = None
    priority: Priority = 0
    cache_salt: Annotated[str, Field(max_length=128)] = ""
    custom_labels: Labels = {}

    def tag(self, model: ServedModel, id_: str | None) -> Tag:
        """Labels that are not declared are left out, as on SGLang's OpenAI routes."""
        labels = {name: value for name, value in self.custom_labels.items() if name in model.options.custom_labels}
        return Tag(id=id_ or secrets.token_hex(16), labels=labels)

    def reply_id(self, exchange: Exchange, prefix: str) -> str:
        given = exchange.http.headers.get(REQUEST_ID, "")[:MAX_ID_CHARACTERS] or self.request_id
        return prefix + (given or secrets.token_hex(16))


class GenerationBody(SamplingBody, GuidedBody, OpenAiBody):
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    lora_path: Name = ""
    n: Positive = 1
    max_tokens: Count | None = None
    min_tokens: Count = 0
    ignore_eos: bool = False
    stop_token_ids: Many[TokenId] = []
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    truncation_side: Literal["left", "right"] = "left"
    allowed_token_ids: Annotated[Many[TokenId], Field(min_length=1)] | None = None
    bad_words: Many[str] = []
    echo: bool = False
    prompt_logprobs: Annotated[int, Field(ge=0, le=100)] | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    def wanted_logprobs(self, top: int | None, scores_prompt: bool = False) -> pb.Logprobs | None:
        if top is None and self.prompt_logprobs is None:
            return None
        prompt_from = 1 if scores_prompt or self.prompt_logprobs is not None else None
        return pb.Logprobs(top=max(top or 0, self.prompt_logprobs or 0), prompt_from=prompt_from)

    def sampling(self, **defaults: Any) -> pb.Sampling:
        sampling = super().sampling(**defaults)
        if self.top_p == 0:  # leaves only the likeliest token
            sampling.ClearField("top_p")
            sampling.temperature = min(sampling.temperature, 0)  # a negative one is still refused
        return sampling

    def request(self, model: ServedModel, id_: str | None, max_tokens: int | None, **fields: Any) -> Request:
        model.check_name(self.model)
        if self.lora_path and model.adapter_for(self.model) not in ("", self.lora_path):
            raise InvalidRequest("names another adapter than `model`", "lora_path")
        if "stream_options" in self.model_fields_set and not self.stream:
            raise InvalidRequest("needs `stream`", "stream_options")
        defaults = {name: value for name in MODEL_DEFAULTS if (value := model.generation_config.get(name)) is not None}
        defaults |= {"allowed_token_ids": self.allowed_token_ids}
        grammar_field, grammar = self.wanted_grammar()
        fields["names"] = {
            "grammar": grammar_field,
            "adapter": "lora_path" if self.lora_path else "model",
            **PROCESSOR_NAMES,
            **fields["names"],
        }
        return Request(
            adapter=self.lora_path or model.adapter_for(self.model),
            grammar=grammar,
            processor=processor_of(self.custom_logit_processor, self.custom_params),
            tag=self.tag(model, id_),
            bad_words=self.bad_words,
            stops_before=self.min_tokens,
            truncate=self.truncate_prompt_tokens,
            truncate_side=self.truncation_side,
            n=self.n,
            seed=self.seed,
            sampling=self.sampling(**{"temperature": 1} | defaults),
            stopping=pb.Stopping(
                max_new_tokens=max_tokens,
                min_new_tokens=self.min_tokens,
                stop_token_ids=self.stop_token_ids,
                ignore_eos=self.ignore_eos,
            ),
            priority=-self.priority,
            cache_salt=self.cache_salt,
            stop=self.stop,
            keep_stop=self.include_stop_str_in_output,
            skip_special_tokens=self.skip_special_tokens,
            **fields,
        )


class PromptDetails(TypedDict):
    cached_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails


class ChoiceBase(TypedDict):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls"] | None
    stop_reason: str | int | None
    token_ids: list[int] | None


class Envelope(TypedDict):
    id: str
    object: str
    created: int
    model: str
    system_fingerprint: str
    usage: NotRequired[Usage]


def choice_base(body: GenerationBody, choice: Choice, events: list[Event]) -> ChoiceBase:
    finish = events[-1].finish if events else None
    return ChoiceBase(
        index=choice.index,
        finish_reason=None if not finish else "length" if finish == "length" else "stop",
        stop_reason=choice.matched if finish in ("stop_string", "stop_token") else None,
        token_ids=[e.token.id for e in events if e.token is not None] if body.return_token_ids else None,
    )


async def reply(
    exchange: Exchange,
    body: GenerationBody,
    call: Submission,
    kind: str,
    render_whole: Callable[[list[Choice]], dict[str, Any]],
    render_event: Callable[[Choice, Event], Iterable[dict[str, Any]]],
) -> ASGIApp:
    head = {
        "id": call.choices[0].request.tag.id,
        "object": kind,
        "created": int(time.time()),
        "model": exchange.model.check_name(body.model),
    }
    usual_fingerprint = exchange.model.require_info().fingerprint

    def envelope(choices: list[Choice]) -> dict[str, object]:
        """Choices that ran on replicas of different fingerprints have them all, joined by commas."""
        fingerprints = sorted({choice.fingerprint for choice in choices if choice.fingerprint})
        return head | {"system_fingerprint": ",".join(fingerprints) or usual_fingerprint}

    def whole(choices: list[Choice]) -> dict[str, object]:
        return envelope(choices) | render_whole(choices) | {"usage": _usage(choices)}

    if not body.stream:
        choices = await call.finished()
        headers = timing_headers(call)
        return await off_loop(lambda: Json(whole(choices), headers=headers))

    def chunk(event: Event, rendered: dict[str, Any]) -> object:
        choice = call.choices[event.index]
        fields = head | {"system_fingerprint": choice.fingerprint or usual_fingerprint} | rendered
        if body.stream_options.continuous_usage_stats:
            usage = _count(len(choice.prompt_ids), event.position, choice.cached_tokens)
            return fields | {"usage": usage}
        return fields

    async def chunks() -> AsyncIterator[Iterable[object]]:
        async for events in call:
            yield (chunk(event, one) for event in events for one in render_event(call.choices[event.index], event))
        if body.stream_options.include_usage:
            yield [envelope(call.choices) | {"choices": [], "usage": _usage(call.choices)}]

    return EventStream(chunks(), end=DONE)


def _usage(choices: list[Choice]) -> Usage:
    prompts = [choice for choice in choices if choice.sample == 0]
    return _count(
        sum(len(choice.prompt_ids) for choice in prompts),
        sum(choice.num_tokens for choice in choices),
        sum(choice.cached_tokens for choice in prompts),
    )


def _count(prompt: int, completion: int, cached: int) -> Usage:
    return Usage(
        prompt_tokens=prompt,
        completion_tokens=completion,
        total_tokens=prompt + completion,
        prompt_tokens_details=PromptDetails(cached_tokens=cached),
    )
