"""Anthropic's Messages API, as chat."""

import secrets
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

import pydantic_core
from pydantic import BaseModel, BeforeValidator, Field
from starlette.types import ASGIApp
from typing_extensions import TypedDict

from tokenloom_proto.errors import InvalidRequest, TokenloomError
from tokenloom_router.dialects.common.body import Fields, Many, Positive
from tokenloom_router.dialects.common.guidance import as_text
from tokenloom_router.dialects.openai.messages import MAX_MESSAGES, call_message, image_content, joined, merged
from tokenloom_router.dialects.openai.tools import Parameters, ToolName, Tools, only
from tokenloom_router.dialects.openai.via_chat import Object, Phase, TranslatedBody, section_events, text_as_parts
from tokenloom_router.dialects.tokenization import check_length
from tokenloom_router.http.endpoint import Endpoint, Exchange
from tokenloom_router.http.replies import ErrorFormat, EventStream, Json
from tokenloom_router.prompts.reply_parser import Section
from tokenloom_router.serving.choice import Choice
from tokenloom_router.workers import giving_way, off_loop

NAMES = {"stop": "stop_sequences", "response_format": "output_config.format"}
_FROM_STRING = BeforeValidator(text_as_parts, str | list[Object])
_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    405: "invalid_request_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
}


class TextBlock(BaseModel):
    type: Literal["text"]
    text: str

    def as_content(self) -> str:
        return self.text


class InlineSource(BaseModel):
    type: Literal["base64"]
    data: str


class UrlSource(BaseModel):
    type: Literal["url"]
    url: str


class ImageBlock(BaseModel):
    type: Literal["image"]
    source: InlineSource | UrlSource = Field(discriminator="type")

    def as_content(self) -> list[Object]:
        return image_content(
            self.source.url if isinstance(self.source, UrlSource) else f"data:;base64,{self.source.data}"
        )


class ThinkingBlock(BaseModel):
    type: Literal["thinking"]
    thinking: str


class ToolUseBlock(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Object


class ToolResultBlock(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Many[Annotated[TextBlock | ImageBlock, Field(discriminator="type")]], _FROM_STRING] | None = None
    is_error: bool | None = None


Block = Annotated[TextBlock | ImageBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock, Field(discriminator="type")]


class Turn(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Many[Block], _FROM_STRING]

    def as_chat(self) -> Iterator[Object]:
        for block in self.content or [TextBlock(type="text", text="")]:
            if isinstance(block, TextBlock | ImageBlock):
                yield {"role": self.role, "content": block.as_content()}
            elif isinstance(block, ThinkingBlock):
                yield {"role": "assistant", "reasoning": block.thinking}
            elif isinstance(block, ToolUseBlock):
                yield call_message(block.id, block.name, block.input)
            else:
                result = joined((part.as_content() for part in block.content or []), "\n")
                content = joined(["Error: ", result], "") if block.is_error else result
                yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}


class CustomTool(BaseModel):
    name: ToolName
    description: str | None = None
    input_schema: Parameters
    input_examples: Many[Object] | None = None
    strict: bool | None = None

    def as_chat(self) -> Object:
        lines = [self.description or "", *(f"Example: {as_text(one)}" for one in self.input_examples or [])]
        about = {"description": "\n".join(lines), "parameters": self.input_schema, "strict": self.strict}
        return {"function": {"name": self.name} | about}


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "disabled"] = "disabled"
    budget_tokens: Positive | None = None
    display: str | None = None


class OutputFormat(BaseModel):
    type: Literal["json_schema"]
    json_schema: Object = Field(alias="schema")


class OutputConfig(BaseModel):
    format: OutputFormat | None = None
    effort: str | None = None


class ContextEdit(BaseModel):
    keep: Literal["all"]  # the one edit that changes nothing


class ContextManagement(Fields):
    edits: Many[ContextEdit] = []


class CountBody(TranslatedBody):
    refused = ("container", "mcp_servers")

    messages: Annotated[Many[Turn], Field(min_length=1, max_length=MAX_MESSAGES)]
    system: Annotated[Many[TextBlock], _FROM_STRING] = []
    max_tokens: Positive | None = None
    stop_sequences: Many[str] = []
    tools: Tools[Annotated[CustomTool, only("custom")]] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    context_management: ContextManagement | None = None

    def as_chat(self) -> Object:
        system = [{"role": "system", "content": block.text} for block in self.system if block.text]
        messages = merged(system + [message for turn in giving_way(self.messages) for message in turn.as_chat()])
        if messages[-1].get("tool_calls"):
            raise InvalidRequest("must have a `tool_result` after the last `tool_use`", "messages")
        choice, output = self.tool_choice, self.output_config.format or self.output_format
        if output and messages[-1]["role"] == "assistant":
            raise InvalidRequest("cannot be used when the last message is the assistant's", "output_config.format")
        thinks, budget = self.thinking.type != "disabled", self.thinking.budget_tokens
        variables = {"enable_thinking": thinks} | ({"thinking_budget": budget} if budget else {})
        return {
            "messages": messages,
            "continue_final_message": messages[-1]["role"] == "assistant",
            "stop": self.stop_sequences + self.stop,
            "tools": [tool.as_chat() for tool in self.tools],
            "tool_choice": {"any": "required", "tool": {"function": {"name": choice.name}}}.get(
                choice.type, choice.type
            ),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "response_format": output and output.model_dump(by_alias=True),
            "reasoning_effort": self.output_config.effort,
            "include_reasoning": thinks and self.thinking.display != "omitted",
            "chat_template_kwargs": variables | self.chat_template_kwargs,
        }


class MessagesBody(CountBody):
    max_tokens: Positive


class TokenCount(TypedDict):
    input_tokens: int


class MessageUsage(TokenCount):
    output_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int


class Ending(TypedDict):
    stop_reason: str | None
    stop_sequence: str | None


class MessageReply(Ending):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[Block]
    usage: MessageUsage


class MessageEvent(TypedDict):
    type: str


class AnthropicError(TypedDict):
    type: Literal["error"]
    error: dict[Literal["type", "message"], str]


async def messages(exchange: Exchange) -> ASGIApp:
    """Continue a conversation, Anthropic's way."""
    exchange.reserve()
    body, id_ = await exchange.parse(MessagesBody), f"msg_{secrets.token_hex(16)}"
    request = await body.request(exchange.model, id_, NAMES)
    # Agents ask for far more than they use, so the maximum shrinks to the room that is left.
    call = await exchange.submit([replace(request, default_max_new_tokens=body.max_tokens)])
    choice = call.choices[0]
    head = {"id": id_, "type": "message", "role": "assistant", "model": exchange.model.check_name(body.model)}

    def message(content: list[Object]) -> Object:
        return {**head, "content": content, **_ending(choice, body.max_tokens), "usage": _usage(choice)}

    async def events() -> AsyncIterator[list[Object]]:
        yield [{"type": "message_start", "message": message([])}]
        async for group in section_events(call, _block_events):
            yield group
        end = {"type": "message_delta", "delta": _ending(choice, body.max_tokens), "usage": _usage(choice)}
        yield [end, {"type": "message_stop"}]

    if body.stream:
        return EventStream(events(), is_named=True)
    await call.finished()
    return Json(message([_block(section, section.text) for section in choice.sections]))


async def count_tokens(exchange: Exchange) -> ASGIApp:
    """The length of the prompt that a Messages body makes."""
    body, model = await exchange.parse(CountBody), exchange.model
    model.check_name(body.model)
    chat = await off_loop(body.chat_body)
    text = check_length(await chat.expanded(model), "messages")
    ids = await off_loop(model.tokenizer.encode, text, chat.add_special_tokens)
    return Json(TokenCount(input_tokens=len(ids)))


def _block(section: Section, text: str) -> Object:
    if section.kind == "text":
        return {"type": "text", "text": text}
    if section.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    try:  # a call may have been cut short
        arguments = pydantic_core.from_json(text, allow_partial=True)
    except ValueError:
        arguments = {}
    return {"type": "tool_use", "id": f"toolu_{section.id}", "name": section.name, "input": arguments}


def _block_events(phase: Phase, section: Section, text: str) -> Iterator[Object]:
    event: dict[str, Any] = {"type": f"content_block_{phase}", "index": section.index}
    if phase == "start":
        event["content_block"] = _block(section, "")
    elif phase == "delta":
        key = {"text": "text", "reasoning": "thinking", "call": "partial_json"}[section.kind]
        event["delta"] = {"type": "input_json_delta" if section.name else f"{key}_delta", key: text}
    yield event


def _ending(choice: Choice, max_tokens: int) -> Ending:
    reasons: dict[object, str | None] = {
        None: None,
        "length": "max_tokens" if choice.num_tokens >= max_tokens else "model_context_window_exceeded",
        "stop_string": "stop_sequence",
    }
    reason = "tool_use" if choice.has_called else reasons.get(choice.finish, "end_turn")
    return Ending(stop_reason=reason, stop_sequence=str(choice.matched) if reason == "stop_sequence" else None)


def _usage(choice: Choice) -> MessageUsage:
    return MessageUsage(
        input_tokens=len(choice.prompt_ids) - choice.cached_tokens,
        output_tokens=choice.num_tokens,
        cache_read_input_tokens=choice.cached_tokens,
        cache_creation_input_tokens=0,
    )


def _error_body(error: TokenloomError, status: int) -> AnthropicError:
    return AnthropicError(type="error", error={"type": _ERROR_TYPES.get(status, "api_error"), "message": str(error)})


ERRORS = ErrorFormat(_error_body, {}, AnthropicError)

ENDPOINTS = [
    Endpoint("POST", "/v1/messages", messages, ERRORS, MessagesBody, MessageReply, event=MessageEvent),
    Endpoint("POST", "/v1/messages/count_tokens", count_tokens, ERRORS, CountBody, TokenCount),
]
