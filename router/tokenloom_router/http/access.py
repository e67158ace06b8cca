"""Who may call a route."""

import secrets
from typing import Literal

from starlette.requests import Request as HttpRequest

from tokenloom_proto.errors import Forbidden, Unauthorized
from tokenloom_router.settings import RouterSettings

Access = Literal["anyone", "user", "admin"]


def check_access(http: HttpRequest, access: Access, settings: RouterSettings) -> None:
    """The admin key also works wherever the API key does."""
    if access == "anyone":
        return
    _check_origin(http, settings)
    if access == "admin":
        if not settings.admin_key:
            raise Forbidden("This route is off: start the server with --admin-key")
        if not _has_key(http, settings.admin_key):
            raise Unauthorized("Unauthorized: send the admin key as `Authorization: Bearer KEY`")
    elif settings.api_key and not _has_key(http, settings.api_key, settings.admin_key):
        raise Unauthorized("Unauthorized: send the API key as `Authorization: Bearer KEY`")


def _check_origin(http: HttpRequest, settings: RouterSettings) -> None:
    """CORS alone would not do: any page may post a form or plain text to localhost without asking."""
    origin = http.headers.get("origin")
    if origin is None:
        return
    _, _, origin_host = origin.partition("://")
    is_own_page = origin_host == http.headers.get("host")
    is_allowed = "*" in settings.cors_allow_origin or origin in settings.cors_allow_origin
    if not is_own_page and not is_allowed:
        raise Forbidden("A page from another origin may call this server only if --cors-allow-origin names it")


def _has_key(http: HttpRequest, *keys: str | None) -> bool:
    scheme, _, token = http.headers.get("authorization", "").partition(" ")
    sent = [http.headers.get("x-api-key", "")]  # Anthropic's way
    if scheme.lower() == "bearer":
        sent.append(token)
    expected = [key.encode() for key in keys if key]
    return any(secrets.compare_digest(one.strip().encode("latin-1"), key) for one in sent for key in expected)
