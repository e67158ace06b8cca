"""The body of `/v1/responses`, and the chat body that it means."""

from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, Field

from tokenloom_proto.errors import InvalidRequest
from tokenloom_router.dialects.common.body import Fields
from tokenloom_router.dialects.common.fields import JsonObject, Many, Positive
from tokenloom_router.dialects.openai.conversation import MAX_MESSAGES
from tokenloom_router.dialects.openai.tools import FunctionTool, Tools, only_type
from tokenloom_router.dialects.openai.via_chat import (
    Content,
    TranslatedBody,
    image_content,
    join_contents,
    merge_turns,
    text_as_parts,
    tool_call_message,
)
from tokenloom_router.workers import giving_way

NAMES = {"messages": "input", "response_format": "text.format"}  # for chat's fields, in errors
_REPEATED_FIELDS = {
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "reasoning",
    "temperature",
    "text",
    "tool_choice",
    "top_p",
    "truncation",
}


class TextPart(BaseModel):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str

    def as_content(self) -> Content:
        return self.text


class ImagePart(BaseModel):
    type: Literal["input_image"]
    image_url: str
    detail: Literal["auto", "low", "high", "original"] | None = None

    def as_content(self) -> Content:
        return image_content(self.image_url, self.detail)


Part = Annotated[TextPart | ImagePart, Field(discriminator="type")]
Parts = Annotated[Many[Part], BeforeValidator(text_as_parts, json_schema_input_type=str | list[Part])]


def _content(parts: list[Part] | None) -> Content:
    return join_contents((part.as_content() for part in parts or []), gap="\n")


class MessageItem(BaseModel):
    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: Parts

    def as_chat(self) -> JsonObject:
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": _content(self.content)}


class ReasoningItem(BaseModel):
    type: Literal["reasoning"]
    content: Parts | None = None
    summary: Parts | None = None

    def as_chat(self) -> JsonObject:
        reasoning = _content(self.content or self.summary)
        if not isinstance(reasoning, str):
            raise InvalidRequest("cannot have an image in a reasoning item", "input")
        return {"role": "assistant", "reasoning": reasoning}


class CallItem(BaseModel):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str

    def as_chat(self) -> JsonObject:
        return tool_call_message(self.call_id, self.name, self.arguments)


class ResultItem(BaseModel):
    type: Literal["function_call_output"]
    call_id: str
    output: Parts

    def as_chat(self) -> JsonObject:
        return {"role": "tool", "tool_call_id": self.call_id, "content": _content(self.output)}


def _with_types(items: object) -> object:
    """A string stands for one message of the user's, and an item without a type is a message."""
    if isinstance(items, str):
        return [{"role": "user", "content": items, "type": "message"}]
    if not isinstance(items, list):
        return items
    return [item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item for item in items]


Item = Annotated[MessageItem | ReasoningItem | CallItem | ResultItem, Field(discriminator="type")]
Items = Annotated[Many[Item], Field(min_length=1, max_length=MAX_MESSAGES)]


class NamedFunction(BaseModel):
    type: Literal["function"]
    name: str


class TextFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    json_schema: JsonObject | None = Field(None, alias="schema")


class TextOptions(BaseModel):
    format: TextFormat | None = None
    verbosity: Literal["medium"] | None = None


class ReasoningOptions(BaseModel):
    effort: str | None = None


class ResponsesBody(TranslatedBody):
    refused = ("previous_response_id", "conversation", "prompt", "store", "background", "context_management")

    input: Annotated[Items, BeforeValidator(_with_types, json_schema_input_type=str | Items)]
    instructions: str | None = None
    max_output_tokens: Positive | None = None
    tools: Tools[Annotated[FunctionTool, only_type("function")]] = []
    tool_choice: Literal["auto", "none", "required"] | NamedFunction = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: Many[Literal["reasoning.encrypted_content"]] = []
    truncation: Literal["disabled"] = "disabled"
    metadata: dict[str, str] = {}

    def repeated_fields(self) -> JsonObject:
        """Returns the fields that a reply repeats."""
        fields = self.model_dump(include=_REPEATED_FIELDS, by_alias=True)
        fields["tools"] = [{"type": "function", **dict(tool)} for tool in self.tools]
        return fields

    def as_chat(self) -> JsonObject:
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        messages += [item.as_chat() for item in giving_way(self.input)]
        choice = self.tool_choice
        return {
            "messages": merge_turns(messages),
            "add_generation_prompt": True,
            "max_tokens": self.max_output_tokens,
            "tools": [{"function": tool} for tool in self.tools],
            "tool_choice": choice if isinstance(choice, str) else {"function": {"name": choice.name}},
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": self.text.format.model_dump(by_alias=True) if self.text.format else None,
            "reasoning_effort": self.reasoning.effort,
        }
