"""Reasoning in a field that clients send back unread: Responses' `encrypted_content`, and Messages' `signature`.

Some clients keep reasoning for their next turn only in that form. It is base64, and keeps nothing secret.
"""

import base64

PREFIX = "tokenloom:"


def encode_reasoning(text: str) -> str:
    return PREFIX + base64.b64encode(text.encode()).decode()


def decode_reasoning(encoded: str | None) -> str:
    """Returns the reasoning, or nothing if another server wrote the field."""
    if not encoded or not encoded.startswith(PREFIX):
        return ""
    try:
        return base64.b64decode(encoded.removeprefix(PREFIX)).decode()
    except ValueError:
        return ""
