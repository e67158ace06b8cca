"""Tells which of the words that belong to no flag are models, and what is wrong with the others."""

import os
import re
from typing import NamedTuple

from tokenloom_launcher.flags.catalog import SPELLINGS
from tokenloom_launcher.flags.kinds import MAX_MODELS, Arity, Given
from tokenloom_launcher.settings import Command

API_KEY = SPELLINGS["--api-key"].flag
SECRETS = (API_KEY, *(SPELLINGS[name].flag for name in ("--admin-key", "--hf-token", "--ssl-keyfile-password")))
HUB_ID = re.compile(r"[\w.-]+/[\w.-]+(:[\w.-]+)?")
FLAG_WORD = re.compile(r"--?[^\W\d][^\s=]*(=.*)?|--", re.DOTALL)  # not -1, nor a template that begins with a dash
VALUE_WORD = re.compile(r"-?[\d.]+[kmgt]?|true|false|yes|no|on|off", re.IGNORECASE)


class BareWord(NamedTuple):
    text: str
    previous: Given | None  # the flag before it


def find_models(words: list[BareWord], model_flag: Given | None, command: Command) -> tuple[list[str], list[str]]:
    """Give the models and the problems. The first word is a model, and beats --model-id. An empty word is none.

    Further models stand right beside it. A word elsewhere is more likely a stray value, or a model whose user thinks
    that the flags after it are its own.
    """
    models: list[BareWord] = []
    problems = []
    for word in words:
        if not word.text:
            continue
        problem = _why_no_model(word, models[0] if models else None, model_flag, command)
        if problem:
            problems.append(problem)
        else:
            models.append(word)
    if len(models) > MAX_MODELS:
        return [], [*problems, f"{len(models):,} models are listed, but a server takes at most {MAX_MODELS:,}"]
    return [model.text for model in models], problems


def _why_no_model(word: BareWord, first: BareWord | None, model_flag: Given | None, command: Command) -> str | None:
    text, previous = word
    if previous and _is_second_key(word, previous, first, model_flag):
        return f"{previous.source} takes only one key"  # the second is a secret too, so it is not shown
    start = text.partition(" ")[0]
    if FLAG_WORD.fullmatch(start):
        return f"{start} and its value are one argument; make them two, or join them with ="
    if not first:
        return None

    if previous:
        takes = "no value" if previous.flag.arity is Arity.SWITCH else "one value"
        for stray in (word, first):
            if stray.previous is previous and _is_value(stray.text):
                return f"{stray.text!r} is not a flag, and {previous.source} before it takes {takes}"
        if previous is not first.previous:
            hint = "; several models stand side by side, and share all flags" if command == "serve" else ""
            return f"{text!r} is not a flag, and {previous.source} before it takes {takes}{hint}"
    if command != "serve":
        return f"{text!r} is not a flag, and `tokenloom {command}` has only one model"
    if model_flag:
        return f"{model_flag.source} names one model; to serve several, list them all without a flag's name"
    return None


def _is_second_key(word: BareWord, previous: Given, first: BareWord | None, model_flag: Given | None) -> bool:
    """vLLM's --api-key takes several keys, and none of them must be sent to the Hub as a model."""
    if not first:
        return previous.flag is API_KEY and bool(model_flag) and not _is_plainly_model(word.text)
    are_models = first.previous is previous and _is_plainly_model(first.text) and _is_plainly_model(word.text)
    return previous.flag in SECRETS and not are_models


def _is_plainly_model(text: str) -> bool:
    return _is_path(text) or bool(HUB_ID.fullmatch(text))


def _is_value(text: str) -> bool:
    return bool(VALUE_WORD.fullmatch(text)) and not _is_path(text)


def _is_path(text: str) -> bool:
    return os.path.exists(text)  # noqa: PTH110 (Path.exists raises on a long key)
