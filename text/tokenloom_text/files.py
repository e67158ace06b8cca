"""Finds and reads the files of a model folder, and says what is wrong with one that cannot be used."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

from pydantic import ValidationError

from tokenloom_proto.errors import StartupError
from tokenloom_text.cache_root import cache_folder

GGUF_INDEX = "gguf.json"  # says where the tensors lie, in a folder that was made from a GGUF file
TEKKEN = "tekken.json"  # Mistral's format
TIKTOKEN = "tiktoken.model"
# What checkpoints have in place of tokenizer.json.
TOKENIZER_SOURCES = [
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    "sentencepiece.bpe.model",
    "spiece.model",
    TEKKEN,
    TIKTOKEN,
]

# transformers once gave this pattern to tokenizers that it converted from tekken.json, such as Mistral Small 3.1's.
LLAMA3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI_SPLIT = (
    rf"[\p{{Han}}]+|{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LFS_POINTER_START = b"version https://git-lfs.github.com/spec/"


def refuse_lfs_pointer(path: Path) -> None:
    """A clone that was made without Git LFS has a few lines of text in place of each large file."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        start = file.read(len(_LFS_POINTER_START))
    if start == _LFS_POINTER_START:
        raise StartupError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository")


def read_text(path: Path) -> str:
    refuse_lfs_pointer(path)
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"Cannot read {path} as UTF-8: {error}") from None


def read_json(path: Path, required: bool = True) -> dict[str, Any]:
    if not path.is_file():
        if required:
            raise StartupError(f"{path.parent} has no {path.name}")
        return {}
    refuse_lfs_pointer(path)
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content


def describe_problem(error: ValidationError) -> str:
    """Say what is wrong with a file's content, in words that can follow a colon directly."""
    first = error.errors()[0]
    got = f", got {first['input']!r}" if first["loc"] and first["type"] != "missing" else ""
    keys = [part for part in first["loc"] if isinstance(part, str)]  # the others are indices of lists
    where = f" `{keys[-1]}`" if keys else ""
    return f"{where} {first['msg']}{got}"


def weight_files(folder: Path, exists: Callable[[Path], bool] = Path.is_file) -> list[Path]:
    """Give the files that hold a model's weights. Before a download, `exists` says which files the Hub has."""
    if is_from_gguf(folder):
        return list(map(Path, gguf_index(folder)["files"]))
    paths = _expected_weight_files(folder, exists)
    for path in paths:
        if not exists(path):
            name = path.relative_to(folder)
            raise StartupError(f"{folder} has no {name}; weights are read from safetensors files only")
        refuse_lfs_pointer(path)
    return paths


def file_stamp(path: Path) -> list[int]:
    """Give a file's size and the time at which it was written."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def is_from_gguf(folder: Path) -> bool:
    """Tell whether the folder was made from a GGUF file's header."""
    return (folder / GGUF_INDEX).is_file()


def gguf_index(folder: Path) -> dict[str, Any]:
    """Read where a GGUF model's tensors lie. That holds only for the very files from which the folder was made."""
    index = read_json(folder / GGUF_INDEX)
    paths = list(map(Path, index.get("files", [])))
    stamps = [file_stamp(path) if path.is_file() else None for path in paths]
    if not paths or stamps != index.get("stamps"):
        what = paths[0] if paths else "The model's file"
        raise StartupError(f"{what} has been changed or removed since its header was read; start again")
    return index


def _expected_weight_files(folder: Path, exists: Callable[[Path], bool]) -> list[Path]:
    """Find a single file or an index, under the usual name or else under one of AutoGPTQ's."""
    gptq = read_json(folder / "quantize_config.json", required=False)
    stems = ["model", gptq.get("model_file_base_name"), f"gptq_model-{gptq.get('bits')}bit-{gptq.get('group_size')}g"]
    for stem in filter(None, stems):
        single_file = folder / Path(f"{stem}.safetensors").name
        index = single_file.with_name(f"{single_file.name}.index.json")
        if exists(single_file):
            return [single_file]
        if index.is_file():
            return _indexed_files(index)
    return [folder / "model.safetensors"]


def _indexed_files(index: Path) -> list[Path]:
    """An index comes from the network, so it may name only safetensors files, and only within its own folder."""
    weight_map = read_json(index).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise StartupError(f"{index} has no `weight_map` that names the file of each tensor")
    paths = set()
    for name in set(map(str, weight_map.values())):
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts or not name.isprintable():
            raise StartupError(f"{index} names {name[:200]!r}, which is not a file within its folder")
        if path.suffix != ".safetensors":
            raise StartupError(f"{index} names {name[:200]!r}; weights are read from safetensors files only")
        paths.add(index.parent / path)
    return sorted(paths)


def tokenizer_source(folder: Path) -> Path:
    """Give the folder's `tokenizer.json`, or else the first of the files that one can be made from."""
    sources = [folder / name for name in TOKENIZER_SOURCES if (folder / name).is_file()]
    if (folder / "tokenizer.json").is_file():
        sources = [folder / "tokenizer.json"]
    if not sources:
        raise StartupError(f"{folder} has no tokenizer.json, nor files to make one from")
    for path in sources:
        refuse_lfs_pointer(path)
    return sources[0]


def tokenizer_file(folder: Path) -> Path:
    """Give the folder's `tokenizer.json`, or else the path where the one converted from its other files belongs."""
    if (folder / "tokenizer.json").is_file():
        return folder / "tokenizer.json"
    names = [*TOKENIZER_SOURCES, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"]
    digest = hashlib.sha256(b"".join((folder / name).read_bytes() for name in names if (folder / name).is_file()))
    return cache_folder() / f"tokenizer-{digest.hexdigest()[:32]}.json"


def tokenizer_json(folder: Path) -> str:
    """Give the text of `tokenizer_file`. If it was converted wrongly from the tekken.json beside it, mend that."""
    text = read_text(tokenizer_file(folder))
    wrong_pattern = json.dumps(LLAMA3_SPLIT)
    if (folder / TEKKEN).is_file() and wrong_pattern in text:
        pattern = tekken_config(folder).get("pattern", LLAMA3_SPLIT)
        return text.replace(wrong_pattern, json.dumps(pattern), 1)
    return text


def tekken_config(folder: Path) -> dict[str, Any]:
    """Give the `pattern` and `version` of the folder's tekken.json, and nothing if it has none."""
    config = read_json(folder / TEKKEN, required=False).get("config")
    return config if isinstance(config, dict) else {}


def named_tokens(folder: Path) -> dict[str, str]:
    """Give the text of `bos_token`, `eos_token` and the like, by those names."""
    entries = read_json(folder / "special_tokens_map.json", required=False)
    entries |= read_json(folder / "tokenizer_config.json", required=False)
    if not entries and (folder / TEKKEN).is_file():  # the format fixes them
        return {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    tokens = {name: value.get("content") if isinstance(value, dict) else value for name, value in entries.items()}
    return {name: text for name, text in tokens.items() if name.endswith("_token") and isinstance(text, str)}
