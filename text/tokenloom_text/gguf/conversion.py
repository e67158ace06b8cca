"""Makes the contents of a model folder from the header of a GGUF file."""

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tokenloom_proto.errors import StartupError
from tokenloom_text.gguf.architectures import config_of
from tokenloom_text.gguf.architectures.pooling import pooling_files
from tokenloom_text.gguf.header import GgufError, Header, check_count
from tokenloom_text.gguf.reader import read_header
from tokenloom_text.gguf.tokenizer import first_token_id, tokenizer_of
from tokenloom_text.gguf.vocabulary import Vocabulary

TEMPLATE_KEY = "tokenizer.chat_template"
MAX_TEMPLATE_CHARACTERS = 2**20
# Each default's name in generation_config.json, its key under general.sampling, and the most that it can be.
SAMPLING_DEFAULTS = [
    ("temperature", "temp", math.inf),
    ("top_p", "top_p", 1),
    ("min_p", "min_p", 1),
    ("top_k", "top_k", 2**31 - 1),
    ("repetition_penalty", "penalty_repeat", math.inf),
]


def convert(paths: list[Path]) -> tuple[dict[str, str], dict[str, Any]]:
    """Give the text of each small file by its name, and the index of the tensors."""
    header = read_header(*paths)
    try:
        config = config_of(header)
        files = text_files(header, config)
        files |= {name: json.dumps(content) for name, content in pooling_files(header).items()}
    except GgufError as error:
        raise StartupError(f"Cannot serve {paths[0]}: {error}") from None
    except (LookupError, TypeError, ValueError, ArithmeticError) as error:  # any key may hold any value
        raise StartupError(f"Cannot serve {paths[0]}: its metadata is damaged ({error!r:.200})") from None
    index = {
        "architecture": header.architecture,
        "files": list(map(str, header.files)),
        "tensors": {name: asdict(tensor) for name, tensor in header.tensors.items()},
    }
    return files, index


def text_files(header: Header, config: dict[str, Any]) -> dict[str, str]:
    """Give the text of the configs, the tokenizer and the templates, by their names in a model folder."""
    vocabulary = Vocabulary(header)
    tokenizer = tokenizer_of(header, vocabulary)
    token_ids = {
        "bos_token_id": vocabulary.role_id("bos"),
        "eos_token_id": vocabulary.role_id("eos"),
        "pad_token_id": vocabulary.role_id("padding"),
    }
    configs = {
        "config.json": token_ids | config,
        "generation_config.json": {"eos_token_id": vocabulary.end_ids, **_sampling_defaults(header)},
        "tokenizer_config.json": vocabulary.named_tokens(),
    }
    files = {name: json.dumps(content, indent=2, allow_nan=False) for name, content in configs.items()}
    files["tokenizer.json"] = json.dumps(tokenizer, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    return files | _templates(header, vocabulary)


def _sampling_defaults(header: Header) -> dict[str, float]:
    """Give the file's defaults. One that is out of range is left out, or it would refuse every request."""
    defaults = {}
    for name, key, most in SAMPLING_DEFAULTS:
        value = header.metadata.get(f"general.sampling.{key}")
        if not isinstance(value, int | float) or not math.isfinite(value):
            continue
        value = int(value) if name == "top_k" else round(value, 6)  # float32 has no exact 0.7
        if 0 < value <= most or (value == 0 and name == "temperature"):
            defaults[name] = value
    return defaults


def _templates(header: Header, vocabulary: Vocabulary) -> dict[str, str]:
    """Give the chat template and the one for tools. No file's name comes from the header."""
    sources = {
        "chat_template.jinja": header.value(TEMPLATE_KEY, str),
        "additional_chat_templates/tool_use.jinja": header.value(f"{TEMPLATE_KEY}.tool_use", str),
    }
    first_id = first_token_id(header, vocabulary)
    bos = vocabulary.named_tokens().get("bos_token") if first_id is not None else None
    templates = {}
    for name, source in sources.items():
        if not source or "{" not in source:  # some files have only a name, such as "chatml", for one in llama.cpp
            continue
        check_count(len(source), MAX_TEMPLATE_CHARACTERS, "characters in its chat template")
        # llama.cpp puts the first token before a chat too, so some files' templates leave it out.
        lacks_bos = bos and "bos_token" not in source and bos not in source
        templates[name] = "{{ bos_token }}" + source if lacks_bos else source
    return templates
