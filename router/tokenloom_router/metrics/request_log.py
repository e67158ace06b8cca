"""Decides whether a request's line is logged, and keeps clients' text out of it."""

import logging
import re
from collections.abc import Iterable, Iterator

from pydantic import BaseModel

from tokenloom_proto.request_line import RequestLine
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.http.report import Report
from tokenloom_router.settings import RouterSettings

UNKNOWN_ROUTE = "other"
POLLED_ROUTES = {"/", "/health", "/health_generate", "/livez", "/readyz", "/metrics"}
MAX_STEPS = 8  # of a path or a field's name
# Steps of paths that clients ask for, and that this server lacks.
OTHER_STEPS = """
    assistants audio batches edits favicon.ico files fine_tuning generations healthz images jobs moderations openai
    props realtime robots.txt slots speech threads transcriptions translations uploads v1beta v2 vector_stores
"""
_INDEX = re.compile(r"[0-9]{1,4}")


class RequestLog:
    """A client may put any text, even its key, in a path or a field's name. So only words that we know are logged."""

    def __init__(self, settings: RouterSettings) -> None:
        self._is_on = settings.log_requests
        self._lets_requests_opt_out = not settings.api_keys_file  # where keys are named, nobody may go unseen
        quiet = [path.strip() for path in (settings.log_quiet_paths or "").split(",")]
        self._quiet_paths = set(quiet)
        self._quiet_prefixes = tuple(path.removesuffix("*") for path in quiet if path.endswith("*"))
        self._field_names = set(_field_names())
        self._path_steps = {"", *OTHER_STEPS.split()}

    def add_routes(self, paths: Iterable[str]) -> None:
        self._path_steps.update(step for path in paths for step in path.split("/"))

    def write(self, report: Report, path: str) -> None:
        line = report.line
        level = self._level(report, path)
        if level is None:
            return
        if line.route == UNKNOWN_ROUTE:
            line.route = _masked(path, "/", self._path_steps)
        if report.field_at_fault:
            line.reason = f"{line.reason} in {_masked(report.field_at_fault, '.', self._field_names)}"
        line.log(level)

    def _level(self, report: Report, path: str) -> int | None:
        line = report.line
        if line.outcome == "generation":  # the server's own failure, which is logged in any case
            return logging.WARNING
        if not self._is_on:
            return None
        if _is_poll(line):
            return logging.DEBUG
        if report.wants_no_line and self._lets_requests_opt_out:
            return None
        is_quiet = path in self._quiet_paths or path.startswith(self._quiet_prefixes)
        return logging.DEBUG if is_quiet else logging.INFO


def _is_poll(line: RequestLine) -> bool:
    """Whether it is a probe, a scrape or a browser's preflight, which would bury the other lines."""
    if line.method == "OPTIONS" or line.route == "/ping":
        return True
    return line.method in ("GET", "HEAD") and line.route in POLLED_ROUTES


def _masked(text: str, separator: str, known: set[str]) -> str:
    steps = text.split(separator, MAX_STEPS)
    return separator.join(step if step in known or _INDEX.fullmatch(step) else "*" for step in steps)


def _field_names() -> Iterator[str]:
    """Gives the names of the fields of all bodies, at any depth, and of the shard's messages."""
    for message in pb.DESCRIPTOR.message_types_by_name.values():
        yield from message.fields_by_name
    kinds = [BaseModel]
    while kinds:
        kind = kinds.pop()
        kinds += kind.__subclasses__()
        if kind.__module__.startswith("tokenloom_router.dialects"):
            for name, field in kind.model_fields.items():
                yield field.alias or name
