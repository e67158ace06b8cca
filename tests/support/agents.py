"""Requests in the shapes that coding agents and agent SDKs send with their defaults.

The fields, headers, tool types and item types are those of the versions in docs/coding-agents.md. The texts are ours.
"""

import json

GUIDE = "".join(
    f"Rule {number}: read a file before you change it, and keep each change small.\n" for number in range(40)
)
SAFE_INTEGER = 2**53 - 1  # zod gives each integer these bounds
SESSION = "01a2ca3b-0000-7000-8000-000000000001"
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
CLOSED_CITY = CITY | {"additionalProperties": False}
ZOD_CITY = {"$schema": "http://json-schema.org/draft-07/schema#", **CLOSED_CITY}
WEATHER = {"name": "weather", "description": "Today's weather in a city."}


def _codex_function(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
    return {"type": "function", "name": name, "description": f"Does {name}.", "strict": False, "parameters": parameters}


def _namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": f"Tools for {name}.", "tools": tools}


CODEX_TOOLS = [
    _codex_function(
        "run",
        ["line"],
        line={"type": "string"},
        wait_ms={"type": "number"},
        rights={"type": "string", "enum": ["usual", "more"]},
        allowed={"type": "array", "items": {"type": "string"}},
    ),
    _namespace("team", _codex_function("start", task={"type": "string"}), _codex_function("status")),
    _namespace("plans", _codex_function("status")),
    {"type": "web_search", "external_web_access": False},
]


def codex_message(role, *texts):
    content = [{"type": "input_text", "text": text} for text in texts]
    return {"type": "message", "id": f"msg_{SESSION}", "role": role, "content": content}


CODEX_OPENING = [
    codex_message("developer", GUIDE),
    codex_message("developer", "<skills>None.</skills>", "<rights>Read only.</rights>"),
    codex_message("user", "<place>/home/ada/loom</place>"),
]


def codex(items, turn):
    """Gives the arguments of `responses.create`. The metadata differs from turn to turn, and the session does not."""
    metadata = json.dumps({"session_id": SESSION, "turn_id": f"turn-{turn}"})
    return {
        "model": "loom",
        "stream": True,
        "input": [*CODEX_OPENING, *items],
        "tools": CODEX_TOOLS,
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": SESSION,
        "extra_body": {"client_metadata": {"x-codex-turn-metadata": metadata, "session_id": SESSION}},
        "extra_headers": {
            "accept": "text/event-stream",
            "accept-encoding": "zstd,gzip",
            "originator": "codex_exec",
            "session-id": SESSION,
            "thread-id": SESSION,
            "x-client-request-id": SESSION,
            "x-codex-beta-features": "remote_compaction_v2",
            "x-codex-turn-metadata": metadata,
        },
    }


def _opencode_function(name, required, **properties):
    dialect = "https://json-schema.org/draft/2020-12/schema"
    parameters = {"$schema": dialect, "type": "object", "properties": properties, "required": required}
    return {"type": "function", "function": {"name": name, "description": f"Does {name}.", "parameters": parameters}}


OPENCODE_TOOLS = [
    _opencode_function(
        "run",
        ["line"],
        line={"type": "string"},
        wait={"minimum": -SAFE_INTEGER, "exclusiveMinimum": 0, "type": "integer", "maximum": SAFE_INTEGER},
        style={"type": "string", "enum": ["plain", "rich"], "default": "plain"},
    ),
    _opencode_function("plan", ["steps"], steps={"type": "array", "items": CITY}),
]


def opencode(messages):
    """Gives the arguments of `chat.completions.create`. It asks for 32,000 tokens, whatever the context."""
    return {
        "model": "loom",
        "max_tokens": 32000,
        "messages": [{"role": "system", "content": GUIDE}, *messages],
        "tools": OPENCODE_TOOLS,
        "tool_choice": "auto",
        "stream": True,
        "stream_options": {"include_usage": True},
        "extra_headers": dict.fromkeys(["x-opencode-session-id", "x-session-affinity", "x-session-id"], "ses_1"),
    }


def aider(history, question):
    """Gives the arguments of `chat.completions.create`. A reminder is added to the latest question only."""
    messages = [
        {"role": "system", "content": "Reply with whole files."},
        {"role": "user", "content": "Rename the function."},
        {"role": "assistant", "content": "loom.py\n```\ndef weave(): ...\n```\n"},
        {"role": "user", "content": f"This file is in the chat:\nRULES.md\n```\n{GUIDE}```\n"},
        {"role": "assistant", "content": "Understood."},
        *history,
        {"role": "user", "content": f"{question}\n\nRemember to reply with whole files."},
    ]
    return {"model": "loom", "messages": messages, "stream": True, "temperature": 0}
