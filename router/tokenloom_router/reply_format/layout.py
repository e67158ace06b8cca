"""What one chat reply may hold. Its grammar and its parser are both made from this, so they cannot disagree."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from tokenloom_router.reply_format.description import PLAIN, Framing, Span, ToolFormat
from tokenloom_router.reply_format.framings import THINK

Reasoning = Literal[
    "none",
    "possible",  # the reply may open with it
    "begun",  # the prompt has opened it
]
TextPlace = Literal[
    "before_calls",  # any text, and then tool calls if the model wants
    "or_calls",  # either an answer that fits the client's grammar, or tool calls
    "none",  # only tool calls
]

PROMPT_END_CHARACTERS = 200  # in which a template may have opened or closed a span


@dataclass(frozen=True)
class Layout:
    """One reply's format. A grammar keeps tool calls to theirs, so the parser need not be lenient about them."""

    reasoning: Reasoning = "none"
    hides_reasoning: bool = False
    has_budget: bool = False  # a thinking budget, which counts only the reply's first reasoning
    framing: Framing = THINK  # as the prompt leaves it
    tool_format: ToolFormat | None = None  # None: the request has no tools
    schemas: Mapping[str, dict[str, Any]] = field(default_factory=dict)  # of the tools that may be called, by name
    strict_tools: frozenset[str] = frozenset()
    custom_tools: frozenset[str] = frozenset()  # the names of the tools whose input is plain text
    text: TextPlace = "before_calls"
    is_parallel: bool = True  # whether there may be several calls

    @property
    def reasoning_markers(self) -> Span:
        return self.framing.reasonings[0]

    @property
    def reasoning_ends(self) -> list[str]:
        """The texts that end reasoning. A model may go on to a call without closing it."""
        ends = [self.reasoning_markers.end]
        if self.tool_format and self.schemas and self.tool_format.ends_reasoning:
            ends.append(self.tool_format.marker)
        return ends

    @property
    def call_markers(self) -> list[str]:
        """The texts with which calls may begin. The short one may do so only where text is free."""
        if not self.tool_format or not self.schemas or not self.tool_format.marker:
            return []
        markers = [self.tool_format.marker]
        if self.tool_format.short_marker and self.text == "before_calls":
            markers.append(self.tool_format.short_marker)
        return markers

    @property
    def is_plain(self) -> bool:
        """Whether the reply is its answer and nothing else, apart from tool calls."""
        return not self._may_hold_reasoning and self.framing.texts == (PLAIN,)

    @property
    def _may_hold_reasoning(self) -> bool:
        return self.reasoning != "none" or bool(self.framing.header) or self.framing.has_stray_reasoning

    def strings(self) -> list[str]:
        """Returns the fixed texts that the parser must see, even if they hold special tokens."""
        framing = self.framing
        spans = list(framing.texts)
        if self._may_hold_reasoning:
            spans += framing.reasonings
        texts = [framing.header, framing.ending, *(text for span in spans for text in (span.start, span.end))]
        if self.tool_format and self.schemas:
            texts += self.tool_format.strings()
        return [text for text in texts if text]


def state_after(prompt: str, framing: Framing, continued: str, is_new_message: bool) -> tuple[Reasoning, Framing]:
    """Says whether the reply to a prompt starts within reasoning, may open some, or has none, and how it is framed.

    `continued` is the beginning of the reply, if the client has written one. The prompt then ends with it.
    """
    end = prompt[-PROMPT_END_CHARACTERS:].rstrip()
    for span in framing.reasonings:
        if end.endswith(span.start) or continued.rfind(span.start) > continued.rfind(span.end):
            return "begun", replace(framing, reasonings=(span,))

    answer = framing.answers[0]
    if answer.start and (continued or end.endswith(answer.start)):
        return "none", replace(framing, answers=(Span(end=answer.end),))
    # Where messages end as reasoning does, that marker at the prompt's end is only the last message's.
    is_closed = not framing.header and end.endswith(tuple(span.end for span in framing.reasonings))
    return "possible" if framing.reasonings and is_new_message and not is_closed else "none", framing
