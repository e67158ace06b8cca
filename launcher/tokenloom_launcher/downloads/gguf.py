"""Finds a GGUF model: as a file, in a folder, in the Hub's cache, or on the Hub."""

import contextlib
import logging
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import errors

from tokenloom_launcher.downloads.hub import PROGRESS_BYTES, NoHeaders, Repository, is_unreachable, summarize
from tokenloom_proto.errors import StartupError
from tokenloom_text.gguf.folder import converted_folder, temporary_folder, uncached_folder
from tokenloom_text.gguf.header import ROPE_TENSORS
from tokenloom_text.gguf.names import (
    complete_parts,
    has_gguf_suffix,
    model_name,
    models_among,
    parts_of,
    tag_of,
    with_tag,
)

log = logging.getLogger(__name__)

DEFAULT_TAGS = ("Q4_K_M", "MXFP4", "Q4_0", "Q8_0")  # the first that a repository has is taken
NO_TAG = "latest"  # as Ollama says
SAFETENSORS = ("model.safetensors", "model.safetensors.index.json")
MAX_CHOICES_SHOWN = 40
FIRST_FETCH_BYTES = 2**20  # of a header, whose length shows only once it has been read
MAX_ROPE_BYTES = 2**16

_SITE = re.compile(r"^(https://)?(hf\.co|huggingface\.co)/")
_FILE_ON_HUB = re.compile(r"([\w.-]+/[\w.-]+)/(?:(?:blob|resolve)/main/)?(.+\.gguf)(?:\?download=true)?", re.IGNORECASE)


class Choice(NamedTuple):
    """One model of a repository. Its paths are those that the files have in the cache once they are fetched."""

    snapshot: Path
    parts: list[Path]

    @property
    def is_on_disk(self) -> bool:
        return all(part.is_file() for part in self.parts)

    def name_of(self, part: Path) -> str:
        return str(part.relative_to(self.snapshot))


def local_file(source: str) -> Path | None:
    """Give the GGUF file that `source` names on this machine: itself, or the one in a FOLDER or a FOLDER:TAG.

    Any file is taken for one, since Ollama's have no suffix.
    """
    path = Path(source).expanduser().absolute()
    if path.is_file() and path.suffix not in (".json", ".safetensors"):
        return _beside_its_parts(path)
    if path.is_dir():
        return _file_in_folder(path, None)
    name, _, tag = source.rpartition(":")  # not of the whole path, whose working folder may have a colon
    folder = Path(name).expanduser().absolute()
    if name and tag and folder.is_dir():
        return _file_in_folder(folder, _tag_or_none(tag))
    is_path = source.startswith(("/", ".", "~")) or (":" not in source and path.parent.is_dir())
    if has_gguf_suffix(path) and is_path:  # or else it may be a repository, or a file of one
        raise StartupError(f"There is no file {path}")
    return None


def split_tag(source: str) -> tuple[str, str | None]:
    """Split REPO:TAG, REPO:FILE or REPO/FILE, with perhaps the Hub's address before it."""
    source = _SITE.sub("", source)
    if match := _FILE_ON_HUB.fullmatch(source):
        return match[1], match[2]
    hub_id, _, tag = source.partition(":")
    return hub_id, _tag_or_none(tag)


def _tag_or_none(tag: str) -> str | None:
    return None if tag.lower() in ("", NO_TAG) else tag


def choose(repository: Repository, tag: str | None) -> Choice | None:
    """Choose among a repository's GGUF files. Without a tag, give None unless those are its only weights."""
    snapshot = repository.cached_snapshot()
    on_disk = _complete_models(snapshot) if snapshot else []
    if snapshot and (sure := _sure_choice(repository, snapshot, on_disk, tag)):
        return _announced(repository, Choice(snapshot, parts_of(sure)), tag)
    try:
        latest, paths = repository.look_up(is_patient=bool(tag))
    except Exception as error:
        if snapshot and is_unreachable(error) and (with_tag(on_disk, tag) if tag else on_disk):
            file = _pick(on_disk, tag, repository.id, snapshot)
            return _announced(repository, Choice(snapshot, parts_of(file)), tag)
        if not tag:
            return None  # the search for a checkpoint will meet the same error, and explain it
        if is_unreachable(error) and not isinstance(error, errors.HfHubHTTPError):
            raise errors.OfflineModeIsEnabled from None
        raise
    models = models_among(paths)
    if not tag:
        if not models or any(path.suffix == ".safetensors" for path in paths):
            return None
        for name in SAFETENSORS:  # so that the next start need not ask
            repository.note_whether_it_has(name, latest)
    file = _pick(models, tag, repository.id, latest)
    with _named(latest, repository.id):
        return _announced(repository, Choice(latest, complete_parts(file, set(paths).__contains__)), tag)


def download(repository: Repository, choice: Choice, before_weights: Callable[[Path], None]) -> Path:
    """Give the model's folder. If files must be fetched, `before_weights` first gets one made from their headers."""
    if choice.is_on_disk:
        return converted_folder(choice.parts[0])
    sizes = repository.list_files(choice.snapshot)
    num_bytes = repository.check_room(choice.parts, choice.snapshot)
    try:
        before_weights(without_weights(repository, choice))
    except NoHeaders as error:
        log.info(f"The model is checked only after the download. {error}")
    log.info(f"Downloading {model_name(choice.parts[0])} from {repository.id} ({num_bytes / 1e6:,.0f} MB)")
    snapshot = None  # the first file is fetched by the branch's name, or the cache would not note its commit
    for part in choice.parts:
        name = choice.name_of(part)
        path = repository.fetch(name, snapshot, shows_progress=sizes[part] > PROGRESS_BYTES)
        snapshot = path.parents[name.count("/")]
    return converted_folder(path)


def without_weights(repository: Repository, choice: Choice) -> Path:
    """Give the model's folder. If its files are not on disk, it is made from hollow ones, which have only headers."""
    if choice.is_on_disk:
        return converted_folder(choice.parts[0])
    sizes = repository.list_files(choice.snapshot)
    hollow = temporary_folder()
    with _named(hollow, repository.id):
        for part in choice.parts:
            try:
                _write_hollow(repository, choice, part, sizes[part], hollow / part.name)
            except StartupError:
                raise
            except Exception as error:  # a mirror may refuse ranges, and a temporary folder files of this size
                raise NoHeaders(f"The header of {part.name} cannot be had by itself: {summarize(error)}") from None
        return uncached_folder(hollow / choice.parts[0].name)


def _write_hollow(repository: Repository, choice: Choice, part: Path, size: int, target: Path) -> None:
    """Fetch ever more of a file until its header is whole, and then the small tensors that describe its rope."""
    from tokenloom_text.gguf.reader import tensor_spans  # the gguf library and numpy take a while to import

    with target.open("wb", buffering=0) as file:

        def fetch(span: range) -> None:
            data = repository.fetch_range(choice.name_of(part), choice.snapshot, span) if span else b""
            if len(data) != len(span):
                raise ValueError("the Hub sent another part of it")
            os.pwrite(file.fileno(), data, span.start)

        num_fetched = 0
        spans = None
        while spans is None:
            wanted = range(num_fetched, min(size, max(FIRST_FETCH_BYTES, 2 * num_fetched)))
            fetch(wanted)
            num_fetched = wanted.stop
            spans = tensor_spans(target, size)
        file.truncate(size)  # which takes no room on disk
        for name in ROPE_TENSORS:
            if name in spans:
                fetch(spans[name][:MAX_ROPE_BYTES])


def _beside_its_parts(path: Path) -> Path:
    """Follow a link to one part of a split model. The Hub's cache links to files that are named only by a hash."""
    if path.is_symlink():
        target = path.parent / path.readlink()
        parts = parts_of(target)
        if len(parts) > 1 and all(part.is_file() for part in parts):
            return target
    return path


def _file_in_folder(folder: Path, tag: str | None) -> Path | None:
    """Without a tag, a checkpoint in the same folder comes first, and nothing is chosen among several models."""
    if not tag and (folder / "config.json").is_file() and any(folder.glob("*.safetensors*")):
        return None
    models = models_among(_files_within(folder))
    if not tag and len(models) > 1:
        raise StartupError(f"{folder} has several GGUF models; give one's file, or add a tag: {_list(models, folder)}")
    return _pick(models, tag, str(folder), folder) if tag or models else None


def _files_within(folder: Path) -> list[Path]:
    """List the files of a folder and of the folders in it, in which repositories keep their split models."""
    return [
        path for pattern in ("*", "*/*") for path in folder.glob(pattern) if has_gguf_suffix(path) and path.is_file()
    ]


def _complete_models(snapshot: Path) -> list[Path]:
    return [path for path in models_among(snapshot.rglob("*")) if all(part.is_file() for part in parts_of(path))]


def _sure_choice(repository: Repository, snapshot: Path, on_disk: list[Path], tag: str | None) -> Path | None:
    """Give the model in the cache that is meant, if that can be told without asking the Hub."""
    if tag:
        found = with_tag(on_disk, tag, is_exact=True)
    elif on_disk and all(repository.is_known_to_lack(name, snapshot) for name in SAFETENSORS):
        found = _defaults(on_disk)
    else:
        return None
    return found[0] if len(found) == 1 else None


def _defaults(models: list[Path]) -> list[Path]:
    matches = (with_tag(models, tag) for tag in DEFAULT_TAGS)
    return next(filter(None, matches), models)


def _pick(models: list[Path], tag: str | None, where: str, folder: Path) -> Path:
    if not models:
        raise StartupError(f"{where} has no GGUF model" + (f", so :{tag} names nothing" if tag else ""))
    found = with_tag(models, tag) if tag else _defaults(models)
    if not found:
        raise StartupError(f"{where} has no GGUF model for :{tag}; it has {_list(models, folder)}")
    if len(found) > 1:
        choices = _list(found if tag else models, folder)
        raise StartupError(f"{where} has several GGUF models{f' for :{tag}' if tag else ''}; add one of {choices}")
    return found[0]


def _list(models: list[Path], folder: Path) -> str:
    """List what can follow a repository's name to choose each model: its tag if no other has that, or else its file."""
    tags = list(map(tag_of, models))
    names = [
        tag if tags.count(tag) == 1 else str(path.relative_to(folder)) for path, tag in zip(models, tags, strict=True)
    ]
    more = " and others" if len(names) > MAX_CHOICES_SHOWN else ""
    return ", ".join(f":{name}" for name in names[:MAX_CHOICES_SHOWN]) + more


def _announced(repository: Repository, choice: Choice, tag: str | None) -> Choice:
    if not tag:
        log.info(f"Taking {choice.name_of(choice.parts[0])}; a tag chooses another, as in {repository.id}:Q8_0")
    return choice


@contextlib.contextmanager
def _named(folder: Path, hub_id: str) -> Iterator[None]:
    """Have errors name the repository in place of a folder that the user has never seen."""
    try:
        yield
    except StartupError as error:
        raise type(error)(str(error).replace(str(folder), hub_id)) from None
