"""Check this machine, and whether a model would serve on it. It takes serve's flags, and downloads no weights."""

import argparse
import asyncio
import contextlib
import json
import os
import platform
import tempfile
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import psutil
from huggingface_hub import get_session, hf_hub_url, list_repo_tree
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from tokenloom_launcher.commands.remote import printable
from tokenloom_launcher.download import explain, find_model, find_model_without_weights
from tokenloom_launcher.layout import lay_out, settle_devices
from tokenloom_launcher.logs import set_up_logging
from tokenloom_launcher.process import Process
from tokenloom_launcher.serve import settle_draft, settle_shards
from tokenloom_launcher.settings import Settings
from tokenloom_proto.errors import StartupError
from tokenloom_shard import machine
from tokenloom_shard.model.config import read_config
from tokenloom_shard.settings import ShardSettings
from tokenloom_text.files import weight_files

PACKAGES = ["tokenloom", "torch", "triton", "transformers"]
MAX_HEADER_BYTES = 10**8  # safetensors' own limit

add_flags = Settings.add_flags


def run(flags: argparse.Namespace) -> None:
    set_up_logging()
    settings, versions = Settings.read(vars(flags), os.environ), []
    for name in PACKAGES:
        with contextlib.suppress(PackageNotFoundError):
            versions.append(f"{name} {version(name)}")
    _say("Versions", ", ".join(versions))
    _say("System", f"Python {platform.python_version()} on {platform.platform()}")
    _say("Cores", f"{machine.usable_cores()} usable within affinity and quota; the host has {os.cpu_count()} threads")
    free, total = machine.free_bytes() / 1e9, psutil.virtual_memory().total / 1e9
    _say("Memory", f"{free:.2f} GB free within any container limit; the host has {total:.2f} GB")
    with tempfile.TemporaryDirectory(prefix="tokenloom-") as private:
        if "model_id" not in settings.model_fields_set:
            asyncio.run(_ask_shard(settle_devices(settings), None, Path(private)))
            return
        _say("Model", settings.model_id)
        try:
            folder = _find(settings, Path(private) / "model")
            config = read_config(folder, settings.task, settings.pooling, settings.model_impl)
            settings = settle_draft(settings, find_model_without_weights)
            asyncio.run(_ask_shard(settle_shards(settings, folder, config), folder, Path(private)))
        except StartupError as error:
            raise StartupError(f"It would not serve. {error}") from None
    _say("Verdict", "It would serve")


def _say(label: str, text: str) -> None:
    print(f"{label:10}{printable(text)}", flush=True)


async def _ask_shard(settings: Settings, folder: Path | None, run_folder: Path) -> None:
    """It prints the rest. Replicas get equal shares, so the first stands for all."""
    replica = lay_out(settings, run_folder)[0]
    asked = {"folder": folder, "settings": replica.settings.part(ShardSettings)}
    asked |= {"placement": {"size": settings.num_shard, "memory_bytes": replica.memory_bytes}}
    child = Process("check", "tokenloom_shard.doctor", run_folder, [], replica.variables, **asked)
    try:
        await child.wait_until_ready()
    finally:
        await child.stop()


def _find(settings: Settings, stand_in: Path) -> Path:
    """The model's folder or, if its weights are not on disk, a stand-in whose weight files are hollow."""
    options = settings.revision, settings.huggingface_hub_cache, settings.task, settings.trust_remote_code
    folder = find_model_without_weights(settings.model_id, *options)
    if Path(settings.model_id).expanduser().is_dir():
        return find_model(settings.model_id, *options)
    with contextlib.suppress(StartupError):
        weight_files(folder)
        return folder
    stand_in.mkdir()
    for path in folder.iterdir():
        if path.suffix != ".safetensors":
            (stand_in / path.name).symlink_to(path)
    try:
        for file in list_repo_tree(settings.model_id, revision=folder.name):
            if isinstance(file, RepoFile) and file.path.endswith(".safetensors"):
                with (stand_in / Path(file.path).name).open("wb") as hollow:
                    hollow.truncate(file.size)  # which takes no room on disk
        for path in weight_files(stand_in):
            _fill_in(path, hf_hub_url(settings.model_id, path.name, revision=folder.name))
    except StartupError as error:
        raise StartupError(str(error).replace(str(stand_in), settings.model_id)) from None
    except Exception as error:  # the Hub's client raises its own and its HTTP library's
        raise StartupError(f"Cannot get {settings.model_id}: {explain(error, settings.revision)}") from None
    return stand_in


def _fill_in(path: Path, url: str) -> None:
    """Fetches the header, and the tensors in which compressed-tensors keeps shapes, which lie together."""

    def fetch(start: int, stop: int) -> bytes:
        if not 0 < stop - start <= MAX_HEADER_BYTES:
            raise StartupError(f"The header of {path.name} is damaged or too large")
        headers = build_hf_headers() | {"range": f"bytes={start}-{stop - 1}"}
        with get_session().stream("GET", url, headers=headers, timeout=60) as reply, path.open("r+b") as file:
            hf_raise_for_status(reply)
            if reply.status_code != 206:
                raise StartupError(f"The Hub does not send the header of {path.name} without its weights")
            file.seek(start)
            file.write(data := reply.read())
        return bytes(data)

    end = 8 + int.from_bytes(fetch(0, 8), "little")
    tensors = json.loads(fetch(8, end))
    if offsets := [at for name in tensors if name.endswith(".weight_shape") for at in tensors[name]["data_offsets"]]:
        fetch(end + min(offsets), end + max(offsets))
