"""Turns `--lora-adapters`, as TGI, vLLM and SGLang spell it, into names and folders."""

from pydantic import AliasChoices, BaseModel, Field, ValidationError

from tokenloom_launcher.downloads.models import find_adapter
from tokenloom_launcher.settings import Settings
from tokenloom_proto.errors import StartupError
from tokenloom_text.files import describe_problem


class AdapterSource(BaseModel):
    """One entry of `--lora-adapters`. Its path is a folder or a Hub id."""

    name: str = Field(pattern="^[^=]+$", validation_alias=AliasChoices("name", "lora_name"))
    path: str = Field(min_length=1, validation_alias=AliasChoices("path", "lora_path"))


def settle_adapters(settings: Settings) -> Settings:
    """Each adapter becomes name=folder, and `max_loras` becomes 0 if no adapter can ever be loaded."""
    entries = [_parse(text) for text in _split_at_commas(settings.lora_adapters)]
    names = [entry.name for entry in entries]
    for name in names:
        if names.count(name) > 1:
            raise StartupError(f"--lora-adapters names {name} twice")
    adapters = [f"{entry.name}={_folder(entry.path, settings)}" for entry in entries]
    slots = settings.max_loras  # None leaves the number to the shards, which know what fits
    if slots is None and not adapters and not settings.admin_key:
        slots = 0
    return settings.model_copy(update={"lora_adapters": adapters, "max_loras": slots})


def _split_at_commas(words: list[str]) -> list[str]:
    """TGI puts commas between its entries. The commas in a JSON entry are left alone."""
    parts = []
    for word in words:
        parts += [word] if "{" in word else word.split(",")
    return [part.strip() for part in parts if part.strip()]


def _folder(source: str, settings: Settings) -> str:
    if settings.command != "router":
        return str(find_adapter(source, settings.huggingface_hub_cache))
    if not source.startswith("/"):
        raise StartupError(f"--lora-adapters has {source}; a router alone takes a folder's full path on its shards")
    return source


def _parse(text: str) -> AdapterSource:
    """Read JSON, name=path, or a Hub id, which is then also the name."""
    name, is_named, path = map(str.strip, text.partition("="))
    try:
        if text.startswith("{"):
            return AdapterSource.model_validate_json(text)
        if not is_named:
            path = name
            name, _, _revision = path.partition("@")
        return AdapterSource.model_validate({"name": name, "path": path})
    except ValidationError as error:
        raise StartupError(f"--lora-adapters has {text!r}:{describe_problem(error)}") from None
