"""The kinds of tools that only the Responses API has."""

import json

import pytest

from tests.router.dialects.responses.support import WEATHER, count, create, deltas, refusal, stream, user
from tests.support.tools import CITIES

CALLS = {"max_output_tokens": 200, "parallel_tool_calls": False, "chat_template_kwargs": {"enable_thinking": False}}


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": f"All about {name}.", "tools": list(tools)}


def constant(name, value):
    """A function whose one argument shows which definition a call was held to."""
    schema = {"type": "object", "properties": {"of": {"const": value}}, "required": ["of"]}
    return {"type": "function", "name": name, "parameters": schema}


@pytest.fixture(scope="module")
def calls(host):
    """Fields that favour quotes and closing brackets, so that the random model ends a call soon."""
    closers = [host.post("/tokenize", prompt=text).json()["tokens"][0] for text in ('"', "]", "}")]
    return CALLS | {"logit_bias": dict.fromkeys(map(str, closers), 100)}


COLLIDING = [
    constant("a__look", "top"),
    constant("look", "plain"),
    namespace("a", constant("look", "a")),
    namespace("b", constant("look", "b"), constant("only", "only")),
    namespace("functions", constant("look", "functions")),
    {"type": "web_search"},
]


@pytest.mark.parametrize(
    ("pointer", "name", "within", "value"),
    [
        ({"name": "look"}, "look", None, "plain"),
        ({"name": "a__look"}, "a__look", None, "top"),
        ({"name": "look", "namespace": "a"}, "look", "a", "a"),
        ({"name": "b.look"}, "look", "b", "b"),
        ({"name": "only"}, "only", "b", "only"),
        ({"name": "look", "namespace": "functions"}, "look", "functions", "functions"),
    ],
)
def test_a_call_comes_back_with_its_namespace(host, calls, pointer, name, within, value):
    events = stream(host, tools=COLLIDING, tool_choice={"type": "function"} | pointer, **calls)
    (call,) = events[-1]["response"]["output"]
    assert (call["name"], call.get("namespace"), json.loads(call["arguments"])) == (name, within, {"of": value})
    assert deltas(events, "function_call_arguments") == call["arguments"]
    assert [tool["type"] for tool in events[-1]["response"]["tools"]] == [tool["type"] for tool in COLLIDING]


def test_a_replayed_call_has_the_models_name_for_it_and_extends_the_first_prompt(host, calls):
    choice = {"type": "function", "name": "look", "namespace": "b"}
    first = create(host, tools=COLLIDING, tool_choice=choice, store=False, **calls)
    (call,) = first["output"]
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "Seen"}
    usage = create(host, input=[user("Hi"), call, result], tools=COLLIDING)["usage"]
    assert usage["input_tokens_details"]["cached_tokens"] >= first["usage"]["input_tokens"] - 40
    flat_call = call | {"name": "b__look", "namespace": None}
    assert count(host, input=[user("Hi"), flat_call, result], tools=COLLIDING) == usage["input_tokens"]


def test_allowed_tools_narrow_the_choice_and_leave_the_prompt(host, calls):
    allowed = [{"type": "web_search"}, {"type": "function", "name": "only"}]
    choice = {"type": "allowed_tools", "mode": "required", "tools": allowed}
    made = create(host, tools=COLLIDING, tool_choice=choice, **calls)
    assert [call["name"] for call in made["output"]] == ["only"]
    assert made["usage"]["input_tokens"] == create(host, tools=COLLIDING, **calls)["usage"]["input_tokens"]


def test_a_custom_tool_streams_input_that_fits_its_grammar(host, calls):
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "say \\"é\\"\\n" /[ab]{3}/'}
    tools = [namespace("notes", {"type": "custom", "name": "write", "format": grammar})]
    events = stream(host, tools=tools, tool_choice={"type": "custom", "name": "write"}, **calls)
    first = events[-1]["response"]
    (call,) = first["output"]
    assert (call["type"], call["name"], call["namespace"]) == ("custom_tool_call", "write", "notes")
    assert call["input"][:-3] == 'say "é"\n' and set(call["input"][-3:]) <= {"a", "b"}
    assert deltas(events, "custom_tool_call_input") == call["input"]
    result = {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "Done"}
    assert count(host, input=[result], tools=tools, previous_response_id=first["id"]) > first["usage"]["input_tokens"]


@pytest.mark.parametrize(
    ("tool", "field", "key"),
    [
        ({"type": "shell"}, "action", "commands"),
        ({"type": "local_shell"}, "action", "command"),
        ({"type": "apply_patch"}, "operation", "path"),
        ({"type": "tool_search", "execution": "client", "parameters": WEATHER["parameters"]}, "arguments", "city"),
    ],
    ids=lambda value: value["type"] if isinstance(value, dict) else "",
)
def test_a_built_in_tool_is_called_with_its_own_item(host, calls, tool, field, key):
    body = calls | {"tools": [tool], "tool_choice": "required"}
    (call,) = stream(host, **body)[-1]["response"]["output"]
    assert call["type"] == f"{tool['type']}_call" and key in call[field]
    cut = stream(host, **body | {"max_output_tokens": 12})[-1]["response"]
    assert (cut["status"], cut["output"]) == ("incomplete", [])


def test_a_deferred_tool_is_offered_once_a_search_finds_it_or_at_once_if_none_can(host, calls):
    search = {"type": "tool_search", "execution": "client"}
    deferred = WEATHER | {"defer_loading": True}
    assert count(host, input="Hi", tools=[search, deferred]) == count(host, input="Hi", tools=[search])
    hosted = [{"type": "tool_search"}, deferred]
    assert count(host, input="Hi", tools=hosted) == count(host, input="Hi", tools=[WEATHER])

    history = [
        user("Hi"),
        {"type": "tool_search_call", "call_id": "a", "execution": "client", "arguments": {"query": "rain"}},
        {"type": "tool_search_output", "call_id": "a", "execution": "client", "tools": [namespace("sky", deferred)]},
    ]
    choice = {"type": "function", "name": "weather"}
    (call,) = create(host, input=history, tools=[search], tool_choice=choice, **calls)["output"]
    assert call["namespace"] == "sky" and json.loads(call["arguments"])["city"] in CITIES


def test_items_change_the_tools(host):
    other = constant("other", 1)

    def length(update, tools):
        return count(host, input=[user("Hi"), {"type": "configuration_update", "tools": update}], tools=tools)

    only_other = count(host, input="Hi", tools=[other])
    assert length({"replace": [{"definition": other}]}, [WEATHER]) == only_other
    assert length({"remove": [{"type": "function", "name": "weather"}]}, [WEATHER, other]) == only_other
    assert length({"replace": [{"reference": {"type": "function", "name": "other"}}]}, [WEATHER, other]) == only_other
    assert count(host, input=[{"type": "additional_tools", "tools": [other]}, user("Hi")]) == only_other


def test_hosted_tools_leave_no_trace_and_their_credentials_are_not_repeated(host):
    mcp = {"type": "mcp", "server_label": "files", "authorization": "a secret", "headers": {"key": "a secret"}}
    made = create(
        host, tools=[{"type": "web_search"}, mcp, {"type": "shell", "environment": {"type": "container_auto"}}]
    )
    assert made["usage"]["input_tokens"] == count(host, input="Hi") and "a secret" not in str(made)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "forces `web_search`"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "`tool_choice` needs `tools`"),
        ({"tools": [WEATHER], "tool_choice": {"type": "function", "name": "rain"}}, "names `rain`"),
        ({"tools": [WEATHER | {"type": "functoin"}]}, "`tools.0` is not valid: a tool of type `functoin`"),
        ({"tools": [namespace("a", namespace("b"))]}, "`tools.0.tools.0` is not valid: a namespace holds only"),
        ({"tools": [namespace("a", {"type": "function"})]}, "`tools.0.tools.0.name` is required"),
        ({"tools": [namespace(name, *({"name": f"f{n}"} for n in range(600))) for name in "ab"]}, "1024"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(host, fields, named):
    assert named in refusal(host, **fields)["message"]
