"""`tokenloom serve` as the child of a program that owns it. `processes/owned_server.py` is the other end."""

import json
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping

from tokenloom_launcher.cli import set_up_process
from tokenloom_launcher.flags.catalog import find
from tokenloom_launcher.flags.kinds import Arity, BadFlag
from tokenloom_launcher.flags.reading import Flags
from tokenloom_launcher.processes.owned_server import PRIVATE_ADDRESS
from tokenloom_launcher.serve import serve
from tokenloom_launcher.settings import flag
from tokenloom_proto.errors import StartupError, TokenloomError

QUIET = {"LOG_REQUESTS": "false"}  # the owner sees every reply itself. Any flag or variable beats this.
OWNER_POLL_S = 0.5


def main(words: list[str], keywords: Mapping[str, object], owner_pid: int, on_ready: Callable[[object], None]) -> None:
    threading.Thread(target=_watch_owner, args=[owner_pid], daemon=True).start()
    flags = Flags([*PRIVATE_ADDRESS, *_as_words(keywords), *words], QUIET | os.environ)
    _undo_logging()
    try:
        set_up_process(flags)
        logging.getLogger(serve.__module__).setLevel(logging.WARNING)  # its notes are for someone at a terminal
        drain_s = flags.settings().graceful_termination_timeout
        serve(flags, lambda url: on_ready({"url": url, "drain_s": drain_s}))
    except TokenloomError as error:
        raise StartupError(flags.as_typed(str(error))) from None


def _watch_owner(pid: int) -> None:
    """Exit once the owner has. Its end of our socket may outlive it, in processes that it has forked."""
    while os.getppid() == pid:
        time.sleep(OWNER_POLL_S)
    os._exit(1)


def _undo_logging() -> None:
    """Logging was set up before the flags were known, and they may choose another format."""
    logging.root.handlers.clear()
    sys.stdout = sys.__stdout__
    sys.stderr = sys.__stderr__


def _as_words(keywords: Mapping[str, object]) -> Iterator[str]:
    """Spell keywords as flags. None leaves a flag out, and what is no string is written as JSON."""
    for name, value in keywords.items():
        items = value if isinstance(value, list) and _takes_many(flag(name)) else [value]
        for item in items:
            if item is not None:
                yield f"{flag(name)}={item if isinstance(item, str) else json.dumps(item)}"


def _takes_many(name: str) -> bool:
    try:
        return find(name, "serve").flag.arity is Arity.MANY
    except BadFlag:
        return False  # `Flags` reports it, with all the other mistakes
