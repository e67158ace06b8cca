"""Tools for a template that knows none: they are described in the prompt, and calls and results become plain text."""

import itertools
import json
from typing import Any

from tokenloom_router.reply_format import Messages

_INSTRUCTIONS = """You can call these tools:

{tools}

To call one, write the following. Its result comes in the next message. If no tool is needed, just answer.
<tool_call>
{{"name": "the tool's name", "arguments": {{its arguments, as JSON}}}}
</tool_call>"""


def with_generic_tools(messages: Messages, tools: Messages) -> Messages:
    """Returns messages that any template can render, which hold the tools, the calls and their results as text."""
    plain = _as_plain_text(messages)
    if tools:
        _add_instructions(plain, tools)
    return plain


def _as_plain_text(messages: Messages) -> Messages:
    """Writes tool calls and their results into the messages' text.

    Results become the user's, in one message with what the user says next, since many templates insist on alternation.
    """

    def speaker(message: dict[str, Any]) -> str:
        return "user" if message["role"] == "tool" else str(message["role"])

    turns = itertools.groupby(messages, speaker)
    return [{"role": role, "content": "\n".join(map(_plain_text, turn))} for role, turn in turns]


def _plain_text(message: dict[str, Any]) -> str:
    if message["role"] == "tool":
        return f"<tool_response>\n{message['content']}\n</tool_response>"
    lines = []
    if message["content"]:
        lines.append(message["content"])
    if message.get("tool_calls"):
        lines += [_tool_call_text(tool_call["function"]) for tool_call in message["tool_calls"]]
    return "\n".join(lines)


def _tool_call_text(function: dict[str, Any]) -> str:
    call = {"name": function["name"], "arguments": function["arguments"]}
    return f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>"


def _add_instructions(messages: Messages, tools: Messages) -> None:
    """They go into the first message that is not the assistant's, since some templates refuse a system message."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    instructions = _INSTRUCTIONS.format(tools=listed)
    first = next((message for message in messages if message["role"] != "assistant"), messages[0])
    first["content"] = f"{instructions}\n\n{first['content']}"
