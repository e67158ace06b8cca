"""All the settings of a start: the launcher's own, joined with the router's and the shard's.

Each setting is one field, from which come its flag, its variable and its help. `flags/` reads their values.
"""

import re
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel, Field, PositiveInt

from tokenloom_router.settings import RouterServerSettings, RouterSettings
from tokenloom_shard.settings import GrpcSettings, ShardSettings

Command = Literal["serve", "router", "shard"]
COMMANDS: tuple[Command, ...] = typing.get_args(Command)
MAX_PORT = 65535


class Torchrun(BaseModel):
    """The rank that torchrun has started this launcher as, among all ranks and among those on this host."""

    rank: int
    size: PositiveInt
    local_rank: int
    local_size: PositiveInt


class SourceSettings(BaseModel):
    """Where a model comes from."""

    model_id: str = Field(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        description="A Hugging Face Hub id, a folder, a GGUF file, or REPO:Q4_K_M for one on the Hub. "
        "The flag's name may be left out.",
    )
    revision: str | None = Field(None, description="The branch, tag or commit to take from the Hub.")


class MonitoringSettings(BaseModel):
    """Every process reads these from its variables, before anything else."""

    log_level: str = Field(
        "info",
        description="debug, info, warning, error or critical; or a level for each process, as in warning,router=info.",
    )
    json_output: bool = Field(False, description="Log one JSON object to a line.")
    otlp_endpoint: str | None = Field(
        None,
        pattern=r"^((https?|grpc)://)?[\w.:\[\]-]+/?$",
        description="Send traces to this OpenTelemetry collector, by gRPC: http://host:4317, or https:// for TLS.",
    )
    otlp_service_name: str = Field("tokenloom", description="The service's name in traces.")

    @staticmethod
    def variables(flags: Mapping[str, Any]) -> dict[str, str]:
        """Turn those of these flags that were given into variables, for this process and its children."""
        return {
            name.upper(): str(flags[name]) for name in MonitoringSettings.model_fields if flags.get(name) is not None
        }


class ServerSettings(RouterServerSettings, MonitoringSettings):
    """The settings of the server as a whole. Any that is not declared here or in a base class is a model's."""

    port: int = Field(3000, ge=0, le=MAX_PORT, description="The HTTP port; 0 picks a free one.")
    shards: list[str] = Field([], description="The groups: host:port, unix:/path, or dns:///name:port for each IP.")
    huggingface_hub_cache: str | None = Field(None, description="Where to keep downloads. Default: the Hub's cache.")
    hf_token: str | None = Field(None, description="A token for the Hub. Default: the saved login.")
    hostname: str = Field("127.0.0.1", description="The address to listen on; 0.0.0.0 for all.")
    memory_budget_gb: float | None = Field(
        None,
        gt=0,
        le=10**6,
        description="Most memory that the loaded models take together, on the host and on each GPU. "
        "Default: 80% of the host's free memory, and --cuda-memory-fraction.",
    )


class GroupSettings(BaseModel):
    replicas: PositiveInt = Field(1, le=256, description="Groups of shards, each with the whole model.")
    prefill_replicas: int = Field(0, ge=0, le=256, description="Further groups, which compute the others' prompts.")
    num_shard: PositiveInt | None = Field(
        None, description="Processes to split the model over. Default: a group's share of the GPUs, or else 1."
    )
    sharded: bool | None = Field(None, description="true: insist on several shards. false: use one.")
    max_restarts: int = Field(5, ge=0, description="Restarts in a row after a shard dies, before giving up.")
    shard_timeout: PositiveInt = Field(10, description="Seconds that a shard may be frozen before it counts as dead.")
    load_timeout: PositiveInt = Field(
        600, description="Seconds that a load may take, and the sizing before it. A sole model has no limit."
    )


class Settings(ServerSettings, RouterSettings, ShardSettings, GroupSettings, SourceSettings, GrpcSettings):
    """The settings of `serve`, `router` or `shard`. They are frozen, so a step that fills one in gives a copy."""

    command: Command = "serve"
    torchrun: Torchrun | None = None
    is_budgeted: bool = False  # the model gets a share of the memory budget, as any but a sole model does

    @property
    def num_groups(self) -> int:
        return self.replicas + self.prefill_replicas

    def grpc_ports(self) -> dict[str, list[int]]:
        """Give every group's port, for each gRPC port that is set. Groups count up from it, unless it is 0."""
        ports = {}
        for name in ("grpc_port", "tgi_grpc_port"):
            first = getattr(self, name)
            if first == 0:
                ports[name] = [0] * self.num_groups
            elif first is not None:
                ports[name] = list(range(first, first + self.num_groups))
        return ports

    def part(self, kind: type[BaseModel]) -> dict[str, Any]:
        """Give the fields of one base class as JSON, to hand to the process that uses them."""
        return self.model_dump(mode="json", include=set(kind.model_fields))

    @classmethod
    def names(cls, command: Command) -> list[str]:
        """List the settings that a command has."""
        on_demand = {"idle_unload", "pinned", "memory_budget_gb", "load_timeout"}
        router = {*RouterSettings.model_fields, "port", "task", "trust_remote_code"} - on_demand
        shard = {*ShardSettings.model_fields, *GrpcSettings.model_fields, *GroupSettings.model_fields} - on_demand
        own = {"serve": router | shard | on_demand, "router": router | {"shards"}, "shard": shard}[command]
        common = {*SourceSettings.model_fields, *MonitoringSettings.model_fields}
        common |= {"huggingface_hub_cache", "hf_token", "hostname"}
        return [name for name in cls.model_fields if name in own | common]


@dataclass(frozen=True)
class ListedSettings:
    """One of the models that a server is to serve."""

    settings: Settings  # whole: the server's are in it too
    place: str  # how messages name it: "models[1] (m.yaml, line 7)", or else by its id
    is_essential: bool = False  # it is the sole model: it loads at the start, and its failure ends the server
    typed: Mapping[str, str] = field(default_factory=dict)  # how the user wrote each flag, by our name for it

    def explain(self, error: object) -> str:
        """Word an error about this model, with its flags as typed, and with its place unless it is the sole one."""
        message = as_typed(str(error), self.typed)
        return message if self.is_essential else f"{self.place}: {message}"


def as_typed(message: str, typed: Mapping[str, str]) -> str:
    """Rewrite an error, which knows only our names for the flags, with the names that the user typed."""
    return re.sub(r"(?<![\w-])--[\w-]+", lambda found: typed.get(found[0], found[0]), message)


def name_of(settings: Settings) -> str:
    """Give the name under which the server lists a model."""
    return settings.listed_names(settings.model_id)[0]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def choices(annotation: Any) -> list[str]:
    """List the values that a setting of this type can have, if it has only a few."""
    if typing.get_origin(annotation) is Literal:
        return list(typing.get_args(annotation))
    return [choice for part in typing.get_args(annotation) for choice in choices(part)]
