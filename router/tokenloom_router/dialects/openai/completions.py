"""`/v1/completions`"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NotRequired, cast

from starlette.types import ASGIApp
from typing_extensions import TypedDict

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.choice import Choice, Event
from tokenloom_router.dialects.body import Count, Many, TokenId, is_one_prompt
from tokenloom_router.dialects.openai.common import NAMES, ChoiceBase, Envelope, GenerationBody, choice_base, reply
from tokenloom_router.dialects.openai.logprobs import (
    LOWEST_LOGPROB,
    PromptLogprobs,
    alternatives,
    prompt_logprobs,
    token_name,
)
from tokenloom_router.endpoint import Exchange
from tokenloom_router.request import check_count
from tokenloom_text.detokenizer import Detokenizer
from tokenloom_text.tokenizer import Tokenizer

DEFAULT_NEW_TOKENS = 16


class CompletionBody(GenerationBody):
    example = {"prompt": "The capital of France is", "max_tokens": 2, "logprobs": 1, "echo": True}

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

    def whole(self, choices: list[Choice]) -> dict[str, Any]:
        return {"choices": [self._render(choice, choice.events) for choice in choices]}

    def chunks(self, choice: Choice, event: Event) -> Iterator[dict[str, Any]]:
        yield {"choices": [self._render(choice, [event])]}

    def _render(self, choice: Choice, events: list[Event]) -> TextChoice:
        is_first = events[0] is choice.events[0]
        echoes = self._body.echo and is_first
        echo, logprobs = self._prompt_text(choice) if echoes else "", None
        if self._body.logprobs is not None:
            logprobs = TextLogprobs(tokens=[], token_logprobs=[], top_logprobs=[], text_offset=[])
            if echoes:
                pieces = Detokenizer(self._tokenizer, skip_special_tokens=False)
                for id_, token in zip(choice.prompt_ids, [None, *choice.prompt_tokens], strict=True):
                    self._add(logprobs, choice, id_, token, pieces.add(id_))
                self._offsets[choice.index] = len(echo)
            for event in events:
                if event.token is not None:
                    self._add(logprobs, choice, event.token.id, event.token, event.piece)
        text = echo + "".join(event.text for event in events)
        rendered = cast(TextChoice, {**choice_base(self._body, choice, events), "text": text, "logprobs": logprobs})
        if is_first:
            rendered["prompt_token_ids"] = list(choice.prompt_ids) if self._body.return_token_ids else None
            rendered["prompt_logprobs"] = prompt_logprobs(choice, self._body.prompt_logprobs, self._tokenizer)
        return rendered

    def _name(self, id_: int) -> str:
        return token_name(self._tokenizer, id_, self._body.return_tokens_as_token_ids)

    def _prompt_text(self, choice: Choice) -> str:
        prompt = choice.request.prompt
        is_as_sent = isinstance(prompt, str) and not choice.request.truncate
        return str(prompt) if is_as_sent else self._tokenizer.decode(choice.prompt_ids)

    def _add(self, logprobs: TextLogprobs, choice: Choice, id_: int, token: pb.Token | None, piece: str) -> None:
        top: dict[str, float] = {}
        if token is not None:
            for other, logprob in [*alternatives(token, self._body.logprobs or 0), (id_, token.logprob)]:
                top.setdefault(self._name(other), max(logprob, LOWEST_LOGPROB))
        logprobs["tokens"].append(self._name(id_))
        logprobs["token_logprobs"].append(None if token is None else max(token.logprob, LOWEST_LOGPROB))
        logprobs["top_logprobs"].append(top or None)
        logprobs["text_offset"].append(self._offsets[choice.index])
        self._offsets[choice.index] += len(piece)


async def completions(exchange: Exchange) -> ASGIApp:
    """Continue a text or a list of token ids, or several."""
    exchange.reserve()
    body = CompletionBody.parse(exchange.json)
    check_count(len(body.prompts), exchange.model.settings, "prompt")
    request = body.request(
        exchange.model,
        body.reply_id(exchange, "cmpl-"),
        body.max_tokens,
        prompt="",
        names=NAMES | {"top_logprobs": "logprobs"},
        add_special_tokens=body.add_special_tokens,
        default_max_new_tokens=DEFAULT_NEW_TOKENS,
        logprobs=body.wanted_logprobs(body.logprobs, body.echo and body.logprobs is not None),
    )
    call = await exchange.submit([replace(request, prompt=prompt) for prompt in body.prompts])
    renderer = TextRenderer(body, exchange.model.tokenizer)
    return await reply(exchange, body, call, "text_completion", renderer.whole, renderer.chunks)
