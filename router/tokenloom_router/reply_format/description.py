"""The description of a reply format. Its two halves are apart because makers combine them freely."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from tokenloom_router.reply_format import patterns
from tokenloom_router.reply_format.patterns import Pattern
from tokenloom_text.notations import JSON, Notation

Messages = list[dict[str, Any]]
IdStyle = Literal[
    "any",
    "nine_characters",  # letters and digits
    "name_and_index",  # functions.weather:0
]


@dataclass(frozen=True)
class Span:
    """The markers around reasoning or text. Without a start it needs no marker, and without an end it runs on."""

    start: str = ""
    end: str = ""
    odd_start: Pattern = ()  # other starts, which no grammar allows but a model without one may write


PLAIN = Span()


@dataclass(frozen=True, kw_only=True)
class Framing:
    """How a model sets off its reasoning and its text. A reply is reasoning, then text, and then tool calls."""

    names: tuple[str, ...]  # as --reasoning-parser has them; the first is ours
    reasonings: tuple[Span, ...] = ()  # the usual one, and any others that a prompt may open
    answers: tuple[Span, ...] = (PLAIN,)  # the ways to write the answer, the usual one first
    preamble: Span | None = None  # for text before tool calls, if that is not marked as an answer is
    header: str = ""  # where each span or call is a message, what begins one; the prompt may hold the first
    ending: str = ""  # may close the reply; often it is an end-of-sequence token
    lead: str = ""  # whitespace that the template writes between the prompt and the reasoning
    has_stray_reasoning: bool = False  # without a grammar, reasoning may come anywhere, even if it is turned off
    turn: Span | None = None  # around the model's turn, if its template may close that and fail to open the next
    signs: tuple[str, ...] = ()  # a template that has all of these texts has this framing

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def texts(self) -> tuple[Span, ...]:
        return (*self.answers, self.preamble) if self.preamble else self.answers

    @property
    def stray_markers(self) -> tuple[str, ...]:
        """The markers of reasoning that may turn up within text."""
        return (self.reasonings[0].start, self.reasonings[0].end) if self.has_stray_reasoning else ()

    @property
    def bare_text(self) -> Span | None:
        """The span of text that begins with no marker, if there may be such text."""
        return next((span for span in self.answers if not span.start), None)


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """How a model writes tool calls.

    They are `marker` and `opening`; then for each call `head`, its arguments and `tail`, with `separator` between
    calls; and then `closing`. A format is of one of three kinds:

    - With a `marker`, calls may follow any text.
    - With a `framing`, they are messages of their own, known by their heads.
    - With `bare_openings`, they are the whole reply, which is text unless it begins as they do.
    """

    names: tuple[str, ...]  # as --tool-call-parser has them; the first is ours
    marker: str = ""
    framing: Framing | None = None
    bare_openings: tuple[str, ...] = ()  # every spelling, the usual one first
    is_known_by_name: bool = False  # text may begin with a bare opening too, unless a tool's name and "(" follow

    opening: Pattern = ()
    head: Pattern  # holds NAME
    budgeted_head: Pattern | None = None  # its spellings that do not begin as reasoning does, if some do
    notation: Notation = JSON
    tail: Pattern = ()
    separator: Pattern | None  # None: a reply has one call at most
    closing: Pattern = ()

    no_calls: Pattern | None = None  # may follow the marker, to say that no tool fits; text may follow it
    short_marker: str = ""  # the end of the opening, which a model may write with nothing before it
    ends_reasoning: bool = False  # whether the marker does; other models quote it while they reason
    has_text_after: bool = False  # whether text may follow the calls
    ids: IdStyle = "any"  # which ids the template needs in a history
    signs: tuple[str, ...] = ()  # all of these show the format in a template that lists tools but writes no calls

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def beginning(self) -> Pattern:
        """All that comes before the first call's head."""
        first = patterns.either(*self.bare_openings) if self.bare_openings else self.marker
        return (first, *self.opening)

    def bare_starts(self, tool_names: Iterable[str]) -> list[str]:
        """Returns the texts which, at the start of a reply, make it a call."""
        if not self.is_known_by_name:
            return list(self.bare_openings)
        return [f"{opening}{name}(" for name in tool_names for opening in self.bare_openings]

    def strings(self) -> list[str]:
        """Returns the fixed texts, which may hold special tokens."""
        parts = (*self.beginning, *self.head, *self.tail, *(self.separator or ()), *self.closing)
        return [*patterns.strings(parts), *self.notation.texts()]

    def write(self, tool_calls: Messages) -> str:
        """Returns the usual text of tool calls that are given in OpenAI's form, with their arguments parsed."""
        written = []
        for index, tool_call in enumerate(tool_calls):
            function = tool_call["function"]
            head = patterns.write(self.head, function["name"], index)
            written.append(head + self.notation.write(function["arguments"]) + patterns.write(self.tail))
        beginning = patterns.write(self.beginning)
        closing = patterns.write(self.closing)
        if self.separator is None:
            return "\n".join(beginning + call + closing for call in written)
        return beginning + patterns.write(self.separator).join(written) + closing
