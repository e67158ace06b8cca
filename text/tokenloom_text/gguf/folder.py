"""Keeps the folder that stands for a GGUF model, so that only the first start reads its header."""

import atexit
import contextlib
import hashlib
import json
import logging
import os
import shutil
import tempfile
import time
import zlib
from pathlib import Path

import tokenloom_text
from tokenloom_proto.errors import StartupError
from tokenloom_text.cache_root import cache_folder
from tokenloom_text.files import GGUF_INDEX, file_stamp
from tokenloom_text.gguf.names import complete_parts

log = logging.getLogger(__name__)

CHECKSUMS = "checksums.json"
KEPT_FOLDERS = 16  # beyond so many, those that no start has used for KEPT_S are removed
KEPT_S = 30 * 24 * 3600


def converted_folder(path: Path) -> Path:
    """Give the folder for a GGUF file or any part of a split one, and make it if the cache has none that is sound."""
    parts = complete_parts(path)
    folder = cache_folder("gguf") / _key(parts)
    if _is_sound(folder):
        with contextlib.suppress(OSError):
            os.utime(folder)
        return folder
    files = _convert(parts)
    try:
        _publish(files, folder)
    except OSError as error:
        log.warning(f"Every start will read the header of {path.name}: {folder.parent} cannot be written ({error})")
        folder = temporary_folder()
        _write(files, folder)
    return folder


def uncached_folder(path: Path) -> Path:
    """Do the same for a file that will not last, and keep nothing in the cache."""
    folder = temporary_folder()
    _write(_convert(complete_parts(path)), folder)
    return folder


def temporary_folder() -> Path:
    """Give an empty folder that lasts as long as this process."""
    folder = Path(tempfile.mkdtemp(prefix="tokenloom-gguf-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _convert(parts: list[Path]) -> dict[str, str]:
    from tokenloom_text.gguf.conversion import convert  # the gguf library and numpy take a while to import

    stamps = list(map(file_stamp, parts))
    files, index = convert(parts)
    if stamps != list(map(file_stamp, parts)):
        raise StartupError(f"{parts[0]} is still being written; start again once it is complete")
    return files | {GGUF_INDEX: json.dumps(index | {"stamps": stamps})}


def _key(parts: list[Path]) -> str:
    """Hash all that decides the folder: the files, and our own code that converts them.

    A copy can be given the size and the time of the file that it replaces, but not its inode's time of change.
    """
    digest = hashlib.sha256()
    for part in parts:
        status = part.stat()
        digest.update(repr((part.resolve(), file_stamp(part), status.st_ino, status.st_ctime_ns)).encode())
    for source in sorted(Path(tokenloom_text.__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:32]


def _checksums(folder: Path) -> dict[str, int]:
    files = [path for path in folder.rglob("*") if path.is_file() and path.name != CHECKSUMS]
    return {str(path.relative_to(folder)): zlib.crc32(path.read_bytes()) for path in files}


def _is_sound(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / CHECKSUMS).read_bytes()) == _checksums(folder))
    except (OSError, ValueError):
        return False


def _write(files: dict[str, str], folder: Path) -> None:
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
    (folder / CHECKSUMS).write_text(json.dumps(_checksums(folder)))


def _publish(files: dict[str, str], folder: Path) -> None:
    """Write the folder under another name and rename it. If another start is quicker, its folder serves us too."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="partial-", dir=folder.parent) as scratch:
        new = Path(scratch) / "new"
        _write(files, new)
        try:
            new.rename(folder)
        except OSError:
            if not _is_sound(folder):
                _mend(folder, new)
    with contextlib.suppress(OSError):  # another start may be at it too
        _remove_unused(folder.parent)


def _mend(folder: Path, new: Path) -> None:
    """Replace a damaged folder file by file, since another start may have just mended it and be reading it."""
    names = _checksums(new)
    for name in _checksums(folder).keys() - names.keys():
        (folder / name).unlink(missing_ok=True)
    for name in [*names, CHECKSUMS]:
        (folder / name).parent.mkdir(exist_ok=True)
        (new / name).replace(folder / name)


def _remove_unused(parent: Path) -> None:
    by_last_use = sorted(((path.stat().st_mtime, path) for path in parent.iterdir()), reverse=True)
    for last_use, path in by_last_use[KEPT_FOLDERS:]:
        if time.time() - last_use > KEPT_S:
            shutil.rmtree(path, ignore_errors=True)
