"""Custom tools, `allowed_tools`, the older `functions`, and sloppy tools, through OpenAI's client."""

import json
import re

import openai
import pytest

from tests.support.tools import CITIES, PLACE, QUESTION, TOOLS, WEATHER
from tokenloom_router.dialects.openai.tools import FunctionTool
from tokenloom_router.prompts.templates.chat_template import ChatTemplate, TemplateRefused

NOTE = 'start: line~2\nline: "say \\"" /[a-z]{1,5}/ "\\"" LF\n%import common.LF'
NOTE_FORMAT = {"type": "grammar", "grammar": {"syntax": "lark", "definition": NOTE}}
CUSTOM = {"type": "custom", "custom": {"name": "note", "description": "Takes a note.", "format": NOTE_FORMAT}}
NAMED_CUSTOM = {"type": "custom", "custom": {"name": "note"}}


def create(server, **fields):
    fields = {"model": "tgi", "messages": QUESTION, "temperature": 0, "max_tokens": 60} | fields
    return server.openai.chat.completions.create(**fields)


def allowed(mode, *tools):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(tools)}}


def test_a_custom_call_whole_streamed_and_in_a_history(server):
    fields = {"tools": [*TOOLS, CUSTOM], "tool_choice": NAMED_CUSTOM}
    message = create(server, **fields).choices[0].message
    (call,) = message.tool_calls
    assert (call.type, call.custom.name) == ("custom", "note")
    assert re.fullmatch('(say "[a-z]{1,5}"\n){2}', call.custom.input)

    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in create(server, **fields, stream=True):
        state.handle_chunk(chunk)
    (streamed,) = state.current_completion_snapshot.choices[0].message.tool_calls
    assert streamed.to_dict(warnings=False)["custom"] == call.custom.to_dict()

    history = [*QUESTION, message.to_dict(), {"role": "tool", "tool_call_id": call.id, "content": "Noted."}]
    prompt = server.post("/chat_tokenize", messages=history, tools=[CUSTOM]).json()["templated_text"]
    assert json.dumps({"input": call.custom.input}) in prompt
    assert "%import common.LF" in prompt and "x-grammar" not in prompt


def test_allowed_tools_narrow_the_choice_and_leave_the_prompt(server):
    fields = {"tools": [*TOOLS, CUSTOM], "parallel_tool_calls": False}
    clock = {"type": "function", "function": {"name": "weather_clock"}}
    replies = [create(server, **fields, tool_choice=allowed("required", tool)) for tool in (clock, NAMED_CUSTOM)]
    first, second = (reply.choices[0].message.tool_calls[0] for reply in replies)
    assert (first.function.name, second.custom.name) == ("weather_clock", "note")
    assert replies[0].choices[0].finish_reason == "tool_calls"
    neither = create(server, **fields, tool_choice=allowed("auto"), max_tokens=5)
    assert neither.choices[0].message.tool_calls is None
    assert len({reply.usage.prompt_tokens for reply in [*replies, neither]}) == 1


def test_the_older_functions(server):
    fields = {"functions": [WEATHER], "function_call": {"name": "weather"}}
    message = create(server, **fields).choices[0].message
    call = message.function_call
    assert (message.tool_calls, call.name) == (None, "weather") and json.loads(call.arguments)["city"] in CITIES
    pieces = [chunk.choices[0].delta.function_call for chunk in create(server, **fields, stream=True)]
    assert "".join(piece.arguments for piece in pieces if piece) == call.arguments
    history = [*QUESTION, message.to_dict(), {"role": "function", "name": "weather", "content": "It is 31 degrees."}]
    assert (
        "31" in create(server, messages=history, functions=[WEATHER], function_call="none").choices[0].message.content
    )


def test_odd_tools_do_not_fail_the_request(server):
    tools = [
        {"type": "function", "function": {"name": "@files/read", "parameters": {"type": "dict", "required": None}}},
        {"type": "function", "function": {"name": "weather", "description": ["An", "older one"], "parameters": []}},
        {"name": "weather", "input_schema": PLACE},
    ]
    (call,) = create(server, tools=tools, tool_choice="weather").choices[0].message.tool_calls
    assert json.loads(call.function.arguments)["city"] in CITIES


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": TOOLS, "tool_choice": allowed("auto", NAMED_CUSTOM)}, "not in `tools`: note"),
        ({"tools": TOOLS, "tool_choice": allowed("required")}, "allows no tool"),
        ({"tools": TOOLS, "functions": [WEATHER]}, "`functions` cannot be used together"),
        ({"function_call": {"name": "f"}}, "`function_call` needs `functions`"),
        ({"tools": [{"type": "custom", "custom": {"name": "f", "format": {"type": "grammar"}}}]}, "format.*syntax"),
        ({"tools": [{"function": {"name": "f", "strict": True, "parameters": {"not": PLACE}}}]}, "the tool `f`.*not"),
    ],
)
def test_refusals(server, fields, named):
    with pytest.raises(openai.BadRequestError, match=named):
        create(server, **fields)


SIGNATURES = (
    "{% for tool in tools or [] %}{{ tool.function.name }}("
    "{% for name, one in tool.function.parameters.properties.items() %}"
    "{{ name + ': ' + one.type + ' = ' + one.get('default', '?') + ' # ' + one.description }}"
    "{% endfor %}){% endfor %}"
    "{% for m in messages %}{{ raise_exception('No.') if m.content == 'bad' else m.content }}{% endfor %}"
)


def test_a_template_gets_a_simpler_form_of_just_the_tools_that_it_fails_on():
    template = ChatTemplate(SIGNATURES, {})
    arguments = {
        "fine": {"type": "string", "description": "Text.", "default": "x"},
        "odd": {"type": ["null", "integer"]},
    }
    tools = [
        FunctionTool(name=name, parameters={"properties": {"a": one}}).for_template() for name, one in arguments.items()
    ]
    tools.append(FunctionTool(name="bare", parameters={"type": "object"}).for_template())
    assert template.render([{"role": "user", "content": "Hi"}], {"tools": tools}) == (
        'fine(a: string = x # Text.)odd(a: integer = ? # JSON schema: {"type": ["null", "integer"]})bare()Hi'
    )
    for given in (tools, [1], "text"):
        with pytest.raises(TemplateRefused):
            template.render([{"role": "user", "content": "bad"}], {"tools": given})
