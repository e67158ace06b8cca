"""What the replies of chat and completions share: the envelope around the choices, and the usage."""

import time
from collections.abc import AsyncIterator, Iterable
from typing import Literal, NotRequired, Protocol

from starlette.types import ASGIApp
from typing_extensions import TypedDict

from tokenloom_router.dialects.common.fields import JsonObject
from tokenloom_router.dialects.common.timing import timing_headers
from tokenloom_router.dialects.openai.body import GenerationBody
from tokenloom_router.http.replies import DONE, EventStream, Json
from tokenloom_router.serving.choice import Choice, Event
from tokenloom_router.serving.served_model import ServedModel
from tokenloom_router.serving.submission import Submission
from tokenloom_router.workers import off_loop


class PromptDetails(TypedDict):
    cached_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails


class ChoiceBase(TypedDict):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls", "function_call"] | None
    stop_reason: str | int | None
    token_ids: list[int] | None


class Envelope(TypedDict):
    id: str
    object: str
    created: int
    model: str
    system_fingerprint: str
    usage: NotRequired[Usage]


class ChoiceRenderer(Protocol):
    """Renders what goes into the envelope, which is where chat and completions differ."""

    @property
    def object_name(self) -> str:
        """The value of the envelope's `object`."""

    def whole(self, choices: list[Choice]) -> JsonObject:
        """Returns the fields of a reply that is not streamed."""

    def chunks(self, choice: Choice, event: Event) -> Iterable[JsonObject]:
        """Returns the fields of each chunk that the event adds to a stream."""


async def reply(model: ServedModel, body: GenerationBody, submission: Submission, renderer: ChoiceRenderer) -> ASGIApp:
    """Returns the stream at once, or the whole reply when all its choices have finished."""
    writer = _EnvelopeWriter(model, body, submission, renderer)
    if body.stream:
        return EventStream(writer.stream(), end=DONE)
    await submission.finished()
    headers = timing_headers(submission)
    return await off_loop(lambda: Json(writer.whole(), headers=headers))


class _EnvelopeWriter:
    def __init__(
        self, model: ServedModel, body: GenerationBody, submission: Submission, renderer: ChoiceRenderer
    ) -> None:
        self._options = body.stream_options
        self._submission = submission
        self._choices = submission.choices
        self._renderer = renderer
        self._head: JsonObject = {
            "id": submission.choices[0].request.tag.id,
            "object": renderer.object_name,
            "created": int(time.time()),
            "model": model.check_name(body.model),
        }
        self._usual_fingerprint = model.require_info().fingerprint

    def whole(self) -> JsonObject:
        return self._around_all_choices(self._renderer.whole(self._choices))

    async def stream(self) -> AsyncIterator[Iterable[JsonObject]]:
        async for events in self._submission:
            yield self._chunks(events)
        if self._options.include_usage:
            yield [self._around_all_choices({"choices": []})]

    def _chunks(self, events: list[Event]) -> Iterable[JsonObject]:
        for event in events:
            choice = self._choices[event.index]
            for fields in self._renderer.chunks(choice, event):
                chunk = {**self._head, "system_fingerprint": choice.fingerprint or self._usual_fingerprint, **fields}
                if self._options.continuous_usage_stats:
                    chunk["usage"] = _usage(len(choice.prompt_ids), event.position, choice.cached_tokens)
                yield chunk

    def _around_all_choices(self, fields: JsonObject) -> JsonObject:
        """Choices that ran on replicas of different fingerprints have them all, joined by commas."""
        fingerprints = sorted({choice.fingerprint for choice in self._choices if choice.fingerprint})
        fingerprint = ",".join(fingerprints) or self._usual_fingerprint
        return {**self._head, "system_fingerprint": fingerprint, **fields, "usage": _total_usage(self._choices)}


def choice_base(body: GenerationBody, choice: Choice, events: list[Event]) -> ChoiceBase:
    """Returns the fields that every choice has, for these of its events."""
    base = ChoiceBase(index=choice.index, finish_reason=None, stop_reason=None, token_ids=None)
    finish = events[-1].finish if events else None
    if finish:
        base["finish_reason"] = "length" if finish == "length" else "stop"
    if finish in ("stop_string", "stop_token"):
        base["stop_reason"] = choice.matched
    if body.return_token_ids:
        base["token_ids"] = [event.token.id for event in events if event.token is not None]
    return base


def _total_usage(choices: list[Choice]) -> Usage:
    """A prompt counts once, however many samples it has."""
    first_samples = [choice for choice in choices if choice.sample == 0]
    return _usage(
        num_prompt=sum(len(choice.prompt_ids) for choice in first_samples),
        num_generated=sum(choice.num_tokens for choice in choices),
        num_cached=sum(choice.cached_tokens for choice in first_samples),
    )


def _usage(num_prompt: int, num_generated: int, num_cached: int) -> Usage:
    return Usage(
        prompt_tokens=num_prompt,
        completion_tokens=num_generated,
        total_tokens=num_prompt + num_generated,
        prompt_tokens_details=PromptDetails(cached_tokens=num_cached),
    )
