"""The ways in which models write tool calls, which of them a chat template has, and how it is to be told of tools."""

import functools
import hashlib
import json
import re
from dataclasses import replace
from typing import Any

from tokenloom_router.prompts.chat_template import ChatTemplate, TemplateRefused
from tokenloom_router.prompts.generic_tools import with_generic_tools
from tokenloom_router.reply_format import Messages, ToolFormat

_JSON_NAME = '{"name": "'
_JSON_TYPE_AND_NAME = '{"type": "function", "name": "'
_JSON_ARGUMENTS = '", "arguments": '
_HERMES_BEGIN = f"<tool_call>\n{_JSON_NAME}"
_HERMES_END = "}\n</tool_call>"
_MISTRAL_MARKER = "[TOOL_CALLS]"
_PYTHON_TAG = "<|python_tag|>"

HERMES = ToolFormat(
    name="hermes",
    marker="<tool_call>",
    openings=(_HERMES_BEGIN,),
    middle=_JSON_ARGUMENTS,
    separator=f"{_HERMES_END}\n{_HERMES_BEGIN}",
    closing=_HERMES_END,
)
_OLD_MISTRAL = ToolFormat(
    name="mistral",
    marker=_MISTRAL_MARKER,
    openings=(f"{_MISTRAL_MARKER}[{_JSON_NAME}", f"{_MISTRAL_MARKER} [{_JSON_NAME}"),
    middle=_JSON_ARGUMENTS,
    separator="}, " + _JSON_NAME,
    closing="}]",
)
_NEW_MISTRAL = ToolFormat(
    name="mistral",
    marker=_MISTRAL_MARKER,
    openings=(_MISTRAL_MARKER,),
    middle="[ARGS]",
    separator=_MISTRAL_MARKER,
    closing="",
)
_LLAMA = ToolFormat(
    name="llama3_json",
    marker="",
    openings=(_JSON_NAME, _JSON_TYPE_AND_NAME, _PYTHON_TAG + _JSON_NAME, _PYTHON_TAG + _JSON_TYPE_AND_NAME),
    middle='", "parameters": ',
    separator=None,
    closing="}",
)
FORMATS = [HERMES, _OLD_MISTRAL, _NEW_MISTRAL, _LLAMA]

# For a template that knows nothing of tools. They are then described in the prompt.
GENERIC = replace(HERMES, name="generic")

_PROBE_NAME = "probe_tool"
_PROBE_ID = "probe0001"
_PROBE_ARGUMENTS = {"x": 1}
_WRAPPER_CHARACTERS = 12  # before the probe's tool call, in which a wrapper such as <function_call> would show
_MISTRAL_ID_LENGTH = 9


@functools.cache
def find_tool_format(template: ChatTemplate, wanted: str) -> ToolFormat | None:
    """Finds a template's format by having it write a tool call. Returns None if it has one that is not known here.

    `wanted` is the value of `--tool-call-parser`.
    """
    if wanted == "generic":
        return GENERIC
    question = {"role": "user", "content": "Hi"}
    candidates = [one for one in FORMATS if wanted in ("auto", one.name)]
    knows_tools = _PROBE_NAME in _render_probe(template, [question])
    if not knows_tools:
        has_unknown_format = wanted == "auto" and re.search("tool_call|function_call", template.source)
        return None if has_unknown_format else GENERIC

    function = {"name": _PROBE_NAME, "arguments": _PROBE_ARGUMENTS}
    tool_call = {"id": _PROBE_ID, "type": "function", "function": function}
    text = _render_probe(template, [question, {"role": "assistant", "content": "", "tool_calls": [tool_call]}])
    text = text.replace(f"[CALL_ID]{_PROBE_ID}", "")  # Mistral's models read ids, but do not write them
    for candidate in candidates:
        if _has_probe_in_format(text, candidate):
            return candidate
    return None if wanted == "auto" else candidates[0]


def _render_probe(template: ChatTemplate, messages: Messages) -> str:
    parameters = {"type": "object", "properties": {"x": {"type": "integer"}}}
    tool = {"type": "function", "function": {"name": _PROBE_NAME, "description": "A probe.", "parameters": parameters}}
    try:
        return template.render(messages, {"tools": [tool], "add_generation_prompt": False})
    except TemplateRefused:
        return ""


def _has_probe_in_format(text: str, tool_format: ToolFormat) -> bool:
    if not tool_format.marker:  # then the same JSON could be the inside of some other format
        before, _, _ = text.rpartition(_JSON_NAME + _PROBE_NAME)
        if re.search("call|function", before[-_WRAPPER_CHARACTERS:], re.IGNORECASE):
            return False
    after_opening = _PROBE_NAME + tool_format.middle + json.dumps(_PROBE_ARGUMENTS)
    return any(opening + after_opening in text for opening in tool_format.openings)


def with_tools(tool_format: ToolFormat | None, messages: Messages, tools: Messages) -> tuple[Messages, Messages]:
    """Returns the messages and the tools as a template of this format is to get them."""
    if tool_format is GENERIC:
        return with_generic_tools(messages, tools), []
    if tool_format and tool_format.name == "mistral":
        return [_with_mistral_ids(message) for message in messages], tools
    return messages, tools


def _with_mistral_ids(message: dict[str, Any]) -> dict[str, Any]:
    if "tool_calls" in message:
        tool_calls = [one | {"id": _mistral_id(one.get("id"))} for one in message["tool_calls"]]
        return message | {"tool_calls": tool_calls}
    if message["role"] == "tool":
        return message | {"tool_call_id": _mistral_id(message.get("tool_call_id"))}
    return message


def _mistral_id(id_: object) -> str:
    """Mistral's templates refuse any id but one of nine letters and digits."""
    text = str(id_)
    if len(text) == _MISTRAL_ID_LENGTH and text.isascii() and text.isalnum():
        return text
    return hashlib.sha256(text.encode()).hexdigest()[:_MISTRAL_ID_LENGTH]
