"""Check this machine, and whether a model would serve on it. It takes serve's flags, and downloads no weights."""

import asyncio
import contextlib
import os
import platform
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import psutil

from tokenloom_launcher.commands.remote import printable
from tokenloom_launcher.downloads.hub import NoHeaders
from tokenloom_launcher.downloads.models import with_hollow_weights
from tokenloom_launcher.flags.reading import Flags
from tokenloom_launcher.flags.validation import BadSettings
from tokenloom_launcher.memory.planner import MemoryPlanner
from tokenloom_launcher.memory.table import describe_shares
from tokenloom_launcher.preparation import (
    PreparedModel,
    ask_shard,
    check_without_weights,
    find_without_download,
    new_run_folder,
    prepare_without_weights,
)
from tokenloom_launcher.processes.layout import settle_devices
from tokenloom_launcher.settings import ListedSettings, Settings
from tokenloom_proto.errors import StartupError
from tokenloom_router.tls import server_context, tls_warnings
from tokenloom_shard.hardware import machine
from tokenloom_shard.speculation.compatibility import draft_config

PACKAGES = ["tokenloom", "torch", "triton", "transformers"]
SHARD_PART = "tokenloom_shard.startup.doctor"  # it prints the lines that need torch


def run(flags: Flags) -> None:
    settings = flags.settings()
    listed = flags.models()
    _describe_machine()
    for warning in tls_warnings(settings, server_context(settings)):
        _say("HTTPS", warning)
    if listed[0].is_essential and "model_id" in settings.model_fields_set:
        _check_model(settings)
        return
    with new_run_folder() as run_folder:
        ask_shard(settle_devices(settings), None, SHARD_PART, run_folder)
    if not listed[0].is_essential:
        _check_list(settings, listed)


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
        check_without_weights(settings, find_without_download(settings), SHARD_PART)
    except NoHeaders as error:
        raise StartupError(f"Only a start can tell whether it would serve. {error}") from None
    except StartupError as error:
        raise StartupError(f"It would not serve. {error}") from None
    _say("Verdict", "It would serve")


def _check_list(server: Settings, listed: list[ListedSettings]) -> None:
    """Size the models as a start would, and print their shares of the memory budget."""
    with new_run_folder() as run_folder, contextlib.ExitStack() as copies:
        models = {}
        problems = []
        for key, entry in enumerate(listed):
            try:
                models[key] = _prepare_for_sizing(entry, run_folder / str(key), copies)
            except NoHeaders as error:
                problems.append(f"Only a start can tell whether it would serve. {entry.explain(error)}")
            except StartupError as error:
                problems.append(f"It would not serve. {entry.explain(error)}")
        if problems:
            raise BadSettings(problems)

        planner = MemoryPlanner(server, run_folder)
        try:
            sized = asyncio.run(planner.size(models))
        except StartupError as error:
            raise StartupError(f"It would not serve. {error}") from None
    for index, line in enumerate(describe_shares(planner.budget, sized)):
        _say("" if index else "Shares", line)
    _say("Verdict", "It would serve")


def _prepare_for_sizing(entry: ListedSettings, scratch: Path, copies: contextlib.ExitStack) -> PreparedModel:
    """Hollow copies of the model and of its draft model last as long as `copies`."""
    settings = entry.settings.model_copy(update={"is_budgeted": True})
    draft_scratch = scratch / "draft"
    draft_scratch.mkdir(parents=True)
    model = copies.enter_context(prepare_without_weights(settings, find_without_download(settings), scratch))
    settled = model.settings
    if settings.draft_model and settled.draft_model and settings.most_drafts:
        draft = Path(settled.draft_model)
        cache = settings.huggingface_hub_cache
        hollow = with_hollow_weights(settings.draft_model, draft, draft_config(draft), cache, draft_scratch)
        settled = settled.model_copy(update={"draft_model": str(copies.enter_context(hollow))})
    return replace(model, settings=settled, place=entry.place)


def _say(label: str, text: str) -> None:
    print(f"{label:10}{printable(text)}", flush=True)
