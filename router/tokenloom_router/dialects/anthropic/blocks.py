"""The blocks of an Anthropic message, and the chat content or chat messages that each means."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from tokenloom_router.dialects.common.fields import JsonObject, Many
from tokenloom_router.dialects.common.guidance import as_text
from tokenloom_router.dialects.openai.encoded_reasoning import decode_reasoning
from tokenloom_router.dialects.openai.history import file_text
from tokenloom_router.dialects.openai.via_chat import (
    Content,
    image_content,
    join_contents,
    text_as_parts,
    tool_call_message,
    union_by_type,
)

FROM_STRING = BeforeValidator(text_as_parts, json_schema_input_type=str | list[JsonObject])


def _unreadable(name: str) -> Content:
    """Chat refuses a part of a type that it does not know by that name, or tells the model that it was left out."""
    return [{"type": name}]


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


class FileSource(BaseModel):
    type: Literal["file"]


class ImageBlock(BaseModel):
    type: Literal["image"]
    source: InlineSource | UrlSource | FileSource = Field(discriminator="type")

    def as_content(self) -> Content:
        if isinstance(self.source, FileSource):
            return _unreadable("image by file_id")
        if isinstance(self.source, UrlSource):
            return image_content(self.source.url)
        return image_content(f"data:;base64,{self.source.data}")


class TextSource(BaseModel):
    type: Literal["text"]
    data: str


class BlocksSource(BaseModel):
    type: Literal["content"]
    content: Annotated[Many[Annotated[TextBlock | ImageBlock, Field(discriminator="type")]], FROM_STRING]


class DocumentBlock(BaseModel):
    type: Literal["document"]
    source: TextSource | BlocksSource | InlineSource | UrlSource | FileSource = Field(discriminator="type")
    title: str | None = None
    context: str | None = None

    def as_content(self) -> Content:
        heading = "\n".join(filter(None, [self.title, self.context]))
        return join_contents([file_text(heading, ""), self._body()], gap="")

    def _body(self) -> Content:
        if isinstance(self.source, TextSource):
            return self.source.data
        if isinstance(self.source, BlocksSource):
            return _joined(self.source.content)
        return _unreadable("document by file_id" if isinstance(self.source, FileSource) else "PDF document")


class SearchResultBlock(BaseModel):
    type: Literal["search_result"]
    title: str
    source: str
    content: Many[TextBlock]

    def as_content(self) -> Content:
        return file_text(f"{self.title} ({self.source})", "\n".join(block.text for block in self.content))


class ToolReferenceBlock(BaseModel):
    type: Literal["tool_reference"]
    tool_name: str

    def as_content(self) -> Content:
        return f"The tool {self.tool_name} is now available."


class BrowserStateBlock(BaseModel):
    model_config = ConfigDict(extra="allow")

    type: Literal["browser_state"]

    def as_content(self) -> Content:
        return as_text(self.model_dump(exclude={"cache_control"}))


_CONTENT_BLOCKS = (TextBlock, ImageBlock, DocumentBlock, SearchResultBlock, ToolReferenceBlock, BrowserStateBlock)
ContentBlock = union_by_type(*_CONTENT_BLOCKS)


def _joined(blocks: list[Any]) -> Content:
    return join_contents((block.as_content() for block in blocks), gap="\n")


class ThinkingBlock(BaseModel):
    type: Literal["thinking"]
    thinking: str = ""
    signature: str | None = None

    def as_chat(self) -> JsonObject:
        return {"role": "assistant", "reasoning": self.thinking or decode_reasoning(self.signature)}


class ToolUseBlock(BaseModel):
    type: Literal["tool_use", "server_tool_use", "mcp_tool_use"]
    id: str
    name: str
    input: Any = None

    def as_chat(self) -> JsonObject:
        return tool_call_message(self.id, self.name, self.input)


class ToolResultBlock(BaseModel):
    type: Literal["tool_result", "mcp_tool_result"]
    tool_use_id: str
    content: Annotated[Many[ContentBlock], FROM_STRING] | None = None  # type: ignore[valid-type]
    is_error: bool | None = None
    status: str | None = None

    def as_chat(self) -> JsonObject:
        content = _joined(self.content or [])
        if self.is_error or self.status == "failed":
            content = join_contents(["Error: ", content], gap="")
        elif self.status == "running":
            content = join_contents(["Still running. ", content], gap="")
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content}


class HostedResultBlock(BaseModel):
    type: Literal[
        "advisor_tool_result",
        "bash_code_execution_tool_result",
        "code_execution_tool_result",
        "text_editor_code_execution_tool_result",
        "tool_search_tool_result",
        "web_fetch_tool_result",
        "web_search_tool_result",
    ]
    tool_use_id: str
    content: Any = None

    def as_chat(self) -> JsonObject:
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": as_text(_legible(self.content))}


def _legible(value: Any) -> Any:
    """Returns a hosted tool's result without what only Anthropic can decrypt, and without the bytes of files."""
    if isinstance(value, list):
        return list(map(_legible, value))
    if not isinstance(value, dict):
        return value
    kept = {key: _legible(item) for key, item in value.items() if item is not None and not key.startswith("encrypted_")}
    if value.get("type") == "base64":
        kept["data"] = "left out"
    if value.get("file_type") in ("image", "pdf"):
        kept["content"] = "left out"
    return kept


class ToolChangeBlock(BaseModel):
    type: Literal["tool_addition", "tool_removal"]
    tool: JsonObject


class CompactionBlock(BaseModel):
    type: Literal["compaction"]
    content: str | None = None
    tool_changes: Many[ToolChangeBlock] | None = None


class PassedOverBlock(BaseModel):
    type: Literal["redacted_thinking", "fallback", "mcp_tool_listing"]


# These stand for a chat message whose role is their own, and not that of the message which they are in.
SPEAKING_BLOCKS = (ThinkingBlock, ToolUseBlock, ToolResultBlock, HostedResultBlock)
Block = union_by_type(*_CONTENT_BLOCKS, *SPEAKING_BLOCKS, ToolChangeBlock, CompactionBlock, PassedOverBlock)
