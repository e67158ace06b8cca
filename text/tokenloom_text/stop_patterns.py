"""Regular expressions that end a sequence, and what one request may spend on them.

Rust's engine takes time in proportion to the text times the pattern, and keeps the GIL meanwhile. A limit on each
pattern's size keeps every call into it short, and a request's budgets bound the sum of those calls.
Time depends on the machine, so patterns of the usual size are not timed as they match, and their answer never does.
"""

import re
import threading
import time
from collections.abc import Sequence

from pydantic_core import SchemaError, SchemaValidator, core_schema

from tokenloom_proto.errors import InvalidRequest, TooCostly

TAIL_CHARACTERS = 1024  # a match must lie within the text's last so many
MAX_PATTERN_SIZE = 2048
MAX_UNTIMED_SIZE = 256  # of a sequence's patterns together
FOLDED_CLASS_SIZE = 50  # to ignore case, the engine goes through every character of a class
COMPILE_BUDGET_S = 0.5  # memory grows with this time, by about 150 MB a second
LONG_COMPILE_S = 0.02
SEARCH_BUDGET_S = 0.2  # for a burst
SEARCH_S_PER_TOKEN = 0.0005  # what each token gives back to that budget

_REPETITION = re.compile(r"(?<!\\[xuU])\{((?:[\d\s,]|#[^\n]*+\n)++)\}")  # the x flag allows spaces and comments
_MAY_END_GROUP = re.compile(r"[)*+?\n]\s*\Z|[\d,\s]\}\s*\Z")  # or a repetition, or a comment that hides either
_IGNORES_CASE = re.compile(r"\(\?[a-zA-Z]*i")
_CLASS = re.compile(r"\[|\\[pP]|&&|--|~~")


class PatternPool:
    """Owns the compiled patterns of all of a request's sequences, and the request's budgets of time.

    Each pattern is compiled once, and freed with the request.
    """

    def __init__(self) -> None:
        self._compiled: dict[str, SchemaValidator] = {}
        self._compiling = threading.Lock()  # the lines of JSON Lines are validated side by side
        self._compile_left_s = COMPILE_BUDGET_S
        self._search_left_s = SEARCH_BUDGET_S

    def add(self, pattern: str) -> None:
        """Compile the pattern, unless it is known. That can take long, so run it off the event loop."""
        with self._compiling:
            if pattern not in self._compiled:
                self._compile(pattern)

    def _compile(self, pattern: str) -> None:
        if pattern_size(pattern) > MAX_PATTERN_SIZE:
            problem = f"has a pattern of over {MAX_PATTERN_SIZE} characters once its repetitions are written out"
            raise InvalidRequest(f"{problem}: {pattern[:50]!r}", "stop_regex")
        if self._compile_left_s < 0:
            problem = f"takes over {COMPILE_BUDGET_S} s to compile: send fewer patterns, or smaller repetitions"
            raise TooCostly(problem, "stop_regex")
        start = time.thread_time()
        try:
            self._compiled[pattern] = SchemaValidator(core_schema.str_schema(pattern=pattern))
        except SchemaError as error:
            raise InvalidRequest(f"cannot be used: {str(error).splitlines()[-1].strip()}", "stop_regex") from None
        spent_s = time.thread_time() - start
        self._compile_left_s -= spent_s
        if spent_s > LONG_COMPILE_S:  # other threads have waited for the GIL, and need it more than once to catch up
            time.sleep(spent_s)

    def search(self, patterns: Sequence[str], tail: str) -> str | None:
        """Give the first of the patterns that matches, if any does."""
        return next((pattern for pattern in patterns if self._compiled[pattern].isinstance_python(tail)), None)

    def timed_search(self, patterns: Sequence[str], tail: str) -> str | None:
        """Do as `search` does, but raise `TooCostly` once the budget is spent. Call it once for each token."""
        budget_s = min(self._search_left_s + SEARCH_S_PER_TOKEN, SEARCH_BUDGET_S)
        start = time.thread_time()
        for pattern in patterns:
            is_found = self._compiled[pattern].isinstance_python(tail)
            self._search_left_s = budget_s - (time.thread_time() - start)
            if is_found:
                return pattern
            if self._search_left_s < 0:
                problem = f"takes over {1000 * SEARCH_S_PER_TOKEN:g} ms a token to match: send simpler patterns"
                raise TooCostly(problem, "stop_regex")
        return None


class StopPatterns:
    """Matches one sequence's patterns, within the pool's budget if they are large."""

    def __init__(self, patterns: Sequence[str], pool: PatternPool | None = None) -> None:
        self.patterns = patterns
        self._pool = pool or PatternPool()
        for pattern in patterns:
            self._pool.add(pattern)
        self._is_timed = sum(map(pattern_size, patterns)) > MAX_UNTIMED_SIZE

    def search(self, tail: str) -> str | None:
        if self._is_timed:
            return self._pool.timed_search(self.patterns, tail)
        return self._pool.search(self.patterns, tail)


def pattern_size(pattern: str) -> int:
    """Give an upper bound on the pattern's length with its counted repetitions written out.

    A repetition that may be of a group counts as repeating all that precedes it.
    """
    size = 0
    read = 0
    for repetition in _REPETITION.finditer(pattern):
        size += repetition.start() - read
        read = repetition.end()
        numbers = re.sub(r"#.*|\s", "", repetition[1]).split(",")
        count = max(1, *(int(number or 0) for number in numbers))
        if _MAY_END_GROUP.search(pattern[: repetition.start()]):
            size *= count
        else:  # it repeats one character
            size += count
    size += len(pattern) - read
    if _IGNORES_CASE.search(pattern):
        size += FOLDED_CLASS_SIZE * len(_CLASS.findall(pattern))
    return size


NO_PATTERNS = StopPatterns(())
