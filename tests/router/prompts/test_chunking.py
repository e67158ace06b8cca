"""The detokenizer, the stop matcher and the section splitter, however their input is cut.

`benchmarks.fuzz` runs the same properties on random inputs, so they take no fixtures.
"""

import functools
import itertools
import json
import tempfile
from pathlib import Path

import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import decoders, normalizers, processors

from tests.support.models import SMOL
from tests.support.tools import written
from tokenloom_launcher.downloads.models import find_model
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.prompts.reply_parser import Parser
from tokenloom_router.prompts.tool_formats import FORMATS, HERMES
from tokenloom_router.reply_format import Layout
from tokenloom_router.request import Request, ValidRequest
from tokenloom_router.serving.choice import Choice
from tokenloom_text.detokenizer import Detokenizer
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


def parse(layout, chunks):
    parser = Parser(layout)
    pieces = [piece for i, chunk in enumerate(chunks) for piece in parser.add(chunk, i == len(chunks) - 1)]
    streamed = [(s, "".join(text for _, text in group)) for s, group in itertools.groupby(pieces, lambda p: p[0])]
    assert streamed == [(section, section.text) for section in parser.sections]
    return [(section.name or section.kind, section.text) for section in parser.sections]


WORDS = st.text(' a\n<>/"\\{}[]é').map(lambda text: text.strip("\n"))
VALUES = st.recursive(
    WORDS | st.integers() | st.just("}\n</tool_call>[TOOL_CALLS]"), lambda v: st.dictionaries(WORDS, v), max_leaves=8
)
CALLS = st.lists(st.tuples(st.sampled_from(["f", "get.x"]), st.dictionaries(WORDS, VALUES, max_size=3)), max_size=3)


@given(st.sampled_from(FORMATS), st.sampled_from(["none", "possible", "begun"]), WORDS, WORDS, CALLS, st.data())
def test_parsing_does_not_depend_on_chunk_borders(form, reasoning, thought, text, calls, data):
    calls, thought = calls if form.separator else calls[:1], thought * (reasoning != "none")
    text = "" if calls and not form.marker else text
    reply = "<think>" * (reasoning == "possible") + f"\n{thought}\n</think>\n\n" * (reasoning != "none") + text
    reply += "\n" * bool(text) + written(form, *calls) if calls else ""
    layout = Layout(reasoning, tool_format=form, text="before_calls" if form.marker else "or_calls")
    expected = [(kind, said) for kind, said in [("reasoning", thought), ("text", text)] if said]
    expected += [(name, json.dumps(arguments, ensure_ascii=False)) for name, arguments in calls]
    assert parse(layout, [reply]) == parse(layout, [*reply, ""]) == expected
    cut = reply[: data.draw(st.integers(0, len(reply)))]  # as by `max_tokens`
    assert parse(layout, chunked(cut, data)) == parse(layout, [cut])


LAYOUTS = st.builds(Layout, tool_format=st.sampled_from([None, *FORMATS]), reasoning=..., hides_reasoning=..., text=...)
MARKERS = {text for form in FORMATS for text in (*form.openings, form.marker, form.middle, form.separator or "")}
DEBRIS = st.lists(st.sampled_from([*sorted(MARKERS), "<think>", "</think>", "</", *' a\n<"\\{}é🦜'])).map("".join)


@given(LAYOUTS, DEBRIS, st.data())
def test_nor_does_parsing_a_reply_that_keeps_to_no_format(layout, reply, data):
    assert parse(layout, chunked(reply, data)) == parse(layout, [*reply, ""]) == parse(layout, [reply])


@given(LAYOUTS, DEBRIS, st.lists(st.text(" a\n<{é🦜", min_size=1, max_size=3), max_size=2), st.booleans(), st.data())
def test_the_three_together_depend_neither_on_the_tokens_nor_on_the_steps(layout, reply, stops, keep, data):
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
    assert [text for _, text in Parser(Layout("possible", tool_format=HERMES)).add("\nHi <b> <too", False)] == [
        "",
        "\nHi <b> ",
    ]
    assert parse(Layout(), ["\n<think>a</think>\n"]) == [("text", "\n<think>a</think>\n")]
    assert parse(Layout("begun", hides_reasoning=True), ["a</think>b"]) == [("text", "b")]
