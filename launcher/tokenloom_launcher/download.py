"""Finds a model's files: in a folder, in the Hub's cache, or on the Hub."""

import contextlib
import logging
import os
import shutil
import sys
from functools import partial
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.utils.tqdm import tqdm

from tokenloom_launcher.logs import wants_json
from tokenloom_proto.errors import StartupError
from tokenloom_shard.model.config import Foreign, ModelConfig, read_config
from tokenloom_text.files import TOKENIZER_SOURCES, tokenizer_file, weight_files
from tokenloom_text.recipe import Task

log = logging.getLogger(__name__)

constants.HF_HUB_DISABLE_TELEMETRY = True
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # for the other processes

WANTED = ["*config*.json", "modules.json", "*token*.json", "*.jinja", "model*.safetensors*", *TOKENIZER_SOURCES]
WANTED += ["[0-9]*/model.safetensors", "gptq_model*.safetensors*", "chat_template.json"]
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
UNWANTED = ["[!0-9]*/*"]  # sentence-transformers numbers its folders
MODEL_HINT = "give the one that holds config.json, or a Hub id"


class _Progress(tqdm):
    """Shown in a log file too, less often."""

    is_hidden = False

    def __init__(self, *args: Any, **options: Any) -> None:
        options |= {"disable": self.is_hidden or wants_json(), "mininterval": 0.1 if sys.stderr.isatty() else 5}
        super().__init__(*args, **options)  # type: ignore[no-untyped-call]


class _NoProgress(_Progress):
    is_hidden = True


def find_model(
    model_id: str, revision: str | None, cache: str | None = None, task: Task = "auto", trusts: bool = False
) -> Path:
    """A complete copy on disk is used as it is, without asking the Hub whether there is a newer one."""
    if folder := _as_folder(model_id, "model", MODEL_HINT):
        return _checked(folder, task, trusts)
    try:
        store = Path(cache or constants.HF_HUB_CACHE).expanduser()
        return _checked(_download(model_id, revision, store, task, trusts), task, trusts)
    except StartupError:
        raise
    except Exception as error:  # the Hub's client raises its own, its HTTP library's and its transfer library's
        raise StartupError(f"Cannot get {model_id}: {explain(error, revision)}") from None


def find_model_without_weights(
    model_id: str, revision: str | None, cache: str | None, task: Task, trusts: bool
) -> Path:
    """What a router needs. Only weights show that a copy on disk is complete, so without them the Hub is asked."""
    if folder := _as_folder(model_id, "model", MODEL_HINT):
        return _checked(folder, task, trusts, False)
    wanted, unwanted = WANTED + ["*.py"] * trusts, [*UNWANTED, "*.safetensors"]
    fetch = partial(snapshot_download, model_id, revision=revision, cache_dir=cache, allow_patterns=wanted)
    try:
        with contextlib.suppress(errors.LocalEntryNotFoundError, StartupError):
            return _checked(Path(str(fetch(ignore_patterns=unwanted, local_files_only=True))), task, trusts)
        folder = Path(str(fetch(ignore_patterns=unwanted, tqdm_class=_NoProgress)))
    except Exception as error:
        raise StartupError(f"Cannot get {model_id}: {explain(error, revision)}") from None
    return _checked(folder, task, trusts, False)


def find_adapter(source: str, cache: str | None) -> Path:
    """`source` is a folder, or a Hub id with perhaps @revision."""
    if folder := _as_folder(source, "adapter", "give the one that holds adapter_config.json"):
        return folder
    hub_id, _, revision = source.partition("@")
    get = partial(hf_hub_download, hub_id, revision=revision or None, cache_dir=cache)
    try:
        with contextlib.suppress(errors.LocalEntryNotFoundError):
            return min(Path(get(name, local_files_only=True)) for name in ADAPTER_FILES).parent
        return min(Path(get(name, tqdm_class=_Progress)) for name in ADAPTER_FILES).parent
    except errors.RemoteEntryNotFoundError:
        raise StartupError(f"The adapter {source} must have {' and '.join(ADAPTER_FILES)}") from None
    except Exception as error:
        raise StartupError(f"Cannot get the adapter {source}: {explain(error, revision)}") from None


def _as_folder(source: str, kind: str, hint: str) -> Path | None:
    """None if it is to be taken for a Hub id."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder.resolve()
    if folder.exists() or source.startswith(("/", ".", "~")):
        raise StartupError(f"The {kind} {source} is not a folder; {hint}")
    return None


def _download(model_id: str, revision: str | None, cache: Path, task: Task, trusts: bool) -> Path:
    get, wanted = partial(hf_hub_download, model_id, cache_dir=cache), WANTED + ["*.py"] * trusts
    fetch = partial(
        snapshot_download, model_id, revision=revision, cache_dir=cache, allow_patterns=wanted, ignore_patterns=UNWANTED
    )
    copy = None
    with contextlib.suppress(errors.LocalEntryNotFoundError, StartupError):
        copy = _checked(Path(str(fetch(local_files_only=True))), task, trusts)
        config = read_config(copy, task)
        lacks_code = trusts and isinstance(config, Foreign) and config.has_code and not any(copy.glob("*.py"))
        # transformers leaves a copy without the files that say how to pool.
        if not lacks_code and (not config.recipe or try_to_load_from_cache(model_id, "modules.json", cache, revision)):
            return copy

    try:
        with contextlib.suppress(errors.RemoteEntryNotFoundError):  # the cache notes that there is none
            get("modules.json", revision=revision, tqdm_class=_NoProgress)
    except errors.LocalEntryNotFoundError:
        if copy:
            log.warning(f"Cannot ask the Hub for the sentence-transformers files of {model_id}; going on without any")
            return copy
    folder = Path(get("config.json", revision=revision, tqdm_class=_NoProgress)).parent
    fetch = partial(fetch, revision=folder.name)  # the commit that is checked, wherever its branch points by now
    fetch(allow_patterns=["*config*.json", "modules.json"], tqdm_class=_NoProgress)
    _check_config(folder, task, trusts)  # before the gigabytes
    plan = fetch(dry_run=True, tqdm_class=_NoProgress)
    assert isinstance(plan, list)
    needed, free = sum(file.file_size for file in plan if file.will_download), shutil.disk_usage(cache).free
    if needed > free:
        raise StartupError(
            f"The disk is too full: {model_id} needs {needed / 1e6:,.0f} MB, and {cache} has "
            f"{free / 1e6:,.0f} MB free; make room, or point HF_HOME elsewhere"
        )
    log.info(f"Downloading {model_id} ({needed / 1e6:,.0f} MB)")
    for file in sorted(plan, key=lambda file: file.filename.endswith(".safetensors")):  # weights mean that all is there
        if file.will_download:
            bar = _Progress if file.file_size > 10**7 else _NoProgress
            get(file.filename, revision=file.commit_hash, tqdm_class=bar)
    return Path(str(fetch(tqdm_class=_NoProgress)))


def _check_config(folder: Path, task: Task, trusts: bool) -> ModelConfig | Foreign:
    config = read_config(folder, task)
    if isinstance(config, Foreign) and config.has_code and not trusts:
        own = distribution("transformers").locate_file(f"transformers/models/{config.model_type.replace('-', '_')}")
        if not Path(str(own)).exists():
            raise StartupError(
                "This model needs the Python code that comes with it; if you trust that, pass --trust-remote-code"
            )
    return config


def _checked(folder: Path, task: Task, trusts: bool, has_weights: bool = True) -> Path:
    recipe = _check_config(folder, task, trusts).recipe
    for part in ["", *(dense.path for dense in (recipe.dense if recipe else []))] * has_weights:
        weight_files(folder / part)
    if not tokenizer_file(folder).is_file() and not any((folder / name).is_file() for name in TOKENIZER_SOURCES):
        raise StartupError(f"{folder} has no tokenizer.json, nor files to make one from")
    return folder


def explain(error: Exception, revision: str | None) -> str:
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
    if isinstance(cause, errors.GatedRepoError):
        return "it is gated; accept its terms on the Hub, and set HF_TOKEN"
    if isinstance(cause, errors.RevisionNotFoundError):
        return f"it has no revision {revision}"
    if isinstance(cause, errors.HFValidationError):
        return "that is neither a folder nor a Hub id such as HuggingFaceTB/SmolLM2-135M-Instruct"
    if isinstance(cause, errors.RemoteEntryNotFoundError):
        return "it has no config.json, so it is not a transformers checkpoint"
    if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code in (401, 403, 404):
        return "there is no such folder or Hub model; check the spelling, or set HF_TOKEN if it is private"
    if isinstance(error, errors.LocalEntryNotFoundError | errors.OfflineModeIsEnabled):
        return "it is not on disk, and the Hub cannot be reached"
    return str(error)
