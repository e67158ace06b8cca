"""The two pages, /docs and /playground.

Each is served as one document that loads nothing else and may run only its own script. They need no key, since they are
where one is typed: their scripts fetch whatever the key guards.
"""

import base64
import functools
import hashlib
import re

import jinja2
from starlette.responses import HTMLResponse
from starlette.types import ASGIApp

from tokenloom_router.http.exchange import Exchange

MAX_ALTERNATIVES = 5  # that the playground shows for a token
POLICY = (
    "default-src 'none'; script-src {script}; style-src {style}; connect-src 'self'; img-src data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)


async def docs(exchange: Exchange) -> ASGIApp:
    return _response(_assemble("docs.html"))


async def playground(exchange: Exchange) -> ASGIApp:
    alternatives = min(MAX_ALTERNATIVES, exchange.settings.max_top_n_tokens)
    return _response(_assemble("playground.html", alternatives=alternatives))


@functools.cache
def _assemble(name: str, **variables: object) -> str:
    """Puts a page's style and script into its markup."""
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__name__, ""), autoescape=True)
    return templates.get_template(name).render(variables)


def _response(page: str) -> HTMLResponse:
    """The policy names the page's own script and style by their hashes."""
    hashes = {}
    for tag, text in re.findall(r"<(script|style)>(.*?)</\1>", page, re.DOTALL):
        digest = hashlib.sha256(text.encode()).digest()
        hashes[tag] = f"'sha256-{base64.b64encode(digest).decode()}'"
    return HTMLResponse(page, headers={"content-security-policy": POLICY.format(**hashes), "cache-control": "no-cache"})
