"""Answers on the HTTP port until the router can: while the model is downloaded, and its tokenizer loaded."""

import contextlib
import json
import logging
import socket
import ssl
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

from tokenloom_proto.request_line import RequestLine

POLL_S = 0.05  # the longest that closing takes
NOT_READY = "The model is not ready: the server is starting, and may be downloading it"


class StartupServer(ThreadingTCPServer):
    """Answers `/livez` with 200, and everything else with 503. It owns the listener, which the router is to inherit."""

    daemon_threads = True

    def __init__(self, listener: socket.socket, tls: ssl.SSLContext | None, logs_requests: bool = False) -> None:
        super().__init__(listener.getsockname(), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listener
        self.tls = tls
        self.logs_requests = logs_requests
        listener.setblocking(False)  # the router may take a connection that we were woken for
        threading.Thread(target=self.serve_forever, args=[POLL_S], daemon=True).start()

    def get_request(self) -> tuple[socket.socket, object]:
        """The handshake is left to the connection's own thread, where it holds up no other and has a timeout."""
        connection, address = super().get_request()
        if self.tls:
            connection = self.tls.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
        return connection, address

    def close(self) -> None:
        """Leave further connections to the router. It may be called again."""
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: StartupServer
    timeout = 10

    def handle(self) -> None:
        with contextlib.suppress(OSError):
            super().handle()
            # Closing on an unread body would reset the connection, and the client might lose the reply.
            self.connection.shutdown(socket.SHUT_WR)
            while self.connection.recv(2**16):
                pass

    def answer(self) -> None:
        path = self.path.partition("?")[0]
        if path.endswith("/livez"):  # also behind --root-path
            body = b""
            self.send_response(HTTPStatus.OK)
        else:
            body = json.dumps(_error(path)).encode()
            self.send_response(HTTPStatus.SERVICE_UNAVAILABLE)
            self.send_header("content-type", "application/json")
            self.send_header("retry-after", "1")
            self._log_refusal(path)
        self.send_header("content-length", str(len(body)))
        self.send_header("connection", "close")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = do_OPTIONS = answer

    def _log_refusal(self, path: str) -> None:
        """The path is left out, since only the router knows which of its steps are a client's own text."""
        if not self.server.logs_requests:
            return
        line = RequestLine(
            outcome="unavailable",
            method=self.command,
            status=HTTPStatus.SERVICE_UNAVAILABLE.value,
            reason=f"unavailable: {NOT_READY}",
            client=self.client_address[0],
        )
        is_poll = self.command in ("GET", "HEAD", "OPTIONS") or path.endswith("/ping")
        line.log(logging.DEBUG if is_poll else logging.INFO)

    def log_message(self, format: str, *args: object) -> None:
        """The base class would log every probe, and quote its path."""


def _error(path: str) -> dict[str, object]:
    """Give the error in the form that OpenAI's and Anthropic's clients read, or in Ollama's, or else in TGI's."""
    if "/v1/" in path:
        return {"error": {"message": NOT_READY, "type": "ServiceUnavailableError", "param": None, "code": 503}}
    if "/api/" in path:
        return {"error": NOT_READY}
    return {"error": NOT_READY, "error_type": "healthcheck"}
