"""Finds the shapes of conversation that a chat template refuses or loses text of, and the repair for each.

No template says what it takes, so each is tried once on small probes. A conversation is then repaired by what the
template is, and not by whether this very conversation fails, so each turn is rewritten as the one before it was.
"""

import json
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tokenloom_router.prompts import repairs
from tokenloom_router.prompts.repairs import REASONING_KEYS, SYSTEM_ROLES, Message, Messages

Repair = Callable[[Messages], Messages]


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
    Limit(partial(repairs.stray_results_as_user, SYSTEM_ROLES), ["system result user"]),
    Limit(partial(repairs.stray_results_as_user, ("user",)), ["user result"]),
    Limit(partial(repairs.stray_results_as_user, ("assistant",)), ["user assistant result"]),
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
    Limit(partial(repairs.begin_with_user, False), ["assistant user"]),
    Limit(partial(repairs.begin_with_user, True), ["system assistant user"]),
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
_SECOND_CALLS_TEXT = "Okapi"
_CALL_IDS = ("probe0001", "probe0002")  # Mistral's templates insist on nine letters and digits


def needed_repairs(render: Callable[[Messages], str]) -> list[Repair]:
    """`render` returns what the template makes of some messages, or nothing if it refuses them."""

    def passes(probe: str) -> bool:
        return any(_keeps_texts(render, probe, arguments_as_text) for arguments_as_text in (False, True))

    if not passes("user"):
        return []
    takes_calls = passes("user call result")

    def applies(probe: str) -> bool:
        return takes_calls or "call" not in probe  # any other template gets calls as part of the messages' text

    return [limit.repair for limit in LIMITS if not all(map(passes, filter(applies, limit.probes)))]


def probe_messages(probe: str, arguments_as_text: bool = False) -> Messages:
    return [_message(word, _text(index), arguments_as_text) for index, word in enumerate(probe.split())]


def _keeps_texts(render: Callable[[Messages], str], probe: str, arguments_as_text: bool) -> bool:
    words = probe.split()
    expected = [_text(index) for index, word in enumerate(words) if not word.startswith("empty_")]
    if "two_calls" in words:
        expected.append(_SECOND_CALLS_TEXT)
    prompt = render(probe_messages(probe, arguments_as_text))
    return bool(prompt) and all(text in prompt for text in expected)


def _text(index: int) -> str:
    return f"Zebra{index}"


def _message(word: str, text: str, arguments_as_text: bool) -> Message:
    """Returns the message that a word of a probe stands for, with `text` where the template must keep it."""

    def call(index: int, value: str) -> Message:
        arguments = json.dumps({"at": value}) if arguments_as_text else {"at": value}
        return _call(index, arguments)

    calling = {"role": "assistant", "content": ""}
    match word:
        case "call":
            return calling | {"tool_calls": [call(0, text)]}
        case "cut_call":
            return calling | {"tool_calls": [_call(0, '{"at": "' + text)]}
        case "list_call":
            return calling | {"tool_calls": [_call(0, [text])]}
        case "two_calls":
            return calling | {"tool_calls": [call(0, text), call(1, _SECOND_CALLS_TEXT)]}
        case "reasoned_call":
            return calling | {"tool_calls": [call(0, text)], "content": "So"} | dict.fromkeys(REASONING_KEYS, "Hm")
        case "result" | "second_result":
            id_ = _CALL_IDS[word == "second_result"]
            return {"role": "tool", "tool_call_id": id_, "name": "look", "content": text}
        case "empty_user" | "empty_assistant":
            return {"role": word.removeprefix("empty_"), "content": ""}
    return {"role": word, "content": text}


def _call(index: int, arguments: object) -> Message:
    return {"id": _CALL_IDS[index], "type": "function", "function": {"name": "look", "arguments": arguments}}
