"""Who may call a route."""

import hashlib
from typing import Literal

from starlette.requests import Request as HttpRequest

from tokenloom_proto.errors import Forbidden, Unauthorized
from tokenloom_proto.key_file import ADMIN, NO_KEY, Key
from tokenloom_router.request import Sender
from tokenloom_router.serving.server import Server
from tokenloom_router.settings import RouterSettings

Access = Literal["anyone", "user", "admin"]


def identify(http: HttpRequest, server: Server) -> Key | None:
    """Returns the key that a request has come with, or None if it needs one and has none."""
    keys = [key for key in map(server.keys.find, _sent_keys(http)) if key]
    if keys:
        return next((key for key in keys if key.name == ADMIN), keys[0])
    return None if server.settings.needs_key else NO_KEY


def check_access(http: HttpRequest, key: Key | None, access: Access, settings: RouterSettings) -> None:
    """The admin key also works wherever another key does."""
    if access == "anyone":
        return
    _check_origin(http, settings)
    if access == "admin":
        if not settings.admin_key:
            raise Forbidden("This route is off: start the server with --admin-key")
        if not key or key.name != ADMIN:
            raise Unauthorized("Unauthorized: send the admin key as `Authorization: Bearer KEY`")
    elif not key:
        raise Unauthorized("Unauthorized: send the API key as `Authorization: Bearer KEY`")


def sender_of(key: Key, settings: RouterSettings) -> Sender:
    tenant = key.name if settings.api_keys_file else ""
    return Sender(key.name, key.crosses_priority, key.cache_group, tenant)


def may_affect_others(sender: Sender) -> bool:
    """Whether a sender may end or slow down requests that are not its own. With a key file only the admin key may."""
    return sender.tenant in ("", ADMIN)


def is_operator(sender: Sender, settings: RouterSettings) -> bool:
    """Whether a request has the admin key, or the server has no key by which to tell its operator from its users."""
    has_keys = settings.needs_key or settings.admin_key
    return not has_keys or sender.name == ADMIN


def caller_of(http: HttpRequest, sender: Sender, settings: RouterSettings) -> str:
    """Returns the name of a request's key. A server that needs none goes by a digest of whichever key was sent."""
    if settings.needs_key or sender.name == ADMIN:
        return sender.name
    return hashlib.sha256(next(iter(_sent_keys(http)), b"")).hexdigest()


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


def _sent_keys(http: HttpRequest) -> list[bytes]:
    scheme, _, token = http.headers.get("authorization", "").partition(" ")
    bearer = token if scheme.lower() == "bearer" else ""
    sent = [bearer.strip(), http.headers.get("x-api-key", "").strip()]  # the second is Anthropic's way
    return [key.encode("latin-1") for key in sent if key]
