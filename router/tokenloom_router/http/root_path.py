"""Serves the routes under a proxy's prefix too, as `--http-root-path` asks."""

from starlette.types import ASGIApp, Receive, Scope, Send


class RootPath:
    """Removes the prefix from a path that still has it. Some proxies pass their prefix on, and others remove it."""

    def __init__(self, app: ASGIApp, prefix: str) -> None:
        self._app = app
        self._prefix = "/" + prefix.strip("/")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path", "")
        if path == self._prefix or path.startswith(self._prefix + "/"):
            scope["path"] = path.removeprefix(self._prefix) or "/"
        await self._app(scope, receive, send)
