"""Turns `--lora-adapters`, as TGI, vLLM and SGLang spell it, into names and folders."""

from pydantic import AliasChoices, BaseModel, Field, ValidationError

from tokenloom_launcher.downloads.models import find_adapter
from tokenloom_launcher.settings import Settings
from tokenloom_proto.errors import StartupError
from tokenloom_text.files import describe_problem


class Entry(BaseModel):
    name: str = Field(pattern="^[^=]+$", validation_alias=AliasChoices("name", "lora_name"))
    path: str = Field(min_length=1, validation_alias=AliasChoices("path", "lora_path"))


def settle_adapters(settings: Settings) -> Settings:
    """Each adapter becomes name=folder, and `max_loras` becomes 0 if no adapter can ever be loaded."""
    texts = [part.strip() for text in settings.lora_adapters for part in ([text] if "{" in text else text.split(","))]
    entries = list(map(_parse, filter(None, texts)))
    names = [entry.name for entry in entries]
    if twice := [name for name in names if names.count(name) > 1]:
        raise StartupError(f"--lora-adapters names {twice[0]} twice")
    adapters = [f"{entry.name}={_folder(entry.path, settings)}" for entry in entries]
    slots = settings.max_loras  # None leaves the number to the shards, which know what fits
    if slots is None and not adapters and not settings.admin_key:
        slots = 0
    return settings.model_copy(update={"lora_adapters": adapters, "max_loras": slots})


def _folder(source: str, settings: Settings) -> str:
    if settings.command != "router":
        return str(find_adapter(source, settings.huggingface_hub_cache))
    if not source.startswith("/"):
        raise StartupError(f"--lora-adapters has {source}; a router alone takes a folder's full path on its shards")
    return source


def _parse(text: str) -> Entry:
    name, is_named, path = map(str.strip, text.partition("="))
    try:
        if text.startswith("{"):
            return Entry.model_validate_json(text)
        return Entry.model_validate(
            {"name": name, "path": path} if is_named else {"name": name.partition("@")[0], "path": name}
        )
    except ValidationError as error:
        raise StartupError(f"--lora-adapters has {text!r}:{describe_problem(error)}") from None
