"""Each setting is one field, from which come its flag, its variable and its help."""

import argparse
import ipaddress
import logging
import typing
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from tokenloom_launcher.foreign import (
    ALIASES,
    FOREIGN,
    NEUTRAL_VALUES,
    VALUE_ALIASES,
    VARIABLE_ALIASES,
    sagemaker_defaults,
)
from tokenloom_proto.errors import StartupError
from tokenloom_router.settings import RouterSettings
from tokenloom_shard.settings import GrpcSettings, ShardSettings

log = logging.getLogger(__name__)


class LauncherSettings(BaseModel):
    model_id: str = Field("HuggingFaceTB/SmolLM2-135M-Instruct", description="A Hugging Face Hub id, or a folder.")
    revision: str | None = Field(None, description="The branch, tag or commit to take from the Hub.")
    quantize: Literal["gptq", "awq", "fp8", "fbgemm_fp8", "compressed-tensors"] | None = Field(
        None, description="Insist that the checkpoint is quantised by this method. Default: as its files say."
    )
    huggingface_hub_cache: str | None = Field(None, description="Where to keep downloads. Default: the Hub's cache.")
    hostname: str = Field("127.0.0.1", description="The address to listen on; 0.0.0.0 for all.")
    port: int = Field(3000, ge=0, le=65535, description="The HTTP port; 0 picks a free one.")
    num_shard: PositiveInt | None = Field(
        None, description="Processes to split the model over. Default: the visible GPUs, or else 1."
    )
    sharded: bool | None = Field(None, description="true: insist on several shards. false: use one.")
    max_restarts: int = Field(5, ge=0, description="Restarts in a row after a shard dies, before giving up.")
    shard_timeout: PositiveInt = Field(10, description="Seconds that a shard may be frozen before it counts as dead.")


class Settings(RouterSettings, ShardSettings, LauncherSettings, GrpcSettings):
    def part(self, kind: type[BaseModel]) -> dict[str, Any]:
        return self.model_dump(mode="json", include=set(kind.model_fields))

    @classmethod
    def add_flags(cls, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("model", nargs="?", help="The same as --model-id.")
        for name, field in cls.model_fields.items():
            text = (
                field.description if field.default in (None, []) else f"{field.description} Default: {field.default}."
            )
            names, origin = [flag(name), *ALIASES.get(name, [])], typing.get_origin(field.annotation)
            if field.annotation is bool:
                parser.add_argument(*names, action=argparse.BooleanOptionalAction, help=text)
            elif origin is list:
                parser.add_argument(*names, action="extend", nargs="+", metavar="X", help=text)
            else:
                shown = "|".join(typing.get_args(field.annotation)) if origin is typing.Literal else "X"
                parser.add_argument(*names, metavar=shown, help=text)
        for name, foreign in FOREIGN.items():
            options: Any = {"action": argparse.BooleanOptionalAction} if foreign.is_switch else {}
            options |= {"nargs": "+"} if name == "lora_target_modules" else {}
            parser.add_argument(flag(name), *["-e"] * (name == "env"), help=argparse.SUPPRESS, **options)

    @classmethod
    def read(cls, flags: Mapping[str, Any], environment: Mapping[str, str]) -> Self:
        """Flags beat variables, and an empty variable is unset."""
        values: dict[str, Any] = sagemaker_defaults(environment)
        sources = {name: flag(name) for name in values}
        for name in [*cls.model_fields, *FOREIGN]:
            has_variable = name not in FOREIGN or FOREIGN[name].has_variable
            for variable in [name.upper()] * has_variable + VARIABLE_ALIASES.get(name, []):
                value = environment.get(variable, "").strip()
                if value and (name != "hostname" or _is_ip(value)):  # shells put the machine's name in HOSTNAME
                    is_list = name in cls.model_fields and typing.get_origin(cls.model_fields[name].annotation) is list
                    values[name] = [item.strip() for item in value.split(",")] if is_list else value
                    sources[name] = f"The variable {variable}"
            given = flags.get("model") or flags.get(name) if name == "model_id" else flags.get(name)
            if given is not None:
                values[name], sources[name] = given, flag(name)
        for name in sorted(values.keys() & FOREIGN):
            values |= _settle_foreign(name, values.pop(name), sources[name])
        values |= {
            name: aliases[values[name]] for name, aliases in VALUE_ALIASES.items() if values.get(name) in aliases
        }
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problem = error.errors()[0]
            raise StartupError(f"{sources[str(problem['loc'][0])]} is {problem['input']!r}: {problem['msg']}") from None


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _settle_foreign(name: str, value: object, source: str) -> Mapping[str, object]:
    foreign, text = FOREIGN[name], " ".join(value) if isinstance(value, list) else str(value)
    is_on = text.lower() not in (*NEUTRAL_VALUES, foreign.neutral)
    if foreign.is_refused and is_on:
        raise StartupError(f"{source} cannot be used: {foreign.reason}")
    if not foreign.sets and not foreign.is_refused:
        log.warning(f"{source} has no effect here: {foreign.reason}")
    return foreign.sets if is_on else {}


def _is_ip(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True
