"""For every format, and every kind of token that its markers can be, the grammar and the parser agree."""

import itertools
import random
from dataclasses import replace

import pytest

from tests.support.formats import EVERY_FORMAT, TOKEN_KINDS, SmallVocabulary, layout_for, read_reply, write_reply
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.dialects.openai.reply_grammar import reply_grammar
from tokenloom_router.reply_format import Layout
from tokenloom_router.reply_format.framings import FRAMINGS
from tokenloom_router.reply_format.tool_formats import GEMMA_4, GLM, HERMES, QWEN


def closed(**properties):
    return {"type": "object", "properties": properties, "additionalProperties": False}


NESTED = closed(paths={"type": "array", "items": {"type": "string"}}, on={"type": "boolean"})
# The names begin as one another do, and as the recipients "self" and "user" do.
SCHEMAS = {"search": closed(query={"type": "string"}, where=NESTED), "search.all": closed(), "use:1": closed()}
SMALL_SCHEMAS = {name: closed(n={"enum": [1, 2]}) for name in SCHEMAS}
STRINGS = ["12", "a\n  b\n\nc", "Zürich 東京 🦜", 'it\'s "x" \\ {y}', "a < b]"]
TEXTS = ["", "Let me see.", "[1] is {a}\n\n  <b>."]

# Added tokens differ from special ones only in whether text may hold them, so a few formats stand for the rest.
each_format_and_kind = pytest.mark.parametrize(
    ("tool_format", "kind"),
    [*itertools.product(EVERY_FORMAT, ["special", "text"]), *((one, "added") for one in (HERMES, QWEN, GEMMA_4, GLM))],
    ids=lambda value: getattr(value, "name", value),
)


def random_call(rng):
    name = rng.choice(["search", *SCHEMAS])
    arguments = [("query", rng.choice(STRINGS)), ("where", {"paths": rng.sample(STRINGS, 2), "on": True})]
    return name, dict(rng.sample(arguments, rng.randrange(3))) if name == "search" else {}


@each_format_and_kind
def test_what_a_format_writes_passes_its_grammar_and_is_read_back(tmp_path, tool_format, kind):
    rng = random.Random(f"{tool_format.name} {kind}")
    vocabulary = SmallVocabulary(tmp_path, layout_for(tool_format, SCHEMAS, reasoning="possible"), kind)
    for reasoning in ("possible", rng.choice(["none", "begun"])):
        layout = layout_for(tool_format, SCHEMAS, reasoning=reasoning)
        for num_calls in range(2 if tool_format.separator is None else 3):
            calls = [random_call(rng) for _ in range(num_calls)]
            thought = "" if layout.reasoning == "none" else rng.choice(TEXTS)
            text = "" if calls and tool_format.bare_openings else rng.choice(TEXTS if calls else TEXTS[1:])
            reply = write_reply(layout, thought, text, calls)
            assert vocabulary.allows(reply_grammar(layout), reply), reply
            assert read_reply(layout, reply) == (thought, text, calls)

            is_only_calls = bool(calls) and not text
            assert vocabulary.allows(reply_grammar(replace(layout, text="none")), reply) == is_only_calls, reply
            if num_calls == 2:
                assert not vocabulary.allows(reply_grammar(replace(layout, is_parallel=False)), reply), reply
            if calls and not tool_format.is_known_by_name:
                assert not vocabulary.allows(reply_grammar(replace(layout, schemas={})), reply), reply


@each_format_and_kind
def test_whatever_the_grammar_lets_a_model_write_is_read_as_calls_that_fit(tmp_path, tool_format, kind):
    rng = random.Random(f"{tool_format.name} {kind}")
    layout = layout_for(tool_format, SMALL_SCHEMAS, reasoning="possible")
    vocabulary = SmallVocabulary(tmp_path, layout, kind)
    snippets = [*layout.strings(), *SMALL_SCHEMAS, "\n", " ", "a"]
    forced = replace(layout, reasoning="none", text="none")
    constrained = forced if tool_format.bare_openings else replace(layout, text="or_calls")
    for one in (forced, layout, constrained):
        grammar = reply_grammar(one, pb.Grammar(choices={"texts": ["yes"]}) if one.text == "or_calls" else None)
        replies = (vocabulary.sample(grammar, rng, snippets, end_chance=0.2) for _ in range(20))
        reply = next(reply for reply in replies if reply is not None)  # a walk may be too long to end
        _, text, calls = read_reply(one, reply)
        assert one is layout or text == ("" if calls else "yes"), reply
        assert calls or one is not forced, reply
        assert all(name in SMALL_SCHEMAS and arguments in ({}, {"n": 1}, {"n": 2}) for name, arguments in calls), reply
        assert not tool_format.marker or tool_format.marker not in text, reply


@pytest.mark.parametrize("framing", FRAMINGS, ids=lambda one: one.name)
@pytest.mark.parametrize("kind", TOKEN_KINDS)
def test_reasoning_is_split_off_and_no_grammar_bans_it(tmp_path, framing, kind):
    states = ["possible", "begun"] if framing.reasonings else ["none"]
    vocabulary = SmallVocabulary(tmp_path, Layout(states[0], framing=framing), kind)
    for reasoning in states:
        layout = Layout(reasoning, framing=framing, text="or_calls")
        grammar = reply_grammar(layout, pb.Grammar(json_schema='{"const": [1]}'))
        for thought in ["", "Hm.\nYes."] if framing.reasonings else [""]:
            reply = write_reply(layout, thought, "[1]")
            assert read_reply(layout, reply) == (thought, "[1]", [])
            assert vocabulary.allows(grammar, reply), reply
            assert not vocabulary.allows(grammar, write_reply(layout, thought, "[2]"))
