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
    arguments = sys.argv[1:]
    if arguments[:1] == ["serve"]:
        arguments[1:1] = sagemaker_flags(os.environ)  # first, so that real flags win
    known, unknown = parser.parse_known_args(arguments)
    if unknown:
        sys.exit(f"tokenloom: {unknown[0].partition('=')[0]} is not a flag here; `tokenloom serve --help` lists them")
    if token := os.environ.get("HF_API_TOKEN"):  # TGI's name for it
        os.environ["HF_TOKEN"] = token
    set_up_logging()
    try:
        serve(Settings.read(vars(known), os.environ))
    except (TokenloomError, OSError) as error:
        sys.exit(f"tokenloom: {' '.join(str(error).split())}")
