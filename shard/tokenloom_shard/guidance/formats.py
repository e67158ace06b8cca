"""The tree that every kind of grammar is read into. Its nodes are those of xgrammar's structural tags."""

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_text import notations
from tokenloom_text.files import describe_problem

Schema = Annotated[dict[str, Any], BeforeValidator(lambda v: {} if v is True else v)]  # `true` allows any JSON
Text = Annotated[str, Field(min_length=1)]
_NAMED_STYLES: dict[str, notations.Notation] = {
    "json": notations.JSON,
    "qwen_xml": notations.QWEN,
    "minimax_xml": notations.MINIMAX,
    "deepseek_xml": notations.DSML,
    "glm_xml": notations.GLM,
}


def _read_style(style: object) -> object:
    """A style is one of xgrammar's names or, as our own addition, the fields of any notation."""
    if not isinstance(style, str):
        return style
    if style not in _NAMED_STYLES:
        raise ValueError(f"must be one of {', '.join(_NAMED_STYLES)}")
    return _NAMED_STYLES[style]


Style = Annotated[notations.Notation, Field(discriminator="kind"), BeforeValidator(_read_style)]


class Node(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Constant(Node):
    type: Literal["const_string"] = "const_string"
    value: str


class JsonSchema(Node):
    """Matches a value that fits the schema. In a `style` other than JSON, it is an object: a tool call's arguments."""

    type: Literal["json_schema"] = "json_schema"
    json_schema: Schema
    style: Style = notations.JSON
    any_order: bool = False  # of the keys of each object


class Regex(Node):
    type: Literal["regex"] = "regex"
    pattern: str


class Ebnf(Node):
    type: Literal["grammar"] = "grammar"
    grammar: str


class AnyText(Node):
    type: Literal["any_text"] = "any_text"
    excludes: list[Text] = []
    excludes_first: list[Text] = []  # our own: what the text may not begin with


class Combination(Node):
    """Matches its elements one after another, or any one of them."""

    type: Literal["sequence", "or"]
    elements: Annotated[list["Format"], Field(min_length=1, fail_fast=True)]


class Repeat(Node):
    type: Literal["optional", "star", "plus"]
    content: "Format"
    separator: "Format | None" = None  # our own: what stands between two repetitions


class Tag(Node):
    """Matches `begin`, the content, and then one of the texts in `end`."""

    type: Literal["tag"] = "tag"
    begin: str
    content: "Format"
    end: Annotated[list[str], Field(min_length=1), BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]


class Tags(Node):
    tags: Annotated[list[Tag], Field(min_length=1, fail_fast=True)]
    at_least_one: bool = False
    stop_after_first: bool = False


class Triggered(Tags):
    """Matches free text, in which a trigger begins a tag. With `at_least_one`, no text precedes the first."""

    type: Literal["triggered_tags"] = "triggered_tags"
    triggers: Annotated[list[Text], Field(min_length=1, max_length=1000)]
    excludes: list[Text] = []


class Separated(Tags):
    """Matches tags with the separator between them, and no other text."""

    type: Literal["tags_with_separator"]
    separator: str


Format = Annotated[
    Constant | JsonSchema | Regex | Ebnf | AnyText | Combination | Repeat | Tag | Triggered | Separated,
    Field(discriminator="type"),
    # A whole structural tag may stand for its format.
    BeforeValidator(lambda v: _read_tag(v) if isinstance(v, dict) and v.get("type") == "structural_tag" else v),
]


class Structure(Node):
    """One tag of an `OlderTag`, whose content is always JSON."""

    begin: str
    json_schema: Schema = Field({}, alias="schema")
    end: str


class OlderTag(Node):
    """The first form of xgrammar's structural tag, which means the same as one `Triggered` node."""

    type: Literal["structural_tag"] = "structural_tag"
    structures: Annotated[list[Structure], Field(fail_fast=True)]
    triggers: list[str]


class NewerTag(Node):
    """The second form of xgrammar's structural tag, which holds any tree."""

    type: Literal["structural_tag"] = "structural_tag"
    format: Format


def read_format(grammar: pb.Grammar) -> Format:
    """Give the grammar's tree, or raise `ValueError`."""
    try:
        match grammar.WhichOneof("kind"):
            case "json_schema":
                return JsonSchema(json_schema=json.loads(grammar.json_schema))
            case "regex":
                return Regex(pattern=grammar.regex)
            case "ebnf":
                return Ebnf(grammar=grammar.ebnf)
            case "choices" if grammar.choices.texts:
                return Combination(type="or", elements=[Constant(value=text) for text in grammar.choices.texts])
            case "structural_tag":
                return _read_tag(json.loads(grammar.structural_tag))
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON: {error}") from None
    except ValidationError as error:
        raise ValueError(describe_problem(error).strip()) from None
    raise ValueError("it is empty")


def _read_tag(data: object) -> Format:
    if not isinstance(data, dict) or "structures" not in data:
        return NewerTag.model_validate(data).format
    older = OlderTag.model_validate(data)
    tags = [
        Tag(begin=each.begin, content=JsonSchema(json_schema=each.json_schema), end=[each.end])
        for each in older.structures
    ]
    return Triggered(triggers=older.triggers, tags=tags)
