"""The detokenizer, the stop matcher and the section splitter, however their input is cut.

`benchmarks.fuzz` runs the same properties on random inputs, so they take no fixtures.
"""

import functools
import itertools
import json
import tempfile
from pathlib import Path
from typing import get_args

import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import decoders, normalizers, processors

from tests.support.formats import EVERY_FORMAT, layout_for, parse, write_reply
from tests.support.models import SMOL
from tokenloom_launcher.downloads.models import find_model
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.prompts.formats.parser import Parser
from tokenloom_router.reply_format import Layout, TextPlace
from tokenloom_router.reply_format.tool_formats import FUNCTIONARY_3_2, HERMES
from tokenloom_router.request import Request, ValidRequest
from tokenloom_router.serving.choice import Choice
from tokenloom_text.detokenizer import Detokenizer
from tokenloom_text.notations import JSON
from tokenloom_text.stops import StopMatcher
from tokenloom_text.tokenizer import Tokenizer

TRICKY = "很好 🦜 for 'manual' , ok"


def chunked(whole, data):
    borders = [0, *sorted(data.draw(st.lists(st.integers(0, len(whole))))), len(whole)]
    return [whole[start:end] for start, end in itertools.pairwise(borders)]


@functools.cache
def byte_level():
    return Tokenizer(find_model(SMOL, None))


@functools.cache
def sentencepiece_style():
    """Llama 2's kind: a mark for spaces, a token for each byte, and BOS. Saved with truncation on, as some are."""
    words = ["<s>", "▁", "o", "k", "▁o", "▁ok", "a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary, merges = {word: i for i, word in enumerate(words)}, [("▁", "o"), ("▁o", "k")]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    backend.decoder = decoders.Sequence(steps)
    backend.add_special_tokens(["<s>"])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.enable_truncation(2)
    with tempfile.TemporaryDirectory() as folder:
        backend.save(f"{folder}/tokenizer.json")
        return Tokenizer(Path(folder))


@given(text=st.text("ok ,'\n很好🦜é\ufffd", min_size=1), cut=st.integers(0, 30))
@example(text=TRICKY, cut=0)
def test_pieces_add_up_to_the_text_wherever_the_prompt_ends(text, cut):
    for tokenizer, whole in [(byte_level(), text), (sentencepiece_style(), " " + text)]:
        ids = tokenizer.encode(text, True)
        from_start, from_cut = Detokenizer(tokenizer), Detokenizer(tokenizer, ids[:cut])
        pieces = list(map(from_start.add, ids))
        assert "".join(pieces) == whole
        assert list(map(from_cut.add, ids[cut:])) == pieces[cut:]


@given(ids=st.lists(st.integers(0, 260) | st.integers(0, 49200)), skip=st.booleans())
def test_any_tokens_give_the_text_that_decoding_them_at_once_does(ids, skip):
    detokenizer = Detokenizer(byte_level(), skip_special_tokens=skip)
    assert "".join(map(detokenizer.add, ids)) + detokenizer.flush() == byte_level().decode(ids, skip)


@given(
    pieces=st.lists(st.text("ab ", max_size=4)),
    stops=st.lists(st.text("ab ", min_size=1, max_size=4)),
    keep=st.booleans(),
)
@example(pieces=["one", " two", " three"], stops=["two thr"], keep=False)
@example(pieces=["one", " two", " three"], stops=["three!"], keep=False)
def test_stops_do_not_depend_on_where_the_pieces_are_cut(pieces, stops, keep):
    text, matcher, sent = "".join(pieces), StopMatcher(stops, keep), ""
    for piece in pieces:
        sent += "" if matcher.matched else matcher.add(piece)
    sent += matcher.flush()
    found = [(text.find(stop) + len(stop), text.find(stop), stop) for stop in stops if stop in text]
    end, start, stop = min(found, default=(None, None, None))
    assert (sent, matcher.matched) == (text[: end if keep else start], stop)


WORDS = st.text(' a\n<>/"\\{}[]é').map(lambda text: text.strip("\n"))
VALUES = st.recursive(
    WORDS | st.integers() | st.just("}\n</tool_call>[TOOL_CALLS]"), lambda v: st.dictionaries(WORDS, v), max_leaves=8
)
SCHEMAS = {"f": {}, "get.x": {}}
CALLS = st.lists(st.tuples(st.sampled_from(list(SCHEMAS)), st.dictionaries(WORDS, VALUES, max_size=3)), max_size=3)


# Functionary ends its text with ">>>", which these words can spell.
JSON_FORMATS = [one for one in EVERY_FORMAT if one.notation == JSON and one is not FUNCTIONARY_3_2]
REASONINGS = st.sampled_from(["none", "possible", "begun"])


@given(st.sampled_from(JSON_FORMATS), REASONINGS, WORDS, WORDS, CALLS, st.data())
def test_parsing_does_not_depend_on_chunk_borders(form, reasoning, thought, text, calls, data):
    layout = layout_for(form, SCHEMAS, reasoning=reasoning)
    calls = calls[:1] if form.separator is None else calls
    thought = "" if layout.reasoning == "none" else thought
    text = "" if calls and form.bare_openings else text.lstrip(" \n")
    reply = write_reply(layout, thought, text, calls)
    expected = [(kind, said) for kind, said in [("reasoning", thought), ("text", text)] if said]
    expected += [(name, json.dumps(arguments, ensure_ascii=False)) for name, arguments in calls]
    assert parse(layout, [reply]) == parse(layout, [*reply, ""]) == expected
    cut = reply[: data.draw(st.integers(0, len(reply)))]  # as by `max_tokens`
    assert parse(layout, chunked(cut, data)) == parse(layout, [cut])


@st.composite
def layouts_and_debris(draw):
    """A reply of a format's own markers and of other text, in any order."""
    fields = {"reasoning": REASONINGS, "hides_reasoning": st.booleans(), "text": st.sampled_from(get_args(TextPlace))}
    schemas = draw(st.sampled_from([SCHEMAS, SCHEMAS, {}]))
    layout = layout_for(draw(st.sampled_from(EVERY_FORMAT)), schemas, **draw(st.fixed_dictionaries(fields)))
    call = layout.tool_format.write([{"function": {"name": "f", "arguments": {"a": "b"}}}])
    bits = [*layout.strings(), call, call[: len(call) // 2], "</", *' a\n<"\\{}é🦜']
    return layout, "".join(draw(st.lists(st.sampled_from(bits))))


@given(layouts_and_debris(), st.data())
def test_nor_does_parsing_a_reply_that_keeps_to_no_format(case, data):
    layout, reply = case
    assert parse(layout, chunked(reply, data)) == parse(layout, [*reply, ""]) == parse(layout, [reply])


@given(
    layouts_and_debris(), st.lists(st.text(" a\n<{é🦜", min_size=1, max_size=3), max_size=2), st.booleans(), st.data()
)
def test_the_three_together_depend_neither_on_the_tokens_nor_on_the_steps(case, stops, keep, data):
    layout, reply = case

    def read(outputs):
        request = Request(prompt="", reply_layout=layout, stop=stops, keep_stop=keep)
        choice = Choice(0, ValidRequest(request, pb.Sequence()), 0, byte_level())
        for ids in outputs:
            choice.add(pb.Output(tokens=[pb.Token(id=id_) for id_ in ids]))
        choice.add(pb.Output(finish=pb.Finish(reason=pb.FINISH_REASON_LENGTH)))
        return choice.text, choice.matched, [(section.kind, section.name, section.text) for section in choice.sections]

    respelled = [id_ for part in chunked(reply, data) for id_ in byte_level().encode(part, False)]
    text, *rest = read([byte_level().encode(reply, False)])
    assert read(chunked(respelled, data)) == (text, *rest)
    assert reply.startswith(text) and (rest[0] or text == reply)


def test_text_is_not_held_back_or_changed():
    assert [
        text for _, text in Parser(layout_for(HERMES, SCHEMAS, reasoning="possible")).add("\nHi <b> <too", False)
    ] == [
        "",
        "\nHi <b> ",
    ]
    assert parse(Layout(), ["\n<think>a</think>\n"]) == [("text", "\n<think>a</think>\n")]
    assert parse(Layout("begun", hides_reasoning=True), ["a</think>b"]) == [("text", "b")]
