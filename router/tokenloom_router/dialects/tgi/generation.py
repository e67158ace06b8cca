"""One generate body, and its results."""

import itertools
import re
import statistics
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Literal, NotRequired, cast

from typing_extensions import TypedDict

from tokenloom_proto.errors import InvalidRequest
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.dialects.common.body import Body, Count, Name, Positive, SamplingBody
from tokenloom_router.dialects.common.guidance import ResponseFormat
from tokenloom_router.dialects.tgi.compat import COMPAT
from tokenloom_router.http.long_json import long_list
from tokenloom_router.prompts.request_limits import check_echo
from tokenloom_router.request import Media, Request
from tokenloom_router.serving.choice import Choice, Event
from tokenloom_router.serving.served_model import ServedModel
from tokenloom_router.serving.submission import Submission

NAMES = {"prompt": "inputs", "top_logprobs": "top_n_tokens", "share_penalty": "frequency_penalty", "n": "best_of"}
NAMES |= {"adapter": "adapter_id", "logprobs.prompt_from": "decoder_input_details"}
_IMAGE = re.compile(r"!\[\]\(((?:data:image/|https?://|file://)[^()]*+)\)")


class Parameters(SamplingBody):
    do_sample: bool = False
    max_new_tokens: Positive | None = None
    truncate: Positive | None = None
    return_full_text: bool | None = None
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: Count = 0
    best_of: Positive = 1
    watermark: bool = False
    adapter_id: Name = ""
    grammar: ResponseFormat | None = None


class GenerateBody(Body):
    inputs: str
    parameters: Parameters | None = None
    stream: bool = False


class TokenObject(TypedDict):
    id: int
    text: str
    logprob: float | None
    special: NotRequired[bool]


Token = TokenObject | tuple[int, str, float | None]


class Details(TypedDict):
    finish_reason: Literal["length", "eos_token", "stop_sequence"]
    generated_tokens: int
    seed: NotRequired[int | None]
    input_length: NotRequired[int]
    prefill: NotRequired[list[Token]]
    tokens: NotRequired[list[Token]]
    top_tokens: NotRequired[list[list[Token]]]
    best_of_sequences: NotRequired[list["Loser"]]


class Loser(Details):
    generated_text: str


class Generated(TypedDict):
    generated_text: str
    details: NotRequired[Details]


class StreamEvent(TypedDict):
    index: NotRequired[int]
    token: Token
    top_tokens: NotRequired[list[Token]]
    generated_text: NotRequired[str | None]
    details: NotRequired[Details | None]


def split_images(inputs: str, model: ServedModel) -> tuple[str, list[Media]]:
    """With markers in place of `![](url)`. To a text model a link is only markdown, but data are an error."""
    images: list[Media] = []

    def take(match: re.Match[str]) -> str:
        modality = model.require_info().modalities.get("image")
        if not modality and not model.require_info().media_refusal and not match[1].startswith("data:"):
            return match[0]
        if len(images) == model.options.max_media_items:
            raise InvalidRequest(f"may have {len(images)} images", "inputs")
        images.append(Media("image", match[1]))
        return modality.framed if modality else ""

    return _IMAGE.sub(take, inputs), images


class Generation:
    def __init__(self, body: GenerateBody, model: ServedModel, is_root: bool = False) -> None:
        compat = self.compat = COMPAT[model.options.compat]
        given = (
            body.parameters.model_dump(exclude_unset=True, by_alias=True)
            if body.parameters
            else compat.without_parameters
        )
        p = self._parameters = Parameters.model_validate({**compat.defaults, **given})
        if compat.top_n_is_window:
            p.repeat_last_n = p.top_n_tokens if p.repeat_last_n is None else p.repeat_last_n
            p.top_n_tokens = 0
        p.top_p = p.top_p or None  # 0 means off, as it does to candle
        p.details |= p.decoder_input_details
        p.return_full_text = is_root and compat.root_echoes if p.return_full_text is None else p.return_full_text
        is_shaped = (p.top_k or 0) > 0 or p.min_p or {p.top_p, p.typical_p} - {None, 1}
        is_warm = p.temperature is not None and (p.temperature != 1 or compat.any_temperature_samples)
        is_cold = p.temperature == 0 or (p.temperature is None and compat.any_temperature_samples and not p.do_sample)
        self._is_sampling = bool(p.do_sample or is_shaped or is_warm) and not is_cold
        self._inputs, self._model = body.inputs, model

    def request(self, is_stream: bool) -> Request:
        p, settings, compat = self._parameters, self._model.options, self.compat
        for name, is_wrong, problem in [
            ("decoder_input_details", is_stream and p.decoder_input_details, "cannot be used in a stream"),
            (
                "top_n_tokens",
                p.top_n_tokens > settings.max_top_n_tokens,
                f"must be at most {settings.max_top_n_tokens}",
            ),
            ("best_of", p.best_of > settings.max_best_of, f"must be at most {settings.max_best_of}"),
            ("best_of", p.best_of > 1 and is_stream, "above 1 cannot be used in a stream"),
            ("best_of", p.best_of > 1 and not self._is_sampling, "above 1 needs sampling"),
            ("best_of", p.best_of > 1 and p.seed is not None, "above 1 cannot be used with a seed"),
        ]:
            if is_wrong:
                raise InvalidRequest(problem, name)
        if p.return_full_text and p.details:
            check_echo(len(self._inputs), p.best_of, "return_full_text")
        sampling = p.sampling(temperature=1)
        sampling.temperature *= self._is_sampling
        sampling.share_penalty, sampling.frequency_penalty = sampling.frequency_penalty, 0
        if p.watermark:
            sampling.watermark.CopyFrom(pb.Watermark(gamma=settings.watermark_gamma, delta=settings.watermark_delta))
        prompt, images = split_images(self._inputs, self._model)
        p.decoder_input_details |= p.details and compat.details_have_prefill and not is_stream and not images
        logprobs = pb.Logprobs(
            top=p.top_n_tokens, stage=pb.LOGPROB_STAGE_SAMPLED, prompt_from=1 if p.decoder_input_details else None
        )
        return Request(
            prompt=prompt,
            media=images,
            names=NAMES,
            truncate=p.truncate,
            n=p.best_of,
            seed=p.seed,
            sampling=sampling,
            stopping=pb.Stopping(max_new_tokens=None if compat.min_room else p.max_new_tokens),
            default_max_new_tokens=p.max_new_tokens or compat.max_new_tokens,
            min_room=min(p.max_new_tokens or 1, compat.min_room or 1),
            logprobs=logprobs if is_stream or p.details or p.best_of > 1 else None,
            grammar=p.grammar.grammar("grammar") if p.grammar else None,
            adapter=p.adapter_id,
            stop=p.stop,
            keep_stop=True,
        )

    def whole(self, choices: list[Choice]) -> Generated:
        best = max(choices, key=lambda choice: statistics.fmean(token.logprob for token in choice.tokens))
        reply = Generated(generated_text=self._text(best))
        if self._parameters.details:
            reply["details"] = self._details(best)
            if losers := [{"generated_text": self._text(c), **self._details(c)} for c in choices if c is not best]:
                reply["details"]["best_of_sequences"] = cast(list[Loser], losers)
        return reply

    async def stream(self, call: Submission) -> AsyncIterator[Iterable[StreamEvent]]:
        async for events in call:
            yield (reply for event in events for reply in self._stream_events(call.choices[event.index], event))

    def _stream_events(self, choice: Choice, event: Event) -> Iterator[StreamEvent]:
        compat, reply = self.compat, StreamEvent(token=self._token(event))
        if compat.streams_count:
            reply["index"] = event.position
        if top_tokens := self._top_tokens(event):
            reply["top_tokens"] = top_tokens
        if not compat.streams_are_terse:
            reply["generated_text"] = reply["details"] = None
        elif event.finish:
            yield reply
            reply = StreamEvent(token=TokenObject(id=0, text="", logprob=0, special=True))
        if event.finish:
            reply["generated_text"] = self._text(choice)
            if self._parameters.details or compat.streams_are_terse:
                details = reply["details"] = self._summary(choice)
                if compat.streams_count:
                    details["input_length"] = len(choice.prompt_ids)
        yield reply

    def _text(self, choice: Choice) -> str:
        return self._inputs + choice.text if self._parameters.return_full_text else choice.text

    def _summary(self, choice: Choice) -> Details:
        reason = choice.finish
        summary = Details(
            finish_reason="length" if reason == "length" else "eos_token" if reason == "eos" else "stop_sequence",
            generated_tokens=choice.num_tokens,
        )
        if self._is_sampling or not self.compat.streams_are_terse:
            summary["seed"] = choice.seed if self._is_sampling else None
        return summary

    def _details(self, choice: Choice) -> Details:
        details = self._summary(choice)
        logprobs = itertools.chain([None], (token.logprob for token in choice.prompt_tokens))
        has_prefill = self._parameters.decoder_input_details
        details["prefill"] = long_list(map(self._shape, choice.prompt_ids, logprobs)) if has_prefill else []
        details["tokens"] = long_list(map(self._token, choice.events))
        if self._parameters.top_n_tokens:
            details["top_tokens"] = long_list(map(self._top_tokens, choice.events))
        return details

    def _token(self, event: Event) -> Token:
        assert event.token is not None  # at least one token is always asked for
        is_special = event.token.id in self._model.tokenizer.special_ids
        return self._shape(event.token.id, event.token.logprob, is_special, None if is_special else event.text)

    def _top_tokens(self, event: Event) -> list[Token]:
        assert event.token is not None
        specials = map(self._model.tokenizer.special_ids.__contains__, event.token.top_ids)
        return list(map(self._shape, event.token.top_ids, event.token.top_logprobs, specials))

    def _shape(self, id_: int, logprob: float | None, special: bool | None = None, text: str | None = None) -> Token:
        text = self._model.tokenizer.token_text(id_) if text is None else text
        if self.compat.tokens_are_arrays:
            return (id_, text, logprob)
        token = TokenObject(id=id_, text=text, logprob=logprob)
        if special is not None:
            token["special"] = special
        return token
