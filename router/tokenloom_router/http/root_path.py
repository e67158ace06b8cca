"""Serves the routes under a proxy's prefix too, as `--root-path` asks."""

from collections.abc import Awaitable, Sequence
from http import HTTPStatus

from starlette.datastructures import URL, MutableHeaders
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send


class RootPath:
    """Removes the prefix from a path that still has it. Some proxies pass their prefix on, and others remove it."""

    def __init__(self, app: ASGIApp, prefix: str, routes: Sequence[Route]) -> None:
        self._app = app
        self._prefix = prefix
        self._routes = routes
        self._lookalikes = [route for route in routes if self._has_prefix(route.path)]  # as under /api or /v1

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["path"] = self._plain(scope["path"])

        def send_with_prefix(message: Message) -> Awaitable[None]:
            if message.get("status") == HTTPStatus.TEMPORARY_REDIRECT:
                headers = MutableHeaders(scope=message)
                target = URL(headers["location"])
                headers["location"] = str(target.replace(scheme="", netloc="", path=self._prefix + target.path))
            return send(message)

        may_redirect = scope["path"].endswith("/")  # Starlette then leads to the path without the slash
        await self._app(scope, receive, send_with_prefix if may_redirect else send)

    def _plain(self, path: str) -> str:
        """A path keeps what looks like the prefix if it is a route only with that."""
        if not self._has_prefix(path):
            return path
        rest = path.removeprefix(self._prefix) or "/"
        if _is_among(path, self._lookalikes) and not _is_among(rest, self._routes):
            return path
        return rest

    def _has_prefix(self, path: str) -> bool:
        return path == self._prefix or path.startswith(self._prefix + "/")


def _is_among(path: str, routes: Sequence[Route]) -> bool:
    return any(route.path_regex.match(path) for route in routes)
