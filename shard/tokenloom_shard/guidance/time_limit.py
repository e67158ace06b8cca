"""Limits the CPU time that one grammar may take to compile, since a small schema can be a great deal of work."""

import contextlib
import math
import time
from collections.abc import Iterator
from contextvars import ContextVar

from tokenloom_proto.errors import InvalidRequest

MAX_COMPILE_S = 20.0  # a thousand ordinary tools take about 3 s

_deadline: ContextVar[float] = ContextVar("deadline", default=math.inf)  # on the thread's own clock


@contextlib.contextmanager
def time_limit() -> Iterator[None]:
    """Time the grammar that this thread compiles within the block."""
    token = _deadline.set(time.thread_time() + MAX_COMPILE_S)
    try:
        yield
    finally:
        _deadline.reset(token)


def check_time() -> None:
    """Raise `InvalidRequest` if the time is up. Call it before each piece of work that a grammar can have many of."""
    if time.thread_time() > _deadline.get():
        raise InvalidRequest(f"takes over {MAX_COMPILE_S:g} s to compile; use fewer or simpler schemas", "grammar")
