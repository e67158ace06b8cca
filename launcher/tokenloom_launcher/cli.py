"""The `tokenloom` command. It imports only what the chosen subcommand needs, so that each starts quickly."""

import argparse
import importlib
import logging
import os
import signal
import sys
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import TYPE_CHECKING

from tokenloom_launcher.log_levels import read_levels
from tokenloom_launcher.logs import set_up_logging
from tokenloom_proto.errors import TokenloomError

if TYPE_CHECKING:
    from tokenloom_launcher.flags.reading import Flags
    from tokenloom_launcher.settings import Command

log = logging.getLogger(__name__)

SIGNAL_STATUS = 128  # plus the signal's number
PURPOSES = {
    "serve": "Serve one or more models over HTTP",
    "shard": "Run only the model, on a gRPC port; also under torchrun",
    "router": "Run only the HTTP server, in front of --shards",
    "run-batch": "Answer the requests in -i IN.jsonl, in OpenAI's batch format, into -o OUT.jsonl; a rerun resumes. "
    "--compare OLD.jsonl reports whether the answers are those of an earlier run",
    "chat": "Chat with a running server",
    "bench": "Measure the speed of OpenAI-compatible servers",
    "doctor": "Check this machine, and whether a model would serve on it, without downloading its weights",
}


def main() -> None:
    # Until there are children to stop, Ctrl-C ends us at once, whether we are importing or downloading.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    parser = argparse.ArgumentParser("tokenloom", description="An inference server for language models.")
    parser.add_argument("--version", action="version", version=f"tokenloom {version('tokenloom')}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, purpose in PURPOSES.items():
        commands.add_parser(name, help=purpose)
    name = parser.parse_args(sys.argv[1:2]).command  # each command reads the rest in its own way
    arguments = sys.argv[2:]
    if name in ("chat", "bench"):
        sys.exit(_run_client(name, arguments))
    elif name == "run-batch":
        sys.exit(_run_batch(arguments))
    elif name == "doctor":
        sys.exit(_run_with_settings(name, "serve", arguments, _doctor))
    else:
        from tokenloom_launcher.serve import serve

        sys.exit(_run_with_settings(name, name, arguments, serve))


def set_up_process(flags: "Flags") -> None:
    """Set up logging and the variables that libraries and children read, or raise `BadSettings`."""
    from tokenloom_launcher.settings import MonitoringSettings

    os.environ |= MonitoringSettings.variables(flags.values)
    if "log_level" not in flags.values and os.environ.get("VLLM_LOGGING_LEVEL", "").strip():
        os.environ["LOG_LEVEL"] = os.environ["VLLM_LOGGING_LEVEL"]  # the children read only this one
    set_up_logging()
    settings = flags.settings()
    if settings.log_level and not read_levels(settings.log_level):
        log.warning(f"The log level {settings.log_level!r} has no effect here: it is not debug, info, warning or error")
    if settings.hf_token:
        os.environ["HF_TOKEN"] = settings.hf_token


def _run_with_settings(
    name: str, command: "Command", arguments: list[str], run: Callable[["Flags"], int | None]
) -> str | int | None:
    """Run a command that takes the settings of `command`, and give what `sys.exit` takes."""
    from tokenloom_launcher.flags.help import help_text
    from tokenloom_launcher.flags.reading import Flags
    from tokenloom_launcher.flags.validation import BadSettings

    flags = Flags(arguments, os.environ, command)
    if flags.wants_help:
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # so that `| head` ends us quietly
        print(help_text(f"tokenloom {name}", f"{PURPOSES[name]}.", command), flush=True)
        return 0
    try:
        set_up_process(flags)
        return run(flags)
    except BadSettings as error:
        return "\n".join(map(_error_line, error.problems))
    except (TokenloomError, OSError) as error:
        return _error_line(flags.as_typed(str(error)))


def _doctor(flags: "Flags") -> int:
    from tokenloom_launcher.commands import doctor

    return _run_tool(partial(doctor.run, flags))


def _run_batch(arguments: list[str]) -> str | int | None:
    from tokenloom_launcher.commands import run_batch

    files, words = run_batch.split_flags(arguments)
    logging.getLogger("tokenloom_launcher.flags").setLevel(logging.ERROR)  # its server warns of the same flags

    def run(flags: "Flags") -> int:
        return _run_tool(partial(run_batch.run, files, words, flags))

    return _run_with_settings("run-batch", "serve", words, run)


def _run_client(name: str, arguments: list[str]) -> str | int:
    """Run `chat` or `bench`, and give what `sys.exit` takes."""
    tool = importlib.import_module(f"tokenloom_launcher.commands.{name}")
    parser = argparse.ArgumentParser(f"tokenloom {name}", description=tool.__doc__, allow_abbrev=False)
    tool.add_flags(parser)
    try:
        return _run_tool(lambda: tool.run(parser.parse_intermixed_args(arguments)))
    except (TokenloomError, OSError) as error:
        return _error_line(str(error))


def _run_tool(run: Callable[[], int | None]) -> int:
    """Run a command that serves nothing. After a signal, the exit status is the one that a shell would report."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # it has a terminal or a child to put right
    try:
        return run() or 0
    except KeyboardInterrupt:
        return SIGNAL_STATUS + signal.SIGINT
    except BrokenPipeError:  # as after `| head`
        os._exit(SIGNAL_STATUS + signal.SIGPIPE)


def _error_line(message: str) -> str:
    from tokenloom_launcher.commands.remote import printable

    return f"tokenloom: {printable(' '.join(message.split()))}"
