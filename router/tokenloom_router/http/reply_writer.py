"""Sends a reply's head together with the start of its body."""

import asyncio
import math
import time

MAX_JOINED_BYTES = 2**16  # copying a longer body would cost more than a second write
SHORTEST_RETRY_AFTER_S = 1


class ReplyWriter:
    """Stands in for the transport in uvicorn's replies, which write the head and the body apart.

    Each write is a system call and wakes the client, which is much of the cost of a refusal. A head whose body is
    not ready goes alone, in the next iteration of the event loop.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self.is_closing = transport.is_closing
        self._transport = transport
        self._expects_head = False
        self._head = b""
        self._refused_at = -math.inf  # when the last reply was written, if it had a Retry-After

    @property
    def has_asked_to_wait(self) -> bool:
        """Whether the last reply had a Retry-After that cannot have passed yet."""
        return time.monotonic() < self._refused_at + SHORTEST_RETRY_AFTER_S

    def begin_reply(self) -> None:
        self._send_head()  # of a reply that had no body
        self._expects_head = True

    def write(self, data: bytes) -> None:
        if self._expects_head:
            self._expects_head = False
            self._head = data
            self._refused_at = time.monotonic() if b"\r\nretry-after:" in data else -math.inf
            asyncio.get_running_loop().call_soon(self._send_head)
            return
        if self._head and len(data) > MAX_JOINED_BYTES:
            self._send_head()
        elif self._head:
            data = self._head + data
            self._head = b""
        self._transport.write(data)

    def close(self) -> None:
        self._send_head()
        self._transport.close()

    def _send_head(self) -> None:
        if self._head and not self._transport.is_closing():
            self._transport.write(self._head)
        self._head = b""
