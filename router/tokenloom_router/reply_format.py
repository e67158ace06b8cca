"""What a chat reply may hold, as data. The grammar and the streaming parser are both made from it.

The formats themselves are listed in `prompts/tool_formats.py`.
"""

import json
import re
from dataclasses import dataclass
from typing import Any, Literal

THINK = "<think>"
END_THINK = "</think>"

Messages = list[dict[str, Any]]
Reasoning = Literal[
    "none",
    "possible",  # the reply may open with THINK
    "begun",  # the prompt has opened it
]
TextPlace = Literal[
    "before_calls",  # any text, and then tool calls if the model wants
    "or_calls",  # either text or tool calls
    "none",  # only tool calls
]

_MARKER = re.compile(r"<.+?>|\[\w+\]")


@dataclass(frozen=True)
class ToolFormat:
    """How a model writes tool calls.

    They end a reply: one of the `openings`, then NAME `middle` ARGUMENTS for each, with `separator` between them, and
    then `closing`. The arguments are a JSON object.
    """

    name: str  # as --tool-call-parser has it
    marker: str  # begins every opening, and may follow text; without one, tool calls are the whole reply
    openings: tuple[str, ...]
    middle: str
    separator: str | None  # None: a reply has one tool call at most
    closing: str

    def write(self, tool_calls: Messages) -> str:
        """Returns the text of tool calls that are given in OpenAI's form."""
        functions = [tool_call["function"] for tool_call in tool_calls]
        written = [one["name"] + self.middle + json.dumps(one["arguments"], ensure_ascii=False) for one in functions]
        return self.openings[0] + (self.separator or "").join(written) + self.closing


@dataclass(frozen=True)
class Layout:
    """What one reply may hold. A grammar keeps tool calls to their format, so the parser need not be lenient."""

    reasoning: Reasoning = "none"
    hides_reasoning: bool = False
    tool_format: ToolFormat | None = None  # None: the reply has no tool calls
    text: TextPlace = "before_calls"
    custom_tools: frozenset[str] = frozenset()  # the names of the tools whose input is plain text

    def markers(self) -> list[str]:
        """Returns what the parser must see, even if it is a special token."""
        texts = []
        if self.reasoning != "none":
            texts += [THINK, END_THINK]
        if self.tool_format:
            texts += [*self.tool_format.openings, self.tool_format.middle, self.tool_format.closing]
        return [marker for text in texts for marker in _MARKER.findall(text)]
