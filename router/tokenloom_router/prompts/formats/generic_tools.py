"""Tools for a template that knows none: the system message describes them, and their results come from the user.

Small models are sensitive to every word here. Run `benchmarks/tool_calls.py` before and after changing one.
"""

import itertools
import json
from typing import Any

from tokenloom_router.prompts.templates.repairs import SYSTEM_ROLES, Message
from tokenloom_router.reply_format import Messages
from tokenloom_router.reply_format.tool_formats import GENERIC

_DEFAULT_PERSONA = "You are a helpful assistant. "
_TOOLS = "These tools are available:\n<tools>\n{tools}\n</tools>"
_EXAMPLE = GENERIC.write([{"function": {"name": "tool_name", "arguments": {"parameter": "value"}}}])
# With the two ways in the other order, a small model calls a tool for almost any message.
_RULES = f"""Reply in one of two ways.
1. If the message is small talk or a question of general knowledge, with a normal, helpful answer.
2. If a tool is relevant to it, with a call and nothing else:
{_EXAMPLE}"""

# A small model echoes a result that is in tags, and repeats its call unless it is told what comes next.
_RESULT = "The tool {name}has run, and returned:\n{content}"
_USE_RESULT = "Now answer in plain words, using this result."
_MAY_CALL_AGAIN = " Call a tool only if something else is still needed."

_GAP = "\n\n"


def with_generic_tools(messages: Messages, tools: Messages) -> Messages:
    """Returns messages that hold the tools and their results as text. Calls must be in their messages' text already.

    A turn's text does not depend on later turns, so each prompt begins with the one before it, and finds it cached.
    """
    next_step = _USE_RESULT + _MAY_CALL_AGAIN if tools else _USE_RESULT
    turns = [_turn(role, list(run), next_step) for role, run in itertools.groupby(messages, _speaker)]
    return _with_instructions(turns, tools) if tools else turns


def _speaker(message: Message) -> str:
    if message["role"] in SYSTEM_ROLES:
        return "system"
    return "user" if message["role"] == "tool" else str(message["role"])


def _turn(role: str, messages: Messages, next_step: str) -> Message:
    """Joins one speaker's messages, since many templates insist on alternation."""
    texts = [_text(message) for message in messages]
    if messages[-1]["role"] == "tool":  # otherwise the user says what comes next
        texts.append(next_step)
    return {"role": role, "content": _GAP.join(filter(None, texts))}


def _text(message: Message) -> str:
    if message["role"] != "tool":
        return str(message["content"])
    name = f"{message['name']} " if message.get("name") else ""
    return _RESULT.format(name=name, content=message["content"])


def _with_instructions(turns: Messages, tools: Messages) -> Messages:
    """Puts the client's system prompt between the tools and the rules.

    The tools then stay cached when that prompt changes, as it does if it has the date, and the rules are not far from
    the question.
    """
    listed = _TOOLS.format(tools="\n".join(_described(tool["function"]) for tool in tools))
    first, *others = turns
    if first["role"] == "system":
        return [first | {"content": _GAP.join([listed, first["content"], _RULES])}, *others]
    return [{"role": "system", "content": _DEFAULT_PERSONA + listed + _GAP + _RULES}, *turns]


def _described(function: dict[str, Any]) -> str:
    """Returns a tool as one line of JSON, less what schema generators add that tells a model nothing."""
    parameters = {key: value for key, value in function["parameters"].items() if key not in ("$schema", "title")}
    if parameters.get("additionalProperties") is False:
        del parameters["additionalProperties"]
    if isinstance(properties := parameters.get("properties"), dict):
        parameters["properties"] = {name: _without_plain_title(name, schema) for name, schema in properties.items()}
    described = function | {"parameters": parameters}
    return json.dumps({key: value for key, value in described.items() if value}, ensure_ascii=False)


def _without_plain_title(name: str, schema: object) -> object:
    """Drops a title that only repeats the property's name, as pydantic's do."""
    if isinstance(schema, dict) and schema.get("title") == name.replace("_", " ").title():
        return {key: value for key, value in schema.items() if key != "title"}
    return schema
