"""Runs commands one after another, each under a time limit, and records their output as it comes."""

import contextlib
import ctypes
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

LIMIT_S = 440  # with the grace and the set-up, a stage ends within 8 minutes
GRACE_S = 15  # after an interrupt, for pytest to print the failures so far
PR_SET_CHILD_SUBREAPER = 36


class Results:
    """Writes to the terminal and to the end of a file, without buffering."""

    def __init__(self, path):
        self.path = path
        path.parent.mkdir(parents=True, exist_ok=True)

    def write(self, data):
        with self.path.open("ab") as file:
            file.write(data)
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()

    def say(self, line):
        self.write(f"{line}\n".encode())

    def copy(self, pipe):
        while data := pipe.read1():
            self.write(data)


def run_stages(commands, results, limit_s=LIMIT_S, grace_s=GRACE_S):
    """Run every command, whatever became of those before it, and say whether all passed.

    After each one, this kills all the children of the calling process.
    """
    # A server's processes leave the stage's process group. This makes them our children once their parents are gone.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    # A shell starts its background jobs with SIGINT ignored, and the stages would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    outcomes = []
    summary = []
    for name, command in commands.items():
        results.say(f"\n#### {name}: {shlex.join(command)}")
        started = time.monotonic()
        outcomes.append(_run_stage(command, results, limit_s, grace_s))
        summary.append(f"#### {name}: {outcomes[-1]} after {time.monotonic() - started:.0f} s")
        results.say(f"\n{summary[-1]}")
    if len(summary) > 1:
        results.say("\n".join(["\n#### All stages", *summary]))
    return all(outcome == "passed" for outcome in outcomes)


def _run_stage(command, results, limit_s, grace_s):
    stage = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
    )
    copier = threading.Thread(target=results.copy, args=[stage.stdout], daemon=True)
    copier.start()
    try:
        status = stage.wait(limit_s)
        return f"FAILED with status {status}" if status else "passed"
    except subprocess.TimeoutExpired:
        os.killpg(stage.pid, signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            stage.wait(grace_s)
        return "TIMED OUT"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(stage.pid, signal.SIGKILL)
        _kill_children(grace_s)
        copier.join(1)


def _kill_children(timeout_s):
    """Wait until they are gone, so that the next stage has the card's memory. One stuck in the driver may never go."""
    deadline = time.monotonic() + timeout_s
    while (children := _children()) and time.monotonic() < deadline:
        for child in children:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, os.WNOHANG)
        time.sleep(0.05)


def _children():
    children = []
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # it has just ended
            _state, parent, *_ = (path / "stat").read_bytes().rpartition(b")")[2].split()
            if int(parent) == os.getpid():
                children.append(int(path.name))
    return children
