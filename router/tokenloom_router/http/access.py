"""Who may call a route."""

import secrets
from typing import Literal

from starlette.requests import Request as HttpRequest

from tokenloom_proto.errors import Forbidden, Unauthorized
from tokenloom_router.settings import RouterSettings

Access = Literal["anyone", "user", "admin"]


def check_access(http: HttpRequest, access: Access, settings: RouterSettings) -> None:
    origin = http.headers.get("origin")
    is_foreign = origin is not None and origin.partition("://")[2] != http.headers.get("host")
    # CORS alone would not do: any page may post a form or plain text to localhost without asking.
    if is_foreign and access != "anyone" and not {"*", origin} & {*settings.cors_allow_origin}:
        raise Forbidden("A page from another origin may call this server only if --cors-allow-origin names it")
    if access == "admin" and not settings.admin_key:
        raise Forbidden("This route is off: start the server with --admin-key")
    if access == "admin" and not _has_key(http, settings.admin_key):
        raise Unauthorized("Unauthorized: send the admin key as `Authorization: Bearer KEY`")
    if access == "user" and settings.api_key and not _has_key(http, settings.api_key, settings.admin_key):
        raise Unauthorized("Unauthorized: send the API key as `Authorization: Bearer KEY`")


def _has_key(http: HttpRequest, *keys: str | None) -> bool:
    scheme, _, given = http.headers.get("authorization", "").partition(" ")
    sent = [given if scheme.lower() == "bearer" else "", http.headers.get("x-api-key", "")]  # Anthropic's way
    return any(
        secrets.compare_digest(one.strip().encode("latin-1"), key.encode()) for one in sent for key in keys if key
    )
