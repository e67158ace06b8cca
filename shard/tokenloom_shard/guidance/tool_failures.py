"""Finds the tools that keep a grammar from compiling. A strict one is named in the error, and any other is loosened."""

import json
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.guidance.schemas.parts import subschemas
from tokenloom_text.schema_keywords import Schema

NAME = "x-tool"  # in the schema of a tool's arguments
_COSTLY_KEYWORDS = ("pattern", "format", "multipleOf", "minLength", "maxLength", "minItems", "maxItems")

Node = dict[str, Any]  # of a structural tag
Compiled = TypeVar("Compiled")


def compile_with_tools(grammar: pb.Grammar, compile_: Callable[[pb.Grammar], Compiled]) -> Compiled:
    """Compile a grammar that may hold tools. Both this and `compile_` raise `ValueError`."""
    try:
        return compile_(grammar)
    except ValueError as error:
        if f'"{NAME}"' not in grammar.structural_tag:
            raise
        failure = error
    try:
        tag = json.loads(grammar.structural_tag)
    except RecursionError:
        raise ValueError("it nests too deeply") from None

    def compile_part(part: Node) -> Compiled:
        changed = pb.Grammar()
        changed.CopyFrom(grammar)
        changed.structural_tag = json.dumps(part)
        return compile_(changed)

    nodes = list(_tool_nodes(tag))
    has_changed = False
    for node in nodes:
        has_changed |= _make_compile(node, compile_part)
    # Each tool now compiles alone, but they may be too large together.
    lenient = sorted(filter(_is_lenient, nodes), key=lambda node: len(json.dumps(node)))
    while True:
        if has_changed:
            try:
                return compile_part(tag)
            except ValueError as error:
                failure = error
        if not lenient:
            raise failure
        for node in lenient[len(lenient) // 2 :]:
            node["json_schema"] = _any_object(node["json_schema"])
        del lenient[len(lenient) // 2 :]
        has_changed = True


def _make_compile(node: Node, compile_part: Callable[[Node], object]) -> bool:
    """Loosen one tool's schema no further than it takes to compile, and say whether that was needed."""
    schema = node["json_schema"]
    is_loosened = False
    for loosen in (_without_costly_keywords, _any_object):
        try:
            compile_part({"format": {"type": "tag", "begin": "", "content": node, "end": ""}})
        except ValueError as error:
            if not _is_lenient(node):
                raise ValueError(f"in the tool `{str(schema[NAME])[:256]}`: {error}") from None
            node["json_schema"] = loosen(schema)
            is_loosened = True
        else:
            break
    return is_loosened


def _without_costly_keywords(schema: Schema) -> Schema:
    for part in subschemas(schema):
        for keyword in _COSTLY_KEYWORDS:
            part.pop(keyword, None)
    return schema


def _any_object(schema: Schema) -> Schema:
    return {"type": "object", "x-guidance": schema["x-guidance"]}


def _is_lenient(node: Node) -> bool:
    options = node["json_schema"].get("x-guidance")
    return isinstance(options, dict) and bool(options.get("lenient"))


def _tool_nodes(tag: object) -> Iterator[Node]:
    waiting = [tag]
    while waiting:
        node = waiting.pop()
        if isinstance(node, list):
            waiting += reversed(node)
        elif isinstance(node, dict) and node.get("type") != "json_schema":
            waiting += node.values()
        elif isinstance(node, dict) and isinstance(node.get("json_schema"), dict) and NAME in node["json_schema"]:
            yield node
