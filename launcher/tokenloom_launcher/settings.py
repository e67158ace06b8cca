"""Each setting is one field, from which come its flag, its variable and its help."""

import argparse
import ipaddress
import typing
from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from tokenloom_proto.errors import StartupError
from tokenloom_router.settings import RouterSettings
from tokenloom_shard.settings import ShardSettings


class LauncherSettings(BaseModel):
    model_id: str = Field("HuggingFaceTB/SmolLM2-135M-Instruct", description="A Hugging Face Hub id, or a folder.")
    revision: str | None = Field(None, description="The branch, tag or commit to take from the Hub.")
    hostname: str = Field("127.0.0.1", description="The address to listen on; 0.0.0.0 for all.")
    port: int = Field(3000, ge=0, le=65535, description="The HTTP port; 0 picks a free one.")
    num_shard: PositiveInt | None = Field(
        None, description="Processes to split the model over. Default: the visible GPUs, or else 1."
    )
    max_restarts: int = Field(5, ge=0, description="Restarts in a row after a shard dies, before giving up.")
    shard_timeout: PositiveInt = Field(10, description="Seconds that a shard may be frozen before it counts as dead.")


class Settings(RouterSettings, ShardSettings, LauncherSettings):
    def part(self, kind: type[BaseModel]) -> dict[str, Any]:
        return self.model_dump(mode="json", include=set(kind.model_fields))

    @classmethod
    def add_flags(cls, parser: argparse.ArgumentParser) -> None:
        for name, field in cls.model_fields.items():
            text = field.description if field.default is None else f"{field.description} Default: {field.default}."
            if field.annotation is bool:
                parser.add_argument(flag(name), action=argparse.BooleanOptionalAction, help=text)
            else:
                is_choice = typing.get_origin(field.annotation) is typing.Literal
                shown = "|".join(typing.get_args(field.annotation)) if is_choice else name.upper()
                parser.add_argument(flag(name), metavar=shown, help=text)

    @classmethod
    def read(cls, flags: Mapping[str, object], environment: Mapping[str, str]) -> Self:
        """Flags beat variables, and an empty variable is unset."""
        variables = {name: value for name in cls.model_fields if (value := environment.get(name.upper(), "").strip())}
        if not _is_ip(variables.get("hostname", "")):  # shells and containers put the machine's name there
            variables.pop("hostname", None)
        given = {name: flags[name] for name in cls.model_fields if flags.get(name) is not None}
        try:
            return cls.model_validate(variables | given)
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])
            source = flag(name) if name in given else f"The variable {name.upper()}"
            raise StartupError(f"{source} is {problem['input']!r}: {problem['msg']}") from None


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _is_ip(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True
