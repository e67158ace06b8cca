"""The output file of an earlier run, which is only read."""

import io
import json
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tokenloom_launcher.commands.run_batch.input_file import BYTE_ORDER_MARK
from tokenloom_launcher.commands.run_batch.lines import OutputLine, is_start_of_output
from tokenloom_proto.errors import TokenloomError

SCHEMA = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE outputs (custom_id UNIQUE, rank, text, is_taken DEFAULT 0);
"""
# A run that was resumed and not finished may have an error for a line and then its answer, and a bad line may share
# its id with one that was sent. The answer counts.
ADD = """
    INSERT INTO outputs (custom_id, rank, text) VALUES (?, ?, ?)
    ON CONFLICT (custom_id) DO UPDATE SET rank = excluded.rank, text = excluded.text WHERE excluded.rank >= rank
"""


@dataclass(frozen=True)
class Output:
    """A whole output line. `problem` is its error's message, without the number of the line."""

    line: OutputLine
    body: Any
    problem: str

    @classmethod
    def parse(cls, text: bytes) -> Self | None:
        line = OutputLine.parse(text)
        if not line:
            return None
        fields = json.loads(text)
        try:
            body = None if line.status is None else fields["response"]["body"]
            problem = fields["error"]["message"].partition(": ")[2] if line.is_error else ""
        except (LookupError, TypeError, AttributeError):
            return None
        return cls(line, body, problem)


class EarlierFile:
    """Holds the file's lines by their `custom_id`, in a temporary database. It is read once, so it may be a pipe."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._database = sqlite3.connect("")
        self._database.executescript(SCHEMA)
        try:
            self._read(path)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._database.close()

    def take(self, custom_id: str) -> Output | None:
        key = [json.dumps(custom_id)]
        self._database.execute("UPDATE outputs SET is_taken = 1 WHERE custom_id = ?", key)
        row = self._database.execute("SELECT text FROM outputs WHERE custom_id = ?", key).fetchone()
        return Output.parse(row[0]) if row else None

    def ids_left(self) -> Iterator[str]:
        """Give the ids that have not been taken, in the file's order."""
        for (custom_id,) in self._database.execute("SELECT custom_id FROM outputs WHERE NOT is_taken ORDER BY rowid"):
            yield json.loads(custom_id)

    def _read(self, path: Path) -> None:
        num_outputs = 0
        for number, text in _numbered_lines(path):
            if output := Output.parse(text):
                num_outputs += 1
                self._add(output.line, text)
            elif text.endswith(b"\n") or not is_start_of_output(text.rstrip(b"\0")):  # a kill cuts the last line short
                raise TokenloomError(
                    f"--compare takes the output of an earlier run-batch, but line {number} of {path} is not one that "
                    "it writes"
                )
        if not num_outputs:
            raise TokenloomError(f"--compare takes the output of an earlier run-batch, but {path} has no lines")

    def _add(self, line: OutputLine, text: bytes) -> None:
        if line.custom_id is not None:
            rank = (line.status is not None) + (not line.is_error)
            self._database.execute(ADD, (json.dumps(line.custom_id), rank, text))


def _numbered_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """Give the lines that are not blank in UTF-8, whichever UTF the file has been saved in since."""
    try:
        with path.open("rb") as file:
            encoding = json.detect_encoding(file.peek(4)[:4])
            for number, text in enumerate(io.TextIOWrapper(file, encoding, errors="surrogateescape"), 1):
                if text.lstrip(BYTE_ORDER_MARK).strip():
                    yield number, text.lstrip(BYTE_ORDER_MARK).encode(errors="surrogateescape")
    except UnicodeError:
        raise TokenloomError(f"{path} is not {encoding} text throughout; save it as UTF-8") from None
    except OSError as error:
        raise TokenloomError(f"Cannot read --compare {path}: {error.strerror}") from None
