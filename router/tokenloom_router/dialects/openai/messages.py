"""A conversation in OpenAI's form, and the prompt that it makes."""

import contextlib
import itertools
from typing import Annotated, Any

import pydantic_core
from pydantic import BaseModel, ConfigDict, Field

from tokenloom_proto.errors import InvalidRequest
from tokenloom_router.call_formats import CallFormat, call_format, with_tools
from tokenloom_router.dialects.body import Body, Many
from tokenloom_router.dialects.openai.tools import ChatTool, Tools, only
from tokenloom_router.model import Model
from tokenloom_router.sections import END_THINK, THINK, Reasoning

MAX_MESSAGES = 20_000


class Part(BaseModel):
    type: str
    text: str | None = None


class Function(BaseModel):
    name: str
    arguments: Any = None


class ToolCall(BaseModel):
    model_config = ConfigDict(extra="allow")

    function: Function


class Message(BaseModel):
    model_config = ConfigDict(extra="allow")  # the template may know more fields than we do

    role: str
    content: str | Many[Part] | None = None
    tool_calls: Many[ToolCall] | None = None

    def for_template(self) -> dict[str, Any]:
        message: dict[str, Any] = self.model_dump(exclude_none=True) | {"content": self.text("messages")}
        for call in message.get("tool_calls", []):
            function = call["function"]
            function["arguments"] = function.get("arguments") or {}
            with contextlib.suppress(ValueError, TypeError):  # clients send a string; templates want it parsed
                function["arguments"] = pydantic_core.from_json(function["arguments"])
        if reasoning := message.get("reasoning") or message.get("reasoning_content"):
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}
        if not self.tool_calls:
            message.pop("tool_calls", None)
        return message

    def text(self, field: str) -> str:
        if not isinstance(self.content, list):
            return self.content or ""
        for part in self.content:
            if part.type != "text" or part.text is None:
                raise InvalidRequest(f"has a `{part.type[:50]}` part without text; only text is supported", field)
        return "\n".join(part.text or "" for part in self.content)


class Conversation(Body):
    messages: Annotated[Many[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False  # templates add their own
    chat_template_kwargs: dict[str, Any] = {}
    documents: Many[dict[str, Any]] | None = None
    reasoning_effort: str | None = None
    tools: Tools[Annotated[ChatTool, only("function")]] = []

    @property
    def has_generation_prompt(self) -> bool:
        return self.add_generation_prompt is not False and not self.continue_final_message

    def render(self, model: Model) -> str:
        if not model.chat_template:
            raise InvalidRequest("This model has no chat template: send plain text in place of `messages`")
        is_unsaid = not self.model_fields_set & {"add_generation_prompt", "continue_final_message"}
        if is_unsaid and model.settings.compat == "tgi":
            self.continue_final_message = self.messages[-1].role == "assistant"
        if self.add_generation_prompt and self.continue_final_message:
            raise InvalidRequest("cannot be true together with `add_generation_prompt`", "continue_final_message")
        variables = self.model_dump(include={"documents", "reasoning_effort"}, exclude_none=True)
        variables["add_generation_prompt"] = self.has_generation_prompt
        messages = [message.for_template() for message in self.messages]
        if self.tools or any(message.tool_calls for message in self.messages):
            tools = [tool.function.for_template() for tool in self.tools]
            messages, tools = with_tools(self.call_format(model), messages, tools)
            variables["tools"] = tools or None
        defaults = {"enable_thinking": False} if self.reasoning_effort == "none" else {}
        variables = defaults | self.chat_template_kwargs | variables
        return model.chat_template.render(messages, variables, self.continue_final_message)

    def call_format(self, model: Model) -> CallFormat | None:
        assert model.chat_template
        return call_format(model.chat_template, model.settings.tool_call_parser)

    def reasoning_after(self, prompt: str, model: Model) -> Reasoning:
        assert model.chat_template
        if "think>" not in model.chat_template.source and model.tokenizer.token_id(THINK) is None:
            return "none"
        end, begun = prompt[-100:].rstrip(), self.messages[-1].text("messages") if self.continue_final_message else ""
        if end.endswith(THINK) or begun.rfind(THINK) > begun.rfind(END_THINK):
            return "begun"
        return "possible" if self.has_generation_prompt and not end.endswith(END_THINK) else "none"


def merged(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """One message for each turn, of dialects that send its text, reasoning and calls apart."""
    turns = []
    for role, group in itertools.groupby(messages, lambda message: message["role"]):
        parts = list(group)
        turn = {"role": role, "tool_calls": [call for part in parts for call in part.get("tool_calls", [])]}
        for key in ("content", "reasoning"):
            turn[key] = "\n\n".join(part[key] for part in parts if part.get(key)) or None
        turns += parts if role == "tool" else [turn]
    return turns


def call_message(id_: str, name: str, arguments: object) -> dict[str, Any]:
    call = {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}
