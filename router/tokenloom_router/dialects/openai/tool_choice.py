"""The fields of a chat body that say which of its tools the model may call, or must."""

from typing import Annotated, Literal, Self

from pydantic import AliasChoices, BaseModel, Field, model_validator

from tokenloom_proto.errors import InvalidRequest
from tokenloom_router.dialects.common.fields import Many
from tokenloom_router.dialects.openai.conversation import Conversation
from tokenloom_router.dialects.openai.tools import MAX_TOOLS, ChatCustomTool, ChatTool, FunctionTool, Tools

MODES = ("auto", "none", "required")


class ToolReference(BaseModel):
    name: str


class NamedTool(BaseModel):
    function: ToolReference = Field(validation_alias=AliasChoices("function", "custom"))


class AllowedTools(BaseModel):
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[Many[NamedTool], Field(max_length=MAX_TOOLS)]


class AllowedToolsChoice(BaseModel):
    allowed_tools: AllowedTools


class ToolChoice(Conversation):
    """A conversation, and what its reply may do with its tools."""

    tool_choice: str | NamedTool | AllowedToolsChoice = "auto"
    parallel_tool_calls: bool = True
    functions: Tools[FunctionTool] = []
    function_call: Literal["auto", "none"] | ToolReference | None = None

    @model_validator(mode="after")
    def _read_functions_as_tools(self) -> Self:
        """`functions` and `function_call` are the older forms of `tools` and `tool_choice`."""
        if self.functions:
            if self.tools:
                raise InvalidRequest("cannot be used together with `tools`", "functions")
            self.tools = [ChatTool(function=function) for function in self.functions]
            self.parallel_tool_calls = False  # the older reply has room for one call
        if self.function_call and self.tool_choice == "auto":
            choice = self.function_call
            self.tool_choice = choice if isinstance(choice, str) else NamedTool(function=choice)
        return self

    @property
    def named_tool(self) -> str | None:
        """The one tool that the model must call, if `tool_choice` names one."""
        choice = self.tool_choice
        if isinstance(choice, NamedTool):
            return choice.function.name
        if isinstance(choice, AllowedToolsChoice) or choice in MODES:
            return None
        return choice  # TGI takes a bare name

    @property
    def must_call(self) -> bool:
        if isinstance(self.tool_choice, AllowedToolsChoice):
            return self.tool_choice.allowed_tools.mode == "required"
        return self.tool_choice not in ("auto", "none")

    @property
    def forbids_calls(self) -> bool:
        return self.tool_choice == "none" and self.has_generation_prompt

    @property
    def allows_parallel_calls(self) -> bool:
        return self.parallel_tool_calls and self.named_tool is None

    @property
    def custom_tool_names(self) -> frozenset[str]:
        return frozenset(tool.name for tool in self.tools if isinstance(tool, ChatCustomTool))

    def callable_tools(self) -> list[FunctionTool]:
        """Returns the tools that `tool_choice` lets the model call. The prompt has all of them, whatever the choice."""
        field = "function_call" if self.function_call else "tool_choice"
        if self.must_call and not self.tools:
            raise InvalidRequest("needs `functions`" if self.function_call else "needs `tools`", field)
        chosen = self._chosen_names()
        if unknown := chosen - {tool.name for tool in self.tools}:
            listing = "functions" if self.functions else "tools"
            raise InvalidRequest(f"names a tool that is not in `{listing}`: {min(unknown)[:100]}", field)
        if self.must_call and not chosen:
            raise InvalidRequest("requires a call, and allows no tool", field)
        return [tool.function for tool in self.tools if tool.name in chosen]

    def _chosen_names(self) -> set[str]:
        if isinstance(self.tool_choice, AllowedToolsChoice):
            return {tool.function.name for tool in self.tool_choice.allowed_tools.tools}
        if self.named_tool is not None:
            return {self.named_tool}
        if self.tool_choice == "none":
            return set()
        return {tool.name for tool in self.tools}
