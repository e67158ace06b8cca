"""The choices in a reply from `/v1/completions`."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import NotRequired, cast

from typing_extensions import TypedDict

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.dialects.common.fields import JsonObject
from tokenloom_router.dialects.openai.body import GenerationBody
from tokenloom_router.dialects.openai.logprobs import (
    PromptLogprobs,
    alternatives,
    logprob_of,
    prompt_logprobs,
    token_name,
)
from tokenloom_router.dialects.openai.reply import ChoiceBase, Envelope, choice_base
from tokenloom_router.http.long_json import long_list
from tokenloom_router.serving.choice import Choice, Event
from tokenloom_text.detokenizer import Detokenizer
from tokenloom_text.tokenizer import Tokenizer


class TextLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TextChoice(ChoiceBase):
    text: str
    logprobs: TextLogprobs | None
    prompt_token_ids: NotRequired[list[int] | None]
    prompt_logprobs: NotRequired[PromptLogprobs | None]


class Completion(Envelope):
    choices: list[TextChoice]


class TextRenderer:
    """Renders the choices of one completion. A chunk of a stream has the same form as a whole choice."""

    object_name = "text_completion"

    def __init__(self, body: GenerationBody, num_alternatives: int | None, tokenizer: Tokenizer) -> None:
        """`num_alternatives` is None if no logprobs are wanted."""
        self._body = body
        self._num_alternatives = num_alternatives
        self._tokenizer = tokenizer
        self._text_lengths: Counter[int] = Counter()  # rendered so far, by the choice's index
        self._decoded_prompts: dict[int, str] = {}  # by the index of the prompt's first choice

    def whole(self, choices: list[Choice]) -> JsonObject:
        return {"choices": long_list(self._render(choice, choice.events) for choice in choices)}

    def chunks(self, choice: Choice, event: Event) -> Iterator[JsonObject]:
        yield {"choices": [self._render(choice, [event])]}

    def _render(self, choice: Choice, events: list[Event]) -> TextChoice:
        is_first = events[0] is choice.events[0]
        echo = self._prompt_text(choice) if is_first and self._body.echo else None
        rendered = cast(TextChoice, choice_base(self._body, choice, events))
        rendered["text"] = (echo or "") + "".join(event.text for event in events)
        rendered["logprobs"] = None if self._num_alternatives is None else self._logprobs(choice, events, echo)
        if is_first:
            rendered["prompt_token_ids"] = long_list(choice.prompt_ids) if self._body.return_token_ids else None
            rendered["prompt_logprobs"] = prompt_logprobs(choice, self._body.prompt_logprobs, self._tokenizer)
        return rendered

    def _prompt_text(self, choice: Choice) -> str:
        prompt = choice.request.prompt
        if isinstance(prompt, str) and not choice.request.truncate:
            return prompt
        first_index = choice.index - choice.sample
        if first_index not in self._decoded_prompts:
            self._decoded_prompts[first_index] = self._tokenizer.decode(choice.prompt_ids)
        return self._decoded_prompts[first_index]

    def _logprobs(self, choice: Choice, events: list[Event], echo: str | None) -> TextLogprobs:
        """With an `echo`, the prompt's tokens come first. The very first has no logprob."""
        generated = [event.token for event in events if event.token is not None]

        def tokens() -> Iterator[pb.Token | None]:
            if echo is not None:
                yield None
                yield from choice.prompt_tokens
            yield from generated

        prompt_ids = () if echo is None else choice.prompt_ids
        ids = itertools.chain(prompt_ids, (token.id for token in generated))
        as_list = list if len(events) == 1 and echo is None else long_list  # a stream's usual chunk is tiny
        return TextLogprobs(
            tokens=as_list(map(self._name, ids)),
            token_logprobs=as_list(None if token is None else logprob_of(token) for token in tokens()),
            top_logprobs=as_list(None if token is None else self._top_logprobs(token) for token in tokens()),
            text_offset=as_list(self._text_offsets(choice, events, echo)),
        )

    def _name(self, id_: int) -> str:
        return token_name(self._tokenizer, id_, self._body.return_tokens_as_token_ids)

    def _top_logprobs(self, token: pb.Token) -> dict[str, float]:
        """The token itself is always among them. Of two tokens with one name, the likelier is kept."""
        top: dict[str, float] = {}
        for id_, logprob in alternatives(token, self._num_alternatives or 0):
            top.setdefault(self._name(id_), logprob)
        top.setdefault(self._name(token.id), logprob_of(token))
        return top

    def _text_offsets(self, choice: Choice, events: list[Event], echo: str | None) -> Iterator[int]:
        """Yields where each token starts in the choice's text."""
        if echo is not None:
            detokenizer = Detokenizer(self._tokenizer, skip_special_tokens=False)
            offset = 0
            for id_ in choice.prompt_ids:
                yield offset
                offset += len(detokenizer.add(id_))
            self._text_lengths[choice.index] = len(echo)
        for event in events:
            if event.token is not None:
                yield self._text_lengths[choice.index]
                self._text_lengths[choice.index] += len(event.token_text)
