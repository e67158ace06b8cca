"""The one grammar of a chat reply that may reason, answer and call tools, as a structural tag in xgrammar's form.

The grammar engine's lexer is greedy and never goes back, so free text would swallow the beginning of any marker that
competes with it. Hence whitespace before free text is a lexeme of its own, and a tool's name is one lexeme with the
strings around it.
"""

from collections.abc import Sequence
from typing import Any

from tokenloom_router.reply_format import Layout, Span, ToolFormat
from tokenloom_router.reply_format.patterns import GAP, Either, Pattern, Slot, Varying, has_name
from tokenloom_router.workers import giving_way
from tokenloom_text.notations import arguments_node

Node = dict[str, Any]  # of a structural tag

_BLANKS = [" ", "\n"]
_ANY_BLANKS = Varying("", r"[ \n]*")
_NEWLINES = Varying("", r"\n{0,3}")  # before an answer that must fit a grammar; the parser drops them


def reply_node(layout: Layout, answer: Node | None) -> Node:
    """Returns the grammar of a whole reply. `answer` is what the client asked of its text, if anything."""
    return _Writer(layout, answer).reply()


class _Writer:
    """Writes the parts of one reply's grammar. The tools' schemas are large, so they appear in it only once."""

    def __init__(self, layout: Layout, answer: Node | None) -> None:
        self._layout = layout
        self._framing = layout.framing
        self._format = layout.tool_format
        self._answer = answer
        self._marker = self._format.marker if self._format else ""
        self._has_free_text = answer is None and layout.text == "before_calls"

    def reply(self) -> Node:
        """Returns the replies that have calls, and those that have none."""
        start = [*self._closed_reasoning(), *self._next_message(), *self._closed_text()]
        options = []
        if self._format and self._layout.schemas:
            options.append(_sequence(self._way_to_calls(self._format, start), self._calls(self._format)))
        if endings := self._endings_without_calls():
            options.append(_sequence(*start, _either(*endings)))
        return _either(*options)

    def _header(self) -> list[Node]:
        return [_optional(_constant(self._framing.header))] if self._framing.header else []

    # Reasoning

    def _closed_reasoning(self) -> list[Node]:
        if self._layout.reasoning == "none":
            return []
        reasoning = _sequence(*self._reasoning_start(), self._rest_of_reasoning())
        return [reasoning if self._layout.reasoning == "begun" else _optional(reasoning)]

    def _reasoning_start(self) -> list[Node]:
        if self._layout.reasoning == "begun":
            return []
        # Whitespace that only reasoning may follow would force it on a model, so there it is only the template's own.
        lead = _nodes((GAP,)) if self._answer is None else [_optional(_constant(self._framing.lead))]
        return [*self._header(), *lead, _constant(self._layout.reasoning_markers.start)]

    def _rest_of_reasoning(self) -> Node:
        return _sequence(self._reasoning_until(self._layout.reasoning_markers.end), *_nodes((_NEWLINES,)))

    def _reasoning_until(self, end: str) -> Node:
        banned = [self._layout.reasoning_markers.end]
        if self._format and self._format.ends_reasoning:
            banned.append(self._marker)
        return _tag("", _any_text(banned), [end])

    def _next_message(self) -> list[Node]:
        """Returns the header, if each span is a message. Any message may be more reasoning, unless it has a budget."""
        header = self._header()
        if not header or self._layout.reasoning == "none" or self._layout.has_budget:
            return header
        reasoning = _sequence(_constant(self._layout.reasoning_markers.start), self._rest_of_reasoning(), *header)
        return [*header, {"type": "star", "content": reasoning}]

    # Text

    def _endings_without_calls(self) -> list[Node]:
        if not self._has_free_text:
            if self._answer is None or self._layout.text == "none":
                return []
            return [self._constrained_answer(span, self._answer) for span in self._framing.answers]
        endings = [*map(self._last_text, self._framing.texts), self._ending()]
        if self._format and self._layout.schemas and self._format.no_calls:
            text = self._text(Span(), self._last_ends())
            endings.append(_sequence(self._way_to_marker(self._format), *_nodes(self._format.no_calls), text))
        return endings

    def _closed_text(self) -> list[Node]:
        """Returns the optional free text whose span is closed, so that calls or another message may follow it."""
        spans = [self._text(span, [span.end]) for span in self._framing.texts if span.end]
        if not spans or not self._has_free_text:
            return []
        return [_optional(_sequence(_either(*spans), *_nodes((GAP,)), *self._next_message()))]

    def _last_text(self, span: Span) -> Node:
        """Returns text that runs to the end of the reply, and cannot be taken for a call."""
        ends = self._last_ends()
        text = self._text(span, ends)
        if span.start or not self._format or not self._format.is_known_by_name:
            return text
        names = [f"{name}(" for name in self._layout.schemas]
        no_call = _tag("", _any_text(self._banned(span), names), ends)
        return _either(text, _sequence(*_nodes((GAP, *self._format.beginning)), no_call))

    def _text(self, span: Span, ends: Sequence[str]) -> Node:
        """Returns the span's start, any text, and one of the ends."""
        if span.start:
            return _sequence(*_nodes((GAP,)), _tag(span.start, _any_text(self._banned(span)), ends))
        other_starts = [other.start for other in self._framing.texts if other.start]
        other_starts += self._format.bare_openings if self._format else ()
        text = _any_text(self._banned(span), [*_BLANKS, *other_starts])
        return _sequence(*_nodes((_ANY_BLANKS,)), _tag("", text, ends))

    def _banned(self, span: Span) -> list[str]:
        """Returns the markers that the parser would act on in this text. Reasoning comes first, or not at all."""
        banned = [self._marker, *self._layout.call_markers, self._framing.ending, span.end]
        if self._layout.reasoning == "possible":
            banned.append(self._layout.reasoning_markers.start)
        return [text for text in dict.fromkeys([*banned, *self._framing.stray_markers]) if text]

    def _constrained_answer(self, span: Span, answer: Node) -> Node:
        start = _nodes((span.start, _NEWLINES)) if span.start else []
        if not span.end:
            return _sequence(*start, _tag("", answer, self._last_ends()))
        ends = [span.end, "\n" + span.end, span.end + self._framing.ending, *self._last_ends()]
        return _sequence(*start, _tag("", answer, ends))

    def _last_ends(self) -> list[str]:
        return [self._framing.ending, ""]

    def _ending(self) -> Node:
        return _optional(_constant(self._framing.ending))

    # Tool calls

    def _way_to_calls(self, tool_format: ToolFormat, start: list[Node]) -> Node:
        """Returns all that comes before the first call's head. `start` is the reasoning and any closed text."""
        opening = _nodes(tool_format.opening)
        after_start = [_sequence(self._way_to_marker(tool_format), *opening)]
        if self._has_free_text and tool_format.short_marker:
            after_start += [self._text(span, [tool_format.short_marker]) for span in self._framing.texts]
        ways = [_sequence(*start, _either(*after_start))]
        if tool_format.ends_reasoning and self._layout.reasoning != "none":
            ways.append(_sequence(*self._reasoning_start(), self._reasoning_until(self._marker), *opening))
        return _either(*ways)

    def _way_to_marker(self, tool_format: ToolFormat) -> Node:
        """Returns any text before the calls, and their marker."""
        beginning = tool_format.beginning[:1]
        # Whitespace that an answer may not begin with would force a call on a model that meant to answer.
        first = _nodes(beginning if self._layout.text == "or_calls" else (GAP, *beginning))
        ways = [_sequence(*first)]
        for span in self._framing.texts:
            if self._has_free_text and self._marker:
                ways.append(self._text(span, [self._marker]))
            elif not self._has_free_text and (span.end or (span.start and self._marker)):
                # Some models write a span even if it is empty. Only a marker can come before its end.
                end = _sequence(_constant(span.end), *self._header())
                ways.append(_sequence(_constant(span.start), _optional(end) if self._marker else end, *first))
        return _either(*ways)

    def _calls(self, tool_format: ToolFormat) -> Node:
        """Returns the rest of the reply, from the first call's head on."""
        head = tool_format.head
        if self._layout.has_budget and tool_format.budgeted_head:
            head = tool_format.budgeted_head  # or a model that set out to reason again would be left with only a call
        shared, own = _split_before_name(head)
        each_tool = []
        for name, schema in giving_way(self._layout.schemas.items()):
            arguments = arguments_node(tool_format.notation, schema, name in self._layout.strict_tools)
            each_tool.append(_sequence(*_nodes(own, name), arguments))
        call = _sequence(*_nodes(shared), _either(*each_tool), *_nodes(tool_format.tail))
        if self._layout.is_parallel and tool_format.separator is not None:
            call = {"type": "plus", "content": call, "separator": _sequence(*_nodes(tool_format.separator))}

        text = self._text(Span(), self._last_ends())
        is_text_after = self._has_free_text and tool_format.has_text_after
        after = text if is_text_after else _sequence(*_nodes((GAP,)), self._ending())
        return _sequence(call, *_nodes(tool_format.closing), after)


def _split_before_name(head: Pattern) -> tuple[Pattern, Pattern]:
    """Returns the beginning that all tools share, and the rest, which begins with any string just before the name."""
    start = next(index for index, part in enumerate(head) if has_name(part))
    if start > 0 and isinstance(head[start - 1], str):
        start -= 1
    return head[:start], head[start:]


def _nodes(pattern: Pattern, name: str = "") -> list[Node]:
    """Translates a pattern. The name is joined with the strings next to it, and those with one another."""
    nodes: list[Node] = []
    for part in pattern:
        match part:
            case Varying():  # a regex that stood directly before a constant would be one lexeme with it
                nodes.append({"type": "or", "elements": [{"type": "regex", "pattern": part.regex}]})
            case Either():
                nodes.append(_either(*(_sequence(*_nodes(option, name)) for option in part.options)))
            case _:
                text = name if isinstance(part, Slot) else part
                if nodes and nodes[-1]["type"] == "const_string":
                    text = nodes.pop()["value"] + text
                nodes.append(_constant(text))
    return nodes


def _any_text(excludes: Sequence[str] = (), excludes_first: Sequence[str] = ()) -> Node:
    return {"type": "any_text", "excludes": excludes, "excludes_first": excludes_first}


def _tag(begin: str, content: Node, ends: Sequence[str]) -> Node:
    return {"type": "tag", "begin": begin, "content": content, "end": list(dict.fromkeys(ends))}


def _sequence(*nodes: Node) -> Node:
    if len(nodes) < 2:
        return nodes[0] if nodes else _constant("")
    return {"type": "sequence", "elements": nodes}


def _either(*nodes: Node) -> Node:
    return nodes[0] if len(nodes) == 1 else {"type": "or", "elements": nodes}


def _optional(node: Node) -> Node:
    return node if node == _constant("") else {"type": "optional", "content": node}


def _constant(text: str) -> Node:
    return {"type": "const_string", "value": text}
