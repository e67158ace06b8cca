"""The tokenizer that is made from a GGUF file, beside the one that the file was made from."""

import io
import json
import random
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
from gguf import TokenType
from llguidance import LLMatcher, LLTokenizer

from tests.support.gguf_models import KEY, byte_level_metadata
from tests.support.models import EMBEDDER
from tokenloom_launcher.downloads.models import find_model
from tokenloom_router.prompts.infilling import find_infill_format
from tokenloom_text.detokenizer import Detokenizer
from tokenloom_text.gguf.conversion import text_files
from tokenloom_text.gguf.header import Header
from tokenloom_text.gguf.word_splits import WORD_SPLITS
from tokenloom_text.tokenizer import Tokenizer, eos_token_ids

PROSE = (Path(__file__).parents[2] / "LICENSE").read_text().splitlines()
PIECES = ["the", "License", "I'LL", "it's", " ", "  ", "\n", "\r\n", "\t", "12345", "?!", "/"]
PIECES += ["é", "e\u0301", "日本", "🦙"]


def texts(*more_pieces):
    rng = random.Random(0)
    return ["".join(rng.choices([*PIECES, *more_pieces], k=rng.randrange(12))) for _ in range(200)] + PROSE[:20]


@pytest.fixture
def load(tmp_path):
    def load(metadata, architecture="llama"):
        for name, text in text_files(Header(architecture, metadata, {}), {}).items():
            (tmp_path / name).write_text(text)
        return Tokenizer(tmp_path)

    return load


def with_tokens(metadata, types_by_token):
    return metadata | {
        KEY + "tokens": [*metadata[KEY + "tokens"], *types_by_token],
        KEY + "token_type": [*metadata[KEY + "token_type"], *types_by_token.values()],
    }


def streamed(tokenizer, ids):
    detokenizer = Detokenizer(tokenizer, context=None)
    return "".join(map(detokenizer.add, ids)) + detokenizer.flush()


def train_sentencepiece(**options):
    """Give a model and its metadata."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE), model_writer=model, hard_vocab_limit=False, minloglevel=2, **options
    )
    theirs = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())

    def kind(id_):
        if theirs.is_byte(id_):
            return TokenType.BYTE
        return TokenType.CONTROL if theirs.is_control(id_) or theirs.is_unknown(id_) else TokenType.NORMAL

    ids = range(theirs.vocab_size())
    return theirs, {
        KEY + "tokens": list(map(theirs.id_to_piece, ids)),
        KEY + "scores": list(map(theirs.get_score, ids)),
        KEY + "token_type": list(map(kind, ids)),
    }


def llamas_sentencepiece(adds_space=True):
    theirs, metadata = train_sentencepiece(
        model_type="bpe",
        vocab_size=600,
        byte_fallback=True,
        add_dummy_prefix=adds_space,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
    )
    return theirs, metadata | {KEY + "model": "llama", KEY + "add_space_prefix": adds_space}


def test_smollm2_gives_the_tokens_of_its_own_tokenizer(load, smol):
    ours = load(byte_level_metadata(json.loads((smol / "tokenizer.json").read_text()), "smollm"))
    theirs = Tokenizer(smol)
    assert ours.special_ids == theirs.special_ids
    for text in texts("<|im_end|>", "<|im_"):
        ids = ours.encode(text, add_special_tokens=True)
        assert ids == theirs.encode(text, add_special_tokens=True)
        assert streamed(ours, ids) == streamed(theirs, ids)


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", "I|'|LL| getX| 12345|!/|ĊĊ"),
        ("smollm", "I|'|LL| getX| |1|2|3|4|5|!/|ĊĊ"),
        ("llama-bpe", "I|'LL| getX| |123|45|!/ĊĊ"),
        ("qwen2", "I|'LL| getX| |1|2|3|4|5|!/ĊĊ"),
        ("gpt-4o", "I'LL| get|X| |123|45|!/ĊĊ"),
        ("tekken", "I|'LL| get|X| |1|2|3|4|5|!/ĊĊ"),
        ("deepseek-v3", "I|'LL| getX| |123|45|!/ĊĊ"),
    ],
)
def test_text_is_cut_into_words_as_the_files_name_for_it_says(load, pre, words):
    backend = tokenizers.Tokenizer.from_str(load(byte_level_metadata(pre=pre)).to_json())
    found = [word for word, _ in backend.pre_tokenizer.pre_tokenize_str("I'LL getX 12345!/\n\n")]
    assert found == words.replace(" ", "Ġ").split("|")


def test_every_way_of_cutting_words_loses_nothing(load):
    for pre in {split: name for name, split in WORD_SPLITS.items()}.values():
        tokenizer = load(byte_level_metadata(pre=pre))
        for text in texts()[:40]:
            assert streamed(tokenizer, tokenizer.encode(text, add_special_tokens=True)) == text, pre


@pytest.mark.parametrize("adds_space", [True, False])
def test_scores_give_the_tokens_of_sentencepiece(load, adds_space):
    theirs, metadata = llamas_sentencepiece(adds_space)
    ours = load(metadata)
    for text in texts():
        ids = ours.encode(text, add_special_tokens=True)
        assert ids == theirs.encode(text, add_bos=True)
        assert streamed(ours, ids) == text


def test_gemma_4_has_merges_over_characters_and_always_a_first_token(load):
    tokens = ["<bos>", "<0xC3>", "<0xA9>", "▁", "a", "b", "ab", "▁a", "\n", "\n\n"]
    types = [TokenType.CONTROL, TokenType.BYTE, TokenType.BYTE, *[TokenType.NORMAL] * 7]
    values = {"model": "gemma4", "tokens": tokens, "token_type": types, "merges": ["a b", "▁ a", "\n \n"]}
    values |= {"bos_token_id": 0, "add_bos_token": False}
    tokenizer = load({KEY + key: value for key, value in values.items()})
    ids = tokenizer.encode("a ab aé\n\n", add_special_tokens=True)
    assert [tokens[id_] for id_ in ids] == ["<bos>", "a", "▁", "ab", "▁a", "<0xC3>", "<0xA9>", "\n\n"]
    assert streamed(tokenizer, ids) == "a ab aé\n\n"


def test_phi_3s_markers_swallow_the_whitespace_after_them(load):
    _, metadata = llamas_sentencepiece()
    metadata = with_tokens(metadata, {"<|user|>": TokenType.CONTROL}) | {KEY + "scores": [*metadata[KEY + "scores"], 0]}
    tokenizer = load(metadata, "phi3")
    assert tokenizer.encode("<|user|>\nthe", False) == tokenizer.encode("<|user|>the", False)


def test_wordpiece_gives_the_tokens_of_the_models_own_tokenizer(load):
    theirs = Tokenizer(find_model(EMBEDDER, None))
    ids = json.loads(theirs.to_json())["model"]["vocab"]

    def respelled(token):
        if token.startswith("[") and token.endswith("]"):
            return token
        return token[2:] if token.startswith("##") else "▁" + token

    types = [TokenType.CONTROL if id_ in theirs.special_ids else TokenType.NORMAL for id_ in range(len(ids))]
    tokens = list(map(respelled, sorted(ids, key=ids.get)))
    ours = load({KEY + "model": "bert", KEY + "tokens": tokens, KEY + "token_type": types})
    for text in texts("[MASK]", "["):
        assert ours.encode(text, add_special_tokens=True) == theirs.encode(text, add_special_tokens=True)
    assert ours.frame(2, True).fill([[5], [6]]) == theirs.frame(2, True).fill([[5], [6]])


def test_unigram_gives_the_tokens_of_sentencepiece(load):
    theirs, metadata = train_sentencepiece(model_type="unigram", vocab_size=300)
    values = {"model": "t5", "add_space_prefix": True, "remove_extra_whitespaces": True}
    values |= {"unknown_token_id": 0, "eos_token_id": 2}
    ours = load(metadata | {KEY + key: value for key, value in values.items()})
    for text in map(str.strip, PROSE):
        assert ours.encode(text, add_special_tokens=True) == theirs.encode(text, add_eos=True)


@pytest.mark.parametrize("make", [byte_level_metadata, lambda: llamas_sentencepiece(adds_space=False)[1]])
def test_a_grammar_can_be_followed_with_the_tokens(load, make):
    metadata = make()
    tokenizer = load(metadata)
    indexed = LLTokenizer(tokenizer.to_json(), len(metadata[KEY + "tokens"]), [2])
    matcher = LLMatcher(indexed, LLMatcher.grammar_from_regex("the +🦙\n"))
    assert matcher.consume_tokens(tokenizer.encode("the  🦙\n", add_special_tokens=False))
    assert matcher.is_accepting()


def test_control_tokens_are_hidden_and_user_defined_ones_are_text(load):
    added = {"<think>": TokenType.USER_DEFINED, "<|x|>": TokenType.CONTROL, "[PAD9]": TokenType.UNUSED}
    metadata = with_tokens(byte_level_metadata(), added)
    think, control, filling = (metadata[KEY + "tokens"].index(token) for token in added)
    tokenizer = load(metadata)
    assert tokenizer.encode("<think><|x|>", add_special_tokens=True) == [think, control]
    assert streamed(tokenizer, [think, control, filling]) == "<think>"


def test_an_ordinary_token_that_pads_stays_ordinary(load):
    metadata = byte_level_metadata()
    tokenizer = load(metadata | {KEY + "padding_token_id": metadata[KEY + "tokens"].index("!")})
    assert streamed(tokenizer, tokenizer.encode("hello!", add_special_tokens=True)) == "hello!"


@pytest.mark.parametrize(
    ("values", "framed"),
    [
        ({}, "x"),
        ({"pre": "llama-bpe"}, "<|im_start|>x"),
        ({"pre": "llama-bpe", "add_bos_token": False}, "x"),
        ({"add_bos_token": True, "add_eos_token": True}, "<|im_start|>x<|im_end|>"),
    ],
)
def test_first_and_last_tokens_are_added_as_the_file_says(load, values, framed):
    tokenizer = load(byte_level_metadata() | {KEY + key: value for key, value in values.items()})
    assert tokenizer.decode(tokenizer.encode("x", add_special_tokens=True)) == framed


@pytest.mark.parametrize(
    ("added", "ends"),
    [
        ({"<|eot_id|>": TokenType.CONTROL, "<|end|>": TokenType.CONTROL}, {"<|eot_id|>", "<|end|>"}),
        ({"<end_of_turn>": TokenType.NORMAL, "</s>": TokenType.USER_DEFINED}, {"<end_of_turn>"}),
        (dict.fromkeys(["<|return|>", "<|call|>", "<|end|>"], TokenType.CONTROL), {"<|return|>", "<|call|>"}),
    ],
)
def test_the_ends_of_a_turn_are_found_by_their_spelling(load, tmp_path, added, ends):
    tokenizer = load(with_tokens(byte_level_metadata(), added))
    ids = eos_token_ids(tmp_path)
    assert set(map(tokenizer.spelling, ids)) == ends | {"<|endoftext|>", "<|im_end|>"}
    assert tokenizer.special_ids.issuperset(ids)


def test_the_file_may_name_its_own_tokens_for_ending_a_turn_and_filling_in_the_middle(load, tmp_path):
    metadata = with_tokens(byte_level_metadata(), dict.fromkeys(["<p>", "<q>", "<r>", "<stop>"], TokenType.CONTROL))
    size = len(metadata[KEY + "tokens"])
    ids = dict(zip(["fim_pre", "fim_suf", "fim_mid", "eot"], range(size - 4, size), strict=True))
    tokenizer = load(metadata | {f"{KEY}{role}_token_id": id_ for role, id_ in ids.items()})
    assert tokenizer.decode(find_infill_format(tokenizer, size).join([], [], [], None)) == "<p><q><r>"
    assert ids["eot"] in eos_token_ids(tmp_path)
