"""The `encrypted_content` of a reasoning item. Some clients keep reasoning for their next turn only in that form.

It is encoded and not encrypted, since the item has the same text in the clear.
"""

import base64

PREFIX = "tokenloom:"


def seal(text: str) -> str:
    return PREFIX + base64.b64encode(text.encode()).decode()


def unseal(content: str | None) -> str:
    """Returns the reasoning, or nothing if another server sealed it."""
    if not content or not content.startswith(PREFIX):
        return ""
    try:
        return base64.b64decode(content.removeprefix(PREFIX)).decode()
    except ValueError:
        return ""
