"""Anthropic's messages, and the chat messages that they mean."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel

from tokenloom_router.dialects.anthropic.blocks import (
    FROM_STRING,
    SPEAKING_BLOCKS,
    Block,
    CompactionBlock,
    PassedOverBlock,
    ToolChangeBlock,
)
from tokenloom_router.dialects.common.fields import JsonObject, Many
from tokenloom_router.dialects.openai.via_chat import as_earlier
from tokenloom_router.workers import giving_way

SUMMARY_HEADING = "A summary of the conversation so far:"


class TurnConfig(BaseModel):
    effort: str | None = None


class Turn(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Many[Block], FROM_STRING] | None = None
    clear_at: Literal["never", "next_user_message"] | None = None
    output_config: TurnConfig | None = None


def blocks_of(turns: list[Turn]) -> Iterator[Any]:
    for turn in giving_way(turns):
        yield from turn.content or []


def chat_messages(turns: list[Turn]) -> list[JsonObject]:
    """Returns a chat message for each block that the model is to read."""
    last_user = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=-1)
    messages: list[JsonObject] = []
    for index, turn in enumerate(giving_way(turns)):
        if turn.clear_at == "next_user_message" and index < last_user:
            continue
        said = []
        for block in turn.content or []:
            if isinstance(block, CompactionBlock) and block.content:  # it stands for everything before it
                messages = []
                said = [{"role": "user", "content": f"{SUMMARY_HEADING}\n{block.content}"}]
            elif isinstance(block, SPEAKING_BLOCKS):
                said.append(block.as_chat())
            elif not isinstance(block, CompactionBlock | ToolChangeBlock | PassedOverBlock):
                said.append({"role": turn.role, "content": block.as_content()})
        if not said and turn.role != "system":  # the roles still take turns
            said = [{"role": turn.role, "content": ""}]
        messages += map(as_earlier, said) if turn.role == "user" and index < last_user else said
    return messages
