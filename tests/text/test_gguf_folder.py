"""From a GGUF file, sound or not, to its folder in the cache."""

import json
import os
import random
import shutil
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest

import tokenloom_text
from tests.support.gguf_models import KEY, TEMPLATE, save_model
from tokenloom_proto.errors import StartupError
from tokenloom_router.prompts.templates.chat_template import load_chat_template
from tokenloom_shard.checkpoint.config import read_config
from tokenloom_text.files import gguf_index, read_json
from tokenloom_text.gguf import folder as folder_module
from tokenloom_text.gguf.folder import converted_folder
from tokenloom_text.gguf.reader import read_header
from tokenloom_text.tokenizer import Tokenizer

HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "tokenloom" / "gguf"


@pytest.fixture
def file(tmp_path):
    return save_model(tmp_path / "model.gguf")[0]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def refusal(path):
    with pytest.raises(StartupError) as caught:
        converted_folder(path)
    return str(caught.value)


def test_the_header_is_what_the_librarys_own_reader_finds(tmp_path):
    changes = {"general.name": "é", "general.tags": ["", "a b"], "numbers": [0.5, 2.0], "flag": True}
    [file] = save_model(tmp_path / "model.gguf", changes)
    header, theirs = read_header(file), gguf.GGUFReader(file)
    assert header.metadata == {name: field.contents() for name, field in theirs.fields.items()}
    assert [(name, each.offset, each.type, each.shape) for name, each in header.tensors.items()] == [
        (each.name, each.data_offset, each.tensor_type.name, tuple(each.shape[::-1])) for each in theirs.tensors
    ]


def test_a_second_start_imports_no_parser(file):
    folder = converted_folder(file)
    code = (
        "import sys, pathlib, tokenloom_text.gguf.folder as module;"
        "print(module.converted_folder(pathlib.Path(sys.argv[1])), *{'gguf', 'numpy', 'transformers'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code, file], text=True).strip() == str(folder)


def test_a_file_of_the_same_size_and_time_is_still_a_miss(file, tmp_path):
    first, before = converted_folder(file), file.stat()
    [other] = save_model(tmp_path / "other.gguf", {"llama.context_length": 512})
    os.utime(other, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert other.stat().st_size == before.st_size
    other.replace(file)
    lengths = [read_json(each / "config.json")["max_position_embeddings"] for each in (first, converted_folder(file))]
    assert lengths == [256, 512]


def test_a_restarted_shard_does_not_read_another_file_by_the_old_offsets(file):
    folder = converted_folder(file)
    assert gguf_index(folder)["files"] == [str(file)]
    save_model(file, {"general.name": "a longer header" * 10})
    with pytest.raises(StartupError, match="has been changed or removed"):
        gguf_index(folder)


def test_another_version_of_the_conversion_is_a_miss(file, tmp_path, monkeypatch):
    package = shutil.copytree(tokenloom_text.__path__[0], tmp_path / "package")
    monkeypatch.setattr(tokenloom_text, "__file__", str(package / "__init__.py"))
    first = converted_folder(file)
    (package / "gguf" / "architectures" / "llama.py").write_text("# changed")
    assert converted_folder(file) != first


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: (folder / "chat_template.jinja").unlink(),
        lambda folder: (folder / "checksums.json").write_text("{"),
        lambda folder: (folder / "config.json").write_text((folder / "config.json").read_text().replace("256", "257")),
        lambda folder: (folder / "modules.json").write_text("[]"),
    ],
)
def test_a_damaged_folder_is_made_again(file, damage):
    folder = converted_folder(file)
    sound = contents(folder)
    damage(folder)
    assert contents(converted_folder(file)) == sound


def test_starts_that_race_get_one_folder(file, cache):
    with ThreadPoolExecutor(6) as pool:
        folders = set(pool.map(converted_folder, [file] * 6))
    assert folders == set(cache.iterdir())
    assert len(folders) == 1


def test_a_cache_that_cannot_be_written_is_done_without(file, monkeypatch, caplog):
    cached = contents(converted_folder(file))
    monkeypatch.setenv("XDG_CACHE_HOME", str(file))  # not a folder, which stops root too
    assert contents(converted_folder(file)) == cached
    assert "Every start will read the header" in caplog.text


def test_only_folders_that_are_both_surplus_and_long_unused_are_removed(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(folder_module, "KEPT_FOLDERS", 1)
    files = [save_model(tmp_path / f"{name}.gguf")[0] for name in "abc"]
    unused, used = map(converted_folder, files[:2])
    for folder in (unused, used):
        os.utime(folder, (0, 0))
    converted_folder(files[1])
    newest = converted_folder(files[2])
    assert set(cache.iterdir()) == {used, newest}


def test_a_split_model_is_named_by_any_part(tmp_path):
    parts = save_model(tmp_path / "model.gguf", tensors_per_part=4)
    [folder] = set(map(converted_folder, parts))
    index = gguf_index(folder)
    assert index["files"] == list(map(str, parts))
    for number, part in enumerate(parts):
        for tensor in gguf.GGUFReader(part).tensors:
            entry = index["tensors"].pop(tensor.name)
            assert (entry["file"], entry["offset"]) == (number, tensor.data_offset)
    assert not index["tensors"]


def test_parts_that_are_missing_renamed_or_mixed_up_are_named(tmp_path):
    first, second, third = save_model(tmp_path / "model.gguf", tensors_per_part=4)
    moved = second.rename(tmp_path / "alone.gguf")
    assert f"{second} is missing" in refusal(third)
    assert "part 2 of 3, so its name must end in -00002-of-00003.gguf" in refusal(moved)
    shutil.copy(third, second)
    assert f"{second}: it is part 3 of 3" in refusal(first)
    shutil.copy(save_model(tmp_path / "other.gguf", tensors_per_part=5)[1], second)
    assert "an earlier part has the tensor" in refusal(first)


def patched(data, offset, layout, value):
    return data[:offset] + struct.pack(layout, value) + data[offset + struct.calcsize(layout) :]


def after(data, text):
    return data.index(text.encode()) + len(text)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"", "it is empty"),
        (lambda data: b"<!DOCTYPE html>", "it is not a GGUF file"),
        (lambda data: b"tjgg" + data[4:], "the format that came before GGUF"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: data[:6], "its header runs past its 6 bytes"),
        (lambda data: data[:1000], "its header runs past its 1,000 bytes"),
        (lambda data: data[:-100], "it is cut short: it has"),
        (lambda data: patched(data, 4, "<I", 1), "version 1 of GGUF"),
        (lambda data: patched(data, 4, ">I", 3), "big-endian"),
        (lambda data: patched(data, 8, "<Q", 2**63), "claims 9,223,372,036,854,775,808 tensors"),
        (lambda data: patched(data, 16, "<Q", 10**6), "claims 1,000,000 keys"),
        (lambda data: patched(data, after(data, KEY + "tokens") + 8, "<Q", 2**40), "items in arrays"),
        (lambda data: patched(data, after(data, KEY + "tokens") + 4, "<I", 9), "array of arrays"),
        (lambda data: patched(data, after(data, "token_embd.weight") + 4, "<Q", 33), "cannot have the shape"),
        (lambda data: patched(data, after(data, "token_embd.weight") + 20, "<I", 999), "is of type 999"),
        (lambda data: patched(data, after(data, "attn_q.weight") + 24, "<Q", 0), "two tensors overlap"),
        (lambda data: data.replace(b"llama", b"alpac", 1), "its architecture 'alpac' is not one of"),
        (lambda data: data.replace(b"gpt-2", b"gpt-9"), "`tokenizer.ggml.pre` is 'gpt-9'"),
        (lambda data: data.replace(b"ggml.pre", b"ggml.xyz"), "does not say in `tokenizer.ggml.pre`"),
        (lambda data: data.replace(b"gpt2", b"rwkv"), "its tokenizer is of the kind 'rwkv'"),
        (lambda data: data.replace(b"ggml.tokens", b"ggml.tokenz"), "it has no tokenizer"),
    ],
)
def test_a_bad_file_gets_one_line_that_names_it(file, cache, change, message):
    file.write_bytes(change(file.read_bytes()))
    line = refusal(file)
    assert message in line
    assert str(file) in line
    assert not cache.exists()


SENTENCEPIECE = {KEY + "model": "llama", KEY + "token_type": None}
RUNS = [letter * length for letter in "abcd" for length in range(1, 257)]  # each can be merged at every cut


@pytest.mark.parametrize(
    ("changes", "tensor", "message"),
    [
        ({"llama." + "x" * 300: 1}, "x", "306 characters in a name"),
        ({}, "x" * 300, "300 characters in a name"),
        (SENTENCEPIECE | {KEY + "tokens": ["x" * 5000]}, "x", "5,000 characters in a token"),
        (SENTENCEPIECE | {KEY + "tokens": ["x" * 4096] * 5000}, "x", "characters in its tokens"),
        (SENTENCEPIECE | {KEY + "tokens": RUNS}, "x", "characters in its merges"),
        ({KEY + "merges": ["x" * 2**24, "a b"]}, "x", "characters in its merges"),
        ({"tokenizer.chat_template": "{{ 1 }}" * 2**18}, "x", "characters in its chat template"),
    ],
)
def test_a_header_that_would_fill_the_memory_or_the_log_is_refused(file, changes, tensor, message):
    save_model(file, changes, extra_tensors={tensor: np.ones(1, np.float32)})
    assert message in refusal(file)


def test_a_header_with_random_damage_is_refused_in_one_line_or_can_be_used(file):
    sound = file.read_bytes()
    fields = gguf.GGUFReader(file)
    starts = [field.offset for field in [*fields.fields.values(), *(tensor.field for tensor in fields.tensors)]]
    rng = random.Random(0)
    num_refused = 0
    for number in range(300):
        data = bytearray(sound)
        for _ in range(rng.randint(1, 3)):  # most of a header is its vocabulary, so half of the hits aim elsewhere
            offset = rng.choice([rng.randrange(fields.data_offset), rng.choice(starts) + rng.randrange(60)])
            junk = rng.choice([rng.randbytes(1), bytes([rng.randrange(13)]), b"\xff" * 4, bytes(4)])
            data[offset : offset + len(junk)] = junk
        damaged = file.with_name(f"{number}.gguf")
        damaged.write_bytes(data)
        try:
            folder = converted_folder(damaged)
            read_config(folder)
            load_chat_template(folder)
        except StartupError as error:
            assert len(str(error)) < 1000
            num_refused += 1
        else:
            assert Tokenizer(folder).encode("the world", add_special_tokens=True)
    assert 100 < num_refused < 290


def test_a_key_of_any_type_is_refused_in_one_line_or_can_be_used(file):
    keys = [key for key in read_header(file).metadata if key.startswith("tokenizer.")]
    keys += [KEY + "scores", KEY + "add_bos_token", "general.sampling.top_k", "split.count"]
    for key in keys:
        for value in (-1, float("nan"), "text", ["text"], [3]):
            try:
                folder = converted_folder(save_model(file, {key: value})[0])
            except StartupError as error:
                assert str(file) in str(error)
            else:
                tokenizer = Tokenizer(folder)
                is_whole = key != KEY + "tokens"
                assert tokenizer.decode(tokenizer.encode("the", False)) == ("the" if is_whole else "")


def test_sampling_defaults_come_from_the_file_unless_they_are_out_of_range(file):
    values = {"temp": 0.7, "top_k": 20, "top_p": 1.5, "min_p": 0.05, "penalty_repeat": 0.0, "mirostat": 2}
    save_model(file, {f"general.sampling.{key}": value for key, value in values.items()})
    config = json.loads((converted_folder(file) / "generation_config.json").read_text())
    assert config == {"eos_token_id": [0, 2], "temperature": 0.7, "top_k": 20, "min_p": 0.05}


def test_the_template_for_tools_is_used_and_no_other_name_becomes_a_file(file):
    save_model(file, {"tokenizer.chat_template.tool_use": "{{ 'Tools' }}", "tokenizer.chat_template.../../x": "x"})
    folder = converted_folder(file)
    template = load_chat_template(folder)
    assert template.render_as_is(HELLO, {}) == "<|im_start|>user\nhello<|im_end|>\n"
    assert template.render_as_is(HELLO, {"tools": [{}]}) == "Tools"
    assert len(list(file.parent.rglob("*.jinja"))) == 2


@pytest.mark.parametrize("start", ["", "{{ bos_token }}", "<|endoftext|>"])
def test_a_chat_begins_with_the_first_token_once_whether_or_not_the_template_writes_it(file, start):
    save_model(
        file, {KEY + "add_bos_token": True, KEY + "bos_token_id": 0, "tokenizer.chat_template": start + TEMPLATE}
    )
    prompt = load_chat_template(converted_folder(file)).render_as_is(HELLO, {})
    assert prompt == "<|endoftext|><|im_start|>user\nhello<|im_end|>\n"


def test_the_name_of_a_template_is_not_taken_for_the_prompt(file):
    save_model(file, {"tokenizer.chat_template": "chatml"})
    assert load_chat_template(converted_folder(file)) is None


def test_the_template_runs_in_the_sandbox(file):
    save_model(file, {"tokenizer.chat_template": "{{ messages.__class__.__mro__ }}"})
    with pytest.raises(Exception, match="unsafe"):
        load_chat_template(converted_folder(file)).render_as_is(HELLO, {})
