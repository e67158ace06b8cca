"""The schemas that generators write are enforced, and no schema of a tool that is not strict fails a request."""

import copy
import enum
import json
import random
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pytest

from tests.support.arguments import END, NOTATIONS, structural_tag
from tests.support.schemas import random_schema
from tokenloom_proto.errors import InvalidRequest
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.dialects.openai.tools import FunctionTool
from tokenloom_router.prompts.tools.schema_repair import repaired
from tokenloom_shard.guidance.tool_failures import compile_with_tools
from tokenloom_text import notations
from tokenloom_text.shapes import Shapes, TooComplex

TEXT = {"type": "string"}
INTEGER = {"type": "integer"}


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"] = "leaf"


class Branch(pydantic.BaseModel):
    kind: Literal["branch", "twig"] = "branch"
    child: Annotated["Leaf | Branch", pydantic.Field(discriminator="kind")]


def generated(annotation):
    return pydantic.TypeAdapter(annotation).json_schema()


def record(names, **more):
    return {"type": "object", "propertyNames": names, "additionalProperties": INTEGER} | more


def tagged(*tags):
    return {"type": "object", "properties": {"k": {"enum": list(tags)}}, "required": ["k"]}


def of(**properties):
    return {"type": "object", "properties": properties}


UUID4 = "123e4567-e89b-42d3-a456-426614174000"
ENFORCED = [
    (record(TEXT), [{}, {"a": 1}], [{"a": "b"}]),
    (record({"enum": ["a", "b"]}, required=["b"]), [{"b": 1}, {"a": 1, "b": 2}], [{"a": 1}, {"b": 1, "c": 1}]),
    (record({"pattern": "^x.$"}), [{"xa": 1}], [{"x": 1}, {"xa": "b"}]),
    (record({"type": "string", "maxLength": 2}), [{"ab": 1}], [{"abc": 1}]),
    (record({"format": "uuid"}), [{UUID4: 1}], [{"a": 1}]),
    (generated(dict[Colour, int]), [{"blue": 1}], [{"green": 1}, {"red": "a"}]),
    (generated(set[Colour]), [[], ["blue", "red"]], [["red", "red"]]),
    (generated(Branch), [{"kind": "twig", "child": {"kind": "leaf"}}], [{"kind": "twig", "child": {}}]),
    (generated(tuple[Path, bytes, pydantic.SecretStr]), [["a", "", "c"]], [["a", "b", 1]]),
    (generated(pydantic.UUID4), [UUID4], [UUID4.replace("-42", "-12")]),
    (generated(pydantic.IPvAnyAddress), ["10.0.0.1", "::1"], ["10.0.0"]),
    ({"anyOf": [{"not": {}}, TEXT]}, ["a"], [1]),
    (of(a={"not": {}}), [{}], [{"a": 1}]),
    ({"type": "array", "uniqueItems": False, "minContains": 2, "if": TEXT, "dependentRequired": {}}, [[1, 1]], [1]),
    ({"type": "array", "uniqueItems": True, "maxItems": 1}, [[1]], [[1, 2]]),
    (of(a=TEXT) | {"unevaluatedProperties": False}, [{"a": ""}], [{"b": ""}]),
    (of(deprecated=TEXT, nullable=TEXT), [{"deprecated": "", "nullable": ""}], [{"deprecated": 1}, {"nullable": 1}]),
    ({"$ref": "#/components/schemas/example", "components": {"schemas": {"example": TEXT}}}, ["a"], [1]),
    ({"oneOf": [tagged(1), tagged(2, 3)]}, [{"k": 1}, {"k": 3}], [{"k": 4}]),
    ({"type": "string", "enum": ["a"], "nullable": True}, ["a", None], ["b"]),
    (TEXT | {"format": "starts_with", "pattern": "^a.*"}, ["ab"], ["ba"]),
    (TEXT | {"contentEncoding": "base64"}, ["YQ=="], ["YQ"]),
    (TEXT | {"pattern": r"^[^][[]a{\Z"}, ["\n[a{"], ["[a{"]),
    (TEXT | {"pattern": r"^(?=.*\d)(?=.{3}$)[a-z\d]+$"}, ["a1b"], ["abc", "a1", "A1b"]),
    (TEXT | {"pattern": r"^(?!\.)(?!.*\.\.)[a.]+$"}, ["a.a."], [".a", "a..a"]),
    (TEXT | {"pattern": r"^(?!^[-+.]*$)-?\d*\.?\d*$"}, ["-.5"], ["", "-."]),
]


@pytest.mark.parametrize(("schema", "good", "bad"), ENFORCED)
def test_a_generated_schema_allows_its_values_and_no_others(vocabulary, schema, good, bad):
    grammar = pb.Grammar(json_schema=json.dumps(schema))
    assert [value for value in good + bad if vocabulary.allows(grammar, json.dumps(value))] == good


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        (generated(set[int]), "uniqueItems"),
        ({"not": TEXT}, "not"),
        (record({"not": {"const": "a"}}), "propertyNames"),
        (record({"pattern": "a", "maxLength": 3}), "propertyNames"),
        ({"oneOf": [tagged(1, 2), tagged(2.0)]}, "oneOf"),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf"),
        ({"if": TEXT, "then": {"minLength": 1}}, "then"),
        (TEXT | {"format": "regex"}, "format"),
        (TEXT | {"pattern": "^(?=a)b|c"}, "look-around"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_keyword(vocabulary, schema, keyword):
    with pytest.raises(InvalidRequest, match=keyword):
        vocabulary.grammars.start(pb.Grammar(json_schema=json.dumps(schema)), [])


def tools_grammar(*tools, notation=notations.JSON):
    nodes = [notations.arguments_node(notation, tool.enforced_schema(), bool(tool.strict)) for tool in tools]
    tags = [
        {"type": "tag", "begin": tool.name, "content": node, "end": END}
        for tool, node in zip(tools, nodes, strict=True)
    ]
    return structural_tag({"type": "or", "elements": tags})


TOO_COSTLY = TEXT | {"pattern": "^(((a{1,900}b){1,900}c){1,900}d)$", "minLength": 10**8}
SLOPPY = [
    (of(a=TEXT) | {"required": None}, [{}, {"a": ""}], [{"a": 1}]),
    ({"type": "object", "properties": None}, [{}], [{"a": 1}]),
    ({"type": "dict", "properties": {"a": {"type": "List[int]"}, "b": "INT"}}, [{"a": [], "b": 1}], [{"b": ""}]),
    (of(a={"type": "any"}, b={"type": "str | None"}), [{"a": [], "b": None}], [{"b": 1}]),
    (of(a=TEXT | {"required": True}, b=TEXT | {"required": False}), [{"a": ""}], [{"b": ""}]),
    (of(a=TEXT, required=["a"]), [{"a": ""}], [{}]),
    (of(a=TEXT) | {"required": ["a", "gone"], "additionalProperties": False}, [{"a": ""}], [{}]),
    (of(a=TEXT | {"nullable": True}), [{"a": None}], [{"a": 1}]),
    (of(a={"$ref": "#/$defs/Gone"}, b=TEXT), [{"a": [1]}], [{"b": 1}]),
    (of(a={"items": {"$ref": "#/$defs/N"}, "$defs": {"N": INTEGER}}), [{"a": [1]}], [{"a": [""]}]),
    (of(a={"anyOf": [TEXT, INTEGER]}, b={"$ref": "#/properties/a/anyOf/1"}), [{"b": 1}], [{"b": ""}]),
    (of(a=INTEGER | {"enum": [1.0, 2.0]}), [{"a": 2}], [{"a": 3}]),
    (of(a={"type": "array", "items": [TEXT, INTEGER]}), [{"a": ["", 1]}], [{"a": [1]}]),
    (of(a=TEXT | {"enum": []}, b=INTEGER | {"minimum": 5, "maximum": "1"}), [{"a": "", "b": 3}], [{"b": ""}]),
    (of(a={"type": "array", "enum": ["x"]}, b=INTEGER | {"enum": ["1"]}), [{"a": ["x"], "b": "1"}], [{"a": ["y"]}]),
    (of(a={"const": 2**60}, b=TEXT | {"format": "uuid4"}), [{"a": 2**60, "b": "any"}], [{"b": 1}]),
    (of(a=INTEGER | {"minimum": 0.2, "maximum": 0.8}), [{"a": 1}], [{"a": 0.5}]),
    (of(a=TOO_COSTLY, b=INTEGER), [{"a": "", "b": 1}], [{"b": ""}]),
    (of(**{f"p{number}": TEXT for number in range(2001)}), [{"p1": "", "other": 1}], [[]]),
    ({"a": TEXT}, [{"a": ""}], [{"a": 1}]),
    (json.dumps(of(a=TEXT)), [{"a": ""}], [{"a": 1}]),
    ([{"name": "a", "type": "string", "required": True}], [{"a": ""}], [{}]),
    (TEXT, [{"a": 1}], [""]),
]


@pytest.mark.parametrize(("parameters", "good", "bad"), SLOPPY)
def test_a_sloppy_tool_is_loosened_no_more_than_needed(vocabulary, parameters, good, bad):
    sloppy = FunctionTool(name="f", parameters=parameters)
    grammar = tools_grammar(sloppy, FunctionTool(name="g", parameters=of(n=INTEGER)))
    assert [value for value in good + bad if vocabulary.allows(grammar, f"f{json.dumps(value)}{END}")] == good
    assert [vocabulary.allows(grammar, f'g{{"n": {value}}}{END}') for value in ("1", '""')] == [True, False]


@pytest.mark.parametrize("parameters", [of(a=TEXT) | {"required": None}, of(a=generated(set[int])), of(a=TOO_COSTLY)])
def test_an_error_names_the_strict_tool(vocabulary, parameters):
    tools = [FunctionTool(name="fine", strict=True), FunctionTool(name="faulty", parameters=parameters, strict=True)]
    with pytest.raises(InvalidRequest, match="the tool `faulty`"):
        vocabulary.grammars.start(tools_grammar(*tools), [])


def test_a_valid_schema_reaches_the_template_unchanged():
    for schema in [*map(random_schema, range(30)), of(type=TEXT, required=TEXT), generated(Branch)]:
        assert json.dumps(repaired(schema)) == json.dumps(schema)


KEYWORDS = """type properties required items enum const anyOf oneOf allOf not $ref $defs additionalProperties minimum
    exclusiveMaximum multipleOf minLength maxItems pattern format nullable prefixItems patternProperties propertyNames
    uniqueItems discriminator description x-grammar x-guidance"""
ATOMS = [None, True, False, 0, -1, 2.5, 1e300, "", "3", "a", "string", "object", "ARRAY", "#", "#/$defs/a", "(", [], {}]


def junk(rng, depth):
    if depth == 0 or rng.random() < 0.3:
        return copy.copy(rng.choice(ATOMS))
    if rng.random() < 0.2:
        return [junk(rng, depth - 1) for _ in range(2)]
    return {key: junk(rng, depth - 1) for key in rng.sample([*KEYWORDS.split(), "a", "a>b"], 4)}


def test_no_schema_fails_a_tool_that_is_not_strict(vocabulary):
    rng = random.Random(0)
    for _ in range(150):
        parameters = rng.choice([junk(rng, 4), of(a=junk(rng, 3)) | {"required": ["a"]}])
        before = copy.deepcopy(parameters)
        tool = FunctionTool(name="f", parameters=parameters)
        grammar = tools_grammar(tool, notation=rng.choice(list(NOTATIONS.values())))
        vocabulary.sample(grammar, rng, ['"', "}", "]", ")", END], max_tokens=10)
        assert parameters == before


def test_of_tools_that_are_too_large_together_the_largest_lenient_ones_take_any_object():
    """A real grammar that is too large takes many seconds, so the limit here is on the number of arguments."""

    attempts = []

    def count_arguments(grammar):
        attempts.append(json.loads(grammar.structural_tag))
        if grammar.structural_tag.count('"arg') > 12:
            raise ValueError("too large")
        tags = json.loads(grammar.structural_tag)["format"].get("elements", [])
        return [len(tag["content"]["json_schema"].get("properties", {})) for tag in tags]

    def tool(size, **fields):
        return FunctionTool(name=f"f{size}", parameters=of(**{f"arg{n}": TEXT for n in range(size)}), **fields)

    grammar = tools_grammar(tool(7), tool(2), tool(8, strict=True))
    assert compile_with_tools(grammar, count_arguments) == [0, 2, 8]
    assert attempts.count(attempts[0]) == 1


@pytest.mark.parametrize("is_strict", [False, True])
def test_a_grammar_is_refused_once_its_time_is_up(vocabulary, monkeypatch, is_strict):
    grammar = tools_grammar(FunctionTool(name="late", parameters=of(a=TEXT), strict=is_strict))
    with monkeypatch.context() as patch, pytest.raises(InvalidRequest, match=r"^`grammar` takes over"):
        patch.setattr("tokenloom_shard.guidance.time_limit.MAX_COMPILE_S", -1)
        vocabulary.grammars.start(grammar, [])
    assert vocabulary.allows(grammar, "late{}" + END)


def test_each_use_of_a_long_enum_counts_even_if_it_keeps_one_value():
    long = {"enum": list(range(1000))}
    shapes = Shapes({}, max_steps=5000, is_lenient=False)
    with pytest.raises(TooComplex):
        for number in range(10):
            shapes.of([{"const": number}, long])
