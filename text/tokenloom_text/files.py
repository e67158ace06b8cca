"""Where things are in a model folder."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tokenloom_proto.errors import StartupError

# What older checkpoints have in place of tokenizer.json.
TOKENIZER_SOURCES = ["tokenizer.model", "vocab.json", "merges.txt", "vocab.txt", "sentencepiece.bpe.model"]
TOKENIZER_SOURCES += ["spiece.model"]


def read_json(path: Path, required: bool = True) -> dict[str, Any]:
    if not path.is_file():
        if required:
            raise StartupError(f"{path.parent} has no {path.name}")
        return {}
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content


def describe_problem(error: ValidationError) -> str:
    """What is wrong with a file's content, to follow a colon."""
    first = error.errors()[0]
    got = f", got {first['input']!r}" if first["loc"] and first["type"] != "missing" else ""
    where = "".join(f" `{name}`" for name in [name for name in first["loc"] if isinstance(name, str)][-1:])
    return f"{where} {first['msg']}{got}"


def weight_files(folder: Path) -> list[Path]:
    gptq = read_json(folder / "quantize_config.json", required=False)  # AutoGPTQ has its own names for them
    stems = ["model", gptq.get("model_file_base_name"), f"gptq_model-{gptq.get('bits')}bit-{gptq.get('group_size')}g"]
    names = [Path(f"{stem}.safetensors").name for stem in stems if stem]
    whole = next((n for n in names if (folder / n).is_file() or (folder / f"{n}.index.json").is_file()), names[0])
    index = read_json(folder / f"{whole}.index.json", required=False)
    is_whole = (folder / whole).is_file() or not index
    paths = [folder / name for name in ([whole] if is_whole else {*index.get("weight_map", {}).values()})]
    for path in paths:
        if not path.is_file():
            raise StartupError(f"{folder} has no {path.name}; weights are read from safetensors files only")
    return sorted(paths)


def tokenizer_file(folder: Path) -> Path:
    """The folder's `tokenizer.json`, or else where the one converted from its other files belongs."""
    if (folder / "tokenizer.json").is_file():
        return folder / "tokenizer.json"
    names = [*TOKENIZER_SOURCES, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"]
    digest = hashlib.sha256(b"".join((folder / name).read_bytes() for name in names if (folder / name).is_file()))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "tokenloom" / f"tokenizer-{digest.hexdigest()[:32]}.json"


def named_tokens(folder: Path) -> dict[str, str]:
    """`bos_token`, `eos_token` and the like."""
    entries = read_json(folder / "special_tokens_map.json", False) | read_json(folder / "tokenizer_config.json", False)
    tokens = {name: value.get("content") if isinstance(value, dict) else value for name, value in entries.items()}
    return {name: text for name, text in tokens.items() if name.endswith("_token") and isinstance(text, str)}
