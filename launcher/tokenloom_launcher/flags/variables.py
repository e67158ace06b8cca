"""Reads settings from environment variables: our own, other servers', SageMaker's and torchrun's."""

import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenloom_launcher.flags.aliases import VARIABLE_ALIASES
from tokenloom_launcher.settings import Command, Settings, flag
from tokenloom_proto.addresses import is_ip_address
from tokenloom_router.settings import TlsSettings

TORCHRUN_VARIABLES = {
    "rank": "RANK",
    "size": "WORLD_SIZE",
    "local_rank": "LOCAL_RANK",
    "local_size": "LOCAL_WORLD_SIZE",
}
WITHOUT_VARIABLE = ("pinned", "load_timeout")  # other programs may use such common names
PREFIXED = (*TlsSettings.model_fields,)  # other programs read SSL_CERTFILE, SSL_CIPHERS and the like
SAGEMAKER_SIGNS = ("HF_MODEL_ID", "SAGEMAKER_BIND_TO_PORT", "SAGEMAKER_BATCH", "SM_VLLM_")  # starts of names


def read_variables(environment: Mapping[str, str], command: Command) -> tuple[dict[str, Any], dict[str, str]]:
    """Give each setting's value, and how an error should name its source.

    An empty variable is unset, and those of settings that the command lacks are not read.
    """
    values: dict[str, Any] = _sagemaker_defaults(environment) if command == "serve" else {}
    sources = {name: flag(name) for name in values}
    if is_under_torchrun(environment, command):
        values["torchrun"] = {name: environment[variable] for name, variable in TORCHRUN_VARIABLES.items()}
        sources["torchrun"] = "A variable of torchrun's"
    for name in Settings.names(command):
        if name in WITHOUT_VARIABLE:
            continue
        is_list = typing.get_origin(Settings.model_fields[name].annotation) is list
        for variable in [variable_of(name), *VARIABLE_ALIASES.get(name, [])]:
            value = environment.get(variable, "").strip()
            if not value:
                continue
            if name == "hostname" and not is_ip_address(value):  # shells put the machine's name in HOSTNAME
                continue
            values[name] = [item.strip() for item in value.split(",")] if is_list else value
            sources[name] = f"The variable {variable}"
    return values, sources


def variable_of(name: str) -> str:
    return f"TOKENLOOM_{name.upper()}" if name in PREFIXED else name.upper()


def is_under_torchrun(environment: Mapping[str, str], command: Command) -> bool:
    return command == "shard" and all(map(environment.get, TORCHRUN_VARIABLES.values()))


def sagemaker_flags(environment: Mapping[str, str]) -> dict[str, str]:
    """Turn each variable such as SM_VLLM_FOO_BAR=x into the flag that vLLM's container makes of it: --foo_bar=x."""
    flags = {}
    for variable, value in environment.items():
        if variable.startswith("SM_VLLM_"):
            name = "--" + variable.removeprefix("SM_VLLM_").lower()
            flags[variable] = f"{name}={value.strip()}" if value.strip() else name
    return flags


def _sagemaker_defaults(environment: Mapping[str, str]) -> dict[str, object]:
    """Give the settings that SageMaker expects of a container, if we are in one."""
    folder = Path(environment.get("SAGEMAKER_MODEL_PATH") or "/opt/ml/model")
    has_model = (folder / "config.json").is_file()
    if not has_model and not any(name.startswith(SAGEMAKER_SIGNS) for name in environment):
        return {}
    defaults: dict[str, object] = {"port": 8080, "hostname": "0.0.0.0"}
    if has_model:
        defaults["model_id"] = str(folder)
    if environment.get("HF_MODEL_ID"):
        defaults["compat"] = "tgi"
    if script := environment.get("CUSTOM_SCRIPT_FILENAME"):
        defaults["sagemaker_handler_script"] = str(folder / script)
    return defaults
