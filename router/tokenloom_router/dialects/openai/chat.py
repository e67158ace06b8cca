"""`/v1/chat/completions`"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal, NotRequired

from starlette.types import ASGIApp
from typing_extensions import TypedDict

from tokenloom_proto.errors import InvalidRequest
from tokenloom_router.dialects.common.body import Count
from tokenloom_router.dialects.openai.body import NAMES, ChoiceBase, Envelope, GenerationBody, choice_base, reply
from tokenloom_router.dialects.openai.logprobs import (
    LOWEST_LOGPROB,
    PromptLogprobs,
    alternatives,
    prompt_logprobs,
    token_name,
)
from tokenloom_router.dialects.openai.messages import Conversation
from tokenloom_router.dialects.openai.tools import FunctionTool, NamedTool, reply_grammar
from tokenloom_router.http.endpoint import Exchange
from tokenloom_router.http.long_json import long_list
from tokenloom_router.prompts.capabilities import require
from tokenloom_router.prompts.reply_parser import Section
from tokenloom_router.prompts.request_limits import check_echo, shrinking
from tokenloom_router.reply_format import Layout
from tokenloom_router.request import Request
from tokenloom_router.serving.choice import Choice, Event
from tokenloom_router.serving.served_model import ServedModel
from tokenloom_router.workers import off_loop
from tokenloom_text.tokenizer import Tokenizer


class ChatBody(GenerationBody, Conversation):
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Count = 0
    tool_choice: str | NamedTool = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True

    @property
    def named_tool(self) -> str | None:
        if isinstance(self.tool_choice, NamedTool):
            return self.tool_choice.function.name
        return None if self.tool_choice in ("auto", "none", "required") else self.tool_choice  # TGI's way

    @property
    def reply_role(self) -> str:
        return "assistant" if self.has_generation_prompt else self.messages[-1].role

    def echoed_text(self) -> str:
        last = self.messages[-1]
        text = last.text("messages", True) if self.echo and last.role == self.reply_role else ""
        check_echo(len(text), self.n)
        return text

    def callable_tools(self) -> list[FunctionTool]:
        tools = [tool.function for tool in self.tools if self.named_tool in (None, tool.name)]
        if not tools and self.tool_choice not in ("auto", "none"):
            raise InvalidRequest(
                "names a tool that is not in `tools`" if self.tools else "needs `tools`", "tool_choice"
            )
        return [] if self.tool_choice == "none" else tools


class Alternative(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(Alternative):
    top_logprobs: list[Alternative]


class ChatLogprobs(TypedDict):
    content: list[TokenLogprob]


class CalledFunction(TypedDict):
    name: NotRequired[str]
    arguments: str


class Called(TypedDict, total=False):
    index: int
    id: str
    type: Literal["function"]
    function: CalledFunction


class Delta(TypedDict, total=False):
    role: str
    content: str | None
    reasoning: str
    reasoning_content: str
    tool_calls: list[Called]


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
    def __init__(self, body: ChatBody, tokenizer: Tokenizer, choices: list[Choice], echo: str) -> None:
        self._body = body
        self._unopened = choices
        self._tokenizer = tokenizer
        self._role = body.reply_role
        self._echo = echo

    def whole(self, choices: list[Choice]) -> dict[str, Any]:
        rendered = long_list(
            ChatChoice(
                **self._base(choice, choice.events),
                message=self._message(choice),
                logprobs=self._logprobs(choice.events),
            )
            for choice in choices
        )
        return {"choices": rendered, **self._about_prompt(choices[0])}

    def chunks(self, choice: Choice, event: Event) -> Iterator[dict[str, Any]]:
        def chunk(delta: Delta, events: list[Event], of: Choice = choice) -> dict[str, Any]:
            base, logprobs = self._base(of, events), self._logprobs(events) if events else None
            return {"choices": [ChatChunkChoice(**base, delta=delta, logprobs=logprobs)]}

        if self._unopened:  # OpenAI's client lists choices as they first appear, and any may be the first with a token
            for each in self._unopened:
                yield chunk(Delta(role=self._role, content=""), [], each) | self._about_prompt(choice)
                if self._echo:
                    yield chunk(Delta(content=self._echo), [], each)
            self._unopened = []
        # Some clients expect a chunk to hold one kind of thing.
        deltas = [_delta(choice, section, text) for section, text in event.pieces if text or section.name]
        for delta in deltas[:-1]:
            yield chunk(delta, [])
        if deltas or event.finish or self._body.logprobs or self._body.return_token_ids:
            yield chunk(deltas[-1] if deltas else Delta(content=""), [event])

    def _base(self, choice: Choice, events: list[Event]) -> ChoiceBase:
        base = choice_base(self._body, choice, events)
        if base["finish_reason"] and choice.has_called and self._body.named_tool is None:
            base["finish_reason"] = "tool_calls"
        return base

    def _message(self, choice: Choice) -> Delta:
        texts = {section.kind: section.text for section in choice.sections}
        message = Delta(role=self._role, content=self._echo + texts.get("text", ""))
        if "reasoning" in texts:
            message["reasoning"] = message["reasoning_content"] = texts["reasoning"]
        if calls := [_called(section, section.text) for section in choice.sections if section.kind == "call"]:
            message["tool_calls"], message["content"] = calls, message["content"] or None
        return message

    def _about_prompt(self, choice: Choice) -> dict[str, Any]:
        return {
            "prompt_token_ids": long_list(choice.prompt_ids) if self._body.return_token_ids else None,
            "prompt_logprobs": prompt_logprobs(choice, self._body.prompt_logprobs, self._tokenizer),
        }

    def _logprobs(self, events: list[Event]) -> ChatLogprobs | None:
        if not self._body.logprobs:
            return None
        content = (
            TokenLogprob(
                **self._alternative(token.id, max(token.logprob, LOWEST_LOGPROB)),
                top_logprobs=[self._alternative(*other) for other in alternatives(token, self._body.top_logprobs)],
            )
            for event in events
            if (token := event.token) is not None
        )
        return ChatLogprobs(content=long_list(content) if len(events) > 1 else list(content))

    def _alternative(self, id_: int, logprob: float) -> Alternative:
        name = token_name(self._tokenizer, id_, self._body.return_tokens_as_token_ids)
        return {"token": name, "logprob": logprob, "bytes": list(self._tokenizer.token_bytes(id_))}


def _called(call: Section, arguments: str) -> Called:
    return Called(id=f"call_{call.id}", type="function", function=CalledFunction(name=call.name, arguments=arguments))


def _delta(choice: Choice, section: Section, text: str) -> Delta:
    if section.kind != "call":
        return Delta(content=text) if section.kind == "text" else Delta(reasoning=text, reasoning_content=text)
    called = Called(function=CalledFunction(arguments=text)) if text else _called(section, "")
    called["index"] = section.index - sum(one.kind != "call" for one in choice.sections[:2])
    return Delta(tool_calls=[called])


def chat_request(body: ChatBody, model: ServedModel, id_: str | None = None) -> Request:
    """Renders the template, so run it off the event loop."""
    require(model.require_info(), "generate")  # before a missing template is blamed
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequest("needs `logprobs` to be true", "top_logprobs")
    prompt = body.render(model)
    layout, tools = Layout(body.reasoning_after(prompt, model), not body.include_reasoning), body.callable_tools()
    request = body.request(
        model,
        id_,
        body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
        prompt=prompt,
        media=body.media(),
        layout=layout,
        names=NAMES | {"prompt": "messages", "logprobs.prompt_from": "prompt_logprobs"},
        add_special_tokens=body.add_special_tokens,
        default_max_new_tokens=model.generation_config.get("max_new_tokens"),
        logprobs=body.wanted_logprobs(body.top_logprobs if body.logprobs else None),
    )
    request = shrinking(request)
    if body.tools or (request.grammar and layout.reasoning != "none"):
        return _constrained(request, layout, tools, body, model)
    return request


def _constrained(
    request: Request, layout: Layout, tools: list[FunctionTool], body: ChatBody, model: ServedModel
) -> Request:
    """With one grammar for the reasoning, the answer and the calls."""
    form = body.call_format(model) if body.tools else None
    answer, field = request.grammar, request.names["grammar"]
    if tools and not form:
        raise InvalidRequest(
            "cannot be used: this model's chat template has a call format that is not known here. "
            "Start the server with `--tool-call-parser generic` to have tools described in the prompt",
            "tools",
        )
    if tools and form and body.tool_choice == "auto":
        if answer and (answer.HasField("structural_tag") or not form.marker):
            raise InvalidRequest("could not be told from a call: send a `tool_choice` other than auto", field)
        layout = replace(layout, text="before_calls" if form.marker and not answer else "or_calls")
    elif tools:
        layout = replace(layout, text="none")
    if not form and not answer:
        return request
    is_parallel = body.parallel_tool_calls and body.named_tool is None
    grammar = reply_grammar(replace(layout, calls=form), tools, is_parallel, answer, field)
    culprit = field if not tools else f"tools or {field}" if answer and layout.text != "none" else "tools"
    layout = replace(layout, calls=form if tools else None)
    return replace(request, grammar=grammar, layout=layout, names={**request.names, "grammar": culprit})


async def chat(exchange: Exchange) -> ASGIApp:
    """Continue a conversation."""
    exchange.reserve()
    body = await exchange.parse(ChatBody)
    request = await off_loop(chat_request, body, exchange.model, body.reply_id(exchange, "chatcmpl-"))
    echo = await off_loop(body.echoed_text) if body.echo else ""
    call = await exchange.submit([request])
    renderer = ChatRenderer(body, exchange.model.tokenizer, call.choices, echo)
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    return await reply(exchange, body, call, kind, renderer.whole, renderer.chunks)
