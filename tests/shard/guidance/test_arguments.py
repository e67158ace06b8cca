"""A call's arguments in each notation: what the grammar allows, and what the reader makes of it."""

import itertools
import json
import random

import jsonschema
import pytest

from tests.support.arguments import END, NOTATIONS, call_grammar, read, read_at_any_cut, structural_tag
from tests.support.schemas import random_schema
from tokenloom_proto.errors import InvalidRequest
from tokenloom_router.arguments.readers import Reader
from tokenloom_shard.guidance.schemas.string_formats import FORMATS
from tokenloom_text.notations import DSML, GEMMA, GLM, JSON, MINICPM, MINIMAX, MINIMAX_M3, PYTHON, QWEN, Elements

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
BITS = ["12", "null", "True", " ", "\n", "\n\n", "\t", "\r\n", '"', "'", "\\", "\\n", "é", "名", "🦜", "\x00", "\x7f"]
BITS += ["<div>", "</div>", "<table>", "</", "<", "</call>", "</param", "{", "}", "[1]", ")", ",", ": ", "x = 1", "&"]
KEYS = ["path", "path2", "old_string", "-A", "größe", "名前", "is open", "a/b", "type", "properties"]

each_notation = pytest.mark.parametrize("notation", NOTATIONS.values(), ids=NOTATIONS)


def record(properties, required=(), **keywords):
    schema = {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}
    return schema | keywords


def through(vocabulary, notation, schema, text, is_strict=False):
    """Give the arguments that a text is read as, or None if the grammar refuses it."""
    if not vocabulary.allows(call_grammar(notation, schema, is_strict), text + END):
        return None
    return read_at_any_cut(notation, schema, text + END, random.Random(0))


def allows(vocabulary, notation, schema, arguments, is_strict=False):
    found = through(vocabulary, notation, schema, notation.write(arguments), is_strict)
    assert found is None or json.dumps(found) == json.dumps(arguments)
    return found is not None


def random_call(rng):
    """Give a tool's schema and arguments that fit it, whose keys are in no particular order."""
    definitions = {}

    def an_object(depth):
        parts = {key: a_value(depth - 1) for key in rng.sample(KEYS, rng.randint(0, 5))}
        present = rng.sample(list(parts), rng.randint(len(parts) // 2, len(parts)))
        schema = record({key: part[0] for key, part in parts.items()}, present[::2])
        return schema, {key: parts[key][1] for key in present}

    def a_value(depth):
        text = "".join(rng.choices(BITS, k=rng.randint(0, 6)))
        number = rng.randint(-500, 500)
        match rng.randrange(5 if depth > 0 else 1):
            case 1:
                return an_object(depth)
            case 2:
                schema, value = a_value(depth - 1)
                return {"type": "array", "items": schema}, [value] * rng.randint(0, 3)
            case 3:
                schema, value = a_value(depth - 1)
                name = f"part{len(definitions)}"
                definitions[name] = schema
                return {"$ref": f"#/$defs/{name}"}, value
        return rng.choice(
            [
                (STRING, text),
                (STRING, text),
                ({"type": "string", "minLength": 1}, f"{text}."),
                ({"anyOf": [STRING, {"type": "null"}]}, rng.choice([f"{text}.", None])),
                ({"enum": ["1", "it's", "naïve", 2]}, rng.choice(["1", "it's", "naïve", 2])),
                ({"type": "integer", "minimum": -500}, number),
                ({"type": "number"}, number / 8e9),
                ({"type": "boolean", "nullable": True}, rng.choice([True, False, None])),
                ({"type": "object"}, {"b": f"{text}.", "a": [{"c": True}, None, 1.5]}),
                ({}, rng.choice([number, [f"{text}."], f"{text}."])),
            ]
        )

    schema, arguments = an_object(3)
    return schema | {"$defs": definitions}, arguments


@each_notation
def test_written_arguments_pass_and_read_back(vocabulary, notation):
    for seed in range(40):
        schema, arguments = random_call(random.Random(seed))
        assert allows(vocabulary, notation, schema, arguments), (seed, notation.write(arguments))


@each_notation
def test_what_the_grammar_allows_fits_the_schema(vocabulary, notation):
    snippets = [*BITS, *filter(None, notation.texts()), *['"', "'", "}", "]", "]]>", END] * 3]
    snippets += notation.texts()[-1:] * 8
    num_ended = 0
    for seed in range(12):
        rng = random.Random(seed)
        schema = random_call(rng)[0] if seed % 2 else random_schema(seed)
        text = vocabulary.sample(call_grammar(notation, schema, is_strict=seed % 3 == 0), rng, snippets)
        if text is not None:
            num_ended += 1
            arguments = read_at_any_cut(notation, schema, text, rng)
            jsonschema.validate(arguments, schema, format_checker=jsonschema.FormatChecker())
    assert num_ended >= 6


@each_notation
def test_keys_come_in_any_order_and_once_unless_strict(vocabulary, notation):
    schema = record({"path": STRING, "offset": INTEGER, "limit": INTEGER}, ["path"])
    values = {"path": "12", "offset": 1, "limit": 2}
    for length in range(4):
        for keys in itertools.permutations(values, length):
            arguments = {key: values[key] for key in keys}
            is_in_order = list(keys) == [key for key in values if key in keys]
            assert allows(vocabulary, notation, schema, arguments) == ("path" in keys)
            assert allows(vocabulary, notation, schema, arguments, is_strict=True) == ("path" in keys and is_in_order)
    twice = notation.write(values).replace("offset", "limit")
    assert through(vocabulary, notation, schema, twice) is None
    assert not allows(vocabulary, notation, schema, values | {"other": 1})


@pytest.mark.parametrize("num_required", [0, 3, 64, 90])
def test_more_keys_than_a_rule_has_bits(vocabulary, num_required):
    keys = [f"k{index}" for index in range(100)]
    schema = record(dict.fromkeys(keys, INTEGER), keys[:num_required])
    shuffled = [*reversed(keys[num_required:]), *keys[52:num_required], *reversed(keys[: min(num_required, 52)])]
    assert allows(vocabulary, JSON, schema, dict.fromkeys(shuffled, 1))
    for missing in keys[:num_required][-1:] + keys[:num_required][:1]:
        assert not allows(vocabulary, JSON, schema, {key: 1 for key in shuffled if key != missing})


TREE = {"$ref": "#/$defs/node", "$defs": {"node": record({"a": {"$ref": "#/$defs/node"}, "b": STRING})}}
BY_KIND = {"anyOf": [record({"kind": {"const": "n"}, "v": INTEGER}), record({"kind": {"const": "s"}, "v": STRING})]}
PAIR = {"type": "array", "prefixItems": [STRING, INTEGER], "items": {"type": "null"}, "minItems": 1, "maxItems": 3}


@pytest.mark.parametrize("notation", [JSON, QWEN, DSML, MINIMAX_M3, GEMMA, PYTHON], ids=lambda notation: notation.kind)
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (TREE, [{"b": "1", "a": {"b": "", "a": {}}}], [{"a": {"c": 1}}]),
        (BY_KIND, [{"kind": "s", "v": "12"}, {"kind": "n", "v": 12}], [{"kind": "n", "v": "x"}, {"kind": "x"}]),
        (
            record({"a": STRING}, ["a"], additionalProperties=INTEGER),
            [{"ab": 1, "a": "2", "c": 3}],
            [{"a": "", "b": "x"}],
        ),
        (record({"a": INTEGER}, patternProperties={"^x-": STRING}), [{"x-y": "1", "a": 1}], [{"y": "1"}]),
        ({"allOf": [{"properties": {"a": STRING}}, {"required": ["a", "b"]}]}, [{"b": 1, "a": "1"}], [{"a": "1"}]),
        (record({"a": INTEGER, "b": INTEGER}, minProperties=1, maxProperties=1), [{"b": 1}], [{}, {"a": 1, "b": 1}]),
        ({"type": "object", "minProperties": 1, "maxProperties": 2}, [{"b": 1}], [{}, {"a": 1, "b": 1, "c": 1}]),
        (
            record({"a": PAIR}),
            [{"a": ["x"]}, {"a": ["x", 1, None]}],
            [{"a": []}, {"a": ["", "x"]}, {"a": ["", 1, None, None]}],
        ),
        (record({"a": {"const": {"x": [1], "y": "z"}}}), [{"a": {"y": "z", "x": [1]}}], [{"a": {"x": [], "y": "z"}}]),
        (record({"a": False, "b": {"type": "integer", "enum": ["1"]}}), [{}], [{"a": 1}, {"b": 1}]),
        (record({"a": {"type": "string", "pattern": r"^a\d$|z"}}), [{"a": "a1"}, {"a": "xzx"}], [{"a": "a12"}]),
        (record({"a": {"type": "string", "maxLength": 2}}), [{"a": "é\n"}, {"a": ""}], [{"a": "abc"}]),
        (record({"a": {"type": ["string", "null"], "minLength": 9}}), [{"a": None}], [{"a": "short"}]),
        (record({"a": {"type": ["string", "array"], "minLength": 9}}), [{"a": [1]}], [{"a": "short"}]),
        (record({"a": {"type": ["string", "integer"], "minimum": 5}}), [{"a": 7}, {"a": "3"}, {"a": "07"}], []),
        (record({"a": {"type": ["string", "array"], "items": STRING}}), [{"a": ["x"]}, {"a": "[1]"}, {"a": "[x"}], []),
        (record({"a": {}}), [{"a": "{a: 1}"}, {"a": "[1 2]"}, {"a": " 1"}, {"a": "NaN"}, {"a": {"b": 1}}], []),
        (record({"a": {"type": "string", "pattern": "x"}}), [{"a": "x\n'\""}], [{"a": "y"}]),
    ],
)
def test_keywords(vocabulary, notation, schema, good, bad):
    for arguments in good:
        assert allows(vocabulary, notation, schema, arguments), arguments
    for arguments in bad:
        assert not vocabulary.allows(call_grammar(notation, schema), notation.write(arguments) + END), arguments


@pytest.mark.parametrize(
    ("notation", "text", "expected"),
    [
        (JSON, '{"o":{"z":null,"a":true},"s":"\\u00e9"}', {"o": {"z": None, "a": True}, "s": "é"}),
        (JSON, '{\n        "s": "x",\n        "o": { }\n    }', {"s": "x", "o": {}}),
        (JSON, "{'s': 'x'}", None),
        (QWEN, "\n<parameter=o>\n{'a': [True, None, \"'\"]}\n</parameter>\n", {"o": {"a": [True, None, "'"]}}),
        (QWEN, "<parameter=s>\n\n  x</parameter>\n\n</parameter>", {"s": "\n  x</parameter>\n"}),
        (QWEN, "<parameter=s>\n</parameter>\n\n<parameter=n>\nNone\n</parameter>", {"s": "", "n": None}),
        (QWEN, "\n" * 17, None),
        (GLM, "<arg_key>n</arg_key><arg_value>None</arg_value>", {"n": "None"}),
        (GLM, "\n<arg_key>s</arg_key>\n<arg_value> <arg_key> </arg_value>\n", {"s": " <arg_key> "}),
        (MINIMAX, '<parameter name="o">{"a": "</parameter>"}</parameter>', {"o": {"a": "</parameter>"}}),
        (MINICPM, '<param name="n"><![CDATA[null]]></param>', {"n": "null"}),
        (MINICPM, '<param name="s"><![CDATA[</param>]]]></param>', {"s": "</param>]"}),
        (DSML, '<｜DSML｜parameter name="n" string="true">null</｜DSML｜parameter>', {"n": "null"}),
        (DSML, '<｜DSML｜parameter name="s" string="false">1</｜DSML｜parameter>', None),
        (Elements("|"), "\n|<o>|<a>|<item>1|</item>|</a>|</o>\n|<s><s>|</s>", {"o": {"a": [1]}, "s": "<s>"}),
        (Elements("<|sep|>"), "<|sep|><o><|sep|></o><|sep|><s><|sep|></s>", {"o": {}, "s": ""}),
        (GEMMA, '{n:None,o:{<|"|>a:b<|"|>:1, c: [null]}}', {"n": None, "o": {"a:b": 1, "c": [None]}}),
        (PYTHON, '(s="a\nb", o={"a": false}, n=null)', {"s": "a\nb", "o": {"a": False}, "n": None}),
        (PYTHON, "(\n    s='\\d\\x41\\U0001f99c\\'',\n    o={'a': [1,],},\n)", {"s": "\\dA🦜'", "o": {"a": [1]}}),
    ],
)
def test_what_families_write(vocabulary, notation, text, expected):
    schema = record({"s": STRING, "n": {"type": ["string", "null"]}, "o": {"type": "object"}})
    assert through(vocabulary, notation, schema, text) == expected


FORMAT_EXAMPLES = {
    "date": ("2024-02-29", "2023-02-29"),
    "time": ("23:59:01.5+02:00", "24:00:00Z"),
    "date-time": ("2024-12-31T10:00:00Z", "2024-04-31T10:00:00Z"),
    "duration": ("P1Y2MT3H", "P1H"),
    "email": ("a.b+c@example.org", "a@"),
    "hostname": ("a-b.example.org", "-a"),
    "ipv4": ("192.0.2.255", "192.0.2.256"),
    "ipv6": ("2001:db8::1", "1::2::3"),
    "uuid": ("123e4567-e89b-12d3-a456-426614174000", "123e4567"),
    "uri": ("https://example.org/a%20b?c=d#e", "no scheme"),
}


@pytest.mark.parametrize("name", FORMATS)
def test_formats_hold_without_quotes(vocabulary, name):
    schema = record({"a": {"type": "string", "format": name}})
    good, bad = FORMAT_EXAMPLES[name]
    assert allows(vocabulary, QWEN, schema, {"a": good}, is_strict=True)
    assert not allows(vocabulary, QWEN, schema, {"a": bad}, is_strict=True)


@each_notation
@pytest.mark.parametrize("kind", ["string", ["string", "null"]])
def test_a_long_string_is_passed_on_as_it_arrives(notation, kind):
    text = notation.write({"s": "a line\n" * 50 + "the end"})
    written = Reader(notation, record({"s": {"type": kind}})).add(text[: text.index("the end") + 3])
    assert json.loads(written + '"}') == {"s": "a line\n" * 50 + "the"}


@each_notation
@pytest.mark.parametrize(
    "bound", [{"maxLength": 2000}, {"x-grammar": {"syntax": "regex", "definition": "(?s).{0,2000}"}}]
)
def test_a_string_with_a_high_bound_may_come_near_its_closing_tag(vocabulary, notation, bound):
    schema = record({"a": STRING | bound})
    for text in ["a line\n", "</param", "a\n</parameter", "]<]minimax[>", "<![CDATA"]:
        assert allows(vocabulary, notation, schema, {"a": text}), text


def test_a_strict_tool_is_refused_what_cannot_be_enforced(vocabulary):
    schema = record({"a": {"type": "array", "uniqueItems": True}})
    assert allows(vocabulary, QWEN, schema, {"a": [1]})
    with pytest.raises(InvalidRequest, match="uniqueItems"):
        allows(vocabulary, QWEN, schema, {"a": [1]}, is_strict=True)


def test_a_schema_with_too_many_combinations_is_loosened(vocabulary):
    either = {"anyOf": [{"type": "integer"}, {"minimum": 0}]}
    schema = record({"a": {"allOf": [either] * 10}, "s": STRING})
    assert allows(vocabulary, QWEN, schema, {"a": 1, "s": "1"})


@each_notation
def test_junk_in_a_schema_rules_nothing_out(vocabulary, notation):
    junk = {"a": {"type": "text", "required": None}, "b": {"$ref": "#/none"}, "c": {"$ref": "#/properties/c"}, "d": 5}
    odd_keys = dict.fromkeys(["", 'x">', ">\n", "</arg_key>", "k:=", "/"], STRING)
    assert allows(vocabulary, notation, record(junk | odd_keys), {"a": "x", "b": 1})


@each_notation
def test_a_reader_survives_any_text_and_any_depth(notation):
    rng = random.Random(0)
    bits = [*BITS, *notation.texts() * 6, "(", "[", "]", "a=", "a:", ">", "\\x", "\\U"]
    for _ in range(200):
        Reader(notation, {}).add("".join(rng.choices(bits, k=30)), is_last=True)
    before, after = notation.write({"a": [7]}).split("7")
    opening, closing = notation.write({"a": [[7]]}).removeprefix(before).removesuffix(after).split("7")
    schema = record({"a": {"type": "array"}})
    written, _ = read(notation, schema, [f"{before}{opening * 3000}7{closing * 3000}{after}{END}"])
    assert written == '{"a": ' + "[" * 3001 + "7" + "]" * 3001 + "}"


@each_notation
def test_a_string_with_a_grammar_of_its_own(vocabulary, notation):
    lines = {"syntax": "lark", "definition": 'start: ("+" /[^\\n]*/ "\\n")+'}
    schema = record({"input": STRING | {"x-grammar": lines}}, ["input"])
    assert allows(vocabulary, notation, schema, {"input": '+a "b"\n+ é\n'}, is_strict=True)
    assert not allows(vocabulary, notation, schema, {"input": "+a\nb\n"}, is_strict=True)


def test_the_styles_of_xgrammar(vocabulary):
    node = {"type": "json_schema", "json_schema": record({"a": STRING, "b": INTEGER}), "style": "qwen_xml"}
    text = QWEN.write({"b": 1, "a": "x"})
    assert vocabulary.allows(structural_tag(node | {"any_order": True}), text)
    assert not vocabulary.allows(structural_tag(node), text)
    with pytest.raises(InvalidRequest, match="qwen_xml"):
        vocabulary.allows(structural_tag(node | {"style": "yaml"}), text)


@pytest.mark.parametrize(
    ("node", "good", "bad"),
    [
        ({}, ["<table><div>x</div>", "a <table> b"], ["a<|sep|>"]),
        ({"excludes": ["<table>"]}, ["<div>"], ["<table>", "<div>a<table>"]),
        ({"excludes": ["a<t", "v>b"]}, ["</call>"], ["a<table>", "<div>b"]),
        ({"excludes": ["abl"]}, ["<div>"], ["<table>"]),
        ({"excludes_first": ["<div>", "x"]}, ["<table>x"], ["<div>", "x<table>"]),
    ],
)
def test_free_text_may_hold_added_tokens(vocabulary, node, good, bad):
    grammar = structural_tag({"type": "any_text"} | node)
    assert [text for text in good + bad if vocabulary.allows(grammar, text)] == good
