"""The items of a conversation, and the chat messages that they mean.

Each type that OpenAI's clients know is read, or is passed over because the model would learn nothing from it, or is
refused by name because its content cannot be had.
"""

from typing import Annotated, Any, Literal, get_args

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field

from tokenloom_proto.errors import InvalidRequest
from tokenloom_router.dialects.common.fields import JsonObject, Many, Name
from tokenloom_router.dialects.common.guidance import as_text
from tokenloom_router.dialects.openai.encoded_reasoning import decode_reasoning
from tokenloom_router.dialects.openai.messages import ToolCall
from tokenloom_router.dialects.openai.via_chat import Content, image_content, models_by_type, tool_call_message
from tokenloom_router.dialects.responses.built_in_tools import BUILT_INS
from tokenloom_router.dialects.responses.errors import refusal
from tokenloom_router.dialects.responses.options import ReasoningOptions, TextOptions
from tokenloom_router.dialects.responses.parts import Part, Parts, ResultParts, content_of
from tokenloom_router.dialects.responses.toolbox import Address, Toolbox
from tokenloom_router.dialects.responses.tools import ToolList, ToolUpdate
from tokenloom_router.prompts.tools.custom_input import ARGUMENT

_COMPACTED = "only its author's server can decrypt it, so send the items that it stands for, or a summary as a message"
_UNREADABLE_ITEMS = {
    "compaction": _COMPACTED,
    "compaction_summary": _COMPACTED,
    "compaction_trigger": "this server does not compact; set `truncation` to auto, or ask the model for a summary",
    "video_read_call": "this server has no `video_read` tool",
    "video_read_call_output": "this server has no `video_read` tool",
}
# The fields of a call or a result that only tie items together or track their progress.
_BOOKKEEPING = {"type", "id", "call_id", "status", "execution", "caller", "encrypted_content"}
_RESULT_FIELDS = ("results", "outputs", "output", "result", "error")


def _result_message(call_id: str, content: Content) -> JsonObject:
    return {"role": "tool", "tool_call_id": call_id, "content": content}


class BaseItem(BaseModel):
    def as_chat(self, toolbox: Toolbox) -> list[JsonObject]:
        return []


class MessageItem(BaseItem):
    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer", "tool"]
    content: Parts = []
    # Gateways that translate from chat may leave these two.
    tool_calls: Many[ToolCall] | None = None
    tool_call_id: str | None = None

    def as_chat(self, toolbox: Toolbox) -> list[JsonObject]:
        if self.role == "tool":
            return [_result_message(self.tool_call_id or "", content_of(self.content))]
        role = "system" if self.role == "developer" else self.role
        tool_calls = [tool_call.model_dump() for tool_call in self.tool_calls or []]
        return [{"role": role, "content": content_of(self.content), "tool_calls": tool_calls}]


class AgentMessageItem(BaseItem):
    type: Literal["agent_message"]
    author: str
    content: Parts

    def as_chat(self, toolbox: Toolbox) -> list[JsonObject]:
        return [{"role": "user", "content": text} for text in (f"From agent {self.author}:", content_of(self.content))]


class TimeItem(BaseItem):
    type: Literal["current_time_reminder"]
    current_time: str

    def as_chat(self, toolbox: Toolbox) -> list[JsonObject]:
        return [{"role": "system", "content": f"The time is now {self.current_time}."}]


class ReasoningItem(BaseItem):
    type: Literal["reasoning"]
    content: Parts = []
    encrypted_content: str | None = None
    summary: Parts = []

    def as_chat(self, toolbox: Toolbox) -> list[JsonObject]:
        reasoning = content_of(self.content) or decode_reasoning(self.encrypted_content) or content_of(self.summary)
        if not isinstance(reasoning, str):
            raise InvalidRequest("cannot have media in a reasoning item", "input")
        return [{"role": "assistant", "reasoning": reasoning}] if reasoning else []


class CallItem(BaseItem):
    type: Literal["function_call"]
    call_id: str = Field(validation_alias=AliasChoices("call_id", "id"))
    name: str
    namespace: str | None = None
    arguments: str | JsonObject | None = None

    def as_chat(self, toolbox: Toolbox) -> list[JsonObject]:
        name = toolbox.name_of(Address(self.name, self.namespace or None))
        return [tool_call_message(self.call_id, name, self.arguments)]


class CustomCallItem(BaseItem):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str

    def as_chat(self, toolbox: Toolbox) -> list[JsonObject]:
        name = toolbox.name_of(Address(self.name, self.namespace or None))
        return [tool_call_message(self.call_id, name, {ARGUMENT: self.input})]


class ResultItem(BaseItem):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    name: str | None = None
    output: ResultParts

    def as_chat(self, toolbox: Toolbox) -> list[JsonObject]:
        content = content_of(self.output)
        if self.call_id:
            return [_result_message(self.call_id, content)]
        return [{"role": "user", "content": text} for text in (f"Output of {self.name or 'a tool'}:", content)]


class _OpenItem(BaseItem):
    # An item with fields that are only shown to the model.
    model_config = ConfigDict(extra="allow")

    id: str | None = None
    call_id: str | None = None

    @property
    def _call_id(self) -> str:
        return self.call_id or self.id or ""

    @property
    def _details(self) -> JsonObject:
        extra = self.model_extra or {}
        return {name: value for name, value in extra.items() if name not in _BOOKKEEPING and value is not None}


class BuiltInCallItem(_OpenItem):
    type: Literal[
        "shell_call",
        "local_shell_call",
        "apply_patch_call",
        "tool_search_call",
        "computer_call",
        "clock_call",
        "video_metadata_call",
        "program",
    ]

    def as_chat(self, toolbox: Toolbox) -> list[JsonObject]:
        kind = self.type.removesuffix("_call")
        arguments: object = self._details
        if built_in := BUILT_INS.get(kind):
            arguments = built_in.arguments_of(self._details.get(built_in.field))
        return [tool_call_message(self._call_id, toolbox.name_of(Address(kind, is_built_in=True)), arguments)]


class BuiltInResultItem(_OpenItem):
    type: Literal[
        "shell_call_output",
        "local_shell_call_output",
        "apply_patch_call_output",
        "clock_call_output",
        "video_metadata_call_output",
        "program_output",
    ]
    status: str | None = None

    def as_chat(self, toolbox: Toolbox) -> list[JsonObject]:
        output = self._details.get("output", self._details.get("result", ""))
        text = output if isinstance(output, str) else as_text(output)
        if self.status == "failed":
            text = f"Error: {text}"
        return [_result_message(self._call_id, text or self.status or "")]


class ScreenshotItem(BaseItem):
    type: Literal["computer_call_output"]
    call_id: str
    output: Part

    def as_chat(self, toolbox: Toolbox) -> list[JsonObject]:
        return [_result_message(self.call_id, self.output.as_content())]


class HostedCallItem(_OpenItem):
    type: Literal["web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call", "mcp_call"]

    def as_chat(self, toolbox: Toolbox) -> list[JsonObject]:
        """Another server ran the tool, so the item is both the call and its result. Without one it tells nothing."""
        details = self._details
        results = {name: details.pop(name) for name in _RESULT_FIELDS if details.get(name)}
        if not results:
            return []
        image = results.get("result") if self.type == "image_generation_call" else None
        content = image_content(f"data:;base64,{image}") if image else as_text(results)
        call = tool_call_message(self._call_id, self.type.removesuffix("_call"), details)
        return [call, _result_message(self._call_id, content)]


class ToolsItem(BaseItem):
    type: Literal["additional_tools", "tool_search_output"]
    call_id: str | None = None
    tools: ToolList

    def as_chat(self, toolbox: Toolbox) -> list[JsonObject]:
        """The tools themselves go where the template puts the others."""
        if self.type == "additional_tools":
            return []
        names = ", ".join(toolbox.names_within(self.tools))
        return [_result_message(self.call_id or "", f"You can now call: {names}" if names else "No tool was found.")]


class ConfigurationItem(BaseItem):
    type: Literal["configuration_update"]
    reasoning: ReasoningOptions | None = None
    text: TextOptions | None = None
    tools: ToolUpdate | None = None


class ReferenceItem(BaseItem):
    type: Literal["item_reference"]
    id: Name


def _refuse_content(content: object) -> None:
    if content:
        raise refusal(_COMPACTED)


class PassedItem(BaseItem):
    type: Literal[
        "mcp_list_tools",
        "mcp_approval_request",
        "mcp_approval_response",
        "reasoning_deadline",
        "context_compaction",
        "ghost_snapshot",
        "other",
    ]
    encrypted_content: Annotated[None, BeforeValidator(_refuse_content)] = None


def with_types(items: Any) -> Any:
    """A string stands for one message of the user's. An item without a type is a message or a reference."""
    if isinstance(items, str):
        return [{"type": "message", "role": "user", "content": items}]
    if not isinstance(items, list):
        return items
    return [_with_type(item) if isinstance(item, dict) else item for item in items]


def _with_type(item: JsonObject) -> JsonObject:
    if item.get("type"):
        return item
    return item | {"type": "item_reference" if "id" in item and "role" not in item else "message"}


_AnyItem = (
    MessageItem
    | AgentMessageItem
    | TimeItem
    | ReasoningItem
    | CallItem
    | CustomCallItem
    | ResultItem
    | BuiltInCallItem
    | BuiltInResultItem
    | ScreenshotItem
    | HostedCallItem
    | ToolsItem
    | ConfigurationItem
    | ReferenceItem
    | PassedItem
)
_MODELS = models_by_type(*get_args(_AnyItem))


def _check_type(item: object) -> object:
    """Refuses other types by name. Pydantic's own error would list all the known ones."""
    kind = str(item.get("type")) if isinstance(item, dict) else None
    if kind is not None and kind not in _MODELS:
        reason = _UNREADABLE_ITEMS.get(kind, "that type is not known here")
        raise refusal(f"an item of type `{kind[:50]}` cannot be read: {reason}")
    return item


Item = Annotated[_AnyItem, Field(discriminator="type"), BeforeValidator(_check_type)]
