"""Finds the shapes of conversation that a chat template refuses or loses text of, and the repair for each.

No template says what it takes, so each is tried once on small probes. A conversation that needs repairing then gets
all of the template's repairs, and not only those that it needs so far, so each turn is rewritten as the last one was.
"""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tokenloom_router.prompts.templates import repairs
from tokenloom_router.prompts.templates.repairs import REASONING_KEYS, SYSTEM_ROLES, Message, Messages

Repair = Callable[[Messages], Messages]
Render = Callable[[Messages], str]  # returns what the template makes of some messages, or nothing if it refuses them


class Limit(NamedTuple):
    repair: Repair
    probes: list[str]  # conversations, with a word for each message. Failing any of them calls for the repair.


# In the order in which they are applied: a repair may leave a shape that a later one is for.
LIMITS = [
    Limit(repairs.join_opening_systems, ["system system user", "system developer user", "developer system user"]),
    Limit(
        partial(repairs.fold_systems_after, "user"),
        ["system user system assistant user", "user developer assistant user", "user assistant user system"],
    ),
    Limit(
        partial(repairs.fold_systems_after, "assistant"),
        ["system user assistant system user", "user assistant developer user"],
    ),
    Limit(
        partial(repairs.fold_systems_after, "tool"),
        ["system user call result system assistant user", "user call result developer"],
    ),
    Limit(repairs.fold_system_into_first_user, ["system user"]),
    Limit(partial(repairs.stray_results_as_user, SYSTEM_ROLES), ["system result user", "result user"]),
    Limit(partial(repairs.stray_results_as_user, ("user",)), ["user result"]),
    Limit(
        partial(repairs.stray_results_as_user, ("assistant",)),
        ["user assistant result", "user assistant result assistant user"],
    ),
    Limit(partial(repairs.join_neighbours, "assistant"), ["user assistant assistant user"]),
    Limit(repairs.join_calls_to_texts, ["user assistant call result"]),
    Limit(repairs.separate_calls_from_texts, ["user assistant call result assistant user"]),
    Limit(partial(repairs.wrap_arguments, (str,)), ["user cut_call result"]),
    Limit(partial(repairs.wrap_arguments, (list, int, float)), ["user list_call result"]),
    Limit(repairs.fold_text_into_reasoning, ["user reasoned_call result"]),
    Limit(repairs.split_parallel_calls, ["user two_calls result second_result"]),
    Limit(repairs.answer_open_calls, ["user call user"]),
    Limit(repairs.fold_user_into_result, ["user call result user"]),
    Limit(partial(repairs.join_neighbours, "user"), ["user user"]),
    Limit(partial(repairs.fill_empty, "user"), ["empty_user"]),
    Limit(partial(repairs.fill_empty, "assistant"), ["user empty_assistant user"]),
    Limit(partial(repairs.begin_with_user, False), ["assistant user", "call result assistant user"]),
    Limit(partial(repairs.begin_with_user, True), ["system assistant user", "system call result assistant user"]),
    Limit(repairs.add_missing_user, ["system"]),
    Limit(repairs.fold_system_into_last_user, ["system user assistant"]),
]

PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "look",
        "description": "Looks.",
        "parameters": {"type": "object", "properties": {"at": {"type": "string", "description": "A thing."}}},
    },
}
_CALL_IDS = ("probe0001", "probe0002")  # Mistral's templates insist on nine letters and digits
_MARK = re.compile(r"Zebra\d+x")  # stands for a text that the template must keep


def needed_repairs(render: Render) -> list[Repair]:
    """Returns the repairs for the probes that the template fails even after the repairs before them."""
    needed: list[Repair] = []

    def render_repaired(messages: Messages) -> str:
        return render(apply_repairs(needed, messages))

    def passes(probe: str) -> bool:
        return any(_keeps_texts(render_repaired, probe_messages(probe, as_text)) for as_text in (False, True))

    if not passes("user"):
        return []
    takes_calls = passes("user call result")

    def applies(probe: str) -> bool:
        return takes_calls or "call" not in probe  # any other template gets calls as part of the messages' text

    for limit in LIMITS:
        if not all(passes(probe) for probe in limit.probes if applies(probe)):
            needed.append(limit.repair)
    return needed


def apply_repairs(needed: list[Repair], messages: Messages) -> Messages:
    for repair in needed:
        messages = repair(messages)
    return messages


def takes_shape(render: Render, messages: Messages) -> bool:
    """Tells whether the template keeps every text of a conversation of this shape, now and in its next turn.

    A repair that began only with the next turn would change the prompt's prefix then.
    """
    if not _keeps_texts(render, messages):
        return False
    return messages[-1]["role"] == "assistant" or _keeps_texts(render, messages + probe_messages("assistant user"))


def probe_messages(probe: str, arguments_as_text: bool = False) -> Messages:
    """Returns the messages that a probe's words stand for. Some templates take a call's arguments as JSON text."""
    return [_message(word, "{}" if arguments_as_text else {}) for word in probe.split()]


def _keeps_texts(render: Render, messages: Messages) -> bool:
    """Renders the messages with a mark in place of each text and of each call's arguments, and looks for the marks."""
    marks: list[str] = []

    def new_mark() -> str:
        marks.append(f"Zebra{len(marks)}x")
        return marks[-1]

    marked = []
    for message in messages:
        if message.get("tool_calls"):  # many templates leave out the text beside a call, by design
            message = message | {"tool_calls": [_marked_call(call, new_mark()) for call in message["tool_calls"]]}
        elif (message["content"] or "").strip():
            message = message | {"content": new_mark()}
        marked.append(message)
    prompt = render(marked)
    return bool(prompt) and set(marks) <= set(_MARK.findall(prompt))


def _marked_call(call: Message, mark: str) -> Message:
    """Returns the call with arguments of the same kind, which hold only the mark."""
    arguments: object
    match call["function"]["arguments"]:
        case dict():
            arguments = {"at": mark}
        case str(text) if text.endswith("}"):
            arguments = json.dumps({"at": mark})
        case str():
            arguments = '{"at": "' + mark
        case _:
            arguments = [mark]
    return call | {"function": call["function"] | {"arguments": arguments}}


def _message(word: str, arguments: object) -> Message:
    match word:
        case "call":
            return _calling(arguments)
        case "cut_call":
            return _calling("{")
        case "list_call":
            return _calling([])
        case "two_calls":
            return _calling(arguments, arguments)
        case "reasoned_call":
            return _calling(arguments) | {"content": "So"} | dict.fromkeys(REASONING_KEYS, "Hm")
        case "result":
            return _result(_CALL_IDS[0])
        case "second_result":
            return _result(_CALL_IDS[1])
        case "empty_user" | "empty_assistant":
            return {"role": word.removeprefix("empty_"), "content": ""}
    return {"role": word, "content": "Hi"}


def _calling(*each_calls_arguments: object) -> Message:
    calls = [
        {"id": id_, "type": "function", "function": {"name": "look", "arguments": arguments}}
        for id_, arguments in zip(_CALL_IDS, each_calls_arguments, strict=False)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _result(call_id: str) -> Message:
    return {"role": "tool", "tool_call_id": call_id, "name": "look", "content": "Seen"}
