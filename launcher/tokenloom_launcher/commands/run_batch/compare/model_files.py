"""What a comparison reads of a model, and only once two answers differ: its tokenizer and its defaults."""

import contextlib
import functools
from pathlib import Path
from typing import Any

from tokenloom_launcher.commands.run_batch.models import Models
from tokenloom_launcher.commands.run_batch.progress import say
from tokenloom_launcher.preparation import find_without_download
from tokenloom_proto.errors import TokenloomError
from tokenloom_router.serving.model_files import read_generation_config
from tokenloom_text.tokenizer import Tokenizer


class ModelFiles:
    """Two finished files can be compared on a machine that lacks the model, so nothing here fails without it."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self._folders: dict[tuple[str, str | None], Path | None] = {}  # by the model's id and revision
        self._read_tokenizer = functools.cache(_read_tokenizer)

    def tokenizer(self, name: str) -> Tokenizer | None:
        """`name` is one that a body may have."""
        folder = self._folder(name)
        return self._read_tokenizer(folder) if folder else None

    def sampling_defaults(self, name: str) -> dict[str, Any]:
        settings = self._models.settings_of(name)
        if folder := self._folder(name):
            with contextlib.suppress(TokenloomError):
                return read_generation_config(folder, settings)
        return dict(settings.override_generation_config)

    def _folder(self, name: str) -> Path | None:
        settings = self._models.settings_of(name)
        key = (settings.model_id, settings.revision)
        if key not in self._folders:
            try:
                self._folders[key] = find_without_download(settings)
            except (TokenloomError, OSError) as error:
                say(f"Without the model's tokenizer, texts are compared by their characters: {error}")
                self._folders[key] = None
        return self._folders[key]


def _read_tokenizer(folder: Path) -> Tokenizer | None:
    try:
        return Tokenizer(folder)
    except (TokenloomError, OSError):
        return None
