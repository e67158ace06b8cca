"""The tools of a Responses body, and `tool_choice`. `toolbox.py` makes chat's tools of them."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag, model_validator

from tokenloom_router.dialects.common.body import Fields
from tokenloom_router.dialects.common.fields import Many, Name
from tokenloom_router.dialects.openai.tools import MAX_TOOLS, CustomTool, FunctionTool, ToolName, ToolSchema
from tokenloom_router.dialects.responses.built_in_tools import BUILT_INS
from tokenloom_router.dialects.responses.errors import refusal

_SIGNS_OF_A_FUNCTION = {"parameters", "input_schema", "function"}
_CREDENTIALS = {"authorization", "headers"}  # of an MCP server; a reply does not repeat them


class Offer(BaseModel):
    # What a function and a custom tool have beyond chat's.
    defer_loading: bool | None = None
    allowed_callers: Many[str] | None = None


class FunctionOffer(FunctionTool, Offer, Fields):
    type: Literal["function"] = "function"


class CustomOffer(CustomTool, Offer):
    type: Literal["custom"]


class BuiltInTool(BaseModel):
    model_config = ConfigDict(extra="allow")

    type: Literal["shell", "local_shell", "apply_patch", "tool_search"]
    description: str | None = None
    parameters: ToolSchema | None = None


class HostedTool(BaseModel):
    model_config = ConfigDict(extra="allow")

    type: Name

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, data: Any) -> Any:
        """A tool of any unknown type counts as hosted, unless it is plainly a client's own with a mistaken type."""
        if not isinstance(data, dict):
            return data
        if data.get("type") != "tool_search" and data.keys() & _SIGNS_OF_A_FUNCTION:
            raise refusal(f"a tool of type `{str(data.get('type'))[:50]}` is not known here: use `function`")
        return {name: value for name, value in data.items() if name not in _CREDENTIALS}


def _kind_of(tool: object) -> str:
    """Returns a tool's tag. Tags are not the names of fields, so that they stay out of the path in an error."""
    if isinstance(tool, BaseModel):
        return type(tool).__name__
    if not isinstance(tool, dict):
        return "FunctionOffer"
    kind = str(tool.get("type") or "function")
    if kind in BUILT_INS and _is_run_by_client(kind, tool):
        return "BuiltInTool"
    return {"function": "FunctionOffer", "custom": "CustomOffer", "namespace": "Namespace"}.get(kind, "HostedTool")


def _is_run_by_client(kind: str, tool: dict[str, Any]) -> bool:
    if kind == "tool_search":
        return tool.get("execution") == "client"
    environment = tool.get("environment")
    return not isinstance(environment, dict) or environment.get("type") == "local"


_Member = (
    Annotated[FunctionOffer, Tag("FunctionOffer")]
    | Annotated[CustomOffer, Tag("CustomOffer")]
    | Annotated[HostedTool, Tag("HostedTool")]
)
_ONLY_MEMBERS = Discriminator(
    _kind_of, custom_error_type="refused", custom_error_message="a namespace holds only functions and custom tools"
)


class Namespace(BaseModel):
    type: Literal["namespace"]
    name: ToolName
    description: str | None = None
    tools: Annotated[Many[Annotated[_Member, _ONLY_MEMBERS]], Field(max_length=MAX_TOOLS)]


Tool = Annotated[
    _Member | Annotated[BuiltInTool, Tag("BuiltInTool")] | Annotated[Namespace, Tag("Namespace")],
    Discriminator(_kind_of),
]
ToolList = Annotated[Many[Tool], Field(max_length=MAX_TOOLS)]


class ToolPointer(Fields):
    type: Name
    name: Name | None = None
    namespace: Name | None = None


class ToolSubset(BaseModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[Many[ToolPointer], Field(max_length=MAX_TOOLS)]


def _kind_of_choice(choice: object) -> str:
    if isinstance(choice, str):
        return "a mode"
    kind = choice.get("type") if isinstance(choice, dict) else getattr(choice, "type", None)
    return "some tools" if kind == "allowed_tools" else "one tool"


Choosing = Annotated[
    Annotated[Literal["auto", "none", "required"], Tag("a mode")]
    | Annotated[ToolSubset, Tag("some tools")]
    | Annotated[ToolPointer, Tag("one tool")],
    Discriminator(_kind_of_choice),
]


class ToolEntry(BaseModel):
    definition: Tool | None = None
    reference: ToolPointer | None = None


class ToolUpdate(Fields):
    replace: Many[ToolEntry] | None = None
    add: Many[ToolEntry] = []
    remove: Many[ToolPointer] = []
