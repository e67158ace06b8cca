"""`/v1/completions`"""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NotRequired, cast

from starlette.types import ASGIApp
from typing_extensions import TypedDict

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.dialects.common.body import Count, Many, TokenId, is_one_prompt
from tokenloom_router.dialects.openai.body import NAMES, ChoiceBase, Envelope, GenerationBody, choice_base, reply
from tokenloom_router.dialects.openai.logprobs import (
    LOWEST_LOGPROB,
    PromptLogprobs,
    alternatives,
    prompt_logprobs,
    token_name,
)
from tokenloom_router.http.endpoint import Exchange
from tokenloom_router.http.long_json import long_list
from tokenloom_router.prompts.request_limits import check_echo, shrinking
from tokenloom_router.request import Request
from tokenloom_router.serving.choice import Choice, Event
from tokenloom_router.serving.served_model import ServedModel
from tokenloom_router.workers import giving_way, off_loop
from tokenloom_text.detokenizer import Detokenizer
from tokenloom_text.tokenizer import Tokenizer

DEFAULT_NEW_TOKENS = 16


class CompletionBody(GenerationBody):
    prompt: str | Many[TokenId] | Many[str] | Many[Many[TokenId]]
    add_special_tokens: bool = True
    logprobs: Count | None = None

    @property
    def prompts(self) -> list[str | list[int]]:
        is_one = is_one_prompt(self.prompt) or not self.prompt  # which is then refused as an empty prompt
        return cast(list[str | list[int]], [self.prompt] if is_one else self.prompt)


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
    def __init__(self, body: CompletionBody, tokenizer: Tokenizer) -> None:
        self._body = body
        self._tokenizer = tokenizer
        self._offsets: Counter[int] = Counter()  # by choice
        self._decoded: dict[int, str] = {}  # prompts

    def whole(self, choices: list[Choice]) -> dict[str, Any]:
        return {"choices": long_list(self._render(choice, choice.events) for choice in choices)}

    def chunks(self, choice: Choice, event: Event) -> Iterator[dict[str, Any]]:
        yield {"choices": [self._render(choice, [event])]}

    def _render(self, choice: Choice, events: list[Event]) -> TextChoice:
        is_first = events[0] is choice.events[0]
        echoes = self._body.echo and is_first
        echo = self._prompt_text(choice) if echoes else ""
        logprobs = None if self._body.logprobs is None else self._logprobs(choice, events, echo if echoes else None)
        text = echo + "".join(event.text for event in events)
        rendered = cast(TextChoice, {**choice_base(self._body, choice, events), "text": text, "logprobs": logprobs})
        if is_first:
            rendered["prompt_token_ids"] = long_list(choice.prompt_ids) if self._body.return_token_ids else None
            rendered["prompt_logprobs"] = prompt_logprobs(choice, self._body.prompt_logprobs, self._tokenizer)
        return rendered

    def _name(self, id_: int) -> str:
        return token_name(self._tokenizer, id_, self._body.return_tokens_as_token_ids)

    def _prompt_text(self, choice: Choice) -> str:
        prompt = choice.request.prompt
        if isinstance(prompt, str) and not choice.request.truncate:
            return prompt
        first = choice.index - choice.sample  # of the choices that have this prompt
        if first not in self._decoded:
            self._decoded[first] = self._tokenizer.decode(choice.prompt_ids)
        return self._decoded[first]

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
            token_logprobs=as_list(None if one is None else max(one.logprob, LOWEST_LOGPROB) for one in tokens()),
            top_logprobs=as_list(None if one is None else self._top(one) for one in tokens()),
            text_offset=as_list(self._text_offsets(choice, events, echo)),
        )

    def _top(self, token: pb.Token) -> dict[str, float]:
        top: dict[str, float] = {}
        for id_, logprob in alternatives(token, self._body.logprobs or 0):
            top.setdefault(self._name(id_), logprob)
        top.setdefault(self._name(token.id), max(token.logprob, LOWEST_LOGPROB))
        return top

    def _text_offsets(self, choice: Choice, events: list[Event], echo: str | None) -> Iterator[int]:
        if echo is not None:
            pieces = Detokenizer(self._tokenizer, skip_special_tokens=False)
            offset = 0
            for id_ in choice.prompt_ids:
                yield offset
                offset += len(pieces.add(id_))
            self._offsets[choice.index] = len(echo)
        for event in events:
            if event.token is not None:
                yield self._offsets[choice.index]
                self._offsets[choice.index] += len(event.piece)


async def completions(exchange: Exchange) -> ASGIApp:
    """Continue a text or a list of token ids, or several."""
    exchange.reserve()
    body = await exchange.parse(CompletionBody)
    exchange.model.check_count(len(body.prompts), "prompt")
    if body.echo:
        check_echo(sum(len(prompt) for prompt in body.prompts), body.n)
    requests = await off_loop(_requests, body, exchange.model, body.reply_id(exchange, "cmpl-"))
    call = await exchange.submit(requests)
    renderer = TextRenderer(body, exchange.model.tokenizer)
    return await reply(exchange, body, call, "text_completion", renderer.whole, renderer.chunks)


def _requests(body: CompletionBody, model: ServedModel, id_: str) -> list[Request]:
    request = body.request(
        model,
        id_,
        body.max_tokens,
        prompt="",
        names=NAMES | {"top_logprobs": "logprobs"},
        add_special_tokens=body.add_special_tokens,
        default_max_new_tokens=DEFAULT_NEW_TOKENS,
        logprobs=body.wanted_logprobs(body.logprobs, body.echo and body.logprobs is not None),
    )
    request = shrinking(request)
    return [replace(request, prompt=prompt) for prompt in giving_way(body.prompts)]
