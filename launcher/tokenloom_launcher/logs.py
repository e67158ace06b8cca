"""One log format for all processes: text, or JSON. In neither can a message start a line of its own."""

import io
import logging
import os
import re
import sys
from functools import partial
from typing import Any, TextIO

from tokenloom_launcher.log_levels import level_of
from tokenloom_launcher.log_writer import LogWriter
from tokenloom_proto import tracing
from tokenloom_proto.logged_model import logged_model

STANDARD_ERROR = 2
PACKAGES = ("tokenloom_launcher", "tokenloom_router", "tokenloom_shard", "tokenloom_proto")
_CONTROLS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028\u2029]")


def wants_json() -> bool:
    return os.environ.get("JSON_OUTPUT", "").strip().lower() in ("1", "true", "t", "yes", "y", "on")


def set_up_logging(process: str = "launcher", model: str = "") -> None:
    """`model` names the one that the whole process is for, among several."""
    handler = LogWriter(STANDARD_ERROR)
    handler.addFilter(_add_ids)
    handler.addFilter(partial(_add_model, model))
    handler.setFormatter(TextFormatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    logging.basicConfig(handlers=[handler])
    _set_levels(level_of(process, os.environ.get("LOG_LEVEL", "")))
    if wants_json():
        from pythonjsonlogger.json import JsonFormatter

        names = {"levelname": "level", "name": "logger", "process": "pid", "exc_info": "exception"}
        fields = ["levelname", "message", "name", "process"]
        formatter = JsonFormatter(fields, rename_fields=names, static_fields={"source": process}, timestamp=True)
        formatter.process_log_record = _with_fields_spread  # type: ignore[method-assign]
        handler.setFormatter(formatter)
        logging.raiseExceptions = False  # a failure to log would be printed, and so logged
        sys.stdout = _Printed(sys.stdout, "stdout", logging.INFO)
        sys.stderr = _Printed(sys.stderr, "stderr", logging.WARNING)


def flush_logs() -> None:
    """Wait a moment for the lines that are not written yet."""
    for handler in logging.root.handlers:
        handler.flush()


def _set_levels(level: int) -> None:
    """Libraries stay at warnings or above: below that, they log the headers and bodies of requests."""
    logging.root.setLevel(max(level, logging.WARNING))
    for package in PACKAGES:
        logging.getLogger(package).setLevel(level)
    for printed in ("stdout", "stderr"):  # a text log has these at any level too
        logging.getLogger(printed).setLevel(logging.INFO)


def _with_fields_spread(log_data: dict[str, Any]) -> dict[str, Any]:
    """A record's `fields` are values that its message spells out. In JSON each is a field of its own too."""
    log_data.update(log_data.pop("fields", ()))
    return log_data


def _add_ids(record: logging.LogRecord) -> bool:
    """Add the ids of the request that is being answered. As a filter, it lets every record through."""
    ids = tracing.current_carrier()
    if tracing.REQUEST_ID in ids:
        record.request_id = ids[tracing.REQUEST_ID]
    if "traceparent" in ids:
        record.trace_id = ids["traceparent"].split("-")[1]
    return True


def _add_model(of_process: str, record: logging.LogRecord) -> bool:
    if model := logged_model.get() or of_process:
        record.model = model
    return True


class TextFormatter(logging.Formatter):
    """Spells out control characters and newlines in a message, and adds the model's name and the request's ids."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        if model := getattr(record, "model", ""):
            record.message = f"[{model}] {record.message}"
        line = super().formatMessage(record).replace("\n", r"\n")
        for name in ("request_id", "trace_id"):
            if value := getattr(record, name, ""):
                line += f" {name}={value!a}"
        return line

    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record)
        if text.isprintable():
            return text
        text = _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)
        return text.replace("\n", "\n  ")  # the only newlines left are a traceback's


class _Printed(io.TextIOBase):
    """Makes records of what is printed: libraries' warnings, and the launcher's first and last words."""

    def __init__(self, stream: TextIO, name: str, level: int) -> None:
        self._stream = stream
        self._log = logging.getLogger(name)
        self._level = level
        self._text = ""

    def fileno(self) -> int:
        return self._stream.fileno()

    def write(self, text: str) -> int:
        self._text += text
        if text.endswith("\n"):
            self.flush()
        return len(text)

    def flush(self) -> None:
        text = self._text.strip()
        self._text = ""
        if text:
            self._log.log(self._level, text)
