"""What the router reads of a model's folder, and how it notices that those files have changed."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xxhash import xxh3_128_hexdigest

from tokenloom_router.prompts.templates.chat_template import ChatTemplate, load_chat_template
from tokenloom_router.prompts.tokenizer import PacedTokenizer
from tokenloom_router.settings import RouterSettings
from tokenloom_text.files import read_json

# The files that decide how text becomes tokens, and how outputs are read.
TEXT_FILES = (
    "tokenizer*",
    "*_tokens*.json",
    "vocab.*",
    "merges.txt",
    "tekken.json",
    "*.model",
    "chat_template.*",
    "additional_chat_templates/*",
    "generation_config.json",
    "modules.json",
    "*sentence*.json",
    "[0-9]_*/config.json",
)

Digests = dict[Path, str]


@dataclass(frozen=True, kw_only=True)
class ModelFiles:
    """A model's tokenizer, template and defaults, as they were at one moment."""

    tokenizer: PacedTokenizer
    chat_template: ChatTemplate | None
    generation_config: dict[str, Any]
    digests: Digests  # of the files that they came from


def read_model_files(folder: Path, settings: RouterSettings) -> ModelFiles:
    """This takes a while, so call it off the loop."""
    found = digests(folder, TEXT_FILES)  # first, so that a change while we read is noticed at the next load
    tokenizer = PacedTokenizer(folder)
    _ = tokenizer.longest_token  # now, and not while a request is checked: it holds the GIL for long
    return ModelFiles(
        tokenizer=tokenizer,
        chat_template=load_chat_template(folder, settings.chat_template),
        generation_config=read_generation_config(folder, settings),
        digests=found,
    )


def digests(folder: Path, patterns: Iterable[str]) -> Digests:
    """Hashes the contents of the matching files, so that one that was only touched or copied again is no change."""
    paths = {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
    return {path: xxh3_128_hexdigest(path.read_bytes()) for path in paths}


def read_generation_config(folder: Path, settings: RouterSettings) -> dict[str, Any]:
    """Returns the defaults of OpenAI's routes: the model's own, if they are wanted, under the operator's."""
    config = {}
    if settings.generation_config == "auto":
        config = read_json(folder / "generation_config.json", required=False)
    return {**config, **settings.override_generation_config}
