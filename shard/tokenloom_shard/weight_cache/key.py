"""Names an entry after all that decides its bytes. An entry that is out of date is then never asked for."""

import functools
import sys
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

import torch
import xxhash

import tokenloom_shard
import tokenloom_text

CODE_FILES = ("*.py", "*.so")
LIBRARIES = ("torch", "numpy", "gguf")  # they compute some of the packed numbers


def entry_key(folder: Path, weight_files: Iterable[Path], choices: object) -> str:
    """Give the key for a model's files as they are now. The `repr` of `choices` says how they are to be packed."""
    configs = [(path.name, _hash_file(path)) for path in sorted(folder.glob("*.json")) if path.is_file()]
    weights = [_identify(path) for path in weight_files if path.suffix != ".json"]
    facts = [weights, configs, choices, _describe_code()]
    return xxhash.xxh3_128_hexdigest(repr(facts).encode())


def _identify(path: Path) -> tuple[int, ...]:
    """Tell a large file from any other without reading it. A tool can set back the `mtime`, but not the `ctime`."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@functools.cache
def _describe_code() -> list[object]:
    """Hash whole packages, so that nobody has to know which of their lines the packed bytes depend on."""
    folders = [Path(package.__path__[0]) for package in (tokenloom_shard, tokenloom_text)]
    hashes = sorted(_hash_file(path) for folder in folders for name in CODE_FILES for path in folder.rglob(name))
    return [hashes, [version(name) for name in LIBRARIES], torch.backends.cpu.get_cpu_capability(), sys.byteorder]


def _hash_file(path: Path) -> str:
    return xxhash.xxh3_128_hexdigest(path.read_bytes())
