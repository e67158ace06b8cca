"""Tokenizers in each maker's format, against tiktoken, which their own libraries are built on."""

import base64
import json
import os
import random
import shutil

import pytest
import tiktoken

from tests.support.hub import MODEL, Hub
from tests.support.models import save_tiny
from tests.support.server import Server
from tokenloom_proto.errors import StartupError
from tokenloom_shard.startup import convert_tokenizer
from tokenloom_text.files import LLAMA3_SPLIT, tokenizer_file
from tokenloom_text.tokenizer import Tokenizer, eos_token_ids

PIECES = ["你好", "camelCase", "HTTPServer", "it's", "I'LL", "'The'", " ", "  ", "\r\n", "12345", "é", "🙂", "//\n"]
TEXTS = ["".join(random.Random(seed).choices(PIECES, k=10)) for seed in range(200)]
# Every short run of their bytes is a token, so that a wrong split shows.
RUNS = {text.encode()[at : at + size] for text in TEXTS for at in range(20) for size in (2, 3)}
VOCABULARY = [bytes([byte]) for byte in range(256)] + sorted(RUNS - {b""}, key=lambda run: (len(run), run))
RANKS = {token: rank for rank, token in enumerate(dict.fromkeys(VOCABULARY))}
TEKKEN_SPLIT = r" ?\p{Lu}*\p{Ll}+| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s+"
NUM_SPECIAL = 30


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")})


def encoded(pattern, first_id=0):
    oracle = tiktoken.Encoding("test", pat_str=pattern, mergeable_ranks=RANKS, special_tokens={})
    return [[first_id + id_ for id_ in oracle.encode(text)] for text in TEXTS]


def converted(folder):
    convert_tokenizer.main(str(folder), False, lambda: None)
    return Tokenizer(folder)


def write_tekken(folder, **more):
    config = {"pattern": TEKKEN_SPLIT, "version": "v7", "default_num_special_tokens": NUM_SPECIAL}
    config["default_vocab_size"] = NUM_SPECIAL + len(RANKS)
    vocab = [{"rank": rank, "token_bytes": base64.b64encode(token).decode()} for token, rank in RANKS.items()]
    (folder / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocab} | more))


def write_tiktoken(folder, code):
    lines = [b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in RANKS.items()]
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    added = {len(RANKS): {"content": "[EOS]", "special": True}, len(RANKS) + 5: {"content": "<think>"}}
    config = {"added_tokens_decoder": added, "eos_token": "[EOS]"}
    if code:
        config["auto_map"] = {"AutoTokenizer": [code, None]}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def test_tekken(tmp_path):
    write_tekken(tmp_path)
    tokenizer = converted(tmp_path)
    assert [tokenizer.encode(text, False) for text in TEXTS] == encoded(TEKKEN_SPLIT, NUM_SPECIAL)
    assert tokenizer.encode("[INST][TOOL_CALLS][SYSTEM_PROMPT][TOOL_CONTENT]", True) == [1, 3, 9, 17, 19]
    assert (tokenizer.special_ids, eos_token_ids(tmp_path)) == (set(range(NUM_SPECIAL)), [2])

    listed = [{"rank": rank, "token_str": text} for rank, text in enumerate(["<unk>", "<s>", "</s>", "[ARGS]"])]
    write_tekken(tmp_path, special_tokens=listed)
    assert converted(tmp_path).encode("[ARGS]", False) == [3]


def test_a_tokenizer_json_with_the_wrong_split_pattern_follows_its_tekken_json(tmp_path):
    write_tekken(tmp_path)
    converted(tmp_path)
    wrong = tokenizer_file(tmp_path).read_text().replace(json.dumps(TEKKEN_SPLIT), json.dumps(LLAMA3_SPLIT))
    (tmp_path / "tokenizer.json").write_text(wrong)
    tokenizer = Tokenizer(tmp_path)
    assert [tokenizer.encode(text, False) for text in TEXTS] == encoded(TEKKEN_SPLIT, NUM_SPECIAL)

    (tmp_path / "tekken.json").unlink()
    tokenizer = Tokenizer(tmp_path)
    assert [tokenizer.encode(text, False) for text in TEXTS] == encoded(LLAMA3_SPLIT, NUM_SPECIAL)


@pytest.mark.parametrize(
    ("code", "pattern"),
    [("tokenization_kimi.TikTokenTokenizer", convert_tokenizer.KIMI_SPLIT), (None, LLAMA3_SPLIT)],
    ids=["Kimi", "no code"],
)
def test_tiktoken(tmp_path, code, pattern):
    write_tiktoken(tmp_path, code)
    tokenizer = converted(tmp_path)
    assert [tokenizer.encode(text, True) for text in TEXTS] == encoded(pattern)
    ids = tokenizer.encode("<think>[EOS]", False)
    assert (ids, tokenizer.decode(ids, skip_special_tokens=True)) == ([len(RANKS) + 5, len(RANKS)], "<think>")


def test_a_split_pattern_is_not_guessed(tmp_path):
    write_tiktoken(tmp_path, "tokenization_other.Tokenizer")
    with pytest.raises(StartupError, match=r"not known how tokenization_other\.Tokenizer splits text"):
        converted(tmp_path)


def test_a_byte_order_mark_changes_nothing(smol, tmp_path):
    shutil.copy(smol / "tokenizer_config.json", tmp_path)
    (tmp_path / "tokenizer.json").write_text((smol / "tokenizer.json").read_text(), "utf-8-sig", newline="\r\n")
    assert Tokenizer(tmp_path).encode(TEXTS[0], True) == Tokenizer(smol).encode(TEXTS[0], True)


@pytest.mark.slow
def test_a_repository_with_only_tekken_json_chats_and_calls_tools(tmp_path):
    (folder := tmp_path / "model").mkdir()
    write_tekken(save_tiny(folder, "mistral", vocab_size=NUM_SPECIAL + len(RANKS)))
    messages = [{"role": "user", "content": "Hi"}]
    parameters = {"type": "object", "properties": {"x": {"enum": [7]}}, "required": ["x"]}
    parameters["additionalProperties"] = False
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    with Hub(folder, tmp_path / "cache") as hub, Server(MODEL, env=hub.env) as server:
        ids = server.post("/tokenize", messages=messages).json()["tokens"]
        reply = server.openai.chat.completions.create(
            model=MODEL, messages=messages, tools=tools, tool_choice="required", parallel_tool_calls=False, seed=0
        )
    assert Tokenizer(folder).decode(ids) == "<s>[INST]Hi[/INST]"
    function = reply.choices[0].message.tool_calls[0].function
    assert (function.name, json.loads(function.arguments)) == ("f", {"x": 7})
