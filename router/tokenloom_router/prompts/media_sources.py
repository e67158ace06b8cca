"""Where a request's media come from: the request itself, or a host or a folder that the operator allows."""

import asyncio
import base64
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote, unquote_to_bytes

from tokenloom_proto.addresses import is_allowed
from tokenloom_proto.errors import InvalidRequest
from tokenloom_router.settings import RouterSettings
from tokenloom_router.workers import giving_way, off_loop

if TYPE_CHECKING:
    import httpx  # slow to import, and most servers never need it

MAX_REDIRECTS = 3
MAX_PATH_CHARACTERS = 1024
UNESCAPE_CHARACTERS = 2**16  # at a time

ByteCounter = Callable[[int], None]  # hears of bytes before they are kept, and may raise to refuse them


class Sources:
    """Reads the file that a request names or holds, within `--max-media-bytes`."""

    def __init__(self, settings: RouterSettings) -> None:
        self._settings = settings
        if settings.allowed_media_domains:
            self._client = _new_client()

    async def read(self, source: str, hold: ByteCounter) -> bytes:
        """`source` is a URL, a path, a data URL or bare base64."""
        limit = self._settings.max_media_bytes
        total_bytes = 0

        def count(num_bytes: int) -> None:
            nonlocal total_bytes
            total_bytes += num_bytes
            if total_bytes > limit:
                raise InvalidRequest(f"it is over the limit of {limit} bytes")
            hold(num_bytes)

        source = source.strip()
        if _is_url(source):
            return await self._download(source, count)
        if _is_path(source):
            return await self._read_file(source, count)
        least_bytes = len(source) // 4  # if every character of its base64 is escaped
        count(least_bytes)
        data = await off_loop(_decode, source)
        count(max(0, len(data) - least_bytes))
        return data

    async def _read_file(self, source: str, count: ByteCounter) -> bytes:
        try:
            path, num_bytes = await asyncio.to_thread(self._find_file, source)
            count(num_bytes)
            return await asyncio.to_thread(path.read_bytes)
        except (OSError, ValueError, RuntimeError):
            raise InvalidRequest("its path cannot be read") from None

    def _find_file(self, source: str) -> tuple[Path, int]:
        """Returns the file's real path and its size."""
        folder = self._settings.allowed_local_media_path
        if not folder:
            raise InvalidRequest("it is a path, which needs --allowed-local-media-path; or send the data in base64")
        if source.startswith("file:"):
            source = unquote(source.removeprefix("file://"))
        path = Path(source).resolve()
        if not path.is_relative_to(folder.resolve()) or not path.is_file():
            raise InvalidRequest("its path names no file within --allowed-local-media-path")
        return path, path.stat().st_size

    async def _download(self, url: str, count: ByteCounter) -> bytes:
        if not self._settings.allowed_media_domains:
            raise InvalidRequest("it is a URL, which needs --allowed-media-domains; or send the data in base64")
        import httpx

        timeout_s = self._settings.media_fetch_timeout
        try:
            request = httpx.Request("GET", url, headers={"accept-encoding": "identity", "user-agent": "tokenloom"})
            async with asyncio.timeout(timeout_s):
                return await self._follow_redirects(request, count)
        except TimeoutError:
            raise InvalidRequest(f"its URL takes over {timeout_s} s") from None
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, OverflowError) as error:
            raise InvalidRequest(f"its URL cannot be fetched: {str(error)[:200] or type(error).__name__}") from None

    async def _follow_redirects(self, request: "httpx.Request", count: ByteCounter) -> bytes:
        """They are followed here and not by httpx, so that every host on the way is checked."""
        for _ in range(MAX_REDIRECTS + 1):
            host = request.url.netloc.decode()  # with the port, unless that is the scheme's own
            if not any(is_allowed(host, pattern.lower()) for pattern in self._settings.allowed_media_domains):
                raise InvalidRequest(f"{host[:200]} is not among --allowed-media-domains")
            response = await self._client.send(request, stream=True)
            try:
                if not response.next_request:
                    return await _read_response(response, count)
                request = response.next_request
            finally:
                await response.aclose()
        raise InvalidRequest(f"its URL redirects over {MAX_REDIRECTS} times")


def _new_client() -> "httpx.AsyncClient":
    """It keeps no cookies, or one client's would go with another's URLs."""
    from http.cookiejar import CookieJar, DefaultCookiePolicy

    import httpx

    return httpx.AsyncClient(timeout=None, cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])))


async def _read_response(response: "httpx.Response", count: ByteCounter) -> bytes:
    if not response.is_success:
        raise InvalidRequest(f"its URL answers {response.status_code}")
    chunks = []
    async for chunk in response.aiter_raw():
        count(len(chunk))
        chunks.append(chunk)
    return b"".join(chunks)


def _is_url(source: str) -> bool:
    return source[: len("https://")].lower().startswith(("http://", "https://"))


def _is_path(source: str) -> bool:
    may_be_base64 = source.startswith(("/9j/", "//"))  # a JPEG in base64 starts as a path does
    return source.startswith(("file:", "/")) and not may_be_base64 and len(source) < MAX_PATH_CHARACTERS


def _decode(source: str) -> bytes:
    """Returns the bytes of base64 or of a data URL. Either may have percent escapes."""
    if source[: len("data:")].lower() == "data:":
        header, _, text = source.partition(",")
        data = _unescape(text)
        # A file's own bytes may follow the comma. If people only forget to write ";base64", all that follows is ASCII.
        if "base64" not in header.lower() and not data.isascii():
            return data
    else:
        data = _unescape(source)
    data = data.translate(None, delete=b" \t\n\r\f\v")
    padding = b"=" * (-len(data) % 4)
    try:
        return base64.b64decode(data + padding, altchars=b"-_", validate=True)
    except ValueError:
        raise InvalidRequest("it is not a URL, an absolute path, base64, or a data URL of an encoded file") from None


def _unescape(text: str) -> bytes:
    """Works in pieces that end before an escape, since the library makes an object of each one."""
    pieces = re.finditer(f".{{1,{UNESCAPE_CHARACTERS}}}[^%]*", text, re.DOTALL)
    return b"".join(unquote_to_bytes(piece[0]) for piece in giving_way(pieces))
