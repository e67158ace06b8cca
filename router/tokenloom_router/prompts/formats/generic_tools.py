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
_AFTER_RESULTS = "Now answer in plain words, using this result. Call a tool only if something else is still needed."
# The grammar alone would not do: a model that wants to call and may not writes something close to a call.
_NO_MORE_CALLS = "Reply in plain words."
_NO_CALLS = "No tool is available now. Answer in plain words, from what you know."

_GAP = "\n\n"


def with_generic_tools(messages: Messages, tools: Messages, forbids_calls: bool) -> Messages:
    """Returns messages that hold the tools and their results as text. Calls must be in their messages' text already.

    A turn's text does not depend on later turns, so each prompt begins with the one before it, and finds it cached.
    `forbids_calls` changes only the end of the last turn.
    """
    runs = [list(run) for _, run in itertools.groupby(messages, _speaker)]
    after_results = _AFTER_RESULTS if tools else _NO_MORE_CALLS
    turns = [_turn(run, after_results if run[-1]["role"] == "tool" else "") for run in runs]
    if tools and forbids_calls and turns[-1]["role"] == "user":
        turns[-1] = _turn(runs[-1], _NO_MORE_CALLS if messages[-1]["role"] == "tool" else _NO_CALLS)
    return _with_instructions(turns, tools) if tools else turns


def _speaker(message: Message) -> str:
    if message["role"] in SYSTEM_ROLES:
        return "system"
    return "user" if message["role"] == "tool" else str(message["role"])


def _turn(messages: Messages, last_words: str) -> Message:
    """Joins one speaker's messages, since many templates insist on alternation."""
    texts = [*map(_text, messages), last_words]
    return {"role": _speaker(messages[0]), "content": _GAP.join(filter(None, texts))}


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
