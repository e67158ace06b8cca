"""The start of every process that the launcher spawns, with the arguments MODULE and DESCRIPTOR.

The descriptor is a socket to the launcher, carrying lines of JSON. In comes one, with the arguments of the module's
`main`. Out go `{"ready": true}` or `{"error": ...}`, and `{}` as a heartbeat. A child that is given a `listener` first
sends `{"accepting": true}`. When the socket closes the launcher is gone, and so are we.
"""

import contextlib
import ctypes
import gc
import importlib
import json
import logging
import os
import select
import shutil
import signal
import socket
import sys
import threading
from types import ModuleType

from tokenloom_launcher.logs import set_up_logging
from tokenloom_proto import tracing
from tokenloom_proto.errors import TokenloomError

HEARTBEAT_S = 0.5
MAX_ERROR_CHARACTERS = 2000
PR_SET_PDEATHSIG = 1


def run(module: str, control: socket.socket) -> int:
    """Run the module's `main`, report how that goes, and give the exit status."""
    if sys.platform == "linux":  # a stopped process must wake up to see that the launcher has gone
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGCONT)
    line = control.makefile("rb").readline()
    if not line:  # the launcher has gone already
        return 1
    start = json.loads(line)
    threading.Thread(target=_watch_launcher, args=[control, start["run_folder"]], daemon=True).start()
    process = module.removeprefix("tokenloom_").partition(".")[0]  # "router" or "shard"
    set_up_logging(process)

    def report(**message: object) -> None:
        with contextlib.suppress(OSError):
            control.sendall(json.dumps(message).encode() + b"\n")

    def on_ready() -> None:
        _return_freed_memory()
        report(ready=True)

    try:
        _start_tracing(process)
        arguments = start["arguments"]
        if "listener" in arguments:
            arguments["on_accepting"] = lambda: report(accepting=True)
        _import_quickly(module).main(**arguments, on_ready=on_ready)
    except (TokenloomError, OSError) as error:
        report(error=str(error)[:MAX_ERROR_CHARACTERS])
    except MemoryError:
        report(error="Not enough memory")
    except Exception as error:
        logging.exception(f"The {process} has failed")
        report(error=f"{type(error).__name__}: {error}"[:MAX_ERROR_CHARACTERS])
    else:
        return 0
    finally:
        tracing.flush()
    return 1


def _import_quickly(module: str) -> ModuleType:
    """What imports make stays alive, so looking for garbage in it would only add a tenth to their time."""
    gc.disable()
    try:
        return importlib.import_module(module)
    finally:
        gc.freeze()
        gc.enable()


def _return_freed_memory() -> None:
    """Give the system what a start's temporaries took. glibc would keep much of that, for each thread."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _start_tracing(process: str) -> None:
    endpoint = os.environ.get("OTLP_ENDPOINT", "").strip()
    if endpoint:
        service_name = os.environ.get("OTLP_SERVICE_NAME", "").strip() or "tokenloom"
        tracing.start(endpoint, service_name, process)
        signal.signal(signal.SIGTERM, _flush_and_die)


def _flush_and_die(number: int, _: object) -> None:
    """Send the last spans on a signal that the module does not handle, or raises again once it has drained."""
    tracing.flush()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def _watch_launcher(control: socket.socket, run_folder: str) -> None:
    """Send heartbeats until the launcher's end closes. Then clean up in its place, and exit."""
    with contextlib.suppress(OSError):
        while not select.select([control], [], [], HEARTBEAT_S)[0]:
            control.sendall(b"{}\n")
    shutil.rmtree(run_folder, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    _, module_name, descriptor = sys.argv
    status = run(module_name, socket.socket(fileno=int(descriptor)))
    os._exit(status)  # without waiting for other threads
