"""The playground: one page, which loads nothing else and may run only its own script."""

import base64
import hashlib
import json
import re
from importlib.resources import files

from starlette.responses import HTMLResponse
from starlette.types import ASGIApp

from tokenloom_router.endpoint import Exchange

POLICY = (
    "default-src 'none'; script-src {script}; style-src {style}; connect-src 'self'; img-src data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)


async def playground(exchange: Exchange) -> ASGIApp:
    """It needs no key, since it is where one is typed."""
    settings = exchange.model.settings
    page = files(__package__).joinpath("playground.html").read_text("utf-8")
    facts = {"needsKey": bool(settings.api_key), "hasTemplate": bool(exchange.model.chat_template)}
    page = page.replace("FACTS", json.dumps(facts | {"alternatives": min(5, settings.max_top_n_tokens)}), 1)
    hashes = {
        tag: f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
        for tag, text in re.findall(r"<(script|style)>(.*?)</\1>", page, re.DOTALL)
    }
    return HTMLResponse(page, headers={"content-security-policy": POLICY.format(**hashes), "cache-control": "no-cache"})
