"""The chat body that a Responses body means, given its whole conversation."""

from collections.abc import Sequence

from tokenloom_router.dialects.common.fields import JsonObject
from tokenloom_router.dialects.openai.via_chat import as_earlier, merge_turns
from tokenloom_router.dialects.responses.body import ResponsesBody
from tokenloom_router.dialects.responses.items import ConfigurationItem, Item, ToolsItem
from tokenloom_router.dialects.responses.toolbox import Toolbox
from tokenloom_router.workers import giving_way


class Translation:
    """Holds the chat fields that a conversation decides. Make it off the event loop."""

    def __init__(self, body: ResponsesBody, items: Sequence[Item]) -> None:
        self.toolbox = Toolbox(body.tools)
        self._effort = body.reasoning.effort
        self._text_format = body.text.format
        for item in giving_way(items):
            self._apply(item)
        self._tool_fields = self.toolbox.as_chat(body.tool_choice)

        messages = [{"role": "system", "content": body.instructions}] if body.instructions else []
        for item in giving_way(items):
            messages += item.as_chat(self.toolbox)
        for index, message in enumerate(messages[: _newest_question(messages)]):
            if message["role"] == "user":
                messages[index] = as_earlier(message)
        self.messages = merge_turns(messages)
        if body.reasoning.context == "current_turn":
            for message in self.messages[: _newest_question(self.messages)]:
                message.pop("reasoning", None)

    def chat_fields(self, messages: list[JsonObject]) -> JsonObject:
        """`messages` are its own, or those of them that fit."""
        return self._tool_fields | {
            "messages": messages,
            "response_format": self._text_format.model_dump(by_alias=True) if self._text_format else None,
            "reasoning_effort": self._effort,
        }

    def _apply(self, item: Item) -> None:
        """Some items change the body's settings for the rest of the conversation."""
        if isinstance(item, ToolsItem):
            self.toolbox.add(item.tools, may_defer=item.type == "additional_tools")
        if not isinstance(item, ConfigurationItem):
            return
        if item.reasoning:
            self._effort = item.reasoning.effort
        if item.text:
            self._text_format = item.text.format
        if item.tools:
            self.toolbox.update(item.tools)


def _newest_question(messages: list[JsonObject]) -> int:
    """Returns the place of the user's last message."""
    return max((index for index, message in enumerate(messages) if message["role"] == "user"), default=0)
