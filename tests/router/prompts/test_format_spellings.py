"""Replies as each family really spells them, including whitespace and variants that its usual form lacks."""

from dataclasses import replace

import pytest

from tests.support.formats import TOKEN_KINDS, SmallVocabulary, layout_for, read_reply
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.dialects.openai.reply_grammar import reply_grammar
from tokenloom_router.prompts.formats.parser import MAX_HELD_BLANKS, Parser
from tokenloom_router.reply_format import Layout, framings
from tokenloom_router.reply_format import tool_formats as formats

SCHEMAS = {"f": {"type": "object", "properties": {"a": {"type": "string"}}}}
ONE = [("f", {"a": "1"})]
ANALYSIS = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>So"
PREAMBLE = "<|channel|>commentary<|message|>Well<|end|><|start|>assistant"
CALL = [{"function": {"name": "f", "arguments": {"a": "1"}}}]

CASES = [
    (formats.HERMES, '\n<think>Hm</think>\n<tool_call>{"name":"f","arguments":{"a":"1"}}</tool_call>\n', "Hm", "", ONE),
    (formats.LLAMA, '{"name":"f","parameters":{"a":"1"}}', "", "", ONE),
    (formats.LLAMA, '\n{\n    "name": "f",\n    "parameters": {\n        "a": "1"\n    }\n}', "", "", ONE),
    (formats.LLAMA, '<|python_tag|>{"type": "function", "name": "f", "parameters": {"a": "1"}}', "", "", ONE),
    (formats.LLAMA, '{"names": ["f"]}', "", '{"names": ["f"]}', []),
    (formats.PYTHONIC, '[f(a="1"),f(a="1")]', "", "", ONE * 2),
    (formats.PYTHONIC, "[far(1)] off", "", "[far(1)] off", []),
    (formats.OLMO, '<function_calls>f(a="1")\nf(a="1")</function_calls>', "", "", ONE * 2),
    (formats.LFM, "<|tool_call_start|>[f(a='1')]<|tool_call_end|>Wait.", "", "Wait.", ONE),
    (formats.OLD_MISTRAL, '[TOOL_CALLS] [{"name": "f", "arguments": {"a": "1"}, "id": "abcdefgh1"}]', "", "", ONE),
    (formats.NEW_MISTRAL, '[THINK]Hm[/THINK]So[TOOL_CALLS]f[CALL_ID]abcdefgh1[ARGS]{"a": "1"}', "Hm", "So", ONE),
    (formats.GRANITE, '<|tool_call|>[{"name": "f", "arguments": {"a": "1"}}]', "", "", ONE),
    (formats.GRANITE, "<think>Hm</think><response>So</response>", "Hm", "So", []),
    (formats.GRANITE, "It ends in </response>.", "", "It ends in </response>.", []),
    (formats.GENERIC, '<tool_call>[{"name": "f", "arguments": {"a": "1"}}]</tool_call>', "", "", ONE),
    (formats.GENERIC, '<tool_call>\n{"name": "f", "arguments": {"a": "1"}}\n</tool_call>\n' * 2, "", "", ONE * 2),
    (formats.GENERIC, "<tool_call>[]</tool_call>\nNone fits.", "", "None fits.", []),
    (formats.GLM, "<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n</tool_call>", "", "", ONE),
    (formats.GLM, "<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>", "", "", ONE),
    (
        formats.QWEN,
        "So\n\n<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>",
        "",
        "So",
        ONE,
    ),
    (
        formats.GEMMA_4,
        '<|channel>thought\nHm\n<channel|><|tool_call>call:f{a:<|"|>1<|"|>}<tool_call|><|tool_response>',
        *("Hm", "", ONE),
    ),
    (formats.HARMONY, ANALYSIS + "<|channel|>final<|message|>So<|return|>", "Hm", "So", []),
    (formats.HARMONY, ANALYSIS + ' to=functions.f<|channel|>commentary json<|message|>{"a": "1"}', "Hm", "", ONE),
    (
        formats.HARMONY,
        ANALYSIS + "<|channel|>commentary<|message|>So<|end|><|start|>assistant"
        '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a":"1"}<|call|>',
        *("Hm", "So", ONE),
    ),
    (formats.HARMONY, ANALYSIS + '<|channel|>analysis to=functions.f code<|message|>{"a": "1"}', "Hm", "", ONE),
    (formats.HARMONY, ANALYSIS * 2 + PREAMBLE + ANALYSIS + FINAL, "Hm\nHm\nHm", "Well\nSo", []),
    (
        formats.DEEPSEEK_V3,
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n"
        '```json\n{"a": "1"}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>',
        *("", "", ONE),
    ),
    (
        formats.DEEPSEEK_V4,
        'So\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name="f">\n'
        '<｜DSML｜parameter name="a" string="true">1</｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>',
        *("", "So", ONE),
    ),
    (
        formats.KIMI_K2,
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.f:12"
        '<|tool_call_argument_begin|>{"a": "1"}<|tool_call_end|><|tool_calls_section_end|>',
        *("", "", ONE),
    ),
    (
        formats.MINIMAX_M2,
        '<minimax:tool_call>\n<invoke name="f">\n<parameter name="a">1</parameter>\n</invoke>\n</minimax:tool_call>',
        *("", "", ONE),
    ),
]


@pytest.mark.parametrize("kind", ["special", "text"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].name)
def test_a_real_spelling_is_allowed_and_read(tmp_path, case, kind):
    tool_format, reply, *expected = case
    layout = layout_for(tool_format, SCHEMAS, reasoning="possible")
    assert SmallVocabulary(tmp_path, layout, kind).allows(reply_grammar(layout), reply)
    assert list(read_reply(layout, reply)) == expected


@pytest.mark.parametrize("kind", ["special", "text"])
def test_an_answer_may_follow_reasoning_after_any_familys_newlines(tmp_path, kind):
    layout = Layout("possible", framing=replace(framings.THINK, lead="\n"), text="or_calls")
    vocabulary = SmallVocabulary(tmp_path, layout, kind)
    grammar = reply_grammar(layout, pb.Grammar(choices={"texts": ["yes"]}))
    for before in ("", "\n"):
        for after in ("", "\n", "\n\n"):
            reply = f"{before}<think>Hm</think>{after}yes"
            assert vocabulary.allows(grammar, reply)
            assert read_reply(layout, reply) == ("Hm", "yes", [])
    assert not vocabulary.allows(grammar, "\nyes")  # the parser would pass that newline on


def test_harmony_without_a_grammar_may_reason_twice_or_be_cut_within_a_header():
    layout = Layout("possible", framing=framings.HARMONY)
    assert read_reply(layout, ANALYSIS * 2 + "<|channel|>final<|message|>So") == ("Hm\nHm", "So", [])
    assert read_reply(layout, ANALYSIS + "<|channel|>fin") == ("Hm", "", [])
    assert read_reply(layout, "No header") == ("", "No header", [])


@pytest.mark.parametrize("tool_format", [formats.GRANITE, formats.GEMMA_4], ids=lambda one: one.name)
def test_calls_in_place_of_a_constrained_answer_leave_no_text(tool_format):
    layout = layout_for(tool_format, SCHEMAS, text="or_calls")
    calls = tool_format.write([{"function": {"name": "f", "arguments": {"a": "1"}}}])
    assert read_reply(layout, f"{layout.framing.answers[0].start}{calls} ") == ("", "", ONE)


@pytest.mark.parametrize("kind", TOKEN_KINDS)
@pytest.mark.parametrize(
    "tool_format",
    [formats.QWEN, formats.GEMMA_4, formats.GLM, formats.KIMI_K2, formats.DEEPSEEK_V4, formats.MINIMAX_M2],
    ids=lambda one: one.name,
)
def test_a_call_may_begin_within_reasoning(tmp_path, tool_format, kind):
    vocabulary = SmallVocabulary(tmp_path, layout_for(tool_format, SCHEMAS, reasoning="possible"), kind)
    for reasoning, place in [("possible", "before_calls"), ("begun", "none"), ("begun", "or_calls")]:
        layout = layout_for(tool_format, SCHEMAS, reasoning=reasoning, text=place)
        answer = pb.Grammar(regex="yes") if place == "or_calls" else None
        start = "" if reasoning == "begun" else layout.reasoning_markers.start
        reply = f"{start}Hm\n\n{tool_format.write(CALL)}"
        assert vocabulary.allows(reply_grammar(layout, answer), reply)
        assert read_reply(layout, reply) == ("Hm", "", ONE)
        assert not vocabulary.allows(reply_grammar(layout, answer), reply.replace("f", "g", 1))


def test_a_model_of_hermess_format_may_quote_the_marker_while_it_reasons(tmp_path):
    layout = layout_for(formats.HERMES, SCHEMAS, reasoning="begun")
    reply = "I need no <tool_call>.</think>So"
    assert SmallVocabulary(tmp_path, layout, "added").allows(reply_grammar(layout), reply)
    assert read_reply(layout, reply) == ("I need no <tool_call>.", "So", [])


@pytest.mark.parametrize("kind", TOKEN_KINDS)
def test_qwen_may_leave_out_the_marker_of_its_first_call(tmp_path, kind):
    layout = layout_for(formats.QWEN, SCHEMAS)
    vocabulary = SmallVocabulary(tmp_path, layout, kind)
    calls = formats.QWEN.write(CALL * 2).removeprefix("<tool_call>\n")
    for reply, expected in [
        (calls, ("", "", ONE * 2)),
        ("So\n\n" + calls, ("", "So", ONE * 2)),
        ("#include <functional>", ("", "#include <functional>", [])),
    ]:
        assert vocabulary.allows(reply_grammar(layout), reply)
        assert read_reply(layout, reply) == expected
    assert not vocabulary.allows(reply_grammar(layout), "So <function=g>")


def test_harmony_cannot_set_out_to_reason_again_under_a_budget(tmp_path):
    """If it could, the only way on would be a call."""
    layout = layout_for(formats.HARMONY, SCHEMAS, reasoning="possible", has_budget=True)
    vocabulary = SmallVocabulary(tmp_path, layout, "special")
    grammar = reply_grammar(layout)
    mask = vocabulary.grammars.start(grammar, vocabulary.encode(ANALYSIS + "<|channel|>")).next_mask
    assert [letter for letter in "acf" if mask.allows(*vocabulary.encode(letter))] == ["c", "f"]
    assert vocabulary.allows(grammar, ANALYSIS + '<|channel|>commentary to=functions.f json<|message|>{"a": "1"}')


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("<|channel|>final json", ("Hm", "So", [])),
        ("<|channel|>final <|constrain|>text", ("Hm", "So", [])),
        ("<|channel|>commentary to=assistant<|channel|>final", ("Hm", "So", [])),
        (" to=user<|channel|>final", ("Hm", "So", [])),
        ("<|channel|>commentary<|channel|>analysis", ("Hm\nSo", "", [])),
        ("<|channel|>analysis to=python code", ("Hm\nSo", "", [])),
    ],
)
def test_harmony_without_a_grammar_shows_no_header(header, expected):
    assert read_reply(Layout("possible", framing=framings.HARMONY), f"{ANALYSIS}{header}<|message|>So") == expected


@pytest.mark.parametrize("reasoning", ["none", "possible"])
def test_gemmas_stray_reasoning_is_kept_out_of_its_answer(reasoning):
    layout = Layout(reasoning, framing=framings.GEMMA_4)
    assert "<channel|>" in layout.strings()  # or the parser would not see that special token
    assert read_reply(layout, "<|channel>thought\nHm<channel|>So") == ("Hm", "So", [])
    assert read_reply(layout, "So<|channel>thought\n<channel|>") == ("", "So", [])
    assert read_reply(layout, "So<channel|>") == ("", "So", [])


@pytest.mark.parametrize("first", ["", "So"])
def test_endless_newlines_are_not_held_back(first):
    parser = Parser(layout_for(formats.HERMES, SCHEMAS, reasoning="possible"))
    for piece in [first, *"\n" * 100]:
        parser.add(piece, is_last=False)
    assert parser.sections[0].text == first + "\n" * (100 - MAX_HELD_BLANKS)
