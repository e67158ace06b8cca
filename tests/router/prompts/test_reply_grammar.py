"""The grammar of a chat reply on a real vocabulary: what it allows under each choice of tools."""

import numpy as np
import pytest

from tests.support.tools import CLOCK, IDS, WEATHER, save_tool_model, written
from tokenloom_proto.errors import InvalidRequest
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.dialects.openai.reply_grammar import reply_grammar
from tokenloom_router.dialects.openai.tools import MAX_TOOLS, FunctionTool
from tokenloom_router.reply_format import Layout
from tokenloom_router.reply_format.tool_formats import HERMES, LLAMA, NEW_MISTRAL, OLD_MISTRAL
from tokenloom_shard.guidance.grammars import Grammars
from tokenloom_text.tokenizer import Tokenizer

FUNCTIONS = [FunctionTool(**WEATHER), FunctionTool(**CLOCK)]


def layout_with(tools, tool_format=HERMES, **fields):
    schemas = {tool.name: tool.enforced_schema() for tool in tools}
    strict_tools = frozenset(tool.name for tool in tools if tool.strict)
    return Layout(tool_format=tool_format, schemas=schemas, strict_tools=strict_tools, **fields)


@pytest.fixture(scope="module", params=["special", "added", "text"])
def allows(request, tmp_path_factory, smol):
    """Whether a grammar allows a whole reply, with each kind of token that a marker can be."""
    kind = request.param
    folder = smol if kind == "text" else save_tool_model(tmp_path_factory.mktemp("m"), smol, "", kind == "special")
    grammars, tokenizer = Grammars(folder, 49161, [IDS["end"]]), Tokenizer(folder)

    def check(grammar, text):
        ids = tokenizer.encode(text, False)
        try:
            mask = grammars.start(grammar, ids).mask(ids, 0)
        except InvalidRequest as error:
            if error.field != "generated_ids":
                raise
            return False
        return bool(np.unpackbits(mask, bitorder="little")[IDS["end"]])

    return check


@pytest.mark.parametrize("form", [HERMES, OLD_MISTRAL, NEW_MISTRAL, LLAMA], ids=["hermes", "old", "new", "llama"])
def test_the_grammar_holds_a_reply_to_the_choice_and_the_schemas(allows, form):
    paris, clock = ("weather", {"city": "Paris"}), ("weather_clock", {})
    replies = {
        "text": 'It is {"name": "rain"}.',
        "one": written(form, paris),
        "compact": written(form, clock).replace('": ', '":').replace('", ', '",').replace("\n", ""),
        "two": written(form, paris, clock),
        "text, one": "Wait.\n" + written(form, clock),
        "one, text": written(form, clock) + " So.",
        "bad value": written(form, ("weather", {"city": "Rome"})),
        "made up": written(form, ("weather", {"city": "Paris", "day": 1})),
        "no such tool": written(form, ("news", {})),
        "json": '{"on": true}',
    }

    def allowed(text, tools=FUNCTIONS, is_parallel=True, answer=None, reasoning="none", before=""):
        grammar = reply_grammar(
            layout_with(tools, form, reasoning=reasoning, text=text, is_parallel=is_parallel), answer
        )
        return {name for name, reply in replies.items() if allows(grammar, before + reply)}

    one, texts = {"one", "compact"}, {"text", "json"} | (set() if form.marker else {"text, one"})
    calls, auto = one | ({"two"} if form.separator else set()), "before_calls"
    assert (allowed("none"), allowed("none", is_parallel=False), allowed(auto, [])) == (calls, one, texts)
    for reasoning, before in [("none", ""), ("possible", ""), ("possible", "<think>\nHm\n</think>\n\n")]:
        assert allowed(auto, reasoning=reasoning, before=before) == calls | texts | {"text, one"}
    assert allowed("none", reasoning="begun", before="Hm</think>\n\n") == calls
    assert not allowed(auto, reasoning="begun") and not allowed(auto, reasoning="possible", before="<think>")
    if form.marker:
        assert allowed("or_calls", answer=pb.Grammar(json_schema='{"required": ["on"], "type": "object"}')) == calls | {
            "json"
        }


@pytest.mark.parametrize(
    "answer",
    [
        pb.Grammar(json_schema='{"type": "array", "items": {"const": 1}}', whitespace_pattern=""),
        pb.Grammar(regex=r"\[1\]"),
        pb.Grammar(choices={"texts": ["[1]", "no"]}),
        pb.Grammar(ebnf='root ::= "[1]"'),
        pb.Grammar(structural_tag='{"format": {"type": "const_string", "value": "[1]"}}'),
        pb.Grammar(
            structural_tag='{"structures": [{"begin": "[", "schema": {"const": 1}, "end": "]"}], "triggers": ["["]}'
        ),
    ],
    ids=range(6),
)
def test_any_grammar_can_follow_reasoning(allows, answer):
    begun, possible = (reply_grammar(Layout(reasoning), answer) for reasoning in ("begun", "possible"))
    replies = ["[2]</think>\n\n[1]", "a</think>\n\n[2]", "[1]", "</think>\n\n[1, 1]"]
    assert [allows(begun, reply) for reply in replies] == [True, False, False, False]
    assert allows(possible, "[1]") and allows(possible, "<think>a</think>\n\n[1]") and not allows(possible, "[2]")


def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(allows):
    odd = {
        "type": "array",
        "uniqueItems": True,
        "items": {"oneOf": [{"format": "path", "pattern": "(?!a)"}, {"propertyNames": {}}]},
    }

    def grammar(strict):
        tool = FunctionTool(name="f", parameters={"properties": {"a": odd}}, strict=strict)
        return reply_grammar(layout_with([tool], text="none"))

    assert [allows(grammar(None), written(HERMES, ("f", {"a": value}))) for value in (["x"], "x")] == [True, False]
    with pytest.raises(InvalidRequest, match="cannot be enforced"):
        allows(grammar(True), "")


@pytest.mark.parametrize("allows", ["text"], indirect=True)
def test_the_most_tools_that_a_request_may_have_compile(allows):
    fields = {"path": {"type": "string"}, "limit": {"type": "integer"}, "flags": {"items": {"enum": ["a", "b"]}}}
    tools = [FunctionTool(name=f"f{i}", parameters={"properties": fields | {f"p{i}": {}}}) for i in range(MAX_TOOLS)]
    assert allows(reply_grammar(layout_with(tools)), written(HERMES, ("f99", {"p99": 1})))
