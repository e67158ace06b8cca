"""The `tokenloom` command."""

import argparse
import importlib
import os
import signal
import sys
from importlib.metadata import version

from tokenloom_launcher.foreign import sagemaker_flags
from tokenloom_launcher.logs import set_up_logging
from tokenloom_proto.errors import TokenloomError

TOOLS = {
    "chat": "Chat with a running server",
    "bench": "Measure the speed of OpenAI-compatible servers",
    "doctor": "Check this machine, and whether a model would serve on it",
}


def main() -> None:
    # Until there are children to stop, Ctrl-C ends us at once, whether we are importing or downloading.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if token := os.environ.get("HF_API_TOKEN"):  # TGI's name for it
        os.environ["HF_TOKEN"] = token
    if sys.argv[1:] and sys.argv[1] in TOOLS:
        sys.exit(_run_tool(sys.argv[1], sys.argv[2:]))
    from tokenloom_launcher.serve import serve
    from tokenloom_launcher.settings import Command, MonitoringSettings, Settings

    purposes: dict[Command, str] = {
        "serve": "Serve a model over HTTP",
        "shard": "Run only the model, on a gRPC port; also under torchrun",
        "router": "Run only the HTTP server, in front of --shards",
    }
    parser = argparse.ArgumentParser("tokenloom", description="An inference server for language models.")
    parser.add_argument("--version", action="version", version=f"tokenloom {version('tokenloom')}")
    commands = parser.add_subparsers(dest="command", required=True)
    for command, purpose in purposes.items():
        description = f"{purpose}. Each flag is also a variable: --model-id is MODEL_ID."
        # An abbreviation would break when a later flag shares its start.
        own = commands.add_parser(command, help=purpose, description=description, allow_abbrev=False)
        Settings.add_flags(own, command)
    for name, purpose in TOOLS.items():
        commands.add_parser(name, help=purpose)
    arguments = sys.argv[1:]
    if arguments[:1] == ["serve"]:
        arguments[1:1] = sagemaker_flags(os.environ)  # first, so that real flags win
    known, unknown = parser.parse_known_args(arguments)
    if unknown:
        name = unknown[0].partition("=")[0]
        sys.exit(f"tokenloom: {name} is not a flag here; `tokenloom {known.command} --help` lists them")
    os.environ |= MonitoringSettings.variables(vars(known))
    set_up_logging()
    try:
        serve(Settings.read(vars(known), os.environ, known.command))
    except (TokenloomError, OSError) as error:
        sys.exit(f"tokenloom: {' '.join(str(error).split())}")


def _run_tool(name: str, arguments: list[str]) -> str | int:
    """Gives what `sys.exit` takes."""
    from tokenloom_launcher.commands.remote import printable

    tool = importlib.import_module(f"tokenloom_launcher.commands.{name}")
    parser = argparse.ArgumentParser(f"tokenloom {name}", description=tool.__doc__, allow_abbrev=False)
    tool.add_flags(parser)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # they have a terminal or a child to put right
    try:
        tool.run(parser.parse_intermixed_args(arguments))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as after `| head`
        os._exit(128 + signal.SIGPIPE)
    except (TokenloomError, OSError) as error:
        return f"tokenloom: {printable(' '.join(str(error).split()))}"
    return 0
