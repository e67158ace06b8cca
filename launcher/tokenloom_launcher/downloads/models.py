"""Finds a model's files: in a folder, in the Hub's cache, or on the Hub."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path

from huggingface_hub import errors

from tokenloom_launcher.downloads import gguf
from tokenloom_launcher.downloads.hub import PROGRESS_BYTES, Repository, Selection, explained, summarize
from tokenloom_proto.errors import StartupError
from tokenloom_shard.checkpoint.config import FallbackConfig, ModelConfig, read_config
from tokenloom_text.files import TOKENIZER_SOURCES, refuse_lfs_pointer, tokenizer_source, weight_files
from tokenloom_text.gguf.folder import converted_folder
from tokenloom_text.pooling_config import Task
from tokenloom_text.storage import ADAPTER_CONFIG, ADAPTER_WEIGHTS

log = logging.getLogger(__name__)

CONFIGS = ["*config.json", "config_*.json", "modules.json"]
TEMPLATES = ["*.jinja", "chat_template.json"]
SMALL_FILES = [*CONFIGS, "*.safetensors.index.json", "*token*.json", *TOKENIZER_SOURCES, *TEMPLATES]
SUBFOLDERS = ["[!0-9]*/*"]  # other than those of sentence-transformers, which numbers them
EXTRA_TEMPLATES = "additional_chat_templates/*.jinja"
MODEL_HINT = "give the one that holds config.json, a GGUF file, or a Hub id"


@dataclass(frozen=True)
class _Needs:
    """The settings that decide which of a model's files are needed."""

    task: Task
    trusts_code: bool
    impl: str

    @property
    def small_files(self) -> list[Selection]:
        """Select all but the weights. The client warns of a selection that matches nothing, so each has config.json."""
        code = ["*.py"] if self.trusts_code else []
        return [(SMALL_FILES + code, SUBFOLDERS), (["config.json", EXTRA_TEMPLATES], [])]


def find_model(
    model_id: str,
    revision: str | None,
    cache: str | None = None,
    task: Task = "auto",
    trusts_code: bool = False,
    impl: str = "auto",
    before_weights: Callable[[Path], None] = lambda _: None,
) -> Path:
    """Give the folder of a model that is complete, and download what it lacks.

    A complete copy on disk is used as it is, without asking the Hub whether there is a newer one.
    If weights must be downloaded, `before_weights` first gets the folder with all the other files, and may refuse it.
    """
    needs = _Needs(task, trusts_code, impl)
    if folder := _local_model(model_id):
        _check(folder, needs)
        return folder
    hub_id, tag = gguf.split_tag(model_id)
    repository = Repository(hub_id, revision, cache)
    with explained(model_id, revision):
        if not tag and (copy := _complete_copy(repository, needs)):
            return copy
        if choice := gguf.choose(repository, tag):
            folder = gguf.download(repository, choice, before_weights)
            _check(folder, needs)
            return folder
        try:
            folder = _fetch_small_files(repository, needs)
            _fetch_weights(repository, folder, needs, before_weights)
        except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled):
            if copy := repository.cached_folder("config.json"):
                _blame_copy(model_id, copy, needs)
            raise
    _check(folder, needs)
    return folder


def find_model_without_weights(
    model_id: str,
    revision: str | None,
    cache: str | None = None,
    task: Task = "auto",
    trusts_code: bool = False,
    impl: str = "auto",
) -> Path:
    """Give a folder with what a router needs: the configs, the tokenizer and the templates.

    Only weights show that a copy on disk is complete, so without them the Hub is asked.
    """
    needs = _Needs(task, trusts_code, impl)
    folder = _local_model(model_id)
    if not folder:
        hub_id, tag = gguf.split_tag(model_id)
        with explained(model_id, revision):
            folder = _small_files_from_hub(Repository(hub_id, revision, cache), tag, needs)
    _check_small_files(folder, needs)
    return folder


def is_local(model_id: str) -> bool:
    return Path(model_id).expanduser().is_dir() or bool(gguf.local_file(model_id))


@contextlib.contextmanager
def with_hollow_weights(
    model_id: str, folder: Path, config: ModelConfig | FallbackConfig, cache: str | None, scratch: Path
) -> Iterator[Path]:
    """Give the folder or, if it lacks weights, a copy within `scratch` whose weight files have only headers."""
    if _has_weights(folder, config):
        yield folder
        return
    repository = Repository(model_id, None, cache)
    hollow = scratch / "model"
    with explained(model_id, folder.name):
        sizes = repository.list_files(folder)
        paths = _all_weight_files(folder, config, sizes.__contains__)
    repository.make_hollow_copy({path: sizes[path] for path in paths}, folder, hollow)
    try:
        yield hollow
    except StartupError as error:
        raise StartupError(str(error).replace(str(hollow), model_id)) from None


def find_adapter(source: str, cache: str | None) -> Path:
    """Give an adapter's folder. `source` is that folder, or a Hub id with perhaps @revision."""
    if folder := _as_folder(source, "adapter", "give the one that holds adapter_config.json"):
        return folder
    hub_id, _, revision = source.partition("@")
    repository = Repository(hub_id, revision or None, cache)
    with explained(f"the adapter {source}", revision):
        copy = repository.cached_folder(ADAPTER_CONFIG)
        if copy and (copy / ADAPTER_WEIGHTS).is_file():
            return copy
        try:
            folder = repository.fetch(ADAPTER_CONFIG).parent
            return repository.fetch(ADAPTER_WEIGHTS, folder, shows_progress=True).parent
        except errors.RemoteEntryNotFoundError:
            raise StartupError(f"The adapter {source} must have {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS}") from None


def _local_model(model_id: str) -> Path | None:
    """Give the folder of a model that is on this machine, or None if `model_id` is to be taken for a Hub id."""
    if file := gguf.local_file(model_id):
        return converted_folder(file)
    return _as_folder(model_id, "model", MODEL_HINT)


def _small_files_from_hub(repository: Repository, tag: str | None, needs: _Needs) -> Path:
    if not tag and (copy := _complete_copy(repository, needs)):
        return copy
    if choice := gguf.choose(repository, tag):
        return gguf.without_weights(repository, choice)
    try:
        return _fetch_small_files(repository, needs)
    except errors.LocalEntryNotFoundError:
        if copy := repository.cached_folder("config.json"):
            return copy
        raise


def _as_folder(source: str, kind: str, hint: str) -> Path | None:
    """Give the local folder that `source` names, or None if it is to be taken for a Hub id."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder.resolve()
    if folder.exists() or source.startswith(("/", ".", "~")):
        raise StartupError(f"The {kind} {source} is not a folder; {hint}")
    return None


def _complete_copy(repository: Repository, needs: _Needs) -> Path | None:
    """Give the cache's copy if it can be served. Another program may have left out small files, which are added."""
    copy = repository.cached_folder("config.json")
    if not copy:
        return None
    try:
        config = _check(copy, needs)
        if _may_lack_small_files(repository, needs, copy, config):
            _add_small_files(repository, needs, copy)
            _check(copy, needs)  # they may tell of further weights
    except StartupError:
        return None
    return copy


def _may_lack_small_files(
    repository: Repository, needs: _Needs, copy: Path, config: ModelConfig | FallbackConfig
) -> bool:
    has_code = isinstance(config, FallbackConfig) and config.has_code
    lacks_code = has_code and needs.trusts_code and not any(copy.glob("*.py"))
    may_lack_pooling_config = bool(config.pooling) and not repository.has_asked_for("modules.json", copy)
    return lacks_code or may_lack_pooling_config or repository.lacks_any(needs.small_files, copy)


def _add_small_files(repository: Repository, needs: _Needs, copy: Path) -> None:
    try:
        repository.check_reachable(copy)
        _fetch_small_files(repository, needs, copy)
    except Exception as error:  # the copy is usable, even if the Hub is down or the cache is read-only
        log.warning(f"The copy of {repository.id} may lack small files, and is used as it is. {summarize(error)}")


def _blame_copy(model_id: str, copy: Path, needs: _Needs) -> None:
    """If the Hub is out of reach and the copy on disk has a fault, raise an error that names both."""
    try:
        _check(copy, needs)
    except StartupError as error:
        raise StartupError(f"Cannot get {model_id} from the Hub, and the copy on disk will not do: {error}") from None


def _fetch_small_files(repository: Repository, needs: _Needs, copy: Path | None = None) -> Path:
    folder = copy or repository.fetch("config.json").parent
    repository.note_whether_it_has("modules.json", folder)
    repository.fetch_matching(needs.small_files, folder)
    return folder


def _fetch_weights(repository: Repository, folder: Path, needs: _Needs, before_weights: Callable[[Path], None]) -> None:
    config = _check_small_files(folder, needs)
    sizes = repository.list_files(folder)
    paths = _all_weight_files(folder, config, sizes.__contains__)
    missing = [path for path in paths if not path.is_file()]
    if missing:
        num_bytes = repository.check_room(missing, folder)
        before_weights(folder)
        log.info(f"Downloading {repository.id} ({num_bytes / 1e6:,.0f} MB)")
        for path in missing:
            repository.fetch(str(path.relative_to(folder)), folder, shows_progress=sizes[path] > PROGRESS_BYTES)


def _has_weights(folder: Path, config: ModelConfig | FallbackConfig) -> bool:
    try:
        _all_weight_files(folder, config)
    except StartupError:
        return False
    return True


def _all_weight_files(
    folder: Path, config: ModelConfig | FallbackConfig, exists: Callable[[Path], bool] = Path.is_file
) -> list[Path]:
    """List the model's own weight files, and those of an embedder's dense layers."""
    dense_layers = config.pooling.dense if config.pooling else []
    folders = [folder, *(folder / layer.path for layer in dense_layers)]
    return [path for each in folders for path in weight_files(each, exists)]


def _check(folder: Path, needs: _Needs) -> ModelConfig | FallbackConfig:
    config = _check_small_files(folder, needs)
    _all_weight_files(folder, config)
    return config


def _check_small_files(folder: Path, needs: _Needs) -> ModelConfig | FallbackConfig:
    code = folder.glob("*.py") if needs.trusts_code else []
    for path in [folder / "modules.json", *folder.glob("*processor_config.json"), *code]:  # libraries read these
        refuse_lfs_pointer(path)
    config = read_config(folder, needs.task, impl=needs.impl)
    if isinstance(config, FallbackConfig) and config.has_code and not needs.trusts_code:
        own = distribution("transformers").locate_file(f"transformers/models/{config.model_type.replace('-', '_')}")
        if not Path(str(own)).exists():
            raise StartupError(
                "This model needs the Python code that comes with it; if you trust that, pass --trust-remote-code"
            )
    tokenizer_source(folder)
    return config
