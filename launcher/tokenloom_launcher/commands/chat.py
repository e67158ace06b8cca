"""Chat with a running server. Piped input is one message, and only its reply is printed."""

import argparse
import contextlib
import math
import os
import sys
import time
from typing import Any

import httpx

from tokenloom_launcher.commands.remote import (
    CONNECT_S,
    Remote,
    ReplyReader,
    add_server_flags,
    client_context,
    decode,
    printable,
    refusal,
)
from tokenloom_proto.errors import TokenloomError

DEFAULT_URL = "http://127.0.0.1:3000"
SAMPLING = {
    "max_tokens": int,
    "temperature": float,
    "top_p": float,
    "top_k": int,
    "min_p": float,
    "seed": int,
    "repetition_penalty": float,
    "presence_penalty": float,
    "frequency_penalty": float,
}
HELP = """\
/clear              Start a new conversation
/retry              Ask for the last reply again
/undo               Forget the last message and its reply
/system [TEXT]      Set the system prompt, or remove it
/set [NAME [VALUE]] Show the sampling settings, unset one, or set one: /set temperature 0.2
/exit               Leave, as Ctrl-D does
Ctrl-C stops a reply. End a line with \\ to go on in the next. Start a message with // to send one /."""


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", nargs="?", default=DEFAULT_URL, help=f"Default: {DEFAULT_URL}.")
    add_server_flags(parser)
    parser.add_argument("--system", default="", metavar="TEXT", help="The system prompt.")
    group = parser.add_argument_group("sampling", "The defaults are the server's.")
    for name, kind in SAMPLING.items():
        group.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar="N")


def run(flags: argparse.Namespace) -> None:
    chat = Chat(Remote(flags.url, flags.api_key, flags.model, client_context(flags)), flags.system)
    for name in SAMPLING:
        value = getattr(flags, name)
        if value is not None:
            chat.set(name, str(value))
    if sys.stdin.isatty():
        chat.converse()
        return
    message = decode(sys.stdin.buffer.read(), "The input").strip()
    if not message:
        raise TokenloomError("The input is empty")
    chat.ask([], message)


class Chat:
    """Owns one conversation: its messages, its system prompt and its sampling settings."""

    def __init__(self, remote: Remote, system: str) -> None:
        self._remote = remote
        self._system = system
        self._sampling: dict[str, Any] = {}
        self._messages: list[dict[str, str]] = []  # the user's and the model's, in pairs

    def converse(self) -> None:
        with contextlib.suppress(ImportError):
            import readline  # gives `input` its editing keys and history

            readline.parse_and_bind("set enable-bracketed-paste on")  # so that pasted lines are one message
        _note(f"{self._remote.model} at {self._remote.url}. /help lists the commands, and Ctrl-D leaves.")
        while True:
            try:
                line = input("> ")
                while line.endswith("\\"):
                    line = line[:-1] + "\n" + input(". ")
                if line.strip() in ("/exit", "/quit"):
                    return
                self._handle(line.strip())
            except EOFError:
                print()
                return
            except KeyboardInterrupt:
                print()
            except TokenloomError as error:
                _note(str(error))

    def _handle(self, line: str) -> None:
        command, _, rest = line.partition(" ")
        if command == "/clear":
            self._messages = []
            _note("A new conversation.")
        elif command in ("/retry", "/undo") and not self._messages:
            _note("There is no message yet.")
        elif command == "/retry":
            self.ask(self._messages[:-2], self._messages[-2]["content"])
        elif command == "/undo":
            del self._messages[-2:]
            _note("The last message and its reply are forgotten.")
        elif command == "/system":
            self._system = rest.strip()
            _note(f"The system prompt is {'set' if self._system else 'removed'}.")
        elif command == "/set":
            words = rest.replace("=", " ").split()
            if words:
                self.set(words[0].lstrip("-").replace("-", "_"), " ".join(words[1:]))
            _note(", ".join(f"{name} {value}" for name, value in self._sampling.items()) or "The server's defaults.")
        elif command.startswith("/") and not command.startswith("//"):
            _note(HELP if command == "/help" else f"There is no command {command}; /help lists them.")
        elif line:
            self.ask(self._messages, line.removeprefix("/"))

    def set(self, name: str, value: str) -> None:
        if name not in SAMPLING:
            raise TokenloomError(f"There is no setting {name}; there are {', '.join(SAMPLING)}")
        if not value:
            self._sampling.pop(name, None)
            return
        with contextlib.suppress(ValueError, OverflowError):
            number = SAMPLING[name](value)
            if math.isfinite(number):
                self._sampling[name] = number
                return
        kind = "whole number" if SAMPLING[name] is int else "number"
        raise TokenloomError(f"{name} must be a {kind}, not {value}")

    def ask(self, earlier: list[dict[str, str]], message: str) -> None:
        """Send a message after the `earlier` ones, and print the reply as it comes.

        What came of a reply that is stopped or fails is kept. If nothing did, the conversation stays as it was.
        """
        messages = [*earlier, {"role": "user", "content": message}]
        url = f"{self._remote.url}/v1/chat/completions"
        timeout = httpx.Timeout(None, connect=CONNECT_S)
        reply = ReplyReader()
        answer = ""
        started = time.monotonic()
        try:
            with self._remote.http.stream("POST", url, json=self._body(messages), timeout=timeout) as response:
                if response.status_code != 200:
                    raise TokenloomError(refusal(response.status_code, response.read()))
                for data in response.iter_bytes():
                    for reasoning, text in reply.feed(data):
                        answer += text
                        _note(reasoning, end="")
                        print(printable(text), end="", flush=True)
            reply.check_finished()
        except httpx.HTTPError as error:
            raise TokenloomError(f"Lost the connection to {self._remote.url} ({error})") from None
        except UnicodeEncodeError as error:
            raise TokenloomError(f"The text is not valid in {error.encoding}; check the terminal's encoding") from None
        finally:
            if answer:
                self._messages = [*messages, {"role": "assistant", "content": answer}]
                print(flush=True)
        if reply.finish_reason == "length":
            _note("[cut off at the limit on tokens]")
        if reply.usage and sys.stdin.isatty():
            count = reply.usage["completion_tokens"]
            _note(f"[{count} tokens, {count / (time.monotonic() - started):.0f} a second]")

    def _body(self, messages: list[dict[str, str]]) -> dict[str, Any]:
        if self._system:
            messages = [{"role": "system", "content": self._system}, *messages]
        return {
            "model": self._remote.model,
            "stream": True,
            "stream_options": {"include_usage": True},
            "messages": messages,
            **self._sampling,
        }


def _note(text: str, end: str = "\n") -> None:
    """All but the answer goes to stderr, dimmed on a terminal."""
    text = printable(text)
    has_colour = sys.stderr.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    if text and has_colour:
        text = f"\x1b[2m{text}\x1b[0m"
    print(text, end=end, file=sys.stderr, flush=True)
