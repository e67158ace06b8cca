"""Gives a chat template the tools, and the earlier calls and their results, in the form that it takes."""

import hashlib
import itertools
import json
from dataclasses import dataclass
from typing import Any, Literal

from tokenloom_router.prompts.formats.generic_tools import with_generic_tools
from tokenloom_router.reply_format import Framing, Messages, ToolFormat
from tokenloom_router.reply_format.description import IdStyle
from tokenloom_router.reply_format.tool_formats import GENERIC
from tokenloom_router.workers import giving_way

_SHORT_ID_LENGTH = 9
_EXAMPLE = {"function": {"name": "TOOL_NAME", "arguments": {"ARGUMENT_NAME": "VALUE"}}}
_INSTRUCTIONS = """## Tools

You can call these tools:

{tools}

To call one, write this, with its own name and arguments:

{example}"""


@dataclass(frozen=True, kw_only=True)
class Habits:
    """What a template does with tools. What it leaves undone is done here."""

    lists_tools: bool = True
    calls: Literal[
        "objects",  # it writes earlier calls, from their parsed arguments
        "strings",  # it writes them, from their arguments as JSON text
        "unwritten",  # it expects them within a message's text
    ] = "objects"
    needs_no_content: bool = False  # it writes a message's calls only if its content is None
    writes_results: bool = True


def with_tools(
    tool_format: ToolFormat | None, habits: Habits, messages: Messages, tools: Messages, forbids_calls: bool = False
) -> tuple[Messages, Messages]:
    """Returns the messages and the tools as the template is to get them."""
    if tool_format is GENERIC:
        messages = fitted_history(messages, Habits(calls="unwritten"), "any", GENERIC)
        return with_generic_tools(messages, tools, forbids_calls), []
    if tool_format is None:
        return messages, tools
    messages = fitted_history(messages, habits, tool_format.ids, tool_format)
    if tools and not habits.lists_tools:
        return _with_instructions(messages, tools, tool_format), []
    return messages, tools


def with_open_turn(prompt: str, framing: Framing) -> str:
    """Gemma 4's template writes a calling message's text after the results, closes the turn, and opens no other."""
    turn = framing.turn
    return prompt + turn.start if turn and prompt.endswith(turn.end) else prompt


def fitted_history(messages: Messages, habits: Habits, ids: IdStyle, tool_format: ToolFormat | None) -> Messages:
    """Returns the messages with their calls and results in the template's form. Only unwritten calls need a format."""
    fitted = []
    for message in _with_ids_and_names(messages, ids):
        if message.get("tool_calls"):
            message = _fitted_calls(message, habits, tool_format)
        elif message["role"] == "tool" and not habits.writes_results:
            message = {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        fitted.append(message)
    return fitted


def _with_ids_and_names(messages: Messages, style: IdStyle) -> Messages:
    """Gives each call an id that the template takes, and each result that id and the name of its tool."""
    counter = itertools.count()
    latest: dict[str, dict[str, Any]] = {}  # the latest call that the client gave each id
    changed = []
    for message in giving_way(messages):
        if message.get("tool_calls"):
            tool_calls = []
            for tool_call in message["tool_calls"]:
                id_ = _fitted_id(tool_call.get("id"), style, tool_call["function"]["name"], next(counter))
                tool_calls.append({"type": "function"} | tool_call | {"id": id_})
                latest[str(tool_call.get("id"))] = tool_calls[-1]
            message = message | {"tool_calls": tool_calls}
        elif message["role"] == "tool" and (answered := latest.get(str(message.get("tool_call_id")))):
            message = {"name": answered["function"]["name"]} | message | {"tool_call_id": answered["id"]}
        elif message["role"] == "tool" and style == "nine_characters":
            message = message | {"tool_call_id": _short_id(message.get("tool_call_id"))}
        changed.append(message)
    return changed


def _fitted_id(id_: object, style: IdStyle, name: str, index: int) -> str:
    if style == "nine_characters":
        return _short_id(id_)
    if style == "name_and_index":
        return f"functions.{name}:{index}"
    return f"call_{index}" if id_ is None else str(id_)


def _short_id(id_: object) -> str:
    """Mistral's templates refuse any id but one of nine letters and digits."""
    text = str(id_)
    if len(text) == _SHORT_ID_LENGTH and text.isascii() and text.isalnum():
        return text
    return hashlib.sha256(text.encode()).hexdigest()[:_SHORT_ID_LENGTH]


def _fitted_calls(message: dict[str, Any], habits: Habits, tool_format: ToolFormat | None) -> dict[str, Any]:
    tool_calls = message["tool_calls"]
    if habits.calls == "unwritten":
        assert tool_format
        others = {key: value for key, value in message.items() if key != "tool_calls"}
        return others | {"content": message["content"] + tool_format.write(list(map(_with_object, tool_calls)))}
    if habits.calls == "strings":
        message = message | {"tool_calls": list(map(_with_string, tool_calls))}
    return message | {"content": None} if habits.needs_no_content else message


def _with_string(tool_call: dict[str, Any]) -> dict[str, Any]:
    function = tool_call["function"]
    if isinstance(function["arguments"], str):  # they were not valid JSON
        return tool_call
    return tool_call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}


def _with_object(tool_call: dict[str, Any]) -> dict[str, Any]:
    function = tool_call["function"]
    if isinstance(function["arguments"], dict):
        return tool_call
    return tool_call | {"function": function | {"arguments": {"arguments": function["arguments"]}}}


def _with_instructions(messages: Messages, tools: Messages, tool_format: ToolFormat) -> Messages:
    """Lists the tools in the system message, for a template that writes calls but leaves that to its user."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    instructions = _INSTRUCTIONS.format(tools=listed, example=tool_format.write([_EXAMPLE]))
    first, *others = messages
    if first["role"] in ("system", "developer"):
        return [first | {"content": f"{first['content']}\n\n{instructions}"}, *others]
    return [{"role": "system", "content": instructions}, *messages]
