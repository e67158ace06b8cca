"""A batch's output file, which is also its only record of progress.

Lines are appended as they are answered, so a kill can only cut the last one short. Once all are there, a copy in the
input's order replaces the file in one step.
"""

import contextlib
import fcntl
import io
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from tokenloom_launcher.commands.run_batch.lines import OutputLine, is_start_of_output
from tokenloom_proto.errors import TokenloomError

UTF8_MARK = b"\xef\xbb\xbf"


class Span(NamedTuple):
    """Where a line lies in the output file."""

    start: int
    size: int


class OutputFile:
    """Owns the file, and keeps other runs off it until it is closed. Call `read` to its end before anything else."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._path = path.resolve()  # so that a link is not replaced
        self._file = self._open_locked()
        self._size = 0

    def close(self) -> None:
        self._file.close()

    def read(self) -> Iterator[tuple[int, OutputLine, Span]]:
        """Give each line of earlier runs with its number. The file changes only once the caller has taken them all."""
        text = b"\n"
        for number, text in enumerate(self._lines(), 1):
            line = OutputLine.parse(text)
            if line:
                yield number, line, Span(self._size, len(text))
            elif not text.endswith(b"\n") and is_start_of_output(text.rstrip(b"\0")):  # a loss of power leaves zeros
                self._file.truncate(self._size)
                return
            elif text.strip():
                raise TokenloomError(
                    f"{self.name} exists, and its line {number} is not one that run-batch writes. Choose another "
                    "output file; or, if this is a run's output and the line is damaged, delete the line"
                )
            self._size += len(text)
        if not text.endswith(b"\n"):
            self.append(b"\n")

    def append(self, text: bytes) -> Span:
        """Write a line whole or not at all, since a full disk may have room again for the next."""
        try:
            num_written = 0
            while num_written < len(text):
                num_written += self._file.write(text[num_written:])
        except OSError as error:
            with contextlib.suppress(OSError):
                self._file.truncate(self._size)
            raise TokenloomError(f"Cannot write {self.name}: {error.strerror}") from None
        self._size += len(text)
        return Span(self._size - len(text), len(text))

    def line_at(self, span: Span) -> bytes:
        """Spans hold even after `replace_by`, since the file that it replaces stays open."""
        return os.pread(self._file.fileno(), span.size, span.start).removeprefix(UTF8_MARK).strip()

    def check_untouched(self) -> None:
        """The lock keeps out only other runs. An editor or a redirected log would leave our spans pointing astray."""
        if not self._is_at_its_path(self._file) or os.fstat(self._file.fileno()).st_size != self._size:
            raise TokenloomError(f"Another program has changed {self.name} during the run, so it may lack answers")

    def consists_of(self, spans: Iterable[Span]) -> bool:
        end = 0
        for span in spans:
            if span.start != end:
                return False
            end += span.size
        return end == self._size

    def replace_by(self, spans: Iterable[Span]) -> None:
        """Keep only these lines, in this order. Nothing can be appended afterwards."""
        scratch = self._path.with_name(f".{self._path.name}.sorting")
        try:
            scratch.unlink(missing_ok=True)  # as a kill leaves it
            with scratch.open("xb") as copy:
                shutil.copymode(self._path, scratch)
                for span in spans:
                    copy.write(self.line_at(span) + b"\n")
                copy.flush()
                os.fsync(copy.fileno())
            scratch.replace(self._path)
        except OSError as error:
            raise TokenloomError(f"{self.name} has every answer, but they cannot be put in order: {error}") from None
        finally:
            if scratch.exists():
                scratch.unlink()

    def _lines(self) -> Iterator[bytes]:
        with open(self._file.fileno(), "rb", closefd=False) as buffered:
            buffered.seek(0)
            yield from buffered

    def _is_at_its_path(self, file: io.FileIO) -> bool:
        return self._path.exists() and os.path.samestat(os.fstat(file.fileno()), self._path.stat())

    def _open_locked(self) -> io.FileIO:
        while True:
            file = self._path.open("a+b", buffering=0)
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                file.close()
                raise TokenloomError(f"Another run is writing {self.name}") from None
            except OSError:
                pass  # some clusters' file systems have no locks
            if self._is_at_its_path(file):
                return file
            file.close()  # a run that was just ending has replaced it
