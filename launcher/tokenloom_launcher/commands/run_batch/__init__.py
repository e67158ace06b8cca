"""Answers a file of requests in OpenAI's batch format, on a server of its own, and resumes where a run has ended."""

import argparse
import asyncio
import contextlib
import os
import secrets
import sqlite3
from collections.abc import Sequence
from pathlib import Path

import uvloop

from tokenloom_launcher.commands.run_batch.batch import Batch, fill
from tokenloom_launcher.commands.run_batch.compare.earlier import EarlierFile
from tokenloom_launcher.commands.run_batch.input_file import read_input
from tokenloom_launcher.commands.run_batch.ledger import Ledger
from tokenloom_launcher.commands.run_batch.models import Models
from tokenloom_launcher.commands.run_batch.output_file import OutputFile
from tokenloom_launcher.commands.run_batch.progress import say
from tokenloom_launcher.commands.run_batch.sender import Sender
from tokenloom_launcher.flags.reading import Flags
from tokenloom_launcher.processes.owned_server import PRIVATE_ADDRESS, OwnedServer, owned_server
from tokenloom_launcher.settings import flag
from tokenloom_proto.errors import TokenloomError
from tokenloom_proto.ports import raise_open_file_limit
from tokenloom_router.settings import TlsSettings

HOW_TO_RESUME = "The same command resumes the batch"
LOOPBACK = ("127.0.0.1", "::1", "localhost")


def split_flags(arguments: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """Give the names of the files, and the words that are left for `serve`."""
    parser = argparse.ArgumentParser("tokenloom run-batch", add_help=False, allow_abbrev=False)
    parser.add_argument("-i", "--input-file", "--input_file", "--input", default="")
    parser.add_argument("-o", "--output-file", "--output_file", "--output", default="")
    parser.add_argument("--compare")
    return parser.parse_known_args(arguments)


def run(files: argparse.Namespace, words: Sequence[str], flags: Flags) -> int:
    """Run the batch, and give the exit status. `flags` is what `words` mean."""
    input_path, output_path = _paths(files.input_file, files.output_file)
    models = Models([listed.settings for listed in flags.models()])
    words = _for_our_client(words, flags)
    try:
        with contextlib.ExitStack() as cleanup:
            earlier = None
            if files.compare is not None:  # first, so that a wrong file is not found out only after the run
                earlier = EarlierFile(_earlier_path(files.compare, output_path))
                cleanup.callback(earlier.close)
            ledger = cleanup.enter_context(contextlib.closing(Ledger()))
            fill(ledger, read_input(input_path, flags.settings().payload_limit), models)
            output = cleanup.enter_context(contextlib.closing(OutputFile(output_path)))
            batch = Batch(ledger, output, models)
            _finish(batch, words, flags)
            return _compare(batch, earlier) if earlier else 0
    except sqlite3.OperationalError as error:
        raise TokenloomError(f"Cannot keep a temporary copy of the input: {error}. TMPDIR sets its place") from None


def _paths(input_name: str, output_name: str) -> tuple[Path, Path]:
    if not (input_name and output_name):
        raise TokenloomError("Give the two files: tokenloom run-batch --model MODEL -i IN.jsonl -o OUT.jsonl")
    for name in (input_name, output_name):
        if name.startswith(("http://", "https://")):
            raise TokenloomError("-i and -o take files on this machine, and no URLs")
    input_path = Path("/dev/stdin" if input_name == "-" else input_name).expanduser()
    output_path = Path(output_name).expanduser()
    is_stream = output_name in ("-", "/dev/stdout", "/dev/stderr")
    if is_stream or (output_path.exists() and not output_path.is_file()):
        raise TokenloomError(f"-o is {output_name}, but must be a plain file, from which a run can be resumed")
    if output_path.exists() and output_path.samefile(input_path):
        raise TokenloomError(f"-i and -o are the same file, {output_name}")
    return input_path, output_path


def _earlier_path(name: str, output_path: Path) -> Path:
    if not name:  # as from a variable that is not set, which must not pass for a comparison that has succeeded
        raise TokenloomError("--compare needs the output file of an earlier run")
    path = Path(name).expanduser()
    if output_path.exists() and path.exists() and path.samefile(output_path):
        raise TokenloomError(f"--compare and -o are the same file, {name}. Give -o a new one")
    return path


def _for_our_client(words: Sequence[str], flags: Flags) -> list[str]:
    """Turn off what a public server's settings have for other clients: we reach ours by plain HTTP, with no prefix."""
    settings = flags.settings()
    overrides = ["--http-root-path="] if settings.root_path else []
    if settings.ssl_certfile:
        if Flags([*PRIVATE_ADDRESS, *words], os.environ).settings().hostname not in LOOPBACK:
            raise TokenloomError("run-batch's server has no HTTPS, so with --ssl-certfile it takes no --hostname")
        for name, field in TlsSettings.model_fields.items():
            overrides.append(f"{flag(name)}={'' if field.default is None else field.default}")
    end_of_flags = words.index("--") if "--" in words else len(words)
    return [*words[:end_of_flags], *overrides, *words[end_of_flags:]]


def _compare(batch: Batch, earlier: EarlierFile) -> int:
    from tokenloom_launcher.commands.run_batch.compare.report import Comparison  # other runs are spared its imports

    return Comparison(batch, earlier).report()


def _finish(batch: Batch, words: Sequence[str], flags: Flags) -> None:
    tally = batch.tally
    try:
        if tally.num_done < tally.num_lines:
            raise_open_file_limit()
            uvloop.run(_serve_and_send(batch, words, flags))
    except KeyboardInterrupt:
        say(f"Stopped at {tally.summary()}. {HOW_TO_RESUME}")
        raise
    if tally.num_done < tally.num_lines:
        raise TokenloomError(f"Stopped at {tally.summary()}. {HOW_TO_RESUME}")
    batch.put_in_order()
    say(f"Done: {tally.summary()}")


async def _serve_and_send(batch: Batch, words: Sequence[str], flags: Flags) -> None:
    settings = flags.settings()
    # A key file closes the server. The batch is the operator's own, so it gets a key that is under none of its limits.
    key = settings.api_key or (secrets.token_urlsafe() if settings.needs_key else None)
    async with owned_server(words, {"api_key": key}) as server:
        sender = Sender(batch, server.url, key, has_sole_model=flags.models()[0].is_essential)
        await _send_while_alive(sender, server, batch)


async def _send_while_alive(sender: Sender, server: OwnedServer, batch: Batch) -> None:
    showing = asyncio.create_task(batch.tally.show())
    sending = asyncio.create_task(sender.run())
    failing = asyncio.create_task(server.wait_for_failure())
    try:
        await asyncio.wait([sending, failing], return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in (showing, sending, failing):
            task.cancel()
        await asyncio.wait([showing, sending, failing])
    if not failing.cancelled():
        say(failing.result())
    if not sending.cancelled() and (error := sending.exception()):
        raise error.exceptions[0] if isinstance(error, ExceptionGroup) else error
