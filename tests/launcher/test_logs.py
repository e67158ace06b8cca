"""The log's level, the flags that set it, and its writer."""

import fcntl
import logging
import os
import re
import shlex
import subprocess

import pytest

from tests.support.server import SERVE, config_file
from tokenloom_launcher import log_writer
from tokenloom_launcher.flags.reading import Flags
from tokenloom_launcher.log_levels import level_of
from tokenloom_launcher.log_writer import LogWriter

OTHER_SERVERS_FLAGS = """--log-level loud --log-level-http x --uvicorn-log-level trace --no-disable-log-requests
--disable-uvicorn-access-log --disable-access-log-for-endpoints /a,/b --uvicorn-access-log-exclude-prefixes /c /d"""


@pytest.mark.parametrize(
    ("text", "router", "shard"),
    [
        ("", "INFO", "INFO"),
        ("DEBUG", "DEBUG", "DEBUG"),
        ("trace", "DEBUG", "DEBUG"),
        ("Warn", "WARNING", "WARNING"),
        ("40", "ERROR", "ERROR"),
        ("off", "CRITICAL", "CRITICAL"),
        ("verbose", "INFO", "INFO"),
        ("error, text_generation_router=debug,hyper=trace", "DEBUG", "ERROR"),
        ("shard=warning,=,a=b=c", "INFO", "WARNING"),
    ],
)
def test_levels_as_other_servers_write_them(text, router, shard):
    assert [logging.getLevelName(level_of(process, text)) for process in ("router", "shard")] == [router, shard]


@pytest.mark.parametrize(
    ("line", "is_on"),
    [
        ("", True),
        ("--disable-log-requests", False),
        ("--no-disable-log-requests", True),
        ("--uvicorn-log-level warning", False),
        ("--log-level-http debug", True),
        ("--disable-uvicorn-access-log --uvicorn-log-level info", False),
        ("--enable-log-requests --disable-uvicorn-access-log --uvicorn-log-level error", True),
    ],
)
def test_other_servers_flags_turn_the_lines_off_unless_they_are_asked_for(line, is_on):
    assert Flags(shlex.split(line), {}).settings().log_requests == is_on


@pytest.mark.parametrize("command", ["serve", "shard", "router --shards a:1"])
def test_every_command_takes_them_with_any_value(command):
    name, *words = command.split()
    settings = Flags(words + OTHER_SERVERS_FLAGS.split(), {"LOG_LEVEL": "7"}, name).settings()
    assert (settings.log_level, settings.log_requests) == ("loud", False)


def test_they_have_no_effect_in_one_models_entry(tmp_path, caplog):
    entry = {"model_id": "m", "log_level": "debug", "disable_log_requests": True}
    settings = Flags(list(map(str, config_file(tmp_path, entry))), {}).settings()
    assert (settings.log_level, settings.log_requests, caplog.text.count("has no effect here")) == ("info", True, 2)


@pytest.mark.parametrize(
    ("variables", "num_warnings"),
    [({"LOG_LEVEL": "loud"}, 2), ({"LOG_LEVEL": "info", "VLLM_LOGGING_LEVEL": "CRITICAL", "JSON_OUTPUT": "1"}, 0)],
)
def test_no_level_stops_a_start_or_hides_why_it_failed(variables, num_warnings):
    result = subprocess.run([*SERVE, "/none", "--seed=1"], env=os.environ | variables, capture_output=True, text=True)
    *warnings, error = result.stderr.splitlines()
    assert ["has no effect" in line for line in warnings] == [True] * num_warnings and "is not a folder" in error


@pytest.mark.parametrize("is_blocking", [True, False])
def test_a_log_that_nobody_reads_holds_nothing_up_and_says_what_it_lost(monkeypatch, is_blocking):
    monkeypatch.setattr(log_writer, "MAX_BACKLOG_BYTES", 10_000)
    reading, writing = os.pipe()
    os.set_blocking(writing, is_blocking)
    count = fcntl.fcntl(writing, fcntl.F_GETPIPE_SZ) // 10
    writer = LogWriter(writing)
    for number in range(count):  # ten times what the pipe holds, so a write in this thread would never return
        writer.handle(logging.makeLogRecord({"msg": f"{number:099}", "levelno": logging.INFO, "fields": {}}))
    writer.handle(logging.makeLogRecord({"msg": "An error", "levelno": logging.ERROR}))

    numbers = []
    num_dropped = 0
    has_error = False
    with os.fdopen(reading) as log:
        while len(numbers) + num_dropped < count or not has_error:
            line = log.readline().rstrip()
            if dropped := re.match(r"(\d+) lines were dropped", line):
                num_dropped += int(dropped[1])
            elif line == "An error":
                has_error = True
            else:
                numbers.append(int(line))
    writer.flush()
    os.close(writing)
    assert num_dropped > 0 and len(numbers) + num_dropped == count and numbers == sorted(set(numbers))
