"""A generation as TGI reports it, whole or as a stream with an event for each token."""

import itertools
import statistics
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Literal, NotRequired, cast

from typing_extensions import TypedDict

from tokenloom_router.dialects.tgi.request import Translated
from tokenloom_router.http.long_json import long_list
from tokenloom_router.serving.choice import Choice, Event
from tokenloom_router.serving.submission import Submission
from tokenloom_text.tokenizer import Tokenizer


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


class GenerationRenderer:
    """Renders the results of one generate body, in the shapes that `--compat` picks."""

    def __init__(self, translated: Translated, tokenizer: Tokenizer) -> None:
        self._parameters = translated.parameters
        self._compat = translated.compat
        self._is_sampling = translated.is_sampling
        self._echo = translated.echo
        self._tokenizer = tokenizer

    def whole(self, choices: list[Choice]) -> Generated:
        """Of several choices, the reply is the one with the highest mean logprob."""
        best = max(choices, key=lambda choice: statistics.fmean(token.logprob for token in choice.tokens))
        reply = Generated(generated_text=self._text(best))
        if self._parameters.details:
            reply["details"] = self._details(best)
            if losers := [self._loser(choice) for choice in choices if choice is not best]:
                reply["details"]["best_of_sequences"] = losers
        return reply

    async def stream(self, submission: Submission) -> AsyncIterator[Iterable[StreamEvent]]:
        choices = submission.choices
        async for events in submission:
            yield (one for event in events for one in self._stream_events(choices[event.index], event))

    def _stream_events(self, choice: Choice, event: Event) -> Iterator[StreamEvent]:
        compat = self._compat
        rendered = StreamEvent(token=self._token(event))
        if compat.streams_count:
            rendered["index"] = event.position
        if top_tokens := self._top_tokens(event):
            rendered["top_tokens"] = top_tokens
        if not compat.streams_are_terse:
            rendered["generated_text"] = None
            rendered["details"] = None
        if not event.finish:
            yield rendered
            return

        if compat.streams_are_terse:  # the finish is an event of its own
            yield rendered
            rendered = StreamEvent(token=TokenObject(id=0, text="", logprob=0, special=True))
        rendered["generated_text"] = self._text(choice)
        if self._parameters.details or compat.streams_are_terse:
            details = self._summary(choice)
            if compat.streams_count:
                details["input_length"] = len(choice.prompt_ids)
            rendered["details"] = details
        yield rendered

    def _text(self, choice: Choice) -> str:
        return self._echo + choice.text

    def _loser(self, choice: Choice) -> Loser:
        return cast(Loser, {"generated_text": self._text(choice), **self._details(choice)})

    def _summary(self, choice: Choice) -> Details:
        """Returns the details that a stream has too."""
        summary = Details(finish_reason=_finish_reason(choice), generated_tokens=choice.num_tokens)
        if self._is_sampling:
            summary["seed"] = choice.seed
        elif not self._compat.streams_are_terse:
            summary["seed"] = None
        return summary

    def _details(self, choice: Choice) -> Details:
        details = self._summary(choice)
        details["prefill"] = []
        if self._parameters.decoder_input_details:
            logprobs = itertools.chain([None], (token.logprob for token in choice.prompt_tokens))
            details["prefill"] = long_list(map(self._shaped, choice.prompt_ids, logprobs))
        details["tokens"] = long_list(map(self._token, choice.events))
        if self._parameters.top_n_tokens:
            details["top_tokens"] = long_list(map(self._top_tokens, choice.events))
        return details

    def _token(self, event: Event) -> Token:
        token = event.token
        assert token is not None  # at least one token is always asked for
        if token.id in self._tokenizer.special_ids:
            return self._shaped(token.id, token.logprob, is_special=True)
        return self._shaped(token.id, token.logprob, is_special=False, text=event.text)

    def _top_tokens(self, event: Event) -> list[Token]:
        assert event.token is not None
        special_ids = self._tokenizer.special_ids
        pairs = zip(event.token.top_ids, event.token.top_logprobs, strict=True)
        return [self._shaped(id_, logprob, id_ in special_ids) for id_, logprob in pairs]

    def _shaped(
        self, id_: int, logprob: float | None, is_special: bool | None = None, text: str | None = None
    ) -> Token:
        """Returns a token as an object or an array. Its text is by default its own."""
        if text is None:
            text = self._tokenizer.token_text(id_)
        if self._compat.tokens_are_arrays:
            return (id_, text, logprob)
        token = TokenObject(id=id_, text=text, logprob=logprob)
        if is_special is not None:
            token["special"] = is_special
        return token


def _finish_reason(choice: Choice) -> Literal["length", "eos_token", "stop_sequence"]:
    if choice.finish == "length":
        return "length"
    return "eos_token" if choice.finish == "eos" else "stop_sequence"
