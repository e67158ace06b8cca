"""Which of a conversation's tools the model may call, and whether it must."""

from tokenloom_proto.errors import InvalidRequest
from tokenloom_router.dialects.openai.conversation import Conversation
from tokenloom_router.dialects.openai.tools import FunctionTool, NamedTool


class ToolChoice(Conversation):
    """A conversation, with the fields of a chat body that say what the reply may do with its tools."""

    tool_choice: str | NamedTool = "auto"
    parallel_tool_calls: bool = True

    @property
    def named_tool(self) -> str | None:
        """The one tool that the model must call, if `tool_choice` names one."""
        if isinstance(self.tool_choice, NamedTool):
            return self.tool_choice.function.name
        if self.tool_choice in ("auto", "none", "required"):
            return None
        return self.tool_choice  # TGI takes a bare name

    @property
    def must_call(self) -> bool:
        """Whether the reply is tool calls alone."""
        return self.tool_choice not in ("auto", "none")

    @property
    def allows_parallel_calls(self) -> bool:
        return self.parallel_tool_calls and self.named_tool is None

    def callable_tools(self) -> list[FunctionTool]:
        """Returns the tools that `tool_choice` lets the model call."""
        if self.tool_choice == "none":
            return []
        tools = [tool.function for tool in self.tools if self.named_tool in (None, tool.name)]
        if not tools and self.tool_choice != "auto":
            problem = "names a tool that is not in `tools`" if self.tools else "needs `tools`"
            raise InvalidRequest(problem, "tool_choice")
        return tools
