"""Anthropic's tools, and which of them the model is offered at the end of a conversation."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Discriminator, Field, Tag

from tokenloom_proto.errors import InvalidRequest
from tokenloom_router.dialects.anthropic.blocks import (
    CompactionBlock,
    ToolChangeBlock,
    ToolReferenceBlock,
    ToolResultBlock,
    ToolUseBlock,
)
from tokenloom_router.dialects.anthropic.turns import Turn, blocks_of
from tokenloom_router.dialects.common.body import Body, Fields
from tokenloom_router.dialects.common.fields import JsonObject, Many
from tokenloom_router.dialects.common.guidance import as_text
from tokenloom_router.dialects.openai.tools import MAX_TOOLS, ToolName, ToolSchema

_CLIENT_TAG = "client tool"
_HOSTED_TAG = "hosted tool"
_TOOL_SEARCH = "tool_search_tool"
# The types of the tools that Anthropic's servers run, less their dates. The model can do without `wait` too.
_HOSTED = re.compile(rf"(web_search|web_fetch|code_execution|advisor|mcp_toolset|wait|{_TOOL_SEARCH})(_|$)")


class ClientTool(BaseModel):
    name: ToolName
    description: str | None = None
    input_schema: ToolSchema | None = None
    input_examples: Many[JsonObject] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None

    def as_chat(self) -> JsonObject:
        examples = [f"Example: {as_text(example)}" for example in self.input_examples or []]
        function = {
            "name": self.name,
            "description": "\n".join([self.description or "", *examples]),
            "parameters": self.input_schema,
            "strict": self.strict,
        }
        return {"function": function}


def _check_hosted(type_: str) -> str:
    if not _HOSTED.match(type_):
        raise ValueError(f"only Claude knows the schema of {type_[:50]}: describe the tool with an `input_schema`")
    return type_


class ServerTool(BaseModel):
    type: Annotated[str, AfterValidator(_check_hosted)]
    name: str = ""


def _kind_of(tool: object) -> str:
    kind = tool.get("type") if isinstance(tool, dict) else getattr(tool, "type", None)
    return _CLIENT_TAG if kind in (None, "custom") else _HOSTED_TAG


Tool = Annotated[
    Annotated[ClientTool, Tag(_CLIENT_TAG)] | Annotated[ServerTool, Tag(_HOSTED_TAG)], Discriminator(_kind_of)
]
ToolList = Annotated[Many[Tool], Field(max_length=MAX_TOOLS)]


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def as_chat(self) -> str | JsonObject:
        if self.type == "tool":
            return {"function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class _InlineTool(Body):
    definition: ClientTool


class _ToolSet:
    """The tools that are defined, and those of them that are on offer, as a conversation goes on."""

    def __init__(self, tools: list[ClientTool | ServerTool]) -> None:
        self.defined = {tool.name: tool for tool in tools if isinstance(tool, ClientTool)}
        self.hosted = [tool for tool in tools if isinstance(tool, ServerTool)]
        # Nobody here runs Anthropic's search for tools, so nothing would ever load the ones that wait for it.
        loads_all = any(tool.type.startswith(_TOOL_SEARCH) for tool in self.hosted)
        self.offered = {name for name, tool in self.defined.items() if loads_all or not tool.defer_loading}

    def follow(self, block: Any) -> None:
        if isinstance(block, ToolUseBlock):
            self.offered.add(block.name)
        elif isinstance(block, ToolReferenceBlock):
            self.offered.add(block.tool_name)
        elif isinstance(block, ToolChangeBlock):
            self._change(block)

    def _change(self, change: ToolChangeBlock) -> None:
        kind = change.tool.get("type")
        if kind == "tool_reference":
            name = str(change.tool.get("name"))
        elif kind == "tool_definition" and _kind_of(change.tool.get("definition")) == _CLIENT_TAG:
            tool = _inline_tool(change)
            name = tool.name
            self.defined[name] = tool
        else:  # an MCP server's or Anthropic's own. It is left unused, since the client cannot take it back.
            return
        if change.type == "tool_addition":
            self.offered.add(name)
        else:
            self.offered.discard(name)


def offered_tools(tools: list[ClientTool | ServerTool], turns: list[Turn], choice: ToolChoice) -> list[ClientTool]:
    """Returns the tools that the model is told of. Hosted ones are left unused, unless the choice forces one."""
    tool_set = _ToolSet(tools)
    for block in _with_inner_blocks(turns):
        tool_set.follow(block)
    if choice.type == "tool":
        tool_set.offered.add(choice.name)
    offered = [tool for name, tool in tool_set.defined.items() if name in tool_set.offered]

    for hosted in tool_set.hosted:
        is_named = choice.type == "tool" and choice.name == hosted.name and choice.name not in tool_set.defined
        if is_named or (choice.type == "any" and not offered):
            raise InvalidRequest(f"forces {hosted.type[:50]}, which only Anthropic's servers can run", "tool_choice")
    return offered


def _with_inner_blocks(turns: list[Turn]) -> Iterator[Any]:
    for block in blocks_of(turns):
        yield block
        if isinstance(block, ToolResultBlock):
            yield from block.content or []
        elif isinstance(block, CompactionBlock):
            yield from block.tool_changes or []


def _inline_tool(change: ToolChangeBlock) -> ClientTool:
    try:
        return _InlineTool.parse({"definition": change.tool.get("definition")}).definition
    except InvalidRequest as error:
        raise InvalidRequest(f"has a `{change.type}` whose {error}", "messages") from None
