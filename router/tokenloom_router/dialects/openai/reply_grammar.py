"""The one grammar of a chat reply that may reason, answer and call tools, as a structural tag in xgrammar's form."""

from typing import Any

from tokenloom_proto.errors import InvalidRequest
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.dialects.common.guidance import as_text
from tokenloom_router.dialects.openai.tools import FunctionTool
from tokenloom_router.http.json_body import read_value
from tokenloom_router.reply_format import END_THINK, THINK, Layout, Reasoning, ToolFormat

Node = dict[str, Any]  # of a structural tag


def reply_grammar(
    layout: Layout, tools: list[FunctionTool], is_parallel: bool, answer: pb.Grammar | None, field: str
) -> pb.Grammar:
    """`answer` is what the body's `field` asked of the text. A tool format without tools rules tool calls out."""
    tool_format = layout.tool_format
    banned = [THINK] if layout.reasoning == "possible" else []  # reasoning comes first, or not at all
    if answer:
        node = _answer(answer, field)
    else:
        assert tool_format
        node = _text_without_tool_calls(tool_format, banned)
    if tool_format and tools:
        tool_calls = _tool_calls(tool_format, tools, is_parallel)
        if layout.text == "none":
            node = tool_calls
        elif layout.text == "or_calls":
            node = _either([tool_calls, node])
        else:
            node = _text_and_then(tool_calls, tool_format.marker, banned)
    node = _after_reasoning(node, layout.reasoning)

    grammar = pb.Grammar(structural_tag=as_text({"type": "structural_tag", "format": node}))
    if answer and answer.HasField("whitespace_pattern"):
        grammar.whitespace_pattern = answer.whitespace_pattern
    return grammar


def _answer(grammar: pb.Grammar, field: str) -> Node:
    kind = grammar.WhichOneof("kind")
    if kind == "regex":
        return {"type": "regex", "pattern": grammar.regex}
    if kind == "ebnf":
        return {"type": "grammar", "grammar": grammar.ebnf}
    if kind == "choices":
        return _either([_constant(text) for text in grammar.choices.texts])
    try:
        value = read_value((grammar.json_schema or grammar.structural_tag).encode())
    except ValueError as error:
        raise InvalidRequest(f"is not valid JSON: {error}", field) from None
    if kind == "structural_tag":
        return {"type": kind} | (value if isinstance(value, dict) else {})
    return _json(value)


def _text_without_tool_calls(tool_format: ToolFormat, banned: list[str]) -> Node:
    """A marker is banned everywhere. Without one, only the start of a reply can be taken for a tool call."""
    if tool_format.marker:
        return {"type": "any_text", "excludes": [*banned, tool_format.marker], "excludes_first": []}
    return {"type": "any_text", "excludes": banned, "excludes_first": tool_format.openings}


def _tool_calls(tool_format: ToolFormat, tools: list[FunctionTool], is_parallel: bool) -> Node:
    openings = _either([_constant(opening.removeprefix(tool_format.marker)) for opening in tool_format.openings])
    tool_calls = {
        "type": "tags_with_separator",
        "tags": [_tag(tool.name + tool_format.middle, _json(tool.enforced_schema()), end="") for tool in tools],
        "separator": tool_format.separator or "",
        "at_least_one": True,
        "stop_after_first": not (is_parallel and tool_format.separator),
    }
    return _tag(tool_format.marker, _sequence([openings, tool_calls]), tool_format.closing)


def _text_and_then(tag: Node, trigger: str, banned: list[str]) -> Node:
    """Allows any text, up to the trigger if that comes. The tag then follows, and ends the reply."""
    return {
        "type": "triggered_tags",
        "triggers": [trigger],
        "tags": [tag],
        "excludes": banned,
        "stop_after_first": True,
    }


def _after_reasoning(node: Node, reasoning: Reasoning) -> Node:
    if reasoning == "none":
        return node
    text = {"type": "any_text", "excludes": [END_THINK]}
    end = END_THINK + "\n\n"
    if reasoning == "begun":
        return _sequence([_tag("", text, end), node])
    return _sequence([{"type": "optional", "content": _tag(THINK, text, end)}, node])


def _tag(begin: str, content: Node, end: str) -> Node:
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def _sequence(nodes: list[Node]) -> Node:
    return {"type": "sequence", "elements": nodes}


def _either(nodes: list[Node]) -> Node:
    return {"type": "or", "elements": nodes}


def _constant(text: str) -> Node:
    return {"type": "const_string", "value": text}


def _json(schema: object) -> Node:
    return {"type": "json_schema", "json_schema": schema}
