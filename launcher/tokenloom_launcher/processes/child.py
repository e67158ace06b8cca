"""The start of every process that the launcher spawns, with the arguments MODULE, DESCRIPTOR and perhaps MODEL.

The descriptor is a socket to the launcher, whose messages `channel.py` lists. When it closes the launcher is gone, and
so are we. The module's `main` gets `on_ready`, which it may give a result of JSON's types. If it is given a `listener`,
it is the router, and also gets `on_accepting` and `launcher`. MODEL names one of several, for logs and for `ps`.
"""

import ctypes
import gc
import importlib
import logging
import os
import shutil
import signal
import socket
import sys
from functools import partial
from types import ModuleType

from tokenloom_launcher.logs import flush_logs, set_up_logging
from tokenloom_launcher.processes.channel import Channel
from tokenloom_proto import tracing
from tokenloom_proto.errors import RestartWanted, TokenloomError

log = logging.getLogger(__package__)  # its own name is __main__

MAX_ERROR_CHARACTERS = 2000
PR_SET_PDEATHSIG = 1


def run(module: str, control: socket.socket, model: str = "") -> int:
    """Run the module's `main`, report how that goes, and give the exit status."""
    if sys.platform == "linux":  # a stopped process must wake up to see that the launcher has gone
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGCONT)
    channel = Channel(control)
    start = channel.receive()
    if not start:  # the launcher has gone already
        return 1
    channel.start(on_closed=partial(_clean_up_and_exit, start["run_folder"]))
    process = module.removeprefix("tokenloom_").partition(".")[0]  # "router", "shard" or "launcher"
    set_up_logging(process, model)

    def on_ready(result: object = None) -> None:
        _return_freed_memory()
        flush_logs()
        channel.send(ready=True, result=result)

    try:
        _start_tracing(process)
        main = _import_quickly(module).main
        log.debug(f"The {process}'s process {os.getpid()} has imported {module}")
        arguments = channel.arguments.result()
        if "listener" in arguments:
            arguments |= _routers_arguments(channel)
        main(**arguments, on_ready=on_ready)
    except RestartWanted as reason:
        channel.send(restart=str(reason))
    except (TokenloomError, OSError) as error:
        channel.send(error=str(error)[:MAX_ERROR_CHARACTERS])
    except MemoryError:
        channel.send(error="Not enough memory")
    except Exception as error:
        logging.exception(f"The {process} has failed")
        channel.send(error=f"{type(error).__name__}: {error}"[:MAX_ERROR_CHARACTERS])
    else:
        return 0
    finally:
        flush_logs()
        channel.flush()
        tracing.flush()
    return 1


def _routers_arguments(channel: Channel) -> dict[str, object]:
    from tokenloom_launcher.processes.remote_launcher import RemoteLauncher  # shards are spared the router's imports

    return {"on_accepting": partial(channel.send, accepting=True), "launcher": RemoteLauncher(channel)}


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


def _clean_up_and_exit(run_folder: str | None) -> None:
    """The launcher has gone, so remove its folder in its place."""
    if run_folder:
        shutil.rmtree(run_folder, ignore_errors=True)
    flush_logs()
    os._exit(1)


if __name__ == "__main__":
    _, module_name, descriptor, *model_name = sys.argv
    status = run(module_name, socket.socket(fileno=int(descriptor)), *model_name)
    os._exit(status)  # without waiting for other threads
