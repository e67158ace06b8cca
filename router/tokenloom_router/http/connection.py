"""uvicorn's connection, with what it lacks.

By itself it takes any burst at once, headers of any size and stalls of any length, and it loses the body of a request
that offers an upgrade. This overrides its internals, which is why pyproject.toml bounds its version.
"""

import asyncio
import json
import time
from http import HTTPStatus
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from tokenloom_proto.request_line import RequestLine
from tokenloom_router.http.reply_writer import ReplyWriter
from tokenloom_router.http.report import report_in
from tokenloom_router.http.turnstile import Turnstile

MAX_HEADER_BYTES = 2**17
MIN_BYTES_PER_S = 1000
MAX_PIPELINED = 64  # requests that wait behind another; the connection closes after the last one's reply
MAX_PIPELINED_BYTES = 2**20  # of memory that those take, which --max-body-memory does not count
FIELD_BYTES = 100  # that a header field takes in memory, besides its text
SLICE_BYTES = 2**14  # parsed between checks of those limits
LONG_READ_S = 0.005  # after a read that took this long, as tiny chunks do, others get the event loop
TIMER_SLACK_S = 0.01  # a timer may fire this much early
FAREWELL_S = 0.25  # for a client to confirm the end of TLS, which one that is idle or stalled never does
KEY_HEADERS = (b"authorization", b"x-api-key")
PROBES = (b"GET ", b"POST /ping ")  # requests that start so do not wait at the turnstile


class Connection(HttpToolsProtocol):
    """One client's connection. It bounds the memory and the time that a client can take before its handler runs.

    An upload has `timeout_s` in hand. Waiting uses that up, and bytes earn it back, so a trickle ends too. A download
    ends when the client has taken nothing for `download_timeout_s`.
    """

    # All connections share these. `main.py` sets the first three, since it is uvicorn that makes the instances.
    timeout_s: float
    download_timeout_s: float
    logs_requests = False
    _turnstile = Turnstile()

    _unread = b""  # the start of a request, while it waits at the turnstile
    _upload_timer: asyncio.TimerHandle | None = None
    _upload_deadline = 0.0
    _download_timer: asyncio.TimerHandle | None = None
    _header_bytes: int | None = 0  # of the request that is being read; None within its body
    _bytes_since_body = 0  # in a chunked body: chunk sizes and trailers, which are bounded as headers are
    _is_full = False  # it takes no more requests
    _answering: RequestResponseCycle | None = None  # uvicorn's own `cycle` is the latest request, which may be waiting

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._writer = ReplyWriter(transport)
        self._turnstile.count_connection()
        self._start_upload_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_upload_timer()
        self._stop_download_timer()
        if self._answering and not self._answering.response_complete:
            self._answering.disconnected = True
            self._answering.message_event.set()
        super().connection_lost(exc)

    def shutdown(self) -> None:
        super().shutdown()
        self._limit_farewell()

    def cut(self, reason: str) -> None:
        """Ends the connection at once. Its request's handler sees a disconnect, and its line has the reason."""
        if self._answering:
            report_in(self._answering.scope).note_drop(reason)
        self.transport.abort()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._check_download(unsent_before=None)

    def resume_writing(self) -> None:
        self._stop_download_timer()
        super().resume_writing()

    def data_received(self, data: bytes) -> None:
        if self._unread:
            self._unread += data
            self.flow.pause_reading()
        elif self._header_bytes == 0 and not data.startswith(PROBES):
            self._unread = data
            self._turnstile.enter(self._admit, is_early=self._is_early_retry(data))
        else:
            self._read(data)

    def _is_early_retry(self, data: bytes) -> bool:
        """A proxy sends many clients' requests on one connection, so only the key that was told to wait counts."""
        if not self._writer.has_asked_to_wait or not self._answering:
            return False
        headers = self._answering.scope["headers"]
        return all(value + b"\r\n" in data for name, value in headers if name in KEY_HEADERS)

    def _admit(self) -> None:
        data = self._unread
        self._unread = b""
        if not self.transport.is_closing():
            self.flow.resume_reading()
            self._read(data)

    def _read(self, data: bytes) -> None:
        if not self._upload_timer:
            self._start_upload_timer()
        earned_s = len(data) / MIN_BYTES_PER_S
        self._upload_deadline = min(self._upload_deadline + earned_s, self.loop.time() + self.timeout_s)
        started_at = time.monotonic()
        for start in range(0, len(data), SLICE_BYTES):
            if self._is_full or self.transport.is_closing():
                return
            self._read_slice(data[start : start + SLICE_BYTES])
        if time.monotonic() - started_at > LONG_READ_S and not self.flow.read_paused:
            self.flow.pause_reading()  # or libuv would read up to 32 times in a row
            self.loop.call_soon(self._resume)

    def _resume(self) -> None:
        if not self.transport.is_closing():
            self.flow.resume_reading()

    def _read_slice(self, data: bytes) -> None:
        cycle = self.cycle
        header_bytes = self._header_bytes
        if header_bytes is None:
            self._bytes_since_body += len(data)
        self._parse(data)
        if header_bytes is not None and self.cycle is cycle:  # all of it was headers
            self._header_bytes = header_bytes + len(data)
        if max(self._header_bytes or 0, self._bytes_since_body) > MAX_HEADER_BYTES:
            problem = f"The headers are over the limit of {MAX_HEADER_BYTES} bytes"
            self._refuse(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, problem)
        else:
            self._bound_pipeline()

    def _bound_pipeline(self) -> None:
        """uvicorn's `pipeline` has the requests that wait, the newest first. That one may be incomplete."""
        if len(self.pipeline) > MAX_PIPELINED:
            last_allowed, _ = self.pipeline[-MAX_PIPELINED]
            self._close_after(last_allowed)
        elif len(self.pipeline) > 1 and self._pipelined_bytes() > MAX_PIPELINED_BYTES:
            last_complete, _ = self.pipeline[1]
            self._close_after(last_complete)

    def _pipelined_bytes(self) -> int:
        total = 0
        for cycle, _ in self.pipeline:
            total += len(cycle.body) + len(cycle.scope["raw_path"]) + len(cycle.scope["query_string"])
            total += sum(FIELD_BYTES + len(name) + len(value) for name, value in cycle.scope["headers"])
        return total

    def _close_after(self, last_answered: RequestResponseCycle) -> None:
        """Takes no more requests. HTTP has the client send again those that were not answered."""
        last_answered.keep_alive = False
        self._is_full = True

    def _parse(self, data: bytes) -> None:
        """Declines any upgrade, such as the `h2c` that Java and `curl --http2` offer, and goes on in HTTP/1.1."""
        self._unset_keepalive_if_required()
        while data:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserError:
                self._report_refusal(HTTPStatus.BAD_REQUEST, "This is not valid HTTP")
                self.send_400_response("Invalid HTTP request received.")
                return
            except httptools.HttpParserUpgrade as upgrade:
                # The parser takes what follows for another protocol. A new one reads the request without the offer.
                if not self._offers_upgrade():  # a CONNECT: what follows is not a request, whatever it looks like
                    self._close_after(self.cycle)
                    return
                (headers_end,) = upgrade.args
                data = self._head_without_upgrade() + data[headers_end:]
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn sets its own

    def _offers_upgrade(self) -> bool:
        return self.parser.should_upgrade() and any(name == b"upgrade" for name, _ in self.headers)

    def _head_without_upgrade(self) -> bytes:
        lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())]
        lines += [name + b": " + value for name, value in self.headers if name != b"upgrade"]
        return b"\r\n".join(lines) + b"\r\n\r\n"

    def on_headers_complete(self) -> None:
        if self._offers_upgrade():  # the request is read again
            return
        super().on_headers_complete()  # it raises if the target is no valid URL, and there is then no request
        self._header_bytes = None
        self.headers = []  # or trailers, which a proxy does not check, would join the request's headers
        if self.pipeline:  # uvicorn has stopped reading, and so would not see a disconnect
            self.flow.resume_reading()

    def on_body(self, body: bytes) -> None:
        self._bytes_since_body = 0
        super().on_body(body)

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._answering = cycle
        self._writer.begin_reply()
        cycle.transport = self._writer  # type: ignore[assignment]
        super()._start_asgi_task(cycle, app)

    def on_message_complete(self) -> None:
        if self._offers_upgrade():
            return
        self._header_bytes = 0
        self._bytes_since_body = 0
        self._stop_upload_timer()
        super().on_message_complete()
        if self.cycle.response_complete and not self.timeout_keep_alive_task:  # refused before its body had come
            self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.transport.close)

    def _start_upload_timer(self) -> None:
        self._upload_deadline = self.loop.time() + self.timeout_s
        self._upload_timer = self.loop.call_later(self.timeout_s, self._check_upload)

    def _stop_upload_timer(self) -> None:
        if self._upload_timer:
            self._upload_timer.cancel()
            self._upload_timer = None

    def _check_upload(self) -> None:
        is_answering = self._header_bytes is not None and self.cycle and not self.cycle.response_complete
        is_our_wait = is_answering or self.pipeline or self._unread or self._is_full
        left_s = self._upload_deadline - self.loop.time()
        if is_our_wait:
            self._start_upload_timer()
        elif left_s > TIMER_SLACK_S:
            self._upload_timer = self.loop.call_later(left_s, self._check_upload)
        else:
            problem = f"The upload has stalled: --upload-timeout is {self.timeout_s:g} s"
            self._refuse(HTTPStatus.REQUEST_TIMEOUT, problem)

    def _check_download(self, unsent_before: int | None) -> None:
        """Cutting the connection frees all that its request holds, as any disconnect does."""
        unsent = self.transport.get_write_buffer_size()
        if unsent == unsent_before:
            self.cut("download_timeout")
        else:
            self._download_timer = self.loop.call_later(self.download_timeout_s, self._check_download, unsent)

    def _stop_download_timer(self) -> None:
        if self._download_timer:
            self._download_timer.cancel()

    def _refuse(self, status: HTTPStatus, message: str) -> None:
        """Closes the connection, after an error that is in no dialect, since the route may not be known yet."""
        if self._may_reply() and not self.transport.is_closing():
            self._report_refusal(status, message)
            body = json.dumps({"error": message})
            headers = f"content-type: application/json\r\ncontent-length: {len(body)}\r\nconnection: close"
            self.transport.write(f"HTTP/1.1 {status.value} {status.phrase}\r\n{headers}\r\n\r\n{body}".encode())
        self.transport.close()
        self._limit_farewell()

    def _limit_farewell(self) -> None:
        if self.scheme == "https" and self.transport.is_closing():
            self.loop.call_later(FAREWELL_S, self.transport.abort)

    def _report_refusal(self, status: HTTPStatus, message: str) -> None:
        """A request whose headers have come has a handler, which logs it. An idle connection has no request."""
        reason = f"{status.name.lower()}: {message}"
        if self._header_bytes is None:
            report_in(self.cycle.scope).note_cut(status.value, reason)
        elif self.logs_requests and (self._header_bytes or status != HTTPStatus.REQUEST_TIMEOUT):
            client = self.client[0] if self.client else None
            RequestLine(outcome="validation", status=status.value, reason=reason, client=client).log()

    def _may_reply(self) -> bool:
        """Whether a reply that is written now would be taken for that of the request that is being read."""
        is_in_body = self._header_bytes is None
        if is_in_body:
            return not self.cycle.response_started
        return not self.cycle or self.cycle.response_complete
