"""Expands a request's body, as its `Content-Encoding` says, while it arrives."""

import asyncio
import zlib
from collections.abc import AsyncIterator, Callable
from typing import Any, NamedTuple

import zstandard

from tokenloom_proto.errors import InvalidRequest, TokenloomError, TooLarge

MAX_FRAMES = 10_000  # a body may be several compressed streams end to end, and each costs a set-up
YIELD_BYTES = 2**18  # other requests get the event loop after this much has been expanded


class UnknownEncoding(TokenloomError):
    """HTTP has a status of its own for this, 415."""


class Codec(NamedTuple):
    new_decompressor: Callable[[], Any]
    step_bytes: int  # fed at a time; at the format's highest ratio, they expand to a few megabytes


_GZIP_WBITS = 16 + zlib.MAX_WBITS  # zlib's way to ask for gzip's header
_GZIP = Codec(lambda: zlib.decompressobj(_GZIP_WBITS), step_bytes=2048)
CODECS = {
    "gzip": _GZIP,
    "x-gzip": _GZIP,
    "deflate": Codec(zlib.decompressobj, step_bytes=2048),
    "zstd": Codec(lambda: zstandard.ZstdDecompressor().decompressobj(), step_bytes=128),
}
ACCEPTED_ENCODINGS = "gzip, deflate, zstd"
# The other codings that HTTP has. Any other name changes nothing: Java clients often send a charset here, as "UTF-8".
UNSUPPORTED_CODINGS = {"aes128gcm", "br", "compress", "dcb", "dcz", "exi", "pack200-gzip", "x-compress"}


def expanded(chunks: AsyncIterator[bytes], content_encoding: str) -> AsyncIterator[bytes]:
    """Returns the body in pieces of bounded size, so that the reader can stop at its limit."""
    names = map(str.strip, content_encoding.lower().split(","))
    coding = ", ".join(name for name in names if name in CODECS or name in UNSUPPORTED_CODINGS)
    if not coding:
        return chunks
    if coding not in CODECS:
        raise UnknownEncoding(f"Content-Encoding {coding[:100]!r} is not supported: use one of {ACCEPTED_ENCODINGS}")
    return _expand(chunks, coding)


async def _expand(chunks: AsyncIterator[bytes], name: str) -> AsyncIterator[bytes]:
    codec = CODECS[name]
    decompressor = None  # between frames
    num_frames = 0
    pending = bytearray()
    async for chunk in chunks:
        position = 0
        while position < len(chunk):
            if decompressor is None:
                num_frames += 1
                if num_frames > MAX_FRAMES:
                    raise TooLarge(f"The body is over the limit of {MAX_FRAMES} {name} frames")
                decompressor = codec.new_decompressor()
            step = chunk[position : position + codec.step_bytes]
            try:
                pending += decompressor.decompress(step)
            except (zlib.error, zstandard.ZstdError) as error:
                raise InvalidRequest(f"The body is not valid {name}, as Content-Encoding says: {error}") from None
            position += len(step)
            if decompressor.eof:
                position -= len(decompressor.unused_data)
                decompressor = None
            if len(pending) >= YIELD_BYTES or decompressor is None:
                yield bytes(pending)
                pending.clear()
                await asyncio.sleep(0)
    if decompressor is not None:
        raise InvalidRequest(f"The body's {name} data is cut short")
