"""Holds the input's lines, and where each one's output lies, in a temporary database: there may be millions."""

import json
import sqlite3
from collections.abc import Iterator
from typing import NamedTuple

from tokenloom_launcher.commands.run_batch.input_file import shown
from tokenloom_launcher.commands.run_batch.lines import BadLine, OutputLine, RequestLine
from tokenloom_launcher.commands.run_batch.output_file import Span

# Text of the user's is stored as JSON, since SQLite takes no halves of surrogate pairs.
SCHEMA = """
    PRAGMA journal_mode = OFF;
    PRAGMA cache_size = -32000;
    CREATE TABLE lines (number INTEGER PRIMARY KEY, digest, custom_id, model, queue);
    CREATE TABLE requests (number INTEGER PRIMARY KEY, url, body);
    CREATE TABLE problems (number INTEGER PRIMARY KEY, code, problem);
    CREATE TABLE outputs (number INTEGER PRIMARY KEY, start, size, is_error);
    CREATE UNIQUE INDEX by_custom_id ON lines (custom_id) WHERE queue IS NOT NULL;
"""
IS_LEFT = "NOT EXISTS (SELECT * FROM outputs WHERE outputs.number = lines.number)"


class Match(NamedTuple):
    """The input line that an output line belongs to."""

    number: int
    model: str
    has_answer: bool  # an output that is no error


class Ledger:
    """Lines are added first, and then `seal` is called. SQLite removes the database however the process ends.

    A line that can be sent is in a *queue*, with the other lines for its model.
    """

    def __init__(self) -> None:
        self.num_lines = 0
        self._database = sqlite3.connect("")
        self._database.executescript(SCHEMA)
        self._run = self._database.execute

    def close(self) -> None:
        self._database.close()

    def add_request(self, line: RequestLine, queue: str) -> None:
        """A line whose id an earlier request has is added as a bad line."""
        if earlier := self.number_of(line.custom_id):
            problem = f"`custom_id` is {shown(line.custom_id)}, as on line {earlier}, but must be unique"
            self.add_bad_line(BadLine(line.number, None, "duplicate_custom_id", problem))
            return
        self._add(line, line.model, json.dumps(queue))
        self._run("INSERT INTO requests VALUES (?, ?, ?)", (line.number, line.url, line.body))

    def add_bad_line(self, line: BadLine) -> None:
        self._add(line, model="", queue=None)
        self._run("INSERT INTO problems VALUES (?, ?, ?)", (line.number, line.code, line.problem))

    def seal(self) -> None:
        """A bad line loses an id that a request has, or whoever looks outputs up by id could get the wrong one."""
        self._run("""
            UPDATE lines SET custom_id = 'null' WHERE queue IS NULL AND EXISTS
            (SELECT * FROM lines AS other WHERE other.queue IS NOT NULL AND other.custom_id = lines.custom_id)
        """)
        self._run("CREATE INDEX by_digest ON lines (digest)")
        self._run("CREATE INDEX by_queue ON lines (queue)")

    def number_of(self, custom_id: str | None) -> int | None:
        """Find the request that has this id."""
        query = "SELECT number FROM lines WHERE queue IS NOT NULL AND custom_id = ?"
        row = self._run(query, [json.dumps(custom_id)]).fetchone()
        return row[0] if row else None

    def match(self, output: OutputLine) -> Match | None:
        query = "SELECT number, model, is_error FROM lines LEFT JOIN outputs USING (number)"
        key = (output.digest, json.dumps(output.custom_id))
        row = self._run(f"{query} WHERE digest = ? AND custom_id = ?", key).fetchone()
        return Match(row[0], json.loads(row[1]), has_answer=row[2] == 0) if row else None

    def record(self, number: int, span: Span, is_error: bool) -> None:
        self._run("REPLACE INTO outputs VALUES (?, ?, ?, ?)", (number, *span, is_error))

    def count_outputs(self) -> tuple[int, int]:
        """Count the lines that have an output, and those of them whose output is an error."""
        num_outputs, num_errors = self._run("SELECT count(*), total(is_error) FROM outputs").fetchone()
        return num_outputs, int(num_errors)

    def spans(self) -> Iterator[Span]:
        """Give where the outputs lie, in the input's order."""
        return map(Span._make, self._run("SELECT start, size FROM outputs ORDER BY number"))

    def requests_and_spans(self) -> Iterator[tuple[RequestLine | None, Span]]:
        """Give the lines that have an output, in order, and where that lies. A bad line is None."""
        query = """
            SELECT number, custom_id, url, model, body, start, size
            FROM lines JOIN outputs USING (number) LEFT JOIN requests USING (number) ORDER BY number
        """
        for number, custom_id, url, model, body, *span in self._run(query):
            line = RequestLine(number, json.loads(custom_id), url, json.loads(model), body) if url else None
            yield line, Span(*span)

    def queues_left(self) -> list[str]:
        """List the queues that have lines without an output, by the first of those."""
        query = f"SELECT queue FROM lines WHERE queue IS NOT NULL AND {IS_LEFT} GROUP BY queue ORDER BY min(number)"
        return [json.loads(queue) for (queue,) in self._run(query)]

    def requests_left(self, queue: str) -> Iterator[RequestLine]:
        query = f"""
            SELECT number, custom_id, url, model, body FROM lines JOIN requests USING (number)
            WHERE queue = ? AND {IS_LEFT} ORDER BY number
        """
        for number, custom_id, url, model, body in self._run(query, [json.dumps(queue)]):
            yield RequestLine(number, json.loads(custom_id), url, json.loads(model), body)

    def bad_lines_left(self) -> Iterator[BadLine]:
        query = f"""
            SELECT number, custom_id, code, problem FROM problems JOIN lines USING (number)
            WHERE {IS_LEFT} ORDER BY number
        """
        for number, custom_id, code, problem in self._run(query):
            yield BadLine(number, json.loads(custom_id), code, problem)

    def _add(self, line: RequestLine | BadLine, model: str, queue: str | None) -> None:
        row = (line.number, line.digest, json.dumps(line.custom_id), json.dumps(model), queue)
        self._run("INSERT INTO lines VALUES (?, ?, ?, ?, ?)", row)
        self.num_lines += 1
