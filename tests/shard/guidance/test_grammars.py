"""What each kind of grammar allows, and how a constrained sequence fares in the engine."""

import json
import random
import re
import threading
from decimal import Decimal

import jsonschema
import numpy as np
import pytest

from tests.support.engines import answer, engine_for, generate, random_ids, replanned, sequence
from tests.support.models import add_markers, save_tiny
from tokenloom_proto.errors import InvalidRequest
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_text.tokenizer import Tokenizer

EOS = 2
NUMBER = {"type": "json_schema", "json_schema": {"type": "integer"}}
FLAG = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"], "additionalProperties": False}
NESTED = {
    "$ref": "#/$defs/link",
    "$defs": {"link": {"type": "array", "items": {"$ref": "#/$defs/link"}, "maxItems": 1}},
}
ANY_TEXT, END = {"type": "any_text"}, {"type": "const_string", "value": "end"}
LENIENT = {"x-guidance": {"lenient": True}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, smol):
    return add_markers(
        save_tiny(tmp_path_factory.mktemp("m"), tokenizer_from=smol, vocab_size=49161), "<call>", "</call>"
    )


@pytest.fixture(scope="module")
def engine(folder):
    return engine_for(folder)


@pytest.fixture(scope="module")
def tokenizer(folder):
    return Tokenizer(folder)


def schema(value, **fields):
    return pb.Grammar(json_schema=json.dumps(value), **fields)


def tagged(**node):
    return pb.Grammar(structural_tag=json.dumps({"type": "structural_tag", "format": node}))


def tag(begin, content, end):
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def regex(pattern):
    return {"type": "regex", "pattern": pattern}


def constrained(grammar, new=40, **sampling):
    request = sequence(random_ids(40), new, **{"temperature": 1} | sampling)
    request.stopping.ignore_eos = False
    request.grammar.CopyFrom(grammar)
    return request


def allows(engine, ids, grammar):
    try:
        mask = engine.guides.grammars.start(grammar, ids).mask(ids, 0)
    except InvalidRequest as error:
        assert error.field == "generated_ids", error
        return False
    return bool(np.unpackbits(mask, bitorder="little")[EOS])


CALLS = {
    "type": "triggered_tags",
    "triggers": ["<f="],
    "tags": [tag("<f=a>", NUMBER, "</f>"), tag("<f=b>", ANY_TEXT, ";")],
}
MARKED = {"type": "triggered_tags", "triggers": ["<call"], "tags": [tag("<call>\n", NUMBER, "\n</call>")]}
LISTED = {"type": "tags_with_separator", "separator": ", ", "tags": [tag("(", NUMBER, [")", "]"])]}
THOUGHT = {"type": "optional", "content": tag("<call>", ANY_TEXT, "\n</call>\n")}
OLDER = {"structures": [{"begin": "<f>", "schema": FLAG, "end": "</f>"}], "triggers": ["<f"]}


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (schema({}), ["1", '[1, {"a": null}]', '"é"'], ["", "[1,]", '"<|im_start|>"']),
        (schema(FLAG), ['{"on":true}', '{\n  "on": false\n}'], ['{\n\n"on":true}', '{"on":1}', '{"on":true} ']),
        (tagged(type="plus", content=NUMBER, separator=END), ["1", "1end2"], ["", "1end"]),
        (tagged(type="star", content=NUMBER, separator=END), ["", "1end2"], ["end1"]),
        (schema(FLAG, whitespace_pattern=""), ['{"on":true}'], ['{"on": true}']),
        (schema(FLAG, whitespace_pattern="[\n ]*"), ['{"on":true}', '{\n\n"on":  true}'], ['{\t"on":true}']),
        (pb.Grammar(regex=r"\d{2}/(é|[^a]\n)"), ["12/é", "12/b\n"], ["12/", "١٢/é", "12/éé"]),
        (schema({"exclusiveMinimum": 0, "maximum": 0.5}), ["0.5", "0.000001"], ["0", "-0", "0.0", "0.6"]),
        (schema({"minimum": -0.5, "exclusiveMaximum": 0}), ["-0.5", "-0.01"], ["0", "-0", "-0.0"]),
        (
            schema({"properties": {"const": {"exclusiveMaximum": 10}}}),
            ['{"const":9.99}'],
            [f'{{"const":9.{"9" * 20}}}'],
        ),
        (schema({"const": {"exclusiveMinimum": 0}}), ['{"exclusiveMinimum":0}'], ["{}"]),
        (schema({"enum": [1e-12, 7], "exclusiveMaximum": 5}), ["0.000000000001"], ["7"]),
        (
            schema({"type": "string", "format": "date"}),
            ['"0001-01-31"', '"2023-02-28"', '"2024-02-29"', '"2000-02-29"', '"1999-12-29"'],
            ['"0000-01-01"', '"2023-02-29"', '"1900-02-29"', '"2024-02-30"', '"2024-04-31"', '"2024-01-01x"'],
        ),
        (
            schema({"type": "string", "format": "date-time"}),
            ['"2024-02-29T23:59:59.5+01:00"'],
            ['"2025-02-29T00:00:00Z"', '"2025-01-01T00:00:60Z"'],
        ),
        (schema({"type": "string", "format": "time"}), ['"10:00:59Z"'], ['"10:00:60Z"', '"25:00:00Z"']),
        (schema({"exclusiveMaximum": 5, "allOf": [{"multipleOf": 0.5}]}), ["4.5", "-3"], ["5", "4.7"]),
        (schema(NESTED), ["[]", "[[[[]]]]"], ["[[]", "[[],[]]"]),
        (schema({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}), [str(2**62), "-1"], [str(2**63)]),
        (schema({"type": "number", "minimum": -1e308, "exclusiveMaximum": 1e20}), ["0.25"], [str(10**20)]),
        (schema({"type": "string", "pattern": "a(?!b)"} | LENIENT), ['"b"'], ["1"]),
        (schema({"type": "string", "pattern": "^a$"} | LENIENT), ['"a"'], ['"b"']),
        (schema({"patternProperties": {"(?!x)": {}}, "additionalProperties": False} | LENIENT), ['{"a":1}'], ["{"]),
        (pb.Grammar(ebnf='root ::= text "."\ntext ::= [^\\n]+'), ["a.", "a. b."], ["a", "."]),
        (pb.Grammar(ebnf='root ::= d d | ""\nd ::= [0-9]+'), ["12", "123", ""], ["1"]),
        (tagged(**tag("<a>", regex(".*"), "</a>")), ["<a>x</a>", "<a></a>"], ["<a>x"]),
        (tagged(**tag("(", regex("x+"), "</call>")), ["(xx</call>"], ["(</call>"]),
        (tagged(**tag("(", {"type": "sequence", "elements": [regex("[a-z]+"), END]}, ")")), ["(xend)"], ["(xend"]),
        (pb.Grammar(regex=""), [""], ["a"]),
        (pb.Grammar(choices={"texts": ["yes", "yes sir", "", '"🦜"\\']}), ["yes", "yes sir", "", '"🦜"\\'], ["ye"]),
        (pb.Grammar(ebnf='root ::= "(" root ")" | item\nitem ::= [a-c]+ # text'), ["((ab))", "c"], ["(a", "d"]),
        (pb.Grammar(ebnf='start: "SELECT " column\ncolumn: "a" | "b"'), ["SELECT b"], ["SELECT c"]),
        (pb.Grammar(structural_tag=json.dumps(OLDER)), ["", 'a<b <f>{"on":true}</f> c'], ["<f>{}</f>", "x<fy"]),
        (tagged(**CALLS), ["hi", "<f=a>1</f><f=b>any<f= thing;x"], ["<f=c>", "<f=a>x</f>", "<f=b>open"]),
        (tagged(**CALLS, at_least_one=True), ["<f=a>1</f> x <f=b>;"], ["", "x<f=a>1</f>"]),
        (tagged(**CALLS, stop_after_first=True), ["x", "x<f=a>1</f>"], ["<f=a>1</f>x"]),
        (
            tagged(**MARKED),
            ["a", "a<call>\n1\n</call>\n<call>\n2\n</call>"],
            ["<call>1</call>", "a<|im_start|>", "<callous"],
        ),
        (tagged(**LISTED), ["", "(1), (2]"], ["(1)(2)", "(1), "]),
        (tagged(**LISTED, at_least_one=True, stop_after_first=True), ["(1)"], ["", "(1), (2)"]),
        (tagged(type="sequence", elements=[THOUGHT, NUMBER]), ["1", "<call>a\n\nb\n</call>\n1"], ["<call>a</call>\n1"]),
        (tagged(type="plus", content=tag("[", ANY_TEXT | {"excludes": ["x"]}, "]]")), ["[a]b]][]]"], ["", "[x]]"]),
    ],
)
def test_a_grammar_allows_its_texts_and_no_others(engine, tokenizer, grammar, good, bad):
    assert [text for text in good + bad if allows(engine, tokenizer.encode(text, False), grammar)] == good


@pytest.mark.parametrize("seed", range(40))
def test_a_number_is_allowed_only_within_its_bounds(engine, tokenizer, seed):
    rng = random.Random(seed)
    low, high = sorted(rng.sample([-1000, -10, -2.5, -1, -0.25, 0, 0.1, 0.5, 1, 7.75, 10, 1e6], 2))
    bounds = {rng.choice(["minimum", "exclusiveMinimum"]): low, rng.choice(["maximum", "exclusiveMaximum"]): high}
    bounds |= {"type": rng.choice(["number", ["number", "null"]])}
    steps = [Decimal(sign + step) for sign in "+-" for step in ("0", "1", "0.01", "1e-7", "1e-21")]
    for number in (Decimal(str(bound)) + step for bound in (low, high) for step in steps):
        text = f"{number.normalize():f}"
        is_valid = jsonschema.Draft202012Validator(bounds).is_valid(json.loads(text))
        spellings = [text, text + ("0" if "." in text else ".0")]  # llguidance wants 7.70 for 7.7 under a bound of 7.75
        is_allowed = any(allows(engine, tokenizer.encode(one, False), schema(bounds)) for one in spellings)
        assert is_allowed == is_valid or (is_valid and len(text) > 20), (bounds, text)


def test_a_marker_cannot_be_spelled_out_to_slip_past_its_tag(engine, tokenizer):
    assert not allows(
        engine, [id_ for part in ("<", "call", ">x") for id_ in tokenizer.encode(part, False)], tagged(**MARKED)
    )


CHAIN = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(25_000)}


@pytest.mark.parametrize(
    ("grammar", "words"),
    [
        (pb.Grammar(), "empty"),
        (pb.Grammar(choices={}), "empty"),
        (pb.Grammar(json_schema="{"), "not valid JSON"),
        (pb.Grammar(json_schema="[" * 100_000), "nests too deeply"),
        (schema(3), "json_schema"),
        (schema({"type": "strng"}), "strng"),
        (schema({"type": "string", "pattern": "("}), "unclosed group"),
        (schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (schema({"type": "integer", "minimum": 2, "maximum": 1}), "Unsatisfiable"),
        (schema({"$ref": "other.json"}), "other.json"),
        (schema({"$ref": "#/$defs/0", "$defs": CHAIN}), "25000"),
        (schema({"properties": {f"p{i}": {"type": "string"} for i in range(2001)}}), "2000 entries"),
        (schema({"oneOf": [{"const": i} for i in range(2001)]}), "2000 entries"),
        (schema({"allOf": [{"properties": {f"p{j}_{i}": {} for i in range(2000)}} for j in range(10)]}), "too large"),
        (schema({"enum": [[2**53 + 1]]}), "2^53"),
        (schema({"const": "x" * 1_000_000}), "1000000 bytes"),
        (pb.Grammar(regex="(?=a)"), "look-around"),
        (pb.Grammar(ebnf="root ::= nothing"), "nothing"),
        (pb.Grammar(ebnf="root ::= 'a'\n" * 1001), "1000 rules"),
        (pb.Grammar(ebnf="what is this"), "cannot be enforced"),
        (tagged(type="qwen_xml_parameter"), "qwen_xml_parameter"),
        (tagged(type="sequence", elements=[ANY_TEXT, NUMBER]), "must come last"),
        (tagged(**CALLS | {"triggers": ["<g"]}), "does not begin with a trigger"),
    ],
)
def test_a_bad_grammar_names_its_fault_and_ends_only_its_sequence(engine, grammar, words):
    bad, good = generate(engine, [constrained(grammar), sequence([5])])
    assert bad.finish.reason == pb.FINISH_REASON_INVALID and words in bad.finish.message
    assert len(good.tokens) == 8


def test_the_answer_is_the_same_among_others_after_preemption_and_when_resumed(engine, tokenizer):
    def requests():
        return [constrained(pb.Grammar(regex="([a-z]{3} ){40}"), 140, seed=seed) for seed in (1, 2)]

    plain = answer(generate(engine, [sequence(random_ids(9))])[0])
    alone, tight = [generate(engine, [request])[0] for request in requests()], replanned(engine, num_pages=4)
    assert re.fullmatch("([a-z]{3} ){40}", tokenizer.decode((token.id for token in alone[0].tokens), True))
    assert list(map(answer, generate(tight, [*requests(), sequence(random_ids(9))]))) == [*map(answer, alone), plain]
    assert tight.planner.load().preemptions > 0
    resumed = requests()[0]
    resumed.generated_ids.extend(token.id for token in alone[0].tokens[:7])
    assert answer(generate(tight, [resumed])[0]) == answer(alone[0])[7:]


@pytest.mark.parametrize("stopping", [{"ignore_eos": True}, {"min_new_tokens": 30}])
def test_the_end_is_put_off_only_while_the_grammar_can_go_on(engine, tokenizer, stopping):
    request = constrained(pb.Grammar(regex="[0-9]{0,5}"), logit_bias={EOS: 100})
    request.stopping.MergeFrom(pb.Stopping(**stopping))
    output = generate(engine, [request])[0]
    assert (len(output.tokens), output.finish.reason) == (6, pb.FINISH_REASON_EOS)


@pytest.mark.parametrize("grammar", [schema({"const": "a<|im_end|>"}), pb.Grammar(regex=r'"a<\|im_end\|>"')])
def test_a_literal_may_spell_a_special_token(engine, tokenizer, grammar):
    output = generate(engine, [constrained(grammar)])[0]
    assert json.loads(tokenizer.decode((token.id for token in output.tokens), True)) == "a<|im_end|>"


def test_a_grammar_that_is_too_slow_ends_only_its_sequence(engine, monkeypatch):
    monkeypatch.setattr("tokenloom_shard.guidance.grammars.MASK_RESERVE", 0)
    bad, good = generate(engine, [constrained(pb.Grammar(regex="[a-z ]{900}")), sequence([5])])
    assert bad.finish.reason == pb.FINISH_REASON_INVALID and "too long" in bad.finish.message
    assert len(good.tokens) == 8


def test_a_sequence_that_breaks_the_lexer_does_not_break_later_ones(vocabulary):
    grammar = pb.Grammar(ebnf='start: TEXT "!"\nTEXT: /[^!]/{0,900} & ~(/(?s:.*)/ "<stop>" /(?s:.*)/)')
    with pytest.raises(InvalidRequest, match="lexer error"):
        vocabulary.grammars.start(grammar, vocabulary.encode("a<stop"))
    assert vocabulary.allows(grammar, "fine!")


def test_whitespace_is_bounded(engine, tokenizer):
    bias = {tokenizer.encode(text, False)[0]: 100 for text in ("\n", "\n\n")}
    output = generate(engine, [constrained(schema(FLAG), logit_bias=bias)])[0]
    assert list(json.loads(tokenizer.decode((token.id for token in output.tokens), True))) == ["on"]


def test_others_run_while_a_grammar_compiles_and_it_compiles_once(engine, monkeypatch):
    grammars, may_compile, grammar = engine.guides.grammars, threading.Event(), pb.Grammar(regex="once")
    compiled, misses = grammars.compiled, grammars.compiled.cache_info().misses
    monkeypatch.setattr(grammars, "compiled", lambda text: may_compile.wait(60) and compiled(text))
    engine.add("slow", [constrained(grammar)])
    assert len(generate(engine, [sequence([5])])[0].tokens) == 8
    engine.release("slow", [0])
    assert engine.step()["slow"][0].finish.reason == pb.FINISH_REASON_RELEASED
    may_compile.set()
    engine.inbox.get()()
    assert generate(engine, [constrained(grammar)])[0].finish.reason == pb.FINISH_REASON_EOS
    assert compiled.cache_info().misses == misses + 1
