"""How models write tool calls, which way a chat template has, and how it wants to be told of tools."""

import functools
import hashlib
import itertools
import json
import re
from dataclasses import replace
from typing import Any

from tokenloom_router.prompts.chat_template import ChatTemplate, TemplateRefused
from tokenloom_router.reply_format import CallFormat, Messages

_NAME, _ARGUMENTS = '{"name": "', '", "arguments": '
_BEGIN, _END = f"<tool_call>\n{_NAME}", "}\n</tool_call>"
_LLAMA_OPENINGS = tuple(a + b for a in ("", "<|python_tag|>") for b in (_NAME, '{"type": "function", "name": "'))
_CALLS = "[TOOL_CALLS]"

HERMES = CallFormat("hermes", "<tool_call>", (_BEGIN,), _ARGUMENTS, f"{_END}\n{_BEGIN}", _END)
GENERIC = replace(HERMES, name="generic")
FORMATS = [
    HERMES,
    CallFormat("mistral", _CALLS, (f"{_CALLS}[{_NAME}", f"{_CALLS} [{_NAME}"), _ARGUMENTS, "}, " + _NAME, "}]"),
    CallFormat("mistral", _CALLS, (_CALLS,), "[ARGS]", _CALLS, ""),
    CallFormat("llama3_json", "", _LLAMA_OPENINGS, '", "parameters": ', None, "}"),
]

_INSTRUCTIONS = """You can call these tools:

{tools}

To call one, write the following. Its result comes in the next message. If no tool is needed, just answer.
{opening}the tool's name{middle}{{its arguments, as JSON}}{closing}"""


@functools.cache
def call_format(template: ChatTemplate, wanted: str) -> CallFormat | None:
    """Found by having the template write a call. None if it has a way that is not known here."""
    if wanted == "generic":
        return GENERIC
    name, id_, parameters = "probe_tool", "probe0001", {"type": "object", "properties": {"x": {"type": "integer"}}}
    tools = [{"type": "function", "function": {"name": name, "description": "A probe.", "parameters": parameters}}]
    call = {"id": id_, "type": "function", "function": {"name": name, "arguments": {"x": 1}}}
    messages: Messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "", "tool_calls": [call]}]

    def rendered(count: int) -> str:
        try:
            return template.render(messages[:count], {"tools": tools, "add_generation_prompt": False})
        except TemplateRefused:
            return ""

    knows_tools = name in rendered(1)
    text = rendered(2).replace(f"[CALL_ID]{id_}", "")  # Mistral's models read ids, but do not write them
    candidates = [one for one in FORMATS if wanted in ("auto", one.name)]
    for one in candidates:
        # Without a marker, the same JSON could be the inside of some other format.
        is_alone = one.marker or not re.search(r"call|function", text.rpartition(_NAME + name)[0][-12:], re.IGNORECASE)
        if knows_tools and is_alone and any(f'{start}{name}{one.middle}{{"x": 1}}' in text for start in one.openings):
            return one
    if wanted != "auto":
        return candidates[0] if knows_tools else GENERIC
    return None if knows_tools or re.search("tool_call|function_call", template.source) else GENERIC


def with_tools(form: CallFormat | None, messages: Messages, tools: Messages) -> tuple[Messages, Messages]:
    """The messages and the tools that a template of this format is to get."""
    if form is GENERIC:
        return _as_plain_text(messages, tools), []
    if form and form.name == "mistral":
        return list(map(_with_short_ids, messages)), tools
    return messages, tools


def _with_short_ids(message: dict[str, Any]) -> dict[str, Any]:
    def short(id_: object) -> str:
        text = str(id_)
        return text if re.fullmatch("[a-zA-Z0-9]{9}", text) else hashlib.sha256(text.encode()).hexdigest()[:9]

    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": short(call.get("id"))} for call in message["tool_calls"]]}
    return message | {"tool_call_id": short(message.get("tool_call_id"))} if message["role"] == "tool" else message


def _as_plain_text(messages: Messages, tools: Messages) -> Messages:
    def text(message: dict[str, Any]) -> str:
        if message["role"] == "tool":
            return f"<tool_response>\n{message['content']}\n</tool_response>"
        calls = message.get("tool_calls")
        return "\n".join(filter(None, [message["content"], calls and GENERIC.write(calls)]))

    plain = []  # results are the user's, in one message with what the user says next, as many templates insist
    for role, group in itertools.groupby(messages, lambda m: "user" if m["role"] == "tool" else m["role"]):
        plain.append({"role": role, "content": "\n".join(map(text, group))})
    if tools:  # not as a new system message, which some templates refuse
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        about = _INSTRUCTIONS.format(tools=listed, opening=_BEGIN, middle=_ARGUMENTS, closing=_END)
        first = next((message for message in plain if message["role"] != "assistant"), plain[0])
        first["content"] = f"{about}\n\n{first['content']}"
    return plain
