"""Touches files that may lie on a stalled mount, without holding up anything but the caller."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import TypeVar

from tokenloom_proto.errors import InvalidRequest, TokenloomError
from tokenloom_text.files import weight_files

T = TypeVar("T")

STALL_S = 60
CHUNK_BYTES = 8 * 2**20
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"


async def from_storage(folder: str | Path, read: Callable[[], T]) -> T:
    """Give the result of `read`, or raise `InvalidRequest` if it blocks for `STALL_S`.

    It gets a thread of its own: a blocked read cannot be cancelled, and a few of them would use up a pool.
    """
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(read())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    try:
        return await asyncio.wait_for(asyncio.wrap_future(result), STALL_S)
    except TimeoutError:
        raise InvalidRequest(f"The storage that holds {folder} has not answered for {STALL_S:g} s") from None


async def read_adapter_ahead(folder: Path) -> None:
    """Bring an adapter into the system's page cache, so that loading it does not wait for the storage."""
    await _read_ahead(folder, _chunks(folder / ADAPTER_CONFIG))
    await _read_ahead(folder, _chunks(folder / ADAPTER_WEIGHTS))


async def probe_checkpoint(folder: Path) -> None:
    """Wait until the start of each of a checkpoint's files can be read. The whole may not fit the page cache."""

    def starts() -> Iterator[bytes]:
        if folder.is_file():  # a GGUF file stands for a folder
            yield next(_chunks(folder), b"")
            return
        yield from _chunks(folder / "config.json")
        for path in weight_files(folder):
            yield next(_chunks(path), b"")

    await _read_ahead(folder, starts())


async def _read_ahead(folder: Path, chunks: Iterator[bytes]) -> None:
    """Only a stall is an error here. Whoever loads the files reports what else is wrong with them."""

    def read_next() -> bool:
        with contextlib.suppress(OSError, ValueError, TokenloomError):
            return next(chunks, None) is not None
        return False

    while await from_storage(folder, read_next):
        pass


def _chunks(path: Path) -> Iterator[bytes]:
    if path.is_file():  # a pipe or a device might never end
        with path.open("rb") as file:
            while chunk := file.read(CHUNK_BYTES):
                yield chunk
