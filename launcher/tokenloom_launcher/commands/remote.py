"""What `chat` and `bench` share: an OpenAI-compatible server, its event streams, and text that is safe to print."""

import argparse
import json
import os
import re
import ssl
from collections.abc import Iterator
from typing import Any

import httpx
from pydantic_core import from_json

from tokenloom_proto.errors import TokenloomError

CONNECT_S = 10
MAX_MESSAGE_CHARACTERS = 300
DATA_PREFIX = b"data:"
# Control characters but tab and newline, the marks that reorder a line, and halves of surrogate pairs.
UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out the characters that could control a terminal, and drop carriage returns.

    It works on each character alone, so an escape sequence that is split between two events cannot get through.
    """
    return UNSAFE.sub(lambda found: "" if found[0] == "\r" else ascii(found[0])[1:-1], text)


def decode(data: bytes, name: str) -> str:
    """Decode a user's file from whichever UTF it is in, with plain line ends."""
    try:
        return re.sub("\r\n?", "\n", data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise TokenloomError(f"{name}, line {line}: this is not {error.encoding} text; save it as UTF-8") from None


def add_server_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="The model or adapter to ask for. Default: the first listed that generates.")
    parser.add_argument("--api-key", default=os.environ.get("API_KEY"), help="Default: the variable API_KEY.")
    parser.add_argument("--cacert", metavar="FILE", help="For HTTPS, trust these authorities. Default: the system's.")
    parser.add_argument("--insecure", action="store_true", help="For HTTPS, take any certificate.")
    parser.add_argument("--cert", metavar="FILE", help="A certificate to show to a server that asks for one.")
    parser.add_argument("--cert-key", metavar="FILE", help="Its private key, unless that is in the same file.")


def client_context(flags: argparse.Namespace) -> ssl.SSLContext:
    """Give what the flags of `add_server_flags` say about HTTPS."""
    try:
        context = ssl.create_default_context(cafile=flags.cacert)
    except OSError as error:
        raise TokenloomError(f"Cannot read certificates in PEM from --cacert {flags.cacert}: {error}") from None
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # as in curl, the file need not have the chain's root
    if flags.insecure:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    if flags.cert_key and not flags.cert:
        raise TokenloomError("--cert-key needs --cert, the certificate that it belongs to")
    if flags.cert:
        try:
            context.load_cert_chain(flags.cert, flags.cert_key)
        except OSError as error:
            raise TokenloomError(f"--cert and --cert-key are not a certificate and its key in PEM: {error}") from None
    return context


class Remote:
    """An OpenAI-compatible server, and the model to ask it for. Making one fails if the server cannot be used."""

    def __init__(self, url: str, key: str | None, model: str | None, tls: ssl.SSLContext | None = None) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        key = (key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise TokenloomError("--api-key must be printable ASCII")
        self.headers = {"authorization": f"Bearer {key}"} if key else {}
        self.tls = (tls or ssl.create_default_context()) if self.url.startswith("https:") else None
        self.http = httpx.Client(headers=self.headers, verify=self.tls or True, timeout=CONNECT_S, trust_env=False)
        try:
            reply = self.http.get(f"{self.url}/v1/models")
        except (httpx.InvalidURL, httpx.UnsupportedProtocol, OverflowError, UnicodeError) as error:
            raise TokenloomError(f"{url} is not a server's URL: {error}") from None
        except httpx.HTTPError as error:
            raise TokenloomError(self._why_no_answer(error)) from None
        if reply.status_code in (401, 403):
            raise TokenloomError(f"{self.url} {'refuses this' if key else 'needs an'} --api-key")
        try:
            self.model = model or _default_model(reply.json()["data"])
        except (ValueError, LookupError, TypeError, AttributeError):
            said = refusal(reply.status_code, reply.content)
            raise TokenloomError(f"{self.url}/v1/models lists no model, and there is no --model. {said}") from None

    def _why_no_answer(self, error: httpx.HTTPError) -> str:
        if "certificate has expired" in str(error):
            return f"The certificate of {self.url} has expired. Renew it, or give --insecure"
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return f"The certificate of {self.url} is not trusted ({error}). Give --cacert, or the name that it is for"
        if "WRONG_VERSION_NUMBER" in str(error):
            return f"{self.url} does not speak HTTPS. Try http://"
        advice = "Start one with `tokenloom serve`, or give another URL"
        if isinstance(error, httpx.RemoteProtocolError | httpx.ReadError | httpx.WriteError):  # one has hung up
            advice = "It may need a --cert that it trusts" if self.tls else "If it serves HTTPS, write https://"
        return f"No server answers at {self.url} ({error}). {advice}"


def _default_model(cards: list[dict[str, Any]]) -> str:
    """Pick the first model that generates, as far as the server says. If none does, its refusal will explain."""
    generating = [card for card in cards if card.get("task", "generate") == "generate"]
    return str((generating or cards)[0]["id"])


def refusal(status: int, body: bytes) -> str:
    """Describe an error reply in one line."""
    try:
        return f"HTTP {status}: {_message(from_json(body))}"
    except ValueError:
        return f"HTTP {status}: {_message(body.decode(errors='replace'))}"


def _message(error: Any) -> str:
    """Find the text in an error body, however deep the server has nested it."""
    if isinstance(error, dict):
        inner = error.get("message") or error.get("error")
        if inner:
            return _message(inner)
    one_line = " ".join(str(error).split())
    return printable(one_line[:MAX_MESSAGE_CHARACTERS])


class ReplyReader:
    """Reads a streamed completion or chat reply."""

    def __init__(self) -> None:
        self.finish_reason: str | None = None
        self.usage: dict[str, int] = {}
        self._rest = b""

    def feed(self, data: bytes) -> Iterator[tuple[str, str]]:
        """Give the reasoning and text of each event that stands for tokens. Both are empty for part of a character."""
        *lines, self._rest = (self._rest + data).split(b"\n")
        for line in lines:
            payload = line.removeprefix(DATA_PREFIX)
            if not line.startswith(DATA_PREFIX) or payload.strip() in (b"[DONE]", b""):
                continue
            try:
                yield from self._read_event(from_json(payload))
            except (ValueError, LookupError, TypeError, AttributeError):
                raise TokenloomError(f"An event is not in OpenAI's format: {line[:100]!r}") from None

    def _read_event(self, event: Any) -> Iterator[tuple[str, str]]:
        if event.get("error"):
            raise TokenloomError(f"The stream failed: {_message(event)}")
        if usage := event.get("usage"):
            self.usage = {name: int(usage[name]) for name in ("prompt_tokens", "completion_tokens")}
        for choice in event.get("choices") or []:
            delta = choice.get("delta") or {}
            finish_reason = choice.get("finish_reason")
            reasoning = delta.get("reasoning") or delta.get("reasoning_content") or ""
            text = choice.get("text") or delta.get("content") or ""
            has_content = reasoning or text or delta.get("tool_calls")
            is_start_or_end = delta.get("role") or finish_reason
            if has_content or not is_start_or_end:
                yield str(reasoning), str(text)
            self.finish_reason = finish_reason or self.finish_reason

    def check_finished(self) -> None:
        if not self.finish_reason:
            raise TokenloomError("The stream ended before the reply did")
