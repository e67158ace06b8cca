"""The body of `/v1/messages`, and the chat body that it means."""

from typing import Annotated, ClassVar, Literal

from pydantic import BaseModel, Field

from tokenloom_proto.errors import InvalidRequest
from tokenloom_router.dialects.anthropic.blocks import FROM_STRING, TextBlock
from tokenloom_router.dialects.anthropic.tools import ToolChoice, ToolList, offered_tools
from tokenloom_router.dialects.anthropic.turns import Turn, chat_messages
from tokenloom_router.dialects.common.body import Fields
from tokenloom_router.dialects.common.fields import Count, JsonObject, Many, Positive
from tokenloom_router.dialects.openai.conversation import MAX_MESSAGES
from tokenloom_router.dialects.openai.history import without_billing_header
from tokenloom_router.dialects.openai.via_chat import TranslatedBody, merge_turns

# For chat's fields, in errors.
NAMES = {
    "stop": "stop_sequences",
    "response_format": "output_config.format",
    "thinking_token_budget": "thinking.budget_tokens",
}


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    budget_tokens: Count | None = None
    display: str | None = None

    @property
    def is_on(self) -> bool:
        return self.type != "disabled"

    def template_variables(self) -> JsonObject:
        variables: JsonObject = {"enable_thinking": self.is_on}
        if self.budget_tokens:
            variables["thinking_budget"] = self.budget_tokens
        return variables


class OutputFormat(BaseModel):
    type: Literal["json_schema"]
    json_schema: JsonObject = Field(alias="schema")


class OutputConfig(BaseModel):
    format: OutputFormat | None = None
    effort: str | None = None


class Thread(BaseModel):
    type: str


class CountBody(TranslatedBody):
    refused: ClassVar[tuple[str, ...]] = ("container", "mcp_servers")

    messages: Annotated[Many[Turn], Field(min_length=1, max_length=MAX_MESSAGES)]
    system: Annotated[Many[TextBlock], FROM_STRING] = []
    max_tokens: Positive | None = None
    stop_sequences: Many[str] = []
    tools: ToolList = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    context_management: JsonObject | None = None
    thread: Thread | None = None

    def as_chat(self) -> JsonObject:
        if self.thread and self.thread.type != "create":
            raise InvalidRequest("cannot be continued: this server keeps no threads, so send every message", "thread")
        messages = self._chat_messages()
        is_continued = messages[-1]["role"] == "assistant"
        output_format = self.output_config.format or self.output_format
        if output_format and is_continued:
            raise InvalidRequest("cannot be used when the last message is the assistant's", "output_config.format")
        return {
            "messages": messages,
            "continue_final_message": is_continued,
            "stop": self.stop_sequences + self.stop,
            "tools": [tool.as_chat() for tool in offered_tools(self.tools, self.messages, self.tool_choice)],
            "tool_choice": self.tool_choice.as_chat(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "response_format": output_format.model_dump(by_alias=True) if output_format else None,
            "reasoning_effort": self._effort(),
            "include_reasoning": self.thinking.is_on,
            "thinking_token_budget": self.thinking.budget_tokens,
            "chat_template_kwargs": self.thinking.template_variables() | self.chat_template_kwargs,
        }

    def _chat_messages(self) -> list[JsonObject]:
        texts = [without_billing_header(block.text) for block in self.system]
        system: list[JsonObject] = [{"role": "system", "content": text} for text in texts if text]
        messages = merge_turns(system + chat_messages(self.messages))
        if not messages:
            raise InvalidRequest("must have some content", "messages")
        if messages[-1].get("tool_calls"):
            raise InvalidRequest("must have a `tool_result` after the last `tool_use`", "messages")
        return messages

    def _effort(self) -> str | None:
        """A system message may change the effort, for the turns that follow it."""
        configs = [turn.output_config for turn in reversed(self.messages) if turn.output_config]
        return next((config.effort for config in configs if config.effort), self.output_config.effort)


class MessagesBody(CountBody):
    refused = (*CountBody.refused, "compaction")

    max_tokens: Positive
