"""Check this machine, and whether a model would serve on it. It takes serve's flags, and downloads no weights."""

import contextlib
import os
import platform
from importlib.metadata import PackageNotFoundError, version

import psutil

from tokenloom_launcher.commands.remote import printable
from tokenloom_launcher.downloads.hub import NoHeaders
from tokenloom_launcher.downloads.models import find_model, find_model_without_weights, is_local
from tokenloom_launcher.preparation import ask_shard, check_without_weights, find, new_run_folder
from tokenloom_launcher.processes.layout import settle_devices
from tokenloom_launcher.settings import Settings
from tokenloom_proto.errors import StartupError
from tokenloom_shard.hardware import machine

PACKAGES = ["tokenloom", "torch", "triton", "transformers"]
SHARD_PART = "tokenloom_shard.startup.doctor"  # it prints the lines that need torch


def run(settings: Settings) -> None:
    _describe_machine()
    if "model_id" in settings.model_fields_set:
        _check_model(settings)
    else:
        with new_run_folder() as run_folder:
            ask_shard(settle_devices(settings), None, SHARD_PART, run_folder)


def _describe_machine() -> None:
    versions = []
    for name in PACKAGES:
        with contextlib.suppress(PackageNotFoundError):
            versions.append(f"{name} {version(name)}")
    _say("Versions", ", ".join(versions))
    _say("System", f"Python {platform.python_version()} on {platform.platform()}")
    _say("Cores", f"{machine.usable_cores()} usable within affinity and quota; the host has {os.cpu_count()} threads")
    free_gb = machine.free_bytes() / 1e9
    total_gb = psutil.virtual_memory().total / 1e9
    _say("Memory", f"{free_gb:.2f} GB free within any container limit; the host has {total_gb:.2f} GB")


def _check_model(settings: Settings) -> None:
    _say("Model", settings.model_id)
    try:
        folder = find(settings, find_model if is_local(settings.model_id) else find_model_without_weights)
        check_without_weights(settings, folder, SHARD_PART)
    except NoHeaders as error:
        raise StartupError(f"Only a start can tell whether it would serve. {error}") from None
    except StartupError as error:
        raise StartupError(f"It would not serve. {error}") from None
    _say("Verdict", "It would serve")


def _say(label: str, text: str) -> None:
    print(f"{label:10}{printable(text)}", flush=True)
