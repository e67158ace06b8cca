"""The choices in a reply from `/v1/chat/completions`."""

from collections.abc import Iterator
from typing import Literal, NotRequired

from typing_extensions import TypedDict

from tokenloom_router.dialects.common.fields import JsonObject
from tokenloom_router.dialects.openai.chat_body import ChatBody
from tokenloom_router.dialects.openai.logprobs import (
    PromptLogprobs,
    TokenLogprob,
    prompt_logprobs,
    token_logprob,
)
from tokenloom_router.dialects.openai.reply import ChoiceBase, Envelope, choice_base
from tokenloom_router.http.long_json import long_list
from tokenloom_router.prompts.formats.parser import Kind, Section
from tokenloom_router.serving.choice import Choice, Event
from tokenloom_text.tokenizer import Tokenizer


class ChatLogprobs(TypedDict):
    content: list[TokenLogprob]


class CalledFunction(TypedDict):
    name: NotRequired[str]
    arguments: str


class CalledCustomTool(TypedDict):
    name: NotRequired[str]
    input: str


class Called(TypedDict, total=False):
    index: int
    id: str
    type: Literal["function", "custom"]
    function: CalledFunction
    custom: CalledCustomTool


class Delta(TypedDict, total=False):
    role: str
    content: str | None
    reasoning: str
    reasoning_content: str
    tool_calls: list[Called]
    function_call: CalledFunction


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
    """Renders the choices of one chat, as whole messages or as the deltas of a stream."""

    def __init__(self, body: ChatBody, tokenizer: Tokenizer, choices: list[Choice], echo: str) -> None:
        self.object_name = "chat.completion.chunk" if body.stream else "chat.completion"
        self._body = body
        self._tokenizer = tokenizer
        self._unopened = choices  # those that the stream has not yet announced
        self._role = body.reply_role
        self._echo = echo

    def whole(self, choices: list[Choice]) -> JsonObject:
        return {"choices": long_list(map(self._whole_choice, choices)), **self._about_prompt(choices[0])}

    def chunks(self, choice: Choice, event: Event) -> Iterator[JsonObject]:
        if self._unopened:
            yield from self._opening_chunks(choice)
        # Some clients expect a chunk to hold one kind of thing. The event's token and finish go with the last.
        deltas = [_delta(section, text) for section, text in event.section_pieces if text or section.name]
        for delta in deltas[:-1]:
            yield self._chunk(choice, delta, [])
        if deltas:
            yield self._chunk(choice, deltas[-1], [event])
        elif event.finish or self._body.logprobs or self._body.return_token_ids:
            yield self._chunk(choice, Delta(content=""), [event])

    def _opening_chunks(self, first_to_answer: Choice) -> Iterator[JsonObject]:
        """Announces all the choices in order, since OpenAI's client lists them as they first appear."""
        for choice in self._unopened:
            yield self._chunk(choice, Delta(role=self._role, content=""), []) | self._about_prompt(first_to_answer)
            if self._echo:
                yield self._chunk(choice, Delta(content=self._echo), [])
        self._unopened = []

    def _chunk(self, choice: Choice, delta: Delta, events: list[Event]) -> JsonObject:
        logprobs = self._logprobs(events) if events else None
        return {
            "choices": [ChatChunkChoice(**self._base(choice, events), delta=self._as_asked(delta), logprobs=logprobs)]
        }

    def _whole_choice(self, choice: Choice) -> ChatChoice:
        base = self._base(choice, choice.events)
        message = self._as_asked(self._message(choice))
        return ChatChoice(**base, message=message, logprobs=self._logprobs(choice.events))

    def _as_asked(self, delta: Delta) -> Delta:
        """A request that has `functions` in place of `tools` gets its one call as `function_call`."""
        if self._body.functions and "tool_calls" in delta:
            delta["function_call"] = delta.pop("tool_calls")[0]["function"]
        return delta

    def _base(self, choice: Choice, events: list[Event]) -> ChoiceBase:
        base = choice_base(self._body, choice, events)
        if base["finish_reason"] and choice.has_called and self._body.named_tool is None:
            base["finish_reason"] = "function_call" if self._body.functions else "tool_calls"
        return base

    def _message(self, choice: Choice) -> Delta:
        message = Delta(role=self._role, content=self._echo + _all_text(choice, "text"))
        if reasoning := _all_text(choice, "reasoning"):
            message.update(_reasoning(reasoning))
        if tool_calls := [
            _tool_call(section, section.text) for section in choice.sections if section.kind == "tool_call"
        ]:
            message["tool_calls"] = tool_calls
            message["content"] = message["content"] or None
        return message

    def _about_prompt(self, choice: Choice) -> JsonObject:
        return {
            "prompt_token_ids": long_list(choice.prompt_ids) if self._body.return_token_ids else None,
            "prompt_logprobs": prompt_logprobs(choice, self._body.prompt_logprobs, self._tokenizer),
        }

    def _logprobs(self, events: list[Event]) -> ChatLogprobs | None:
        if not self._body.logprobs:
            return None
        tokens = (event.token for event in events if event.token is not None)
        as_ids = self._body.return_tokens_as_token_ids
        content = (token_logprob(token, self._body.top_logprobs, self._tokenizer, as_ids) for token in tokens)
        return ChatLogprobs(content=long_list(content) if len(events) > 1 else list(content))


def _all_text(choice: Choice, kind: Kind) -> str:
    """Some formats have several sections of one kind, such as text both before and after the calls."""
    return "".join(section.text for section in choice.sections if section.kind == kind)


def _delta(section: Section, text: str) -> Delta:
    """Renders a section's new text. The first piece of a tool call has none, and announces its name."""
    if section.kind == "text":
        return Delta(content=text)
    if section.kind == "reasoning":
        return _reasoning(text)
    tool_call = _more_of_call(section, text) if text else _tool_call(section, "")
    tool_call["index"] = section.call_index
    return Delta(tool_calls=[tool_call])


def _reasoning(text: str) -> Delta:
    """Clients read it under one name or the other."""
    return Delta(reasoning=text, reasoning_content=text)


def _tool_call(section: Section, text: str) -> Called:
    id_ = f"call_{section.id}"
    if section.is_custom:
        return Called(id=id_, type="custom", custom=CalledCustomTool(name=section.name, input=text))
    return Called(id=id_, type="function", function=CalledFunction(name=section.name, arguments=text))


def _more_of_call(section: Section, text: str) -> Called:
    if section.is_custom:
        return Called(custom=CalledCustomTool(input=text))
    return Called(function=CalledFunction(arguments=text))
