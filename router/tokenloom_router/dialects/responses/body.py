"""The body of `/v1/responses`. `translation.py` joins it with its history, and makes a chat body of both."""

from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from tokenloom_router.dialects.common.body import Fields
from tokenloom_router.dialects.common.fields import Count, JsonObject, Many, Name, Positive
from tokenloom_router.dialects.openai.conversation import MAX_MESSAGES
from tokenloom_router.dialects.openai.thinking_budget import Budget
from tokenloom_router.dialects.openai.via_chat import TranslatedBody
from tokenloom_router.dialects.responses.items import Item, with_types
from tokenloom_router.dialects.responses.options import ReasoningOptions, TextOptions
from tokenloom_router.dialects.responses.tools import Choosing, ToolList

NAMES = {"messages": "input", "response_format": "text.format"}  # for chat's fields, in errors
LOGPROBS = "message.output_text.logprobs"
# A reply repeats these. The first are the same in most turns of a conversation.
_STEADY_FIELDS = {
    "instructions",
    "max_output_tokens",
    "max_tool_calls",
    "parallel_tool_calls",
    "reasoning",
    "temperature",
    "text",
    "tool_choice",
    "tools",
    "top_logprobs",
    "top_p",
    "truncation",
}
_CHANGING_FIELDS = {"metadata", "previous_response_id"}

Items = Annotated[Many[Item], Field(max_length=MAX_MESSAGES)]


class CacheOptions(Fields):
    prewarm: bool = False


class ResponsesBody(TranslatedBody):
    remedies: ClassVar[dict[str, str]] = {
        "background": "stream the response, or wait for it",
        "context_management": "this server does not compact, but `truncation` may be auto",
        "conversation": "use `previous_response_id`, or send the items themselves",
        "moderation": "this server has no model for it",
        "prompt": "this server keeps no prompts, so send `instructions`",
    }
    refused = tuple(remedies)

    input: Annotated[Items, BeforeValidator(with_types, json_schema_input_type=str | Items)] = []
    instructions: str | None = None
    previous_response_id: Name | None = None
    store: bool = True
    max_output_tokens: Positive | None = None
    tools: ToolList = []
    tool_choice: Choosing = "auto"
    parallel_tool_calls: bool = True
    max_tool_calls: Count | None = None
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    thinking_token_budget: Budget | None = None
    include: Many[Name] = []
    top_logprobs: Count = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    prompt_cache_options: CacheOptions = CacheOptions()
    metadata: dict[str, str] = {}

    @property
    def wants_logprobs(self) -> bool:
        return LOGPROBS in self.include or self.top_logprobs > 0

    def steady_fields(self) -> JsonObject:
        return self.model_dump(include=_STEADY_FIELDS, by_alias=True)

    def changing_fields(self) -> JsonObject:
        return self.model_dump(include=_CHANGING_FIELDS)

    def as_chat(self) -> JsonObject:
        """Returns the fields that do not depend on the conversation."""
        verbosity = {"verbosity": self.text.verbosity} if self.text.verbosity else {}
        budget = self.reasoning.max_tokens if self.thinking_token_budget is None else self.thinking_token_budget
        return {
            "add_generation_prompt": True,
            "max_tokens": 0 if self.prompt_cache_options.prewarm else self.max_output_tokens,
            "parallel_tool_calls": self.parallel_tool_calls,
            "thinking_token_budget": budget,
            "logprobs": self.wants_logprobs,
            "top_logprobs": self.top_logprobs,
            "chat_template_kwargs": verbosity | self.chat_template_kwargs,
        }
