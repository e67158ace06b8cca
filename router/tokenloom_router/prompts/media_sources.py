"""Where a request's media come from: the request itself, or a host or a folder that the operator allows."""

import asyncio
import base64
import re
from collections.abc import Callable
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes

from tokenloom_proto.addresses import is_allowed
from tokenloom_proto.errors import InvalidRequest
from tokenloom_router.settings import RouterSettings
from tokenloom_router.workers import giving_way, off_loop

MAX_REDIRECTS = 3
MAX_PATH = 1024
UNESCAPE_CHARACTERS = 2**16  # at a time


class Sources:
    def __init__(self, settings: RouterSettings) -> None:
        self._settings = settings
        if settings.allowed_media_domains:
            from http.cookiejar import CookieJar, DefaultCookiePolicy

            import httpx  # most servers never need it

            closed = CookieJar(DefaultCookiePolicy(allowed_domains=[]))  # or one client's would go with another's URLs
            self._client = httpx.AsyncClient(timeout=None, cookies=closed)

    async def read(self, source: str, hold: Callable[[int], None]) -> bytes:
        """`hold` hears of the bytes before they are kept, and may raise."""
        size, limit = 0, self._settings.max_media_bytes

        def count(num_bytes: int) -> None:
            nonlocal size
            if (size := size + num_bytes) > limit:
                raise InvalidRequest(f"it is over the limit of {limit} bytes")
            hold(num_bytes)

        source = source.strip()
        if source[:8].lower().startswith(("http://", "https://")):
            return await self._download(source, count)
        # A JPEG in base64 starts as a path does.
        if source.startswith(("file:", "/")) and not source.startswith(("/9j/", "//")) and len(source) < MAX_PATH:
            try:
                path, num_bytes = await asyncio.to_thread(self._find, source)
                count(num_bytes)
                return await asyncio.to_thread(path.read_bytes)
            except (OSError, ValueError, RuntimeError):
                raise InvalidRequest("its path cannot be read") from None
        least_bytes = len(source) // 4  # if every character of its base64 is escaped
        count(least_bytes)
        data = await off_loop(_decode, source)
        count(max(0, len(data) - least_bytes))
        return data

    def _find(self, source: str) -> tuple[Path, int]:
        if not (folder := self._settings.allowed_local_media_path):
            raise InvalidRequest("it is a path, which needs --allowed-local-media-path; or send the data in base64")
        path = Path(unquote(source.removeprefix("file://")) if source.startswith("file:") else source).resolve()
        if not path.is_relative_to(folder.resolve()) or not path.is_file():
            raise InvalidRequest("its path names no file within --allowed-local-media-path")
        return path, path.stat().st_size

    async def _download(self, url: str, count: Callable[[int], None]) -> bytes:
        if not (allowed := self._settings.allowed_media_domains):
            raise InvalidRequest("it is a URL, which needs --allowed-media-domains; or send the data in base64")
        import httpx

        try:
            request = httpx.Request("GET", url, headers={"accept-encoding": "identity", "user-agent": "tokenloom"})
            async with asyncio.timeout(self._settings.media_fetch_timeout):
                for _ in range(MAX_REDIRECTS + 1):
                    host = request.url.netloc.decode()  # with the port, unless that is the scheme's own
                    if not any(is_allowed(host, pattern.lower()) for pattern in allowed):
                        raise InvalidRequest(f"{host[:200]} is not among --allowed-media-domains")
                    response = await self._client.send(request, stream=True)
                    try:
                        if response.next_request:
                            request = response.next_request
                            continue
                        if not response.is_success:
                            raise InvalidRequest(f"its URL answers {response.status_code}")
                        chunks = []
                        async for chunk in response.aiter_raw():
                            count(len(chunk))
                            chunks.append(chunk)
                        return b"".join(chunks)
                    finally:
                        await response.aclose()
        except TimeoutError:
            raise InvalidRequest(f"its URL takes over {self._settings.media_fetch_timeout} s") from None
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, OverflowError) as error:
            raise InvalidRequest(f"its URL cannot be fetched: {str(error)[:200] or type(error).__name__}") from None
        raise InvalidRequest(f"its URL redirects over {MAX_REDIRECTS} times")


def _decode(source: str) -> bytes:
    """Give the bytes of base64 or of a data URL. Either may have percent escapes."""
    is_data_url = source[:5].lower() == "data:"
    header, _, text = source.partition(",") if is_data_url else ("", "", source)
    data = _unescape(text)
    # A file's own bytes may follow the comma. If people only forget to write ";base64", all that follows is ASCII.
    if is_data_url and "base64" not in header.lower() and not data.isascii():
        return data
    data = data.translate(None, b" \t\n\r\f\v")
    try:
        return base64.b64decode(data + b"=" * (-len(data) % 4), b"-_", validate=True)
    except ValueError:
        raise InvalidRequest("it is not a URL, an absolute path, base64, or a data URL of an encoded file") from None


def _unescape(text: str) -> bytes:
    """Work in pieces that end before an escape, since the library makes an object of each one."""
    pieces = re.finditer(f".{{1,{UNESCAPE_CHARACTERS}}}[^%]*", text, re.DOTALL)
    return b"".join(unquote_to_bytes(piece[0]) for piece in giving_way(pieces))
