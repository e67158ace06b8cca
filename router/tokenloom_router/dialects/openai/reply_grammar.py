"""Puts the grammar that a client gave for an answer within the grammar of the whole chat reply."""

from tokenloom_proto.errors import InvalidRequest
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.dialects.common.guidance import as_text
from tokenloom_router.http.json_body import read_value
from tokenloom_router.prompts.formats.grammar import Node, reply_node
from tokenloom_router.reply_format import Layout


def reply_grammar(layout: Layout, answer: pb.Grammar | None = None, field: str = "") -> pb.Grammar:
    """`answer` is what the body's `field` asked of the text. A tool format without tools rules tool calls out."""
    node = reply_node(layout, _answer(answer, field) if answer else None)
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
        return {"type": "or", "elements": [{"type": "const_string", "value": text} for text in grammar.choices.texts]}
    try:
        value = read_value((grammar.json_schema or grammar.structural_tag).encode())
    except ValueError as error:
        raise InvalidRequest(f"is not valid JSON: {error}", field) from None
    if kind == "structural_tag":
        return {"type": kind} | (value if isinstance(value, dict) else {})
    return {"type": "json_schema", "json_schema": value}
