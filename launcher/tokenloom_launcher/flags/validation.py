"""Turns the values of flags and variables into `Settings`, or says what is wrong with them as the user typed them."""

import difflib
import re
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from tokenloom_launcher.flags.aliases import VALUE_ALIASES, VALUE_REMEDIES
from tokenloom_launcher.flags.values import KEY_SETTINGS, read_value
from tokenloom_launcher.flags.variables import read_variables
from tokenloom_launcher.settings import MAX_PORT, Command, Settings, Torchrun, choices, flag
from tokenloom_proto.errors import StartupError
from tokenloom_proto.rules import PREFILL_PORT

SHARD_PORT = 3001
ADDRESS = re.compile(r"unix:.+|(dns:///)?(\[[0-9a-fA-F:.]+\]|[\w.-]+):(?P<port>\d{1,5})")
PRINTABLE_ASCII = re.compile("[ -~]*")

Sources = Mapping[str, str]  # for each setting that was given, how an error names it: the flag as typed, or a variable


class BadSettings(StartupError):
    """Lists everything that is wrong with the flags and variables, so that one more start is enough."""

    def __init__(self, problems: list[str], rest: Settings | None = None) -> None:
        """`rest` has the values that are good, so that further checks can be made on them."""
        super().__init__("\n".join(problems))
        self.rest = rest
        self.problems = problems


def read_settings(
    flags: Mapping[str, Any],
    environment: Mapping[str, str],
    command: Command = "serve",
    flag_sources: Sources | None = None,
) -> Settings:
    """Validate the values of `flags`, which are by setting and beat the variables. None means the default.

    Bad values raise `BadSettings`. Good values that do not fit together raise a plain `StartupError`.
    """
    given, sources = read_variables(environment, command)
    given |= flags
    sources |= {name: flag(name) for name in flags}
    sources |= flag_sources or {}
    values: dict[str, Any] = {"command": command}
    problems = []
    for name, value in given.items():
        if value is None:
            continue
        try:
            values[name] = read_value(name, Settings.model_fields[name], value)
        except ValueError as error:
            problems.append(f"{sources[name]} is {value!r}: {error}")
    try:
        settings = Settings.model_validate(values)
    except ValidationError as error:
        problems += [_describe(details, given, sources) for details in error.errors()]
        bad = {details["loc"][0] for details in error.errors()}
        settings = Settings.model_validate({name: value for name, value in values.items() if name not in bad})
    if problems:
        raise BadSettings(problems, settings)
    return _reconcile(settings, sources)


def _describe(details: ErrorDetails, given: Mapping[str, Any], sources: Sources) -> str:
    """Name a bad value as it was typed, with the nearest good one or the remedy."""
    name, *path = map(str, details["loc"])
    reason = details["msg"]
    if details["type"] == "extra_forbidden":
        reason = "that field is not supported"
    if path and not isinstance(given[name], list):  # a field of a JSON object
        return f"{sources[name]} has {path[0]}: {reason}"
    value = details["input"] if path else given[name]
    if name in KEY_SETTINGS and value:
        return f"{sources[name]} is not valid: {reason}"
    problem = f"{sources[name]} is {value!r}: {reason}"
    if details["type"] != "literal_error":
        return problem
    known = [*choices(Settings.model_fields[name].annotation), *VALUE_ALIASES.get(name, {})]
    if near := difflib.get_close_matches(str(value).lower(), known, n=1, cutoff=0.85):
        return f"{problem}; did you mean {near[0]}?"
    return f"{problem}. {VALUE_REMEDIES[name]}" if name in VALUE_REMEDIES else problem


def _reconcile(settings: Settings, sources: Sources) -> Settings:
    """Check the settings against each other, and fill in the defaults that depend on others."""
    changes: dict[str, object] = {"shards": _shard_addresses(settings, sources)}
    _check_shard_key(settings, sources)
    if settings.prefill_replicas and settings.role != "both":
        raise StartupError(f"{sources['role']} cannot be used with --prefill-replicas, which sets each group's role")
    _check_ports(settings, sources)
    if settings.grpc_port is None:
        if settings.role == "prefill":
            changes["grpc_port"] = PREFILL_PORT
        elif settings.command == "shard":
            changes["grpc_port"] = SHARD_PORT
    if settings.torchrun:
        _check_torchrun(settings, settings.torchrun, sources)
        changes["num_shard"] = settings.torchrun.size
    return settings.model_copy(update=changes)


def _shard_addresses(settings: Settings, sources: Sources) -> list[str]:
    """Split --shards at its commas, and drop repeats."""
    addresses = [address.strip() for text in settings.shards for address in text.split(",") if address.strip()]
    if settings.command == "router" and not addresses:
        raise StartupError("`tokenloom router` needs --shards, such as --shards host-a:3001,host-b:3001")
    for address in addresses:
        if not _is_shard_address(address):
            raise StartupError(f"{sources['shards']} has {address!r}: not host:port, unix:/path or dns:///name:port")
    return list(dict.fromkeys(addresses))


def _is_shard_address(address: str) -> bool:
    match = ADDRESS.fullmatch(address)
    if not match:
        return False
    return match["port"] is None or 0 < int(match["port"]) <= MAX_PORT


def _check_shard_key(settings: Settings, sources: Sources) -> None:
    """Check the one key that the router sends to shards."""
    name = "admin_key" if settings.admin_key else "api_key"
    if not PRINTABLE_ASCII.fullmatch(getattr(settings, name) or ""):
        raise StartupError(f"{sources[name]} may have only printable ASCII characters, as gRPC metadata does")


def _check_ports(settings: Settings, sources: Sources) -> None:
    for name, ports in settings.grpc_ports().items():
        if ports[-1] > MAX_PORT:
            raise StartupError(f"{sources[name]} is too high: {len(ports)} groups need ports up to {ports[-1]}")


def _check_torchrun(settings: Settings, torchrun: Torchrun, sources: Sources) -> None:
    first_local_rank = torchrun.rank - torchrun.local_rank
    if first_local_rank < 0 or first_local_rank + torchrun.local_size > torchrun.size:
        raise StartupError("LOCAL_RANK and LOCAL_WORLD_SIZE do not fit RANK and WORLD_SIZE")
    if settings.num_shard not in (None, torchrun.size):
        raise StartupError(
            f"{sources['num_shard']} is {settings.num_shard}, but torchrun has started {torchrun.size} ranks"
        )
    conflicts = {
        "replicas": settings.replicas > 1,
        "prefill_replicas": settings.prefill_replicas > 0,
        "max_restarts": "max_restarts" in sources,
    }
    for name, is_given in conflicts.items():
        if is_given:
            raise StartupError(f"{sources[name]} cannot be used under torchrun, which runs and restarts one group")
