"""What a chat reply may hold, as data. The grammar and the streaming parser are both made from it."""

import json
import re
from dataclasses import dataclass
from typing import Any, Literal

THINK, END_THINK = "<think>", "</think>"

Reasoning = Literal["none", "possible", "begun"]  # begun: by the prompt
Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class CallFormat:
    """Calls end a reply: an opening, then NAME `middle` ARGUMENTS with `separator` between calls, then `closing`."""

    name: str
    marker: str  # begins every opening, and may follow text; without one, calls are the whole reply
    openings: tuple[str, ...]
    middle: str
    separator: str | None  # None: a reply has one call at most
    closing: str

    def write(self, calls: Messages) -> str:
        functions = [call["function"] for call in calls]
        written = [one["name"] + self.middle + json.dumps(one["arguments"], ensure_ascii=False) for one in functions]
        return self.openings[0] + (self.separator or "").join(written) + self.closing


@dataclass(frozen=True)
class Layout:
    """What a reply may hold. A grammar keeps calls to their format, so the parser need not be lenient."""

    reasoning: Reasoning = "none"
    hides_reasoning: bool = False
    calls: CallFormat | None = None
    text: Literal["before_calls", "or_calls", "none"] = "before_calls"

    def markers(self) -> list[str]:
        """What the parser must see, even if it is a special token."""
        texts = [THINK, END_THINK] * (self.reasoning != "none")
        texts += [*self.calls.openings, self.calls.middle, self.calls.closing] if self.calls else []
        return [marker for text in texts for marker in re.findall(r"<.+?>|\[\w+\]", text)]
