"""The `tokenloom` command."""

import argparse
import os
import signal
import sys
from importlib.metadata import version

from tokenloom_launcher.logs import set_up_logging
from tokenloom_proto.errors import TokenloomError


def main() -> None:
    # Until there are children to stop, Ctrl-C ends us at once, whether we are importing or downloading.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    from tokenloom_launcher.serve import serve
    from tokenloom_launcher.settings import Settings

    parser = argparse.ArgumentParser("tokenloom", description="An inference server for language models.")
    parser.add_argument("--version", action="version", version=f"tokenloom {version('tokenloom')}")
    commands = parser.add_subparsers(dest="command", required=True)
    serving = commands.add_parser(
        "serve",
        help="serve a model over HTTP",
        description="Serve a model over HTTP. Each flag is also a variable: --max-batch-size is MAX_BATCH_SIZE.",
        allow_abbrev=False,  # an abbreviation would break when a later flag shares its start
    )
    Settings.add_flags(serving)
    flags = vars(parser.parse_args())
    set_up_logging()
    try:
        serve(Settings.read(flags, os.environ))
    except (TokenloomError, OSError) as error:
        sys.exit(f"tokenloom: {' '.join(str(error).split())}")
