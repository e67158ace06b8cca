"""Has a chat template write a small conversation with a tool call, and recognises a format in what it writes."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from tokenloom_router.arguments.readers import Reader
from tokenloom_router.prompts.formats.tool_prompt import Habits, fitted_history
from tokenloom_router.prompts.templates.chat_template import ChatTemplate, TemplateRefused
from tokenloom_router.reply_format import Messages, ToolFormat
from tokenloom_router.reply_format.description import IdStyle
from tokenloom_router.reply_format.patterns import compiled

_NAME = "probe_tool"
_CITY = "Zanzibar"
_ARGUMENTS = {"city": _CITY, "days": 2}
_SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "A."}, "days": {"type": "integer", "description": "B."}},
    "required": ["city"],
}
_TOOL = {"type": "function", "function": {"name": _NAME, "description": "A probe.", "parameters": _SCHEMA}}
TOOL_CALL = {"id": "probe0001", "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}

_QUESTION = {"role": "user", "content": "Hi"}
_ANSWER = "Marmalade"
_RESULT: dict[str, Any] = {"role": "tool", "tool_call_id": TOOL_CALL["id"], "content": "Drizzle"}
_THOUGHTS = dict.fromkeys(("reasoning", "reasoning_content", "thinking"), "Hm.")
_ANSWERING = {"role": "assistant", "content": _ANSWER, **_THOUGHTS}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [TOOL_CALL], **_THOUGHTS}


@dataclass(frozen=True)
class Sample:
    """A conversation with a tool call, as the template wrote it when it was given one with these habits."""

    habits: Habits
    ids: IdStyle
    text: str


class Prober:
    """Renders the probes of one template, with the operator's default variables."""

    def __init__(self, template: ChatTemplate, variables: dict[str, Any]) -> None:
        self._template = template
        self._variables = variables
        self.prompt_with_tools = self._render([_QUESTION], tools=[_TOOL], add_generation_prompt=True)
        self.lists_tools = _NAME in self.prompt_with_tools
        self._tools = [_TOOL] if self.lists_tools else None

    def prompt(self) -> str:
        return self._render([_QUESTION], add_generation_prompt=True, enable_thinking=True)

    def reasoned_reply(self) -> str:
        """Returns the prompt, followed by a reply that has reasoning and an answer."""
        return self._render([_QUESTION, _ANSWERING], enable_thinking=True)

    def before_answer(self) -> str:
        """Returns all that the template writes before the text of a reply that could have called a tool."""
        text = self._render([_QUESTION, _ANSWERING], tools=self._tools)
        return text.partition(_ANSWER)[0]

    def samples(self) -> Iterator[Sample]:
        """Yields what the template writes of a tool call, for each form of one that it writes at all."""
        for calls in ("objects", "strings"):
            for needs_no_content in (False, True):
                habits = Habits(lists_tools=self.lists_tools, calls=calls, needs_no_content=needs_no_content)
                for ids in ("nine_characters", "name_and_index"):  # the first does for a template that takes any
                    sample = self.sample(habits, ids)
                    if _CITY in sample.text:
                        yield sample

    def sample(self, habits: Habits, ids: IdStyle, tool_format: ToolFormat | None = None) -> Sample:
        """Renders a call and its result, and notes in the habits whether the template writes results."""
        messages = fitted_history([_QUESTION, _CALLING, _RESULT], habits, ids, tool_format)
        text = self._render(messages, tools=self._tools)
        if _RESULT["content"] in text:
            return Sample(habits, ids, text)
        return Sample(replace(habits, writes_results=False), ids, self._render(messages[:-1], tools=self._tools))

    def _render(self, messages: Messages, **variables: Any) -> str:
        try:
            return self._template.render_as_is(messages, {"add_generation_prompt": False} | self._variables | variables)
        except TemplateRefused:
            return ""


def find_call(text: str, tool_format: ToolFormat) -> range | None:
    """Returns where the text has the probe's call, whole and in this format."""
    for head in compiled((*tool_format.beginning, *tool_format.head)).finditer(text):
        if head["name"] != _NAME:
            continue
        reader = Reader(tool_format.notation, _SCHEMA)
        arguments = reader.add(text[head.end() :], is_last=True)
        if reader.rest is None or not _are_the_probes(arguments):
            continue
        if tail := compiled((*tool_format.tail, *tool_format.closing)).match(reader.rest):
            return range(head.start(), len(text) - len(reader.rest) + tail.end())
    return None


def _are_the_probes(arguments: str) -> bool:
    try:
        return bool(json.loads(arguments) == _ARGUMENTS)
    except ValueError:
        return False
