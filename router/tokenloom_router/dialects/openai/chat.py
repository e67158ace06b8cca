"""`/v1/chat/completions`"""

import asyncio
from collections.abc import Iterable, Iterator
from typing import Literal, NotRequired

from starlette.types import ASGIApp
from typing_extensions import TypedDict

from tokenloom_proto.errors import InvalidRequest
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.choice import Choice, Event
from tokenloom_router.dialects.body import Count
from tokenloom_router.dialects.openai.common import (
    LOWEST_LOGPROB,
    NAMES,
    ChoiceBase,
    GenerationBody,
    choice_base,
    reply,
)
from tokenloom_router.dialects.openai.messages import Conversation
from tokenloom_router.endpoint import Exchange
from tokenloom_text.tokenizer import Tokenizer


class ChatBody(GenerationBody, Conversation):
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
    role: NotRequired[Literal["assistant"]]
    content: str


class ChatChoice(ChoiceBase):
    message: Delta
    logprobs: ChatLogprobs | None


class ChatChunkChoice(ChoiceBase):
    delta: Delta
    logprobs: ChatLogprobs | None


class ChatRenderer:
    def __init__(self, body: ChatBody, tokenizer: Tokenizer) -> None:
        self._body = body
        self._tokenizer = tokenizer

    def whole(self, choice: Choice) -> ChatChoice:
        message = Delta(role="assistant", content=choice.text)
        return ChatChoice(**choice_base(choice, choice.finish), message=message, logprobs=self._logprobs(choice.events))

    def chunks(self, event: Event) -> Iterator[ChatChunkChoice]:
        choice = event.choice
        if event is choice.events[0]:
            yield ChatChunkChoice(**choice_base(choice, None), delta=Delta(role="assistant", content=""), logprobs=None)
        if event.text or event.finish or self._body.logprobs:
            base = choice_base(choice, event.finish)
            yield ChatChunkChoice(**base, delta=Delta(content=event.text), logprobs=self._logprobs([event]))

    def _logprobs(self, events: Iterable[Event]) -> ChatLogprobs | None:
        if not self._body.logprobs:
            return None
        content = [
            TokenLogprob(
                **self._alternative(token.id, token.logprob),
                top_logprobs=list(map(self._alternative, token.top_ids, token.top_logprobs)),
            )
            for event in events
            if (token := event.token) is not None
        ]
        return ChatLogprobs(content=content)

    def _alternative(self, id_: int, logprob: float) -> Alternative:
        text, raw = self._tokenizer.token_text(id_), self._tokenizer.token_bytes(id_)
        return Alternative(token=text, logprob=max(logprob, LOWEST_LOGPROB), bytes=list(raw))


async def chat(exchange: Exchange) -> ASGIApp:
    body, model = ChatBody.parse(exchange.json()), exchange.model
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequest("needs `logprobs` to be true", "top_logprobs")
    request = body.request(
        model,
        body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
        prompt=await asyncio.to_thread(body.render, model),
        names=NAMES | {"prompt": "messages"},
        add_special_tokens=body.add_special_tokens,
        default_max_new_tokens=model.generation_config.get("max_new_tokens"),
        logprobs=pb.Logprobs(top=body.top_logprobs) if body.logprobs else None,
    )
    renderer = ChatRenderer(body, model.tokenizer)
    return await reply(exchange, body, await exchange.submit([request]), "chat", renderer.whole, renderer.chunks)
