"""A conversation in OpenAI's form, and the prompt that it makes."""

import contextlib
from typing import Annotated, Any

import pydantic_core
from pydantic import BaseModel, ConfigDict, Field

from tokenloom_proto.errors import InvalidRequest
from tokenloom_router.dialects.body import Body, Many
from tokenloom_router.model import Model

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
            with contextlib.suppress(
                ValueError, TypeError, KeyError
            ):  # clients send a string; templates want it parsed
                call["function"]["arguments"] = pydantic_core.from_json(call["function"]["arguments"])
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
        return model.chat_template.render(messages, self.chat_template_kwargs | variables, self.continue_final_message)
