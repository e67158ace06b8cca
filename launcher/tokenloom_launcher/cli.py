"""The `tokenloom` command."""

import argparse
import os
import signal
import sys
from importlib.metadata import version

from tokenloom_launcher.foreign import sagemaker_flags
from tokenloom_launcher.logs import set_up_logging
from tokenloom_proto.errors import TokenloomError


def main() -> None:
    # Until there are children to stop, Ctrl-C ends us at once, whether we are importing or downloading.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    from tokenloom_launcher.serve import serve
    from tokenloom_launcher.settings import Command, Settings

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
    arguments = sys.argv[1:]
    if arguments[:1] == ["serve"]:
        arguments[1:1] = sagemaker_flags(os.environ)  # first, so that real flags win
    known, unknown = parser.parse_known_args(arguments)
    if unknown:
        name = unknown[0].partition("=")[0]
        sys.exit(f"tokenloom: {name} is not a flag here; `tokenloom {known.command} --help` lists them")
    if token := os.environ.get("HF_API_TOKEN"):  # TGI's name for it
        os.environ["HF_TOKEN"] = token
    set_up_logging()
    try:
        serve(Settings.read(vars(known), os.environ, known.command))
    except (TokenloomError, OSError) as error:
        sys.exit(f"tokenloom: {' '.join(str(error).split())}")
