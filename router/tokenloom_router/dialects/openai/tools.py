"""Tools in OpenAI's form, and the grammar of a reply that may reason and call them."""

from collections import Counter
from typing import Annotated, Any

from pydantic import AfterValidator, AliasChoices, BaseModel, BeforeValidator, Field

from tokenloom_proto.errors import InvalidRequest
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.dialects.common.body import Many, T
from tokenloom_router.dialects.common.guidance import as_text
from tokenloom_router.http.json_body import read_value
from tokenloom_router.reply_format import END_THINK, THINK, CallFormat, Layout

MAX_TOOLS = 1024
LENIENT = {"lenient": True, "coerce_one_of": True}  # llguidance then passes over the keywords that it lacks

Node = dict[str, Any]  # of a structural tag


def _check_object(schema: dict[str, Any]) -> dict[str, Any]:
    if schema.get("type", "object") != "object":
        raise ValueError("its type must be object")
    return schema


def _check_names(tools: list[Any]) -> list[Any]:
    for name, count in Counter(tool.name for tool in tools).items():
        if count > 1:
            raise ValueError(f"{count} are named {name}")
    return tools


def only(kind: str) -> BeforeValidator:
    """For tools. The other types are run by their vendor's servers, or take something other than JSON."""

    def check(tool: object) -> object:
        if isinstance(tool, dict) and tool.get("type") not in (None, kind):
            raise ValueError(f"a tool of type {str(tool['type'])[:50]} is not supported")
        return tool

    return BeforeValidator(check)


ToolName = Annotated[str, Field(pattern=r"^[\w.:/-]+$", max_length=256)]
Parameters = Annotated[dict[str, Any], AfterValidator(_check_object)]
Tools = Annotated[Many[T], Field(max_length=MAX_TOOLS), AfterValidator(_check_names)]


class FunctionTool(BaseModel):
    name: ToolName
    description: str | None = None
    parameters: Parameters | None = Field(None, validation_alias=AliasChoices("parameters", "arguments"))  # TGI's
    strict: bool | None = None

    def for_template(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description or "", "parameters": self._schema}
        return {"type": "function", "function": function}

    def arguments(self) -> Node:
        schema = {"type": "object"} | self._schema | {"x-guidance": {} if self.strict else LENIENT}
        listed, required = schema.get("properties"), schema.get("required", [])
        is_plain = not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties"}
        if is_plain and isinstance(listed, dict) and isinstance(required, list) and {*map(str, required)} <= {*listed}:
            schema.setdefault("additionalProperties", False)  # a function has no use for made-up arguments
        return {"type": "json_schema", "json_schema": schema}

    @property
    def _schema(self) -> dict[str, Any]:
        return self.parameters or {"type": "object", "properties": {}}


class ChatTool(BaseModel):
    function: FunctionTool

    @property
    def name(self) -> str:
        return self.function.name


class ToolReference(BaseModel):
    name: str


class NamedTool(BaseModel):
    function: ToolReference


def reply_grammar(
    layout: Layout, tools: list[FunctionTool], is_parallel: bool, answer: pb.Grammar | None, field: str
) -> pb.Grammar:
    """`answer` is what `field` asked of the text. With a call format and no tools, calls are ruled out."""
    form, banned = layout.calls, [THINK] * (layout.reasoning == "possible")
    if answer:
        node = _as_node(answer, field)
    else:
        assert form
        anywhere, first = ([form.marker], ()) if form.marker else ([], form.openings)
        node = {"type": "any_text", "excludes": banned + anywhere, "excludes_first": first}
    if form and tools:
        calls = _calls(form, tools, is_parallel)
        node = {
            "none": calls,
            "or_calls": _either([calls, node]),
            "before_calls": _triggered(form.marker, calls, banned),
        }[layout.text]
    if layout.reasoning != "none":
        text = {"type": "any_text", "excludes": [END_THINK]}
        thought = _tag(THINK if banned else "", text, END_THINK + "\n\n")
        node = {"type": "sequence", "elements": [{"type": "optional", "content": thought} if banned else thought, node]}
    whitespace = answer.whitespace_pattern if answer and answer.HasField("whitespace_pattern") else None
    return pb.Grammar(structural_tag=as_text({"type": "structural_tag", "format": node}), whitespace_pattern=whitespace)


def _calls(form: CallFormat, tools: list[FunctionTool], is_parallel: bool) -> Node:
    openings = _either([_constant(opening.removeprefix(form.marker)) for opening in form.openings])
    calls = {
        "type": "tags_with_separator",
        "tags": [_tag(tool.name + form.middle, tool.arguments(), "") for tool in tools],
        "separator": form.separator or "",
        "at_least_one": True,
        "stop_after_first": not (is_parallel and form.separator),
    }
    return _tag(form.marker, {"type": "sequence", "elements": [openings, calls]}, form.closing)


def _as_node(grammar: pb.Grammar, field: str) -> Node:
    kind = grammar.WhichOneof("kind")
    if kind == "regex":
        return {"type": "regex", "pattern": grammar.regex}
    if kind == "ebnf":
        return {"type": "grammar", "grammar": grammar.ebnf}
    if kind == "choices":
        return _either(list(map(_constant, grammar.choices.texts)))
    try:
        value = read_value((grammar.json_schema or grammar.structural_tag).encode())
    except ValueError as error:
        raise InvalidRequest(f"is not valid JSON: {error}", field) from None
    if kind == "structural_tag":
        return {"type": kind} | (value if isinstance(value, dict) else {})
    return {"type": "json_schema", "json_schema": value}


def _triggered(trigger: str, tag: Node, excludes: list[str]) -> Node:
    limits = {"excludes": excludes, "stop_after_first": True}
    return {"type": "triggered_tags", "triggers": [trigger], "tags": [tag]} | limits


def _tag(begin: str, content: Node, end: str) -> Node:
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def _either(nodes: list[Node]) -> Node:
    return {"type": "or", "elements": nodes}


def _constant(text: str) -> Node:
    return {"type": "const_string", "value": text}
