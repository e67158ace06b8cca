"""One repository on the Hub and its copy in the cache. Its client library does the transfers."""

import contextlib
import glob
import json
import logging
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from tokenloom_launcher.logs import wants_json
from tokenloom_proto.errors import StartupError

log = logging.getLogger(__name__)

constants.HF_HUB_DISABLE_TELEMETRY = True
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # for the other processes

RETRY_DELAYS_S = (1, 2, 4, 8, 16)
MAX_HEADER_BYTES = 10**8  # safetensors' own limit
LENGTH_BYTES = 8  # a safetensors file begins with the length of its header
HEADER_THREADS = 8
LOOK_UP_S = 10
PROGRESS_BYTES = 10**7  # a larger file gets a progress bar

Selection = tuple[list[str], list[str]]  # patterns of the files to take, and of the exceptions
_T = TypeVar("_T")


class NoHeaders(StartupError):
    """The headers of the weight files cannot be had without the weights."""


class _Progress(tqdm):
    """A progress bar that is shown in a log file too, where it moves less often."""

    is_hidden = False

    def __init__(self, *args: Any, **options: Any) -> None:
        options |= {"disable": self.is_hidden or wants_json(), "mininterval": 0.1 if sys.stderr.isatty() else 5}
        super().__init__(*args, **options)  # type: ignore[no-untyped-call]


class _NoProgress(_Progress):
    is_hidden = True


class Repository:
    """Fetches the files of one revision of a Hub repository into the cache.

    A method that takes a `folder` works on the commit that it is a copy of, wherever the branch points by now.
    """

    def __init__(self, hub_id: str, revision: str | None, cache: str | None) -> None:
        self.id = hub_id
        self._revision = revision
        self._cache = Path(cache or constants.HF_HUB_CACHE).expanduser()
        self._storage = self._cache / f"models--{hub_id.replace('/', '--')}"

    def cached_folder(self, name: str) -> Path | None:
        """Give the cache's folder for the revision, if that has this file."""
        path = huggingface_hub.try_to_load_from_cache(self.id, name, self._cache, self._revision)
        return Path(path).parent if isinstance(path, str) else None

    def cached_snapshot(self) -> Path | None:
        """Give the cache's folder for the revision, whichever files that has."""
        revision = self._revision or "main"
        reference = self._storage / "refs" / revision
        commit = reference.read_text().strip() if reference.is_file() else revision
        folder = self._storage / "snapshots" / commit
        return folder if folder.is_dir() else None

    def look_up(self, is_patient: bool = True) -> tuple[Path, list[Path]]:
        """Ask the Hub for the revision's commit. Give its folder in the cache, and the paths that its files get."""
        ask = partial(huggingface_hub.model_info, self.id, revision=self._revision, timeout=LOOK_UP_S)
        about = _retried(ask) if is_patient else ask()
        folder = self._storage / "snapshots" / Path(str(about.sha)).name
        names = [Path(file.rfilename) for file in about.siblings or []]
        return folder, [folder / name for name in names if not name.is_absolute() and ".." not in name.parts]

    def is_known_to_lack(self, name: str, folder: Path) -> bool:
        return self.has_asked_for(name, folder) and not (folder / name).is_file()

    def note_whether_it_has(self, name: str, folder: Path) -> None:
        """Fetch a file, or have the cache note that there is none. A mirror's plain 404 raises the second error."""
        if not self.has_asked_for(name, folder):
            with contextlib.suppress(errors.RemoteEntryNotFoundError, errors.LocalEntryNotFoundError):
                self.fetch(name, folder)

    def has_asked_for(self, name: str, folder: Path) -> bool:
        """Tell whether the cache has the file, or knows that there is none."""
        return huggingface_hub.try_to_load_from_cache(self.id, name, self._cache, folder.name) is not None

    def lacks_any(self, selections: list[Selection], folder: Path) -> bool:
        """Tell whether the list of files that the cache may have kept shows more matches than the folder has."""
        try:
            self.fetch_matching(selections, folder, local_files_only=True)
        except errors.LocalEntryNotFoundError:
            return True
        return False

    def check_reachable(self, folder: Path) -> None:
        """Raise at once if the Hub does not answer. A download would go on trying for half a minute."""
        url = huggingface_hub.hf_hub_url(self.id, "config.json", revision=folder.name)
        huggingface_hub.get_hf_file_metadata(url)

    def fetch(self, name: str, folder: Path | None = None, shows_progress: bool = False) -> Path:
        options: dict[str, Any] = {"revision": folder.name if folder else self._revision, "cache_dir": self._cache}
        options["tqdm_class"] = _Progress if shows_progress else _NoProgress
        return Path(str(_retried(lambda: huggingface_hub.hf_hub_download(self.id, name, **options))))

    def fetch_matching(self, selections: list[Selection], folder: Path, **options: Any) -> None:
        for wanted, unwanted in selections:
            self._snapshot(folder, allow_patterns=wanted, ignore_patterns=unwanted, **options)

    def fetch_range(self, name: str, folder: Path, span: range) -> bytes:
        url = huggingface_hub.hf_hub_url(self.id, name, revision=folder.name)
        return _retried(partial(_fetch_range, url, span, name))

    def list_files(self, folder: Path) -> dict[Path, int]:
        """Give the size of each file, under the path that it has in the folder once it is fetched."""
        entries = _retried(lambda: list(huggingface_hub.list_repo_tree(self.id, revision=folder.name, recursive=True)))
        return {folder / entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}

    def check_room(self, paths: list[Path], folder: Path) -> int:
        """Give the bytes that fetching these files would add to the cache, or raise if the disk lacks room for them."""
        names = [glob.escape(str(path.relative_to(folder))) for path in paths]
        plan = self._snapshot(folder, allow_patterns=names, dry_run=True)
        needed: int = sum(file.file_size for file in plan if file.will_download)
        self._cache.mkdir(parents=True, exist_ok=True)
        free = shutil.disk_usage(self._cache).free
        if needed > free:
            raise StartupError(
                f"The disk is too full: {self.id} needs {needed / 1e6:,.0f} MB, and {self._cache} has "
                f"{free / 1e6:,.0f} MB free; make room, or point HF_HOME elsewhere"
            )
        return needed

    def make_hollow_copy(self, sizes: dict[Path, int], folder: Path, hollow: Path) -> None:
        """Link to the folder's files, and add hollow weight files of these sizes, which have only their headers."""

        def link(path: Path) -> None:
            target = hollow / path.relative_to(folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.symlink_to(path.resolve())

        def add(path: Path) -> None:
            name = path.relative_to(folder)
            url = huggingface_hub.hf_hub_url(self.id, str(name), revision=folder.name)
            (hollow / name).parent.mkdir(parents=True, exist_ok=True)
            _retried(partial(_write_hollow, hollow / name, sizes[path], url))

        try:
            for path in filter(Path.is_file, folder.rglob("*")):
                link(path)
            with ThreadPoolExecutor(HEADER_THREADS) as pool:
                list(pool.map(add, [path for path in sizes if not path.is_file()]))
        except Exception as error:  # a mirror may refuse ranges, and a temporary folder files of this size
            raise NoHeaders(f"The headers of the weights cannot be had by themselves: {summarize(error)}") from None

    def _snapshot(self, folder: Path, **options: Any) -> Any:
        options |= {"revision": folder.name, "cache_dir": self._cache, "tqdm_class": _NoProgress}
        return _retried(lambda: huggingface_hub.snapshot_download(self.id, **options))


@contextlib.contextmanager
def explained(what: str, revision: str | None) -> Iterator[None]:
    """Turn any failure of a download into one line that says what to do."""
    try:
        yield
    except StartupError:
        raise
    except Exception as error:  # the Hub's client raises its own, its HTTP library's and its transfer library's
        raise StartupError(f"Cannot get {what}: {explain(error, revision)}") from None


def explain(error: Exception, revision: str | None) -> str:
    """Say why a download has failed, and what to do about it."""
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
    status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else 0
    if isinstance(cause, errors.GatedRepoError):
        return "it is gated; accept its terms on the Hub, and set HF_TOKEN"
    if isinstance(cause, errors.RevisionNotFoundError):
        return f"it has no revision {revision}"
    if isinstance(cause, errors.HFValidationError):
        return "that is neither a folder nor a Hub id such as HuggingFaceTB/SmolLM2-135M-Instruct"
    if isinstance(cause, errors.RemoteEntryNotFoundError):
        return "it has no config.json and no GGUF model"
    if status in (401, 403, 404):
        return "there is no such folder or Hub model; check the spelling, or set HF_TOKEN if it is private"
    if status >= 500:
        return f"the Hub keeps answering {status}; try again later, and the files that have arrived are kept"
    if isinstance(error, errors.LocalEntryNotFoundError | errors.OfflineModeIsEnabled):
        return "it is not on disk, and the Hub cannot be reached"
    return str(error)


def is_unreachable(error: Exception) -> bool:
    """Tell whether the Hub is out of reach or out of order, as opposed to refusing what was asked."""
    if isinstance(error, errors.HfHubHTTPError):
        return error.response.status_code >= 500
    return not isinstance(error, errors.HFValidationError)


def summarize(error: Exception) -> str:
    """Give the first line of an error. The client's go on with advice."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _retried(call: Callable[[], _T]) -> _T:
    """The client tries again after a lost connection or a 429, but not if the server of a file's content fails."""
    for delay_s in RETRY_DELAYS_S:
        try:
            return call()
        except errors.HfHubHTTPError as error:
            if error.response.status_code not in (500, 502, 503, 504):
                raise
            log.warning(f"The Hub answered {error.response.status_code}; trying again in {delay_s} s")
            time.sleep(delay_s)
    return call()


def _fetch_range(url: str, span: range, name: str) -> bytes:
    headers = build_hf_headers() | {"range": f"bytes={span.start}-{span.stop - 1}", "accept-encoding": "identity"}
    with huggingface_hub.get_session().stream("GET", url, headers=headers, timeout=60) as reply:
        hf_raise_for_status(reply)
        if reply.status_code != 206:
            raise ValueError(f"the Hub sends only the whole of {name}")
        data: bytes = reply.read()
    return data


def _write_hollow(path: Path, size: int, url: str) -> None:
    """Fetch the header, and the tensors in which compressed-tensors keeps shapes, unless those lie far apart."""

    def fetch(start: int, stop: int) -> bytes:
        if not 0 < stop - start <= MAX_HEADER_BYTES or stop > size:
            raise ValueError(f"that of {path.name} is damaged or too large")
        data = _fetch_range(url, range(start, stop), path.name)
        file.seek(start)
        file.write(data)
        return data

    with path.open("wb") as file:
        file.truncate(size)  # which takes no room on disk
        data_start = LENGTH_BYTES + int.from_bytes(fetch(0, LENGTH_BYTES), "little")
        header = fetch(LENGTH_BYTES, data_start)
        if shapes := _span_of_shapes(header):
            if len(shapes) > MAX_HEADER_BYTES:
                raise ValueError(f"{path.name} has its layers' shapes among their weights")
            fetch(data_start + shapes.start, data_start + shapes.stop)


def _span_of_shapes(header: bytes) -> range:
    try:
        tensors = json.loads(header)
        shapes = [tensors[name] for name in tensors if name.endswith(".weight_shape")]
        offsets = [offset for tensor in shapes for offset in tensor["data_offsets"]]
        return range(min(offsets, default=0), max(offsets, default=0))
    except (ValueError, TypeError, KeyError):  # safetensors will say what is wrong with it
        return range(0)
