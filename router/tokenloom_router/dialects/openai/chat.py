"""`/v1/chat/completions`"""

import asyncio
from collections.abc import Iterable, Iterator
from typing import Any, NotRequired

from starlette.types import ASGIApp
from typing_extensions import TypedDict

from tokenloom_proto.errors import InvalidRequest
from tokenloom_router.abilities import require
from tokenloom_router.choice import Choice, Event
from tokenloom_router.dialects.body import Count
from tokenloom_router.dialects.openai.common import NAMES, ChoiceBase, Envelope, GenerationBody, choice_base, reply
from tokenloom_router.dialects.openai.logprobs import (
    LOWEST_LOGPROB,
    PromptLogprobs,
    alternatives,
    prompt_logprobs,
    token_name,
)
from tokenloom_router.dialects.openai.messages import Conversation
from tokenloom_router.endpoint import Exchange
from tokenloom_router.model import Model
from tokenloom_router.request import Request
from tokenloom_text.tokenizer import Tokenizer


class ChatBody(GenerationBody, Conversation):
    example = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8, "logprobs": True}

    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Count = 0


class Alternative(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(Alternative):
    top_logprobs: list[Alternative]


class ChatLogprobs(TypedDict):
    content: list[TokenLogprob]


class Delta(TypedDict):
    role: NotRequired[str]
    content: str


class ChatChoice(ChoiceBase):
    message: Delta
    logprobs: ChatLogprobs | None


class ChatChunkChoice(ChoiceBase):
    delta: Delta
    logprobs: ChatLogprobs | None


class ChatEnvelope(Envelope):
    prompt_token_ids: NotRequired[list[int] | None]
    prompt_logprobs: NotRequired[PromptLogprobs | None]


class ChatCompletion(ChatEnvelope):
    choices: list[ChatChoice]


class ChatChunk(ChatEnvelope):
    choices: list[ChatChunkChoice]


class ChatRenderer:
    def __init__(self, body: ChatBody, tokenizer: Tokenizer) -> None:
        self._body = body
        self._tokenizer = tokenizer
        last = body.messages[-1].for_template()
        self._role = "assistant" if body.has_generation_prompt else last["role"]
        self._echo = last["content"] if body.echo and last["role"] == self._role else ""

    def whole(self, choices: list[Choice]) -> dict[str, Any]:
        rendered = [
            ChatChoice(
                **choice_base(self._body, choice, choice.events),
                message=Delta(role=self._role, content=self._echo + choice.text),
                logprobs=self._logprobs(choice.events),
            )
            for choice in choices
        ]
        return {"choices": rendered, **self._about_prompt(choices[0])}

    def chunks(self, event: Event) -> Iterator[dict[str, Any]]:
        def chunk(delta: Delta, events: list[Event]) -> dict[str, Any]:
            base, logprobs = choice_base(self._body, event.choice, events), self._logprobs(events) if events else None
            return {"choices": [ChatChunkChoice(**base, delta=delta, logprobs=logprobs)]}

        if event is event.choice.events[0]:
            yield chunk(Delta(role=self._role, content=""), []) | self._about_prompt(event.choice)
            if self._echo:
                yield chunk(Delta(content=self._echo), [])
        if event.text or event.finish or self._body.logprobs or self._body.return_token_ids:
            yield chunk(Delta(content=event.text), [event])

    def _about_prompt(self, choice: Choice) -> dict[str, Any]:
        return {
            "prompt_token_ids": list(choice.prompt_ids) if self._body.return_token_ids else None,
            "prompt_logprobs": prompt_logprobs(choice, self._body.prompt_logprobs, self._tokenizer),
        }

    def _logprobs(self, events: Iterable[Event]) -> ChatLogprobs | None:
        if not self._body.logprobs:
            return None
        content = [
            TokenLogprob(
                **self._alternative(token.id, max(token.logprob, LOWEST_LOGPROB)),
                top_logprobs=[self._alternative(*other) for other in alternatives(token, self._body.top_logprobs)],
            )
            for event in events
            if (token := event.token) is not None
        ]
        return ChatLogprobs(content=content)

    def _alternative(self, id_: int, logprob: float) -> Alternative:
        name = token_name(self._tokenizer, id_, self._body.return_tokens_as_token_ids)
        return Alternative(token=name, logprob=logprob, bytes=list(self._tokenizer.token_bytes(id_)))


async def chat_request(body: ChatBody, model: Model, id_: str | None = None) -> Request:
    require(model.link.info, "generate")  # before a missing template is blamed
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequest("needs `logprobs` to be true", "top_logprobs")
    return body.request(
        model,
        id_,
        body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
        prompt=await asyncio.to_thread(body.render, model),
        names=NAMES | {"prompt": "messages"},
        add_special_tokens=body.add_special_tokens,
        default_max_new_tokens=model.generation_config.get("max_new_tokens"),
        logprobs=body.wanted_logprobs(body.top_logprobs if body.logprobs else None),
    )


async def chat(exchange: Exchange) -> ASGIApp:
    """Continue a conversation."""
    body = ChatBody.parse(exchange.json)
    call = await exchange.submit([await chat_request(body, exchange.model, body.reply_id(exchange, "chatcmpl-"))])
    renderer, kind = ChatRenderer(body, exchange.model.tokenizer), "chat.completion" + ".chunk" * body.stream
    return await reply(exchange, body, call, kind, renderer.whole, renderer.chunks)
