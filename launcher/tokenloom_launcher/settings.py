"""Each setting is one field, from which come its flag, its variable and its help."""

import difflib
import ipaddress
import re
import typing
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, PositiveInt, ValidationError
from pydantic_core import ErrorDetails

from tokenloom_launcher.flags.aliases import VALUE_ALIASES, VALUE_REMEDIES, VARIABLE_ALIASES, sagemaker_defaults
from tokenloom_launcher.flags.values import read_value
from tokenloom_proto.errors import StartupError
from tokenloom_proto.rules import PREFILL_PORT
from tokenloom_router.settings import RouterSettings
from tokenloom_shard.settings import GrpcSettings, ShardSettings

Command = Literal["serve", "router", "shard"]
COMMANDS: tuple[Command, ...] = typing.get_args(Command)
SHARD_PORT = 3001
ADDRESS = re.compile(r"unix:.+|(dns:///)?(\[[0-9a-fA-F:.]+\]|[\w.-]+):(?P<port>\d{1,5})")
TORCHRUN_VARIABLES = {
    "rank": "RANK",
    "size": "WORLD_SIZE",
    "local_rank": "LOCAL_RANK",
    "local_size": "LOCAL_WORLD_SIZE",
}


class BadSettings(StartupError):
    """Everything that is wrong with the flags and variables, so that one more start is enough."""

    def __init__(self, problems: list[str]) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems


class Torchrun(BaseModel):
    """Which rank torchrun has started us as."""

    rank: int
    size: PositiveInt
    local_rank: int
    local_size: PositiveInt


class CommonSettings(BaseModel):
    model_id: str = Field(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        description="A Hugging Face Hub id, or a folder. The flag's name may be left out.",
    )
    revision: str | None = Field(None, description="The branch, tag or commit to take from the Hub.")
    huggingface_hub_cache: str | None = Field(None, description="Where to keep downloads. Default: the Hub's cache.")
    hf_token: str | None = Field(None, description="A token for the Hub. Default: the saved login.")
    hostname: str = Field("127.0.0.1", description="The address to listen on; 0.0.0.0 for all.")


class MonitoringSettings(BaseModel):
    """Every process reads these from its variables, before anything else."""

    json_output: bool = Field(False, description="Log one JSON object to a line.")
    otlp_endpoint: str | None = Field(
        None,
        pattern=r"^((https?|grpc)://)?[\w.:\[\]-]+/?$",
        description="Send traces to this OpenTelemetry collector, by gRPC: http://host:4317, or https:// for TLS.",
    )
    otlp_service_name: str = Field("tokenloom", description="The service's name in traces.")

    @staticmethod
    def variables(flags: Mapping[str, Any]) -> dict[str, str]:
        """The flags that were given, as variables."""
        return {
            name.upper(): str(flags[name]) for name in MonitoringSettings.model_fields if flags.get(name) is not None
        }


class GroupSettings(BaseModel):
    replicas: PositiveInt = Field(1, le=256, description="Groups of shards, each with the whole model.")
    prefill_replicas: int = Field(0, ge=0, le=256, description="Further groups, which compute the others' prompts.")
    num_shard: PositiveInt | None = Field(
        None, description="Processes to split the model over. Default: a group's share of the GPUs, or else 1."
    )
    sharded: bool | None = Field(None, description="true: insist on several shards. false: use one.")
    max_restarts: int = Field(5, ge=0, description="Restarts in a row after a shard dies, before giving up.")
    shard_timeout: PositiveInt = Field(10, description="Seconds that a shard may be frozen before it counts as dead.")


class Settings(RouterSettings, ShardSettings, GroupSettings, CommonSettings, MonitoringSettings, GrpcSettings):
    port: int = Field(3000, ge=0, le=65535, description="The HTTP port; 0 picks a free one.")
    shards: list[str] = Field([], description="The groups: host:port, unix:/path, or dns:///name:port for each IP.")
    command: Command = "serve"
    torchrun: Torchrun | None = None

    @property
    def num_groups(self) -> int:
        return self.replicas + self.prefill_replicas

    def grpc_ports(self) -> dict[str, list[int]]:
        """For each such setting that is given, every group's port."""
        firsts = {name: getattr(self, name) for name in ("grpc_port", "tgi_grpc_port")}
        steps = range(self.num_groups)
        return {name: [port and port + step for step in steps] for name, port in firsts.items() if port is not None}

    def part(self, kind: type[BaseModel]) -> dict[str, Any]:
        return self.model_dump(mode="json", include=set(kind.model_fields))

    @classmethod
    def names(cls, command: Command) -> list[str]:
        """The settings that a command has."""
        router = {*RouterSettings.model_fields, "port", "task", "trust_remote_code"}
        shard = {*ShardSettings.model_fields, *GrpcSettings.model_fields, *GroupSettings.model_fields}
        own = {"serve": router | shard, "router": router | {"shards"}, "shard": shard}[command]
        common = {*CommonSettings.model_fields, *MonitoringSettings.model_fields}
        return [name for name in cls.model_fields if name in own | common]

    @classmethod
    def read(
        cls,
        flags: Mapping[str, Any],
        environment: Mapping[str, str],
        command: Command = "serve",
        flag_sources: Mapping[str, str] | None = None,
    ) -> Self:
        """Flags beat variables. `flags` has values by setting, and `flag_sources` says how each was typed."""
        given, sources = cls._read_variables(environment, command)
        given |= flags
        sources |= {name: flag(name) for name in flags}
        sources |= flag_sources or {}
        values: dict[str, Any] = {"command": command}
        problems = []
        for name, value in given.items():
            try:
                values[name] = read_value(name, cls.model_fields[name], value)
            except ValueError as error:
                problems.append(f"{sources[name]} is {value!r}: {error}")
        try:
            settings = cls.model_validate(values)
        except ValidationError as error:
            problems += [_describe(details, given, sources) for details in error.errors()]
        if problems:
            raise BadSettings(problems)
        return settings._settled(sources)

    @classmethod
    def _read_variables(cls, environment: Mapping[str, str], command: Command) -> tuple[dict[str, Any], dict[str, str]]:
        """The values, and where each is from. An empty variable is unset, and the other half's are not read."""
        values: dict[str, Any] = sagemaker_defaults(environment) if command == "serve" else {}
        sources = {name: flag(name) for name in values}
        if is_under_torchrun(environment, command):
            values["torchrun"] = {name: environment[variable] for name, variable in TORCHRUN_VARIABLES.items()}
            sources["torchrun"] = "A variable of torchrun's"
        for name in cls.names(command):
            is_list = typing.get_origin(cls.model_fields[name].annotation) is list
            for variable in [name.upper(), *VARIABLE_ALIASES.get(name, [])]:
                value = environment.get(variable, "").strip()
                if value and (name != "hostname" or _is_ip(value)):  # shells put the machine's name in HOSTNAME
                    values[name] = [item.strip() for item in value.split(",")] if is_list else value
                    sources[name] = f"The variable {variable}"
        return values, sources

    def _settled(self, sources: Mapping[str, str]) -> Self:
        """Checks the settings against each other, and fills in the defaults that depend on others."""
        shards = [address.strip() for text in self.shards for address in text.split(",") if address.strip()]
        changes: dict[str, object] = {"shards": list(dict.fromkeys(shards))}
        if self.command == "router" and not shards:
            raise StartupError("`tokenloom router` needs --shards, such as --shards host-a:3001,host-b:3001")
        for address in shards:
            if not (match := ADDRESS.fullmatch(address)) or not 0 < int(match["port"] or 1) < 2**16:
                raise StartupError(
                    f"{sources['shards']} has {address!r}: not host:port, unix:/path or dns:///name:port"
                )
        key = "admin_key" if self.admin_key else "api_key"  # the one that the router sends to shards
        if not re.fullmatch("[ -~]*", getattr(self, key) or ""):
            raise StartupError(f"{sources[key]} may have only printable ASCII characters, as gRPC metadata does")
        if self.prefill_replicas and self.role != "both":
            raise StartupError(
                f"{sources['role']} cannot be used with --prefill-replicas, which sets each group's role"
            )
        if self.grpc_port is None and (self.role == "prefill" or self.command == "shard"):
            changes["grpc_port"] = PREFILL_PORT if self.role == "prefill" else SHARD_PORT
        for name, ports in self.grpc_ports().items():
            if ports[-1] >= 2**16:
                raise StartupError(f"{sources[name]} is too high: {len(ports)} groups need ports up to {ports[-1]}")
        if self.torchrun:
            size = changes["num_shard"] = self.torchrun.size
            if not 0 <= self.torchrun.rank - self.torchrun.local_rank <= size - self.torchrun.local_size:
                raise StartupError("LOCAL_RANK and LOCAL_WORLD_SIZE do not fit RANK and WORLD_SIZE")
            if self.num_shard not in (None, size):
                raise StartupError(f"{sources['num_shard']} is {self.num_shard}, but torchrun has started {size} ranks")
            if self.num_groups > 1 or "max_restarts" in sources:
                name = (
                    "max_restarts" if self.num_groups == 1 else "replicas" if self.replicas > 1 else "prefill_replicas"
                )
                raise StartupError(f"{sources[name]} cannot be used under torchrun, which runs and restarts one group")
        return self.model_copy(update=changes)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def choices(annotation: Any) -> list[str]:
    """The values of a setting that has only a few."""
    if typing.get_origin(annotation) is Literal:
        return list(typing.get_args(annotation))
    return [choice for part in typing.get_args(annotation) for choice in choices(part)]


def is_under_torchrun(environment: Mapping[str, str], command: Command) -> bool:
    return command == "shard" and all(map(environment.get, TORCHRUN_VARIABLES.values()))


def _describe(details: ErrorDetails, given: Mapping[str, Any], sources: Mapping[str, str]) -> str:
    """Names a bad value as it was typed, with the nearest good one or the remedy."""
    name, *path = map(str, details["loc"])
    reason = details["msg"]
    if details["type"] == "extra_forbidden":
        reason = "that field is not supported"
    if path and not isinstance(given[name], list):  # a field of a JSON object
        return f"{sources[name]} has {path[0]}: {reason}"
    value = details["input"] if path else given[name]
    problem = f"{sources[name]} is {value!r}: {reason}"
    if details["type"] != "literal_error":
        return problem
    known = [*choices(Settings.model_fields[name].annotation), *VALUE_ALIASES.get(name, {})]
    if near := difflib.get_close_matches(str(value).lower(), known, n=1, cutoff=0.85):
        return f"{problem}; did you mean {near[0]}?"
    return f"{problem}. {VALUE_REMEDIES[name]}" if name in VALUE_REMEDIES else problem


def _is_ip(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True
