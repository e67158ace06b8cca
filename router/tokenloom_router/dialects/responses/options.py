"""The objects that set the form of a reply's text and its reasoning, in a body or in an update within its input."""

from typing import Literal

from pydantic import BaseModel, Field

from tokenloom_router.dialects.common.body import Fields
from tokenloom_router.dialects.common.fields import JsonObject, Name
from tokenloom_router.dialects.openai.thinking_budget import Budget


class TextFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    json_schema: JsonObject | None = Field(None, alias="schema")


class TextOptions(BaseModel):
    format: TextFormat | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class ReasoningOptions(BaseModel):
    effort: str | None = None
    summary: Name | None = None
    generate_summary: Name | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    max_tokens: Budget | None = Field(None, exclude=True)

    @property
    def wants_summary(self) -> bool:
        return (self.summary or self.generate_summary) not in (None, "none")
