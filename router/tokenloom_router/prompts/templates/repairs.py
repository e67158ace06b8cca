"""Ways to rewrite a conversation into a shape that a strict chat template takes, without losing any of its text.

Each changes only the messages that have the shape it is for, and keeps their texts in order, since media are matched
with their marks by position. `limits.py` says which of them a template needs.
"""

import itertools
import json
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

Message = dict[str, Any]
Messages = list[Message]

SYSTEM_ROLES = ("system", "developer")
REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")  # clients and templates each use one of them
FILLER = "..."  # stands for a text that the template demands and that nobody wrote
NO_RESULT = "This call has no result."
_GAP = "\n\n"


def join_opening_systems(messages: Messages) -> Messages:
    """Makes one message of the system and developer messages at the start."""
    opening, rest = _split_opening(messages)
    return [_joined(opening), *rest] if opening else rest


def fold_systems_after(role: str, messages: Messages) -> Messages:
    """Moves each system message that follows this role, labelled, into the user's message or the result beside it.

    Moving it to the start would change the prompt's prefix. So would a new user's turn after a result, since many
    templates then drop the reasoning before it.
    """
    repaired: Messages = []
    waiting: Messages = []  # for the next message, since these cannot become part of the assistant's
    for message, systems in _with_followers(messages, SYSTEM_ROLES):
        if waiting and message["role"] == "assistant":
            repaired.append(_joined(waiting))
        elif waiting:
            message = _joined([*waiting, message], like=message)
        waiting = []
        reminders = [{"role": "user", "content": _labelled("system-reminder", system)} for system in systems]
        if message["role"] != role:
            repaired += [message, *systems]
        elif role == "assistant":
            repaired.append(message)
            waiting = reminders
        else:
            repaired.append(_joined([message, *reminders]))
    return [*repaired, _joined(waiting)] if waiting else repaired


def fold_system_into_first_user(messages: Messages) -> Messages:
    opening, rest = _split_opening(messages)
    if not opening:
        return messages
    if rest and rest[0]["role"] == "user":
        return [_joined([*opening, rest[0]], like=rest[0]), *rest[1:]]
    return [_joined(opening, like={"role": "user"}), *rest]


def fold_system_into_last_user(messages: Messages) -> Messages:
    """For templates that write the system prompt there themselves, but only if no other message follows."""
    opening, rest = _split_opening(messages)
    users = [index for index, message in enumerate(rest) if message["role"] == "user"]
    if not opening or not users or rest[-1]["role"] == "user":
        return messages
    last = users[-1]
    return [*rest[:last], _joined([*opening, rest[last]], like=rest[last]), *rest[last + 1 :]]


def wrap_arguments(kinds: tuple[type, ...], messages: Messages) -> Messages:
    """Makes an object of arguments that are of these types, such as the text of a call that was cut short."""

    def wrapped(call: Message) -> Message:
        arguments = call["function"]["arguments"]
        if not isinstance(arguments, kinds):
            return call
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": {"malformed_arguments": text}}}

    return [one | {"tool_calls": list(map(wrapped, one["tool_calls"]))} if _has_calls(one) else one for one in messages]


def fold_text_into_reasoning(messages: Messages) -> Messages:
    """For templates that take either text or reasoning before a call, and write both as reasoning."""

    def folded(message: Message) -> Message:
        if not (_has_calls(message) and message["content"] and message.get("reasoning")):
            return message
        return (
            message | dict.fromkeys(REASONING_KEYS, message["reasoning"] + _GAP + message["content"]) | {"content": ""}
        )

    return list(map(folded, messages))


def fill_empty(role: str, messages: Messages) -> Messages:
    def is_empty(message: Message) -> bool:
        return message["role"] == role and not _has_calls(message) and not (message["content"] or "").strip()

    return [message | {"content": FILLER} if is_empty(message) else message for message in messages]


def stray_results_as_user(roles: tuple[str, ...], messages: Messages) -> Messages:
    """Has the user report the results that follow these roles and not a call, as when a client trims its history."""
    repaired = []
    is_stray = "system" in roles  # the start counts as a system message
    for message in messages:
        if message["role"] != "tool":
            is_stray = message["role"] in roles and not _has_calls(message)
        elif is_stray:
            message = {"role": "user", "content": _labelled("tool-result", message)}
        repaired.append(message)
    return repaired


def split_parallel_calls(messages: Messages) -> Messages:
    """Gives each call a message of its own, followed by its result."""
    repaired: Messages = []
    for message, results in _with_followers(messages, ("tool",)):
        if len(message.get("tool_calls") or []) > 1:
            repaired += _one_by_one(message, results)
        else:
            repaired += [message, *results]
    return repaired


def answer_open_calls(messages: Messages) -> Messages:
    """Adds results where the conversation went on without any, as when the user interrupted a call."""
    repaired = []
    for message, results in _with_followers(messages, ("tool",)):
        if _has_calls(message) and not results and message is not messages[-1]:
            results = [_missing_result(call) for call in message["tool_calls"]]
        repaired += [message, *results]
    return repaired


def fold_user_into_result(messages: Messages) -> Messages:
    """For templates in which only the assistant may speak after a result."""
    repaired = []
    for message, users in _with_followers(messages, ("user",)):
        if message["role"] == "tool":
            repaired.append(_joined([message, *({"content": _labelled("user-message", user)} for user in users)]))
        else:
            repaired += [message, *users]
    return repaired


def join_neighbours(role: str, messages: Messages) -> Messages:
    """Makes one message of each run of messages that have this role and no calls."""
    repaired: Messages = []
    for is_joined, group in itertools.groupby(messages, lambda one: one["role"] == role and not _has_calls(one)):
        run = list(group)
        repaired += [_joined(run)] if is_joined else run
    return repaired


def join_calls_to_texts(messages: Messages) -> Messages:
    """Makes one message of each run of the assistant's messages that has a call."""
    repaired: Messages = []
    for role, group in itertools.groupby(messages, lambda message: message["role"]):
        run = list(group)
        repaired += [_joined(run)] if role == "assistant" and any(map(_has_calls, run)) else run
    return repaired


def separate_calls_from_texts(messages: Messages) -> Messages:
    """Lets the user speak between a text and a call, for templates that take a text as the end of the answer."""
    repaired = messages[:1]
    for previous, message in itertools.pairwise(messages):
        if previous["role"] == "assistant" and not _has_calls(previous) and _has_calls(message):
            repaired.append({"role": "user", "content": FILLER})
        repaired.append(message)
    return repaired


def begin_with_user(has_system: bool, messages: Messages) -> Messages:
    """Lets the user speak before the assistant does, in conversations that have a system prompt or those that don't."""
    opening, rest = _split_opening(messages)
    if bool(opening) != has_system or not rest or rest[0]["role"] == "user":
        return messages
    return [*opening, {"role": "user", "content": FILLER}, *rest]


def add_missing_user(messages: Messages) -> Messages:
    opening, rest = _split_opening(messages)
    if any(message["role"] == "user" for message in rest):
        return messages
    return [*opening, {"role": "user", "content": FILLER}, *rest]


def _has_calls(message: Message) -> bool:
    return bool(message.get("tool_calls"))


def _split_opening(messages: Messages) -> tuple[Messages, Messages]:
    """Returns the system and developer messages at the start, and the rest."""
    opening = list(itertools.takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages))
    return opening, messages[len(opening) :]


def _labelled(tag: str, message: Message) -> str:
    """Returns the message's text, marked so that the model can tell it from the message that it becomes part of."""
    text: str = message["content"] or ""
    if not text or text.startswith(f"<{tag}>"):
        return text
    return f"<{tag}>\n{text}\n</{tag}>"


def _joined(messages: Messages, like: Message | None = None) -> Message:
    """Returns one message with the texts, reasoning and calls of all. Its other fields are `like`'s, or the first's."""
    if len(messages) == 1 and not like:
        return messages[0]
    joined = (like or messages[0]) | {"content": _GAP.join(one["content"] for one in messages if one["content"])}
    if reasoning := _GAP.join(one["reasoning"] for one in messages if one.get("reasoning")):
        joined |= dict.fromkeys(REASONING_KEYS, reasoning)
    if calls := [call for one in messages for call in one.get("tool_calls") or []]:
        joined["tool_calls"] = calls
    return joined


def _with_followers(messages: Messages, roles: tuple[str, ...]) -> list[tuple[Message, Messages]]:
    """Pairs each message with those of these roles that directly follow it."""
    pairs: list[tuple[Message, Messages]] = []
    for message in messages:
        if message["role"] in roles and pairs:
            pairs[-1][1].append(message)
        else:
            pairs.append((message, []))
    return pairs


def _one_by_one(message: Message, results: Messages) -> Iterator[Message]:
    """The results keep their order, and each takes the call with its id, or else the first one left."""
    calls = message["tool_calls"]
    index_by_id = {str(call.get("id")): index for index, call in enumerate(calls)}
    left = OrderedDict(enumerate(calls))
    speaker = message  # only the first call has the text and the reasoning
    for result in results:
        if left:
            index = index_by_id.get(str(result.get("tool_call_id")), -1)
            call = left.pop(index) if index in left else left.popitem(last=False)[1]
            yield speaker | {"tool_calls": [call]}
            speaker = {"role": "assistant", "content": ""}
        yield result
    for call in left.values():
        yield speaker | {"tool_calls": [call]}
        speaker = {"role": "assistant", "content": ""}


def _missing_result(call: Message) -> Message:
    return {"role": "tool", "tool_call_id": call.get("id"), "name": call["function"]["name"], "content": NO_RESULT}
