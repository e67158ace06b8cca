import json
import shutil

import pytest
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import decoders, normalizers, processors
from transformers import PreTrainedTokenizerFast

from tests.support.models import edit_json
from tests.support.prompts import VARIED
from tokenloom_text.detokenizer import Detokenizer
from tokenloom_text.stops import StopMatcher
from tokenloom_text.tokenizer import Tokenizer, eos_token_ids

TRICKY = "很好 🦜 for 'manual' , ok"


@pytest.fixture(scope="module")
def byte_level(smol):
    return Tokenizer(smol)


@pytest.fixture(scope="module")
def sentencepiece_style(tmp_path_factory):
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
    folder = tmp_path_factory.mktemp("sentencepiece")
    backend.save(str(folder / "tokenizer.json"))
    return Tokenizer(folder)


def test_encoding_matches_transformers(smol, byte_level):
    theirs = PreTrainedTokenizerFast.from_pretrained(smol)  # follows tokenizer.json, as we do
    for text in [*VARIED, TRICKY, "a  12345\n\n 67"]:
        assert byte_level.encode(text, True) == theirs.encode(text)


@given(text=st.text("ok ,'\n很好🦜é\ufffd", min_size=1), cut=st.integers(0, 30))
@example(text=TRICKY, cut=0)
def test_pieces_add_up_to_the_text_wherever_the_prompt_ends(byte_level, sentencepiece_style, text, cut):
    for tokenizer, whole in [(byte_level, text), (sentencepiece_style, " " + text)]:
        ids = tokenizer.encode(text, True)
        from_start, from_cut = Detokenizer(tokenizer), Detokenizer(tokenizer, ids[:cut])
        pieces = list(map(from_start.add, ids))
        assert "".join(pieces) == whole
        assert list(map(from_cut.add, ids[cut:])) == pieces[cut:]


@given(ids=st.lists(st.integers(0, 260) | st.integers(0, 49200)), skip=st.booleans())
def test_any_tokens_give_the_text_that_decoding_them_at_once_does(byte_level, ids, skip):
    detokenizer = Detokenizer(byte_level, skip_special_tokens=skip)
    assert "".join(map(detokenizer.add, ids)) + detokenizer.flush() == byte_level.decode(ids, skip)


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


def test_eos_ids_are_joined_from_every_file(smol, tmp_path):
    for name in ("tokenizer.json", "tokenizer_config.json", "config.json"):
        shutil.copy(smol / name, tmp_path)
    edit_json(tmp_path / "config.json", eos_token_id=0)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 9]}))
    assert eos_token_ids(tmp_path) == [0, 2, 7, 9]
