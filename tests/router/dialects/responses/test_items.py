"""Every type in OpenAI's client is read, passed over or refused by name. A new release's new types fail here."""

import base64
import collections.abc
from typing import Annotated, Literal, Required, Union, get_args, get_origin

import pytest
from openai.types.responses import ResponseInputItemParam, ToolParam, response_create_params
from typing_extensions import get_type_hints, is_typeddict

from tests.router.dialects.responses.support import WEATHER, count, create, refusal, user

TEXT = "lighthouse"  # in every field that takes any text


def samples(kind):
    """Returns values of one of the client's types, with its required fields: enough to take every union's branch."""
    origin = get_origin(kind)
    arguments = get_args(kind)
    if origin in (Required, Annotated):
        return samples(arguments[0])
    if origin is Union:
        return [value for branch in arguments for value in samples(branch)]
    if origin is Literal:
        return list(arguments)
    if origin is dict:
        return [{}]
    if origin is not None and (origin is list or issubclass(origin, collections.abc.Iterable | collections.abc.Sized)):
        return [[value] for value in samples(arguments[0])]
    if not is_typeddict(kind):
        return [{str: TEXT, int: 1, float: 1.0, bool: False, object: {}, type(None): None}[kind]]
    hints = get_type_hints(kind, include_extras=True)
    fields = {name: samples(hint) for name, hint in hints.items() if get_origin(hint) is Required or name == "type"}
    first = {name: values[0] for name, values in fields.items()}
    return [first] + [first | {name: value} for name, values in fields.items() for value in values[1:]]


def by_type(values):
    grouped = collections.defaultdict(list)
    for value in values:
        grouped[value["type"] or "item_reference"].append(value)
    return grouped


ITEMS = by_type(samples(ResponseInputItemParam))
REFUSED = {"compaction", "compaction_trigger", "item_reference", "video_read_call", "video_read_call_output"}
PASSED_OVER = {"mcp_list_tools", "mcp_approval_request", "mcp_approval_response", "reasoning_deadline"}
# These tell the model something only through fields that are optional, or in some of their forms.
OPTIONAL_CONTENT = {
    "additional_tools": {"tools": [WEATHER]},
    "code_interpreter_call": {"outputs": [{"type": "logs", "logs": TEXT}]},
    "configuration_update": {"tools": {"add": [{"definition": WEATHER}]}},
    "file_search_call": {"results": [{"text": TEXT}]},
    "image_generation_call": {"result": "AAAA"},
    "mcp_call": {"output": TEXT},
    "web_search_call": {"results": [{"type": "text_result", "snippet": TEXT}]},
}


def around(*items):
    return [user("Hi"), {"role": "assistant", "content": "Hello"}, *items, user("Go on")]


def test_the_walk_finds_the_types():
    assert len(ITEMS) > 35 and ITEMS.keys() >= REFUSED | PASSED_OVER | OPTIONAL_CONTENT.keys()


@pytest.mark.parametrize("kind", ITEMS)
def test_every_item_in_a_history(host, kind):
    without = count(host, input=around())
    for item in ITEMS[kind]:
        if kind in REFUSED:
            error = refusal(host, input=around(item))
            assert error["param"] == "input.2" and f"`{kind}`" in error["message"]
        elif kind in PASSED_OVER:
            assert count(host, input=around(item)) == without
        elif is_unreadable_instruction(item):
            assert refusal(host, input=around(item))["param"].startswith("input")
        else:
            history = around(item, {"role": "assistant", "content": "Well"})
            with_content = around(item | OPTIONAL_CONTENT.get(kind, {}), {"role": "assistant", "content": "Well"})
            assert count(host, input=history) >= without
            assert count(host, input=with_content) > count(host, input=around({"role": "assistant", "content": "Well"}))


def is_unreadable_instruction(item):
    is_instruction = item["type"] == "message" and item["role"] in ("system", "developer")
    return is_instruction and isinstance(item["content"], list) and "text" not in item["content"][0]


MESSAGES = [item for item in ITEMS["message"] if isinstance(item["content"], list)]
PARTS = by_type(item["content"][0] for item in MESSAGES)


@pytest.mark.parametrize("kind", PARTS)
def test_every_part_in_the_newest_message_is_read_or_refused(host, kind):
    """This model reads only text."""
    for part in PARTS[kind]:
        if kind in ("input_text", "output_text", "refusal"):
            assert count(host, input=[user([part])]) == count(host, input=TEXT)
        else:
            error = refusal(host, input=[user([part])])
            assert error["param"].startswith("input") and "is not valid" not in error["message"]


def test_a_file_of_text_is_read(host):
    text = "A long story. " * 20
    data = f"data:text/plain;base64,{base64.b64encode(text.encode()).decode()}"
    part = {"type": "input_file", "filename": "story.txt", "file_data": data}
    assert count(host, input=[user([part])]) >= count(host, input=text)


def test_every_tool_is_accepted(host):
    run_by_client = {"function", "custom", "namespace", "shell", "local_shell", "apply_patch"}
    without = count(host, input="Hi")
    for tool in samples(ToolParam):
        assert (count(host, input="Hi", tools=[tool]) > without) == (tool["type"] in run_by_client), tool


CALL = {"type": "function_call", "call_id": "a", "name": "weather", "arguments": '{"city": "Paris"}'}
RESULT = {"type": "function_call_output", "call_id": "a", "output": '{"degrees": 31}'}
CHAT_CALL = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": CALL["arguments"]}}


@pytest.mark.parametrize(
    "items",
    [
        [CALL | {"arguments": {"city": "Paris"}}, RESULT | {"output": {"degrees": 31}}],
        [CALL | {"namespace": None, "status": None}, RESULT | {"output": [{"type": "text", "text": RESULT["output"]}]}],
        [
            {"role": "assistant", "content": None, "tool_calls": [CHAT_CALL]},
            {"role": "tool", "tool_call_id": "a", "content": RESULT["output"]},
        ],
        [{"type": "reasoning", "summary": [], "content": None, "encrypted_content": "another server's"}, CALL, RESULT],
        [{"type": "other"}, {"type": "context_compaction"}, {"type": "web_search_call"}, CALL, RESULT],
    ],
)
def test_the_spellings_of_gateways_and_codex_mean_the_same(host, items):
    assert count(host, input=[user("Hi"), *items]) == count(host, input=[user("Hi"), CALL, RESULT])


@pytest.mark.parametrize(("output", "text"), [([{"a": 1}], '[{"a": 1}]'), ([1, 2], "[1, 2]"), (["a", "b"], "a\nb")])
def test_a_tool_may_return_a_list(host, output, text):
    assert count(host, input=[CALL, RESULT | {"output": output}]) == count(
        host, input=[CALL, RESULT | {"output": text}]
    )


def test_a_part_that_only_chat_knows_is_read_as_there(host):
    said = {"role": "assistant", "content": [{"type": "thinking", "thinking": TEXT}]}
    thought = {"type": "reasoning", "content": TEXT}
    assert count(host, input=[user("Hi"), said, user("So?")]) == count(host, input=[user("Hi"), thought, user("So?")])


def test_a_tool_whose_type_is_null_is_a_function(host):
    assert count(host, input="Hi", tools=[WEATHER | {"type": None}]) == count(host, input="Hi", tools=[WEATHER])


def test_codex_items_that_have_content(host):
    plain = count(host, input=TEXT)
    message = {"type": "agent_message", "author": "a", "content": [{"type": "input_text", "text": TEXT}]}
    for item in (message, {"type": "function_call_output", "name": "notify", "output": TEXT}):
        assert count(host, input=[item]) > plain
    sealed = {"type": "context_compaction", "encrypted_content": "AAAA"}
    assert "decrypt" in refusal(host, input=[sealed, user("Hi")])["message"]
    assert "type `telegram` cannot be read" in refusal(host, input=[{"type": "telegram"}])["message"]


FIELDS = get_type_hints(response_create_params.ResponseCreateParamsBase)
REFUSED_FIELDS = {"context_management", "conversation", "moderation", "previous_response_id", "prompt"}
TESTED_APART = {"input", "max_output_tokens", "model", "tools", "tool_choice"}


@pytest.mark.parametrize("name", sorted(FIELDS.keys() - TESTED_APART))
def test_every_field_is_accepted_or_refused_by_name(host, name):
    hint = get_type_hints(response_create_params.ResponseCreateParamsBase, include_extras=True)[name]
    for value in samples(hint):
        if value and name in REFUSED_FIELDS:
            assert refusal(host, **{name: value})["param"] == name
        else:
            create(host, **{name: value})
