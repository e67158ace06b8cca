"""A short-lived process that writes `tokenizer.json` for a checkpoint without one. That takes transformers."""

from collections.abc import Callable
from pathlib import Path

from transformers import AutoTokenizer

from tokenloom_proto.errors import StartupError
from tokenloom_text.files import tokenizer_file


def main(folder: str, trusts: bool, on_ready: Callable[[], None]) -> None:
    try:
        backend = AutoTokenizer.from_pretrained(folder, trust_remote_code=trusts).backend_tokenizer
    except Exception as error:
        raise StartupError(f"Cannot convert the tokenizer in {folder}: {error}") from None
    target = tokenizer_file(Path(folder))
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_suffix(".partial")
    partial.write_text(backend.to_str(), encoding="utf-8")
    partial.replace(target)
    on_ready()
