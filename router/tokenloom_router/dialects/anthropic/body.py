"""The body of `/v1/messages`, and the chat body that it means."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, Field

from tokenloom_proto.errors import InvalidRequest
from tokenloom_router.dialects.common.body import Fields
from tokenloom_router.dialects.common.fields import JsonObject, Many, Positive
from tokenloom_router.dialects.common.guidance import as_text
from tokenloom_router.dialects.openai.conversation import MAX_MESSAGES
from tokenloom_router.dialects.openai.tools import ToolName, Tools, ToolSchema, only_type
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

NAMES = {"stop": "stop_sequences", "response_format": "output_config.format"}  # for chat's fields, in errors
_FROM_STRING = BeforeValidator(text_as_parts, json_schema_input_type=str | list[JsonObject])


class TextBlock(BaseModel):
    type: Literal["text"]
    text: str

    def as_content(self) -> Content:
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

    def as_content(self) -> Content:
        if isinstance(self.source, UrlSource):
            return image_content(self.source.url)
        return image_content(f"data:;base64,{self.source.data}")


class ThinkingBlock(BaseModel):
    type: Literal["thinking"]
    thinking: str


class ToolUseBlock(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: JsonObject


class ToolResultBlock(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Many[Annotated[TextBlock | ImageBlock, Field(discriminator="type")]], _FROM_STRING] | None = None
    is_error: bool | None = None

    def as_chat(self) -> JsonObject:
        content = join_contents((part.as_content() for part in self.content or []), gap="\n")
        if self.is_error:
            content = join_contents(["Error: ", content], gap="")
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content}


Block = Annotated[TextBlock | ImageBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock, Field(discriminator="type")]


class Turn(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Many[Block], _FROM_STRING]

    def as_chat(self) -> Iterator[JsonObject]:
        """Yields a chat message for each block."""
        for block in self.content or [TextBlock(type="text", text="")]:
            if isinstance(block, TextBlock | ImageBlock):
                yield {"role": self.role, "content": block.as_content()}
            elif isinstance(block, ThinkingBlock):
                yield {"role": "assistant", "reasoning": block.thinking}
            elif isinstance(block, ToolUseBlock):
                yield tool_call_message(block.id, block.name, block.input)
            else:
                yield block.as_chat()


class CustomTool(BaseModel):
    name: ToolName
    description: str | None = None
    input_schema: ToolSchema
    input_examples: Many[JsonObject] | None = None
    strict: bool | None = None

    def as_chat(self) -> JsonObject:
        examples = [f"Example: {as_text(example)}" for example in self.input_examples or []]
        function = {
            "name": self.name,
            "description": "\n".join([self.description or "", *examples]),
            "parameters": self.input_schema,
            "strict": self.strict,
        }
        return {"function": function}


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def as_chat(self) -> str | JsonObject:
        if self.type == "tool":
            return {"function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "disabled"] = "disabled"
    budget_tokens: Positive | None = None
    display: str | None = None

    @property
    def is_shown(self) -> bool:
        return self.type != "disabled" and self.display != "omitted"

    def template_variables(self) -> JsonObject:
        variables: JsonObject = {"enable_thinking": self.type != "disabled"}
        if self.budget_tokens:
            variables["thinking_budget"] = self.budget_tokens
        return variables


class OutputFormat(BaseModel):
    type: Literal["json_schema"]
    json_schema: JsonObject = Field(alias="schema")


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
    tools: Tools[Annotated[CustomTool, only_type("custom")]] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    context_management: ContextManagement | None = None

    def as_chat(self) -> JsonObject:
        messages = [{"role": "system", "content": block.text} for block in self.system if block.text]
        for turn in giving_way(self.messages):
            messages += turn.as_chat()
        messages = merge_turns(messages)
        if messages[-1].get("tool_calls"):
            raise InvalidRequest("must have a `tool_result` after the last `tool_use`", "messages")
        is_continued = messages[-1]["role"] == "assistant"
        output_format = self.output_config.format or self.output_format
        if output_format and is_continued:
            raise InvalidRequest("cannot be used when the last message is the assistant's", "output_config.format")
        return {
            "messages": messages,
            "continue_final_message": is_continued,
            "stop": self.stop_sequences + self.stop,
            "tools": [tool.as_chat() for tool in self.tools],
            "tool_choice": self.tool_choice.as_chat(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "response_format": output_format.model_dump(by_alias=True) if output_format else None,
            "reasoning_effort": self.output_config.effort,
            "include_reasoning": self.thinking.is_shown,
            "chat_template_kwargs": self.thinking.template_variables() | self.chat_template_kwargs,
        }


class MessagesBody(CountBody):
    max_tokens: Positive
