"""The prompts that ask each family for the middle of a text, and `suffix` through the `openai` client."""

import random
import string

import openai
import pytest
import transformers

from tests.support.models import add_markers, save_tiny
from tests.support.server import Server
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.prompts.generation_input import prompt_ids
from tokenloom_router.prompts.infilling import InfillFormat, find_infill_format
from tokenloom_router.request import Request
from tokenloom_text.tokenizer import Tokenizer

INFO = pb.InfoResponse(vocab_size=1000, limits=pb.Limits(max_total_tokens=100))
QWEN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]
FILE_SEP = 49155
PREFIX, SUFFIX = "def add(a, b):\n    return", "\n\nprint(add(1, 2))"


def save_sentencepiece(folder, kind, *markers):
    """Saves a tokenizer that, like Llama's, begins a text with a BOS token and a space."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *string.ascii_letters, "▁a"]
    vocab = {piece: id_ for id_, piece in enumerate([*pieces, *markers])}
    theirs = kind(vocab=vocab, merges=[("▁", "a")], add_bos_token=True)
    theirs.save_pretrained(folder)
    return theirs


def infill_ids(tokenizer, prompt, suffix, **fields):
    return prompt_ids(Request(prompt=prompt, suffix=suffix, **fields), tokenizer, INFO, 100)


@pytest.mark.parametrize(
    ("markers", "written"),
    [
        (" ".join(QWEN), "<|fim_prefix|> P<|fim_suffix|>S<|fim_middle|>"),
        ("<fim_prefix> <fim_middle> <fim_suffix> <file_sep>", "<fim_prefix> P<fim_suffix>S<fim_middle>"),
        ("<fim-prefix> <fim-middle> <fim-suffix> <fim-pad>", "<fim-prefix> P<fim-suffix>S<fim-middle>"),
        ("<｜fim▁hole｜> <｜fim▁begin｜> <｜fim▁end｜> <|EOT|>", "<｜fim begin｜> P<｜fim hole｜>S<｜fim end｜>"),
        ("▁<PRE> ▁<SUF> ▁<MID> ▁<EOT>", " <PRE> P <SUF>S <MID>"),
        ("<|code_prefix|> <|code_middle|> <|code_suffix|>", "<|code_prefix|> P<|code_suffix|>S<|code_middle|>"),
        ("[PREFIX] [MIDDLE] [SUFFIX]", "[SUFFIX]S[PREFIX] P"),
        ("<[fim-prefix]> <[fim-middle]> <[fim-suffix]>", "<[fim-suffix]>S<[fim-prefix]> P<[fim-middle]>"),
    ],
)
def test_each_family_has_its_order_and_its_ends(tmp_path, markers, written):
    save_sentencepiece(tmp_path, transformers.LlamaTokenizer, *markers.split())
    tokenizer = Tokenizer(tmp_path)
    ids = infill_ids(tokenizer, "P", "S")
    assert tokenizer.decode(ids) == "<s>" + written
    assert infill_ids(tokenizer, "P", "S", add_special_tokens=False) == ids[1:]
    for has_bos in (False, True):
        assert infill_ids(tokenizer, tokenizer.encode("P", has_bos), "S") == ids
    assert set(map(tokenizer.spelling, find_infill_format(tokenizer, 1000).end_ids)) == set(markers.split())
    assert find_infill_format(tokenizer, vocab_size=300) is None  # the model has no rows for them


@pytest.mark.parametrize("suffix", ["a b", " a", "\n  é☃"])
def test_code_llama_is_asked_as_transformers_asks_it(tmp_path, suffix):
    theirs = save_sentencepiece(tmp_path, transformers.CodeLlamaTokenizer, "▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>")
    theirs.backend_tokenizer.pre_tokenizer = None  # or it would give the suffix a space, against its own description
    assert infill_ids(Tokenizer(tmp_path), "a cat", suffix) == theirs(f"a cat<FILL_ME>{suffix}")["input_ids"]


def test_truncation_fills_the_room_with_what_is_next_to_the_gap():
    rng, infill_format = random.Random(0), InfillFormat(-1, -2, [-3], [], is_suffix_first=False)
    for _ in range(500):
        prefix, suffix, room = range(rng.randrange(30)), range(100, 100 + rng.randrange(30)), rng.randrange(40)
        ids = infill_format.join([-4], prefix, suffix, room + 4)
        kept_prefix, kept_suffix = ids[2 : ids.index(-2)], ids[ids.index(-2) + 1 : -1]
        assert len(ids) == 4 + min(room, len(prefix) + len(suffix))
        assert kept_prefix == list(prefix[len(prefix) - len(kept_prefix) :])
        assert kept_suffix == list(suffix[: len(kept_suffix)])
        assert len(kept_suffix) >= min(len(suffix), room // 4)
        assert len(kept_prefix) >= min(len(prefix), room - room // 4)


@pytest.fixture(scope="module")
def coder(tmp_path_factory, smol):
    folder = add_markers(save_tiny(tmp_path_factory.mktemp("coder"), tokenizer_from=smol, vocab_size=49161), *QWEN)
    with Server(folder, "--max-total-tokens", 128) as server:
        yield server


def complete(server, prompt=PREFIX, suffix=SUFFIX, stream=False, **extra):
    fields = {"temperature": 0, "max_tokens": 5, "return_token_ids": True} | extra
    return server.openai.completions.create(model="tgi", prompt=prompt, suffix=suffix, stream=stream, extra_body=fields)


def marked(prefix, suffix):
    return f"<|fim_prefix|>{prefix}<|fim_suffix|>{suffix}<|fim_middle|>"


def test_a_suffix_gives_the_answer_of_the_prompt_with_its_markers(coder):
    prefixes = [PREFIX, ""]
    expected = complete(coder, [marked(prefix, SUFFIX) for prefix in prefixes], None).choices
    assert complete(coder, prefixes).choices == expected
    assert "".join(chunk.choices[0].text for chunk in complete(coder, stream=True)) == expected[0].text
    assert complete(coder, coder.post("/tokenize", prompt=PREFIX).json()["tokens"]).choices == expected[:1]


def test_an_empty_suffix_continues_the_prompt_on_any_model(coder, server):
    for each in (coder, server):
        assert complete(each, suffix="", echo=True).choices == complete(each, suffix=None, echo=True).choices
    assert complete(coder, suffix=False).choices == complete(coder, suffix=None).choices
    assert complete(coder, "", "").choices == complete(coder, marked("", ""), None).choices


@pytest.mark.parametrize("suffix", [SUFFIX, ""])
def test_the_reply_ends_where_the_file_does(coder, suffix):
    (choice,) = complete(coder, suffix=suffix, logit_bias={FILE_SEP: 100}).choices
    assert (choice.text, choice.finish_reason, choice.token_ids) == ("", "stop", [FILE_SEP])
    (choice,) = complete(coder, suffix=suffix, logit_bias={FILE_SEP: 100}, ignore_eos=True).choices
    assert choice.token_ids == [FILE_SEP] * 5


def test_a_file_far_larger_than_the_context_can_be_truncated(coder):
    cut = complete(coder, " no" * 50_000 + " a" * 6, " b" * 2 + " no" * 50_000, truncate_prompt_tokens=11)
    assert cut.choices == complete(coder, " a" * 6, " b" * 2).choices


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"echo": True}, "`echo`"),
        ({"truncate_prompt_tokens": 2}, "`truncate_prompt_tokens`"),
        ({"truncate_prompt_tokens": 9, "truncation_side": "right"}, "`truncation_side`"),
        ({"suffix": "a " * 200}, "maximum context length"),
        ({"suffix": "a " * 50_000}, "the suffix has 100000 characters"),
        ({"prompt": ["a"] * 200, "suffix": "a" * 100_000}, "`suffix`"),
    ],
)
def test_what_cannot_work_is_refused_by_name(coder, fields, named):
    with pytest.raises(openai.BadRequestError, match=named):
        complete(coder, **fields)


def test_a_model_without_the_tokens_refuses_a_suffix(server):
    with pytest.raises(openai.BadRequestError, match="`suffix` needs a model with fill-in-the-middle tokens"):
        complete(server)
