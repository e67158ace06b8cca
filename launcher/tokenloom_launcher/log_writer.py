"""Writes a process's log from a thread, so that a slow or blocked standard error holds nothing up."""

import logging
import os
import select
import threading
from collections.abc import Iterator

MAX_BACKLOG_BYTES = 2**22  # of routine lines; the others have as much again
GATHER_S = 0.02  # routine lines are written together, so the thread seldom takes the GIL from the streams
LINE_PATIENCE_S = 0.1
FLUSH_PATIENCE_S = 2


class LogWriter(logging.Handler):
    """Owns the lines that have not been written yet. Past a bound it drops new ones, and later says how many.

    A routine line, which is a request's or a debugging one, never waits. Any other waits a moment to be written, so
    that it precedes whatever its process does next. After one such wait has run out, none waits until the log has
    caught up.
    """

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._descriptor = descriptor
        self._changed = threading.Condition()
        self._lines: list[bytes] = []
        self._num_taken_bytes = 0
        self._num_written_bytes = 0
        self._num_dropped = 0
        self._is_awaited = False
        self._is_behind = False
        threading.Thread(target=self._run, name="log", daemon=True).start()

    def createLock(self) -> None:
        """The handler's own lock would be held while a line waits, and so hold up the routine ones."""
        self.lock = None

    def handle(self, record: logging.LogRecord) -> bool:
        is_wanted = bool(self.filter(record))
        if is_wanted:
            self.emit(record)
        return is_wanted

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = self._encode(record)
        except Exception:
            self.handleError(record)
            return
        is_routine = record.levelno < logging.INFO or hasattr(record, "fields")
        room = MAX_BACKLOG_BYTES if is_routine else 2 * MAX_BACKLOG_BYTES
        with self._changed:
            if self._num_taken_bytes - self._num_written_bytes > room:
                self._num_dropped += 1
                return
            self._take(line)
            if not is_routine and not self._is_behind:
                self._wait_until_written(LINE_PATIENCE_S)

    def flush(self) -> None:
        with self._changed:
            self._wait_until_written(FLUSH_PATIENCE_S)

    def _encode(self, record: logging.LogRecord) -> bytes:
        return (self.format(record) + "\n").encode(errors="backslashreplace")

    def _take(self, line: bytes) -> None:
        if not self._lines:
            self._changed.notify_all()
        self._lines.append(line)
        self._num_taken_bytes += len(line)

    def _wait_until_written(self, timeout_s: float) -> None:
        goal = self._num_taken_bytes
        self._is_awaited = True
        self._changed.notify_all()
        if not self._changed.wait_for(lambda: self._num_written_bytes >= goal, timeout_s):
            self._is_behind = True

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._lines)
                self._changed.wait_for(lambda: self._is_awaited, GATHER_S)
                lines = self._lines
                self._lines = []
                self._is_awaited = False
            for piece in _pieces(lines):
                self._write(piece)
            with self._changed:
                self._num_written_bytes += sum(map(len, lines))
                if not self._lines:
                    self._is_behind = False
                self._report_dropped()
                self._changed.notify_all()

    def _report_dropped(self) -> None:
        if self._num_dropped:
            message = f"{self._num_dropped} lines were dropped, since the log was not read fast enough"
            self._num_dropped = 0
            self._take(self._encode(logging.LogRecord(__name__, logging.WARNING, "", 0, message, (), None)))

    def _write(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:  # whoever shares the pipe may have made it non-blocking
                select.select([], [self._descriptor], [])
            except OSError:  # the disk is full or the reader has gone, and there is nowhere to say so
                return


def _pieces(lines: list[bytes]) -> Iterator[bytes]:
    """Join whole lines into writes that a pipe takes in one piece, so that no other process's line cuts one."""
    piece = b""
    for line in lines:
        if piece and len(piece) + len(line) > select.PIPE_BUF:
            yield piece
            piece = b""
        piece += line
    yield piece
