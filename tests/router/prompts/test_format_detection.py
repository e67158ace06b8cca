"""Finding a model's reply format, and giving its template tools and earlier calls in the form that it takes."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
from pydantic import ValidationError

from tests.support.formats import EVERY_FORMAT, read_reply
from tests.support.tools import QUESTION, TEMPLATES, TOOLS, template_with
from tokenloom_router.prompts.formats.detection import find_format
from tokenloom_router.prompts.formats.probes import TOOL_CALL
from tokenloom_router.prompts.formats.tool_prompt import with_tools
from tokenloom_router.prompts.templates.chat_template import ChatTemplate, load_chat_template
from tokenloom_router.reply_format import Layout, Span, framings, state_after
from tokenloom_router.reply_format import tool_formats as formats
from tokenloom_router.settings import RouterSettings

NO_TOOLS = "{% for m in messages %}{{ raise_exception('Who?') if m.role == 'tool' }}{{ m.content }}{% endfor %}"
LISTS_TOOLS = "{{ tools | tojson }}" + NO_TOOLS
CALL = {"id": "call_1", "function": {"name": "weather", "arguments": {"city": "Zürich"}}}
HISTORY = [
    *QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "call_1", "content": "Rain"},
]


@pytest.fixture
def find(tmp_path):
    def find(source, response_template=None, tokens=(), **settings):
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"response_template": response_template}))
        tokenizer = SimpleNamespace(token_id=dict.fromkeys(tokens, 1).get)
        template = ChatTemplate(source, {}) if isinstance(source, str) else source
        return find_format(template, tmp_path, tokenizer, RouterSettings(**settings))

    return find


@pytest.mark.parametrize(
    ("source", "wanted", "found"),
    [
        (TEMPLATES["hermes"], "auto", formats.HERMES),
        (TEMPLATES["llama"], "auto", formats.LLAMA),
        (TEMPLATES["old mistral"], "auto", formats.OLD_MISTRAL),
        (TEMPLATES["new mistral"], "auto", formats.NEW_MISTRAL),
        (TEMPLATES["new mistral"], "mistral", formats.NEW_MISTRAL),
        (TEMPLATES["qwen"], "auto", formats.QWEN),
        (TEMPLATES["qwen"], "hermes", formats.HERMES),
        (TEMPLATES["harmony"], "gpt-oss", formats.HARMONY),
        (NO_TOOLS, "auto", formats.GENERIC),
        (NO_TOOLS, "mistral", formats.GENERIC),
        (LISTS_TOOLS, "auto", formats.GENERIC),
        (LISTS_TOOLS, "qwen25", formats.HERMES),
        ("Begin a list of calls with <|tool_call|>." + LISTS_TOOLS, "auto", formats.GRANITE),
        (TEMPLATES["unknown"], "auto", None),
        (TEMPLATES["unknown"], "generic", formats.GENERIC),
        (TEMPLATES["llama"].replace("{{ {'name'", "<function_call>{{ {'name'"), "auto", None),
        (TEMPLATES["hermes"].replace("</tool_call>", "</call>"), "auto", None),
        ("{{ messages[-1].tool_calls[0].function.arguments + 1 }}", "auto", None),
    ],
    ids=range(18),
)
def test_the_call_format_follows_the_template_and_the_flag(find, source, wanted, found):
    assert find(source, tool_call_parser=wanted).tool_format is found


@pytest.mark.parametrize("tool_format", formats.TOOL_FORMATS, ids=lambda one: one.name)
def test_no_format_is_taken_for_another(find, tool_format):
    source = template_with("{% raw %}" + tool_format.write([TOOL_CALL]) + "{% endraw %}")
    assert find(source).tool_format is tool_format


@pytest.mark.parametrize("as_file", [False, True])
def test_a_template_for_tools_is_used_only_with_tools(find, tmp_path, as_file):
    listed = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": TEMPLATES["hermes"]}]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": "plain" if as_file else listed}))
    if as_file:
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text(TEMPLATES["hermes"])
    template = load_chat_template(tmp_path)
    assert template.render(QUESTION, {}) == "plain"
    assert template.render(QUESTION, {"tools": TOOLS}).startswith("Tools")
    assert find(template).tool_format is formats.HERMES


def test_the_names_of_other_servers_are_taken():
    names = "qwen3_coder qwen3_xml gemma4 openai gpt-oss glm47 deepseekv31 deepseek_v32 kimi_k2 minimax-m2 llama3 qwen"
    for name in [*names.split(), *(one.name for one in EVERY_FORMAT)]:
        assert RouterSettings(tool_call_parser=name).tool_call_parser == name
    with pytest.raises(ValidationError, match=r"must be auto or one of .*hermes"):
        RouterSettings(tool_call_parser="qwen9")


_DEEPSEEK_CALL = (
    "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{{ f.name + '<｜tool▁sep｜>' + f.arguments }}"
    "<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
)
_KIMI_CALL = (
    "<|tool_calls_section_begin|><|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ f.arguments | tojson }}"
    "<|tool_call_end|><|tool_calls_section_end|>"
)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (template_with(_DEEPSEEK_CALL), ['weather<｜tool▁sep｜>{"city": "Zürich"}']),
        (template_with("{% if m.content is none %}" + _DEEPSEEK_CALL + "{% endif %}"), ['{"city": "Zürich"}']),
        (template_with(_DEEPSEEK_CALL).replace("{{ tools | tojson }}", ""), ["## Tools", "weather_clock", "TOOL_NAME"]),
        (template_with(_KIMI_CALL), ["<|tool_call_begin|>functions.weather:0<", "tool functions.weather:0\nRain"]),
        (TEMPLATES["hermes"].replace("m.tool_call_id", "m.name"), ["tool weather\nRain"]),
        ("List of tools: <|im_start|>" + LISTS_TOOLS, ["[weather(city='Zürich')]", "<tool_response>\nRain"]),
    ],
    ids=["string arguments", "no content", "no list of tools", "ids with names", "result's name", "no calls"],
)
def test_what_a_template_leaves_undone_is_done_for_a_second_turn(find, source, expected):
    found = find(source)
    messages, tools = with_tools(found.tool_format, found.habits, HISTORY, TOOLS)
    prompt = ChatTemplate(source, {}).render(messages, {"tools": tools})
    assert [text for text in expected if text not in prompt] == []


def test_reasoning_markers_come_from_the_template_then_the_flag_then_the_tokenizer(find, caplog):
    assert find(NO_TOOLS).framing is framings.UNMARKED
    assert find(NO_TOOLS, reasoning_parser="unheard_of").framing is framings.UNMARKED
    assert caplog.text.count("is not known here, and has no effect") == 1
    assert find(NO_TOOLS, tokens=["[/THINK]"]).framing is framings.MISTRAL
    assert find(NO_TOOLS, tokens=["</think>"], reasoning_parser="seed_oss").framing is framings.SEED
    assert find("{# <channel|> #}" + NO_TOOLS, reasoning_parser="deepseek-r1").framing is framings.GEMMA_4
    assert find(TEMPLATES["harmony"], tool_call_parser="generic").framing is framings.HARMONY


def test_whitespace_before_reasoning_is_the_templates_own(find):
    source = (
        "{% for m in messages %}{{ '\n<think>' + m.reasoning + '</think>' if m.reasoning }}{{ m.content }}{% endfor %}"
    )
    assert find(source).framing == replace(framings.THINK, lead="\n")


@pytest.mark.parametrize(
    ("framing", "prompt", "continued", "state", "reply", "expected"),
    [
        (framings.THINK, "<think>\n", "", "begun", "a</think>b", ("a", "b")),
        (framings.THINK, "<think></think>\n", "", "none", "b", ("", "b")),
        (framings.THINK, "<think>So", "<think>So", "begun", " a</think>b", (" a", "b")),
        (framings.GEMMA_4, "<|channel>thought\n<channel|>", "", "none", "b", ("", "b")),
        (framings.K2_HORIZON, "<ifm|think_fast>\n", "", "begun", "a</ifm|think_fast>b", ("a", "b")),
        (framings.KIMI_K3, "<|open|>response<|sep|>", "", "none", "b<|close|>response<|sep|>", ("", "b")),
        (framings.HARMONY, "<|channel|>final<|message|>So", "So", "none", " b", ("", " b")),
        (framings.INKLING, "Hi<|end_message|>", "", "possible", "<|message_model|><|content_text|>b", ("", "b")),
    ],
    ids=range(8),
)
def test_a_reply_goes_on_where_its_prompt_ends(framing, prompt, continued, state, reply, expected):
    reasoning, framing = state_after(prompt, framing, continued, is_new_message=not continued)
    assert reasoning == state
    assert read_reply(Layout(reasoning, framing=framing), reply) == (*expected, [])


def test_a_response_template_singles_out_a_known_format(find):
    calls = {
        "open_pattern": r"<tool_call>\s*<function=(?P<name>\w+)>",
        "close": "</tool_call>",
        "content": "xml-inline",
    }
    thinking = {"open": "[THINK]", "close_pattern": r"\[/THINK\]\s*"}
    found = find(LISTS_TOOLS, {"fields": {"tool_calls": calls, "thinking": thinking}})
    assert (found.tool_format, found.framing) == (formats.QWEN, framings.MISTRAL)

    thinking = {"open": "<think>", "close": "</think>"}
    calls = {"open_pattern": r'\{"name": "(?P<name>\w+)", "parameters": ', "close": "}<|im_end|>", "content": "json"}
    found = find(TEMPLATES["llama"], {"fields": {"tool_calls": calls, "thinking": thinking}})
    assert (found.tool_format, found.framing) == (formats.LLAMA, framings.THINK)

    for content, expected in [("json", formats.HERMES), ("xml-inline", formats.QWEN)]:
        calls = {"open": "<tool_call>", "close": "</tool_call>", "content": content}
        assert find(LISTS_TOOLS, {"fields": {"tool_calls": calls}}).tool_format is expected


@pytest.mark.parametrize(
    ("source", "calls", "written"),
    [
        (TEMPLATES["unknown"], {"open_pattern": r"<ask tool=(?P<name>\w+)>"}, '<ask tool=f>{"a": 1}</ask>'),
        (LISTS_TOOLS, {"open": ["<ask>"]}, '<ask>{"name": "f", "arguments": {"a": 1}}</ask>'),
        (LISTS_TOOLS, {"open": "<ask>", "transform_each": True}, '<ask>[{"name": "f", "arguments": {"a": 1}}]</ask>'),
    ],
    ids=["name in the marker", "object", "list"],
)
def test_a_response_template_describes_a_new_format(find, source, calls, written):
    fields = {
        "reasoning_content": {"open_pattern": r"\n?<hm>", "close": "</hm>"},
        "content": {"open": "<say>", "close": "</say>"},
        "tool_calls": calls | {"close_pattern": r"</ask>\s*", "content": "json"},
    }
    found = find(source, {"fields": fields})
    assert found.framing.reasonings == (Span("<hm>", "</hm>"),)
    layout = Layout("possible", framing=found.framing, tool_format=found.tool_format, schemas={"f": {}})
    assert read_reply(layout, "<hm>a</hm><say>b</say>" + written) == ("a", "b", [("f", {"a": 1})])


@pytest.mark.parametrize(
    "declared",
    ["text", {"fields": []}, {"fields": {"tool_calls": {"open_pattern": "(", "content": "json"}, "thinking": {}}}],
    ids=range(3),
)
def test_a_response_template_that_cannot_be_read_is_passed_over(find, declared):
    assert find(NO_TOOLS, declared) == find(NO_TOOLS)
