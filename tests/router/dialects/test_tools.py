"""Tools and reasoning on chat, Responses and Messages, through their own clients."""

import json
from typing import Literal

import anthropic
import openai
import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.support.server import Server, sse_events
from tests.support.tools import CITIES, IDS, PLACE, QUESTION, TEMPLATES, TOOLS, WEATHER, bias, save_tool_model

NAMED = {"type": "function", "function": {"name": "weather"}}
RESULT = "It is 31 degrees and sunny in Paris."
CLAUDE_TOOL = {"name": "weather", "description": WEATHER["description"], "input_schema": PLACE}
PARIS = {"city": "Paris"}

both_ways = pytest.mark.parametrize("stream", [False, True])


class Capital(BaseModel):
    """The capital that was asked for."""

    city: Literal["Paris", "Rome"]
    is_large: bool


def chat(server, stream=False, extra=None, **fields):
    fields = {"model": "tgi", "messages": QUESTION, "temperature": 0, "max_tokens": 90, "extra_body": extra} | fields
    if not stream:
        return server.openai.chat.completions.create(**fields).choices
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in server.openai.chat.completions.create(**fields, stream=True):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.choices


def respond(server, stream=False, **fields):
    fields = {"model": "tgi", "temperature": 0, "max_output_tokens": 90} | fields
    if not stream:
        return server.openai.responses.create(**fields)
    with server.openai.responses.stream(**fields) as events:
        return list(events)[-1].response


def claude(server, key="none"):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0)


def message(server, stream=False, extra=None, **fields):
    extra = {"temperature": 0} | (extra or {})
    fields = {"model": "tgi", "messages": QUESTION, "max_tokens": 90, "extra_body": extra} | fields
    with claude(server) as client:
        if not stream:
            return client.messages.create(**fields)
        with client.messages.stream(**fields) as events:
            return events.get_final_message()


def calls_of(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or []]


def prompt_of(server, **body):
    return server.post("/chat_tokenize", **body).json()["templated_text"]


@both_ways
def test_two_turns_of_chat(server, stream):
    (first,) = chat(server, stream, tools=TOOLS[:1], tool_choice="required", parallel_tool_calls=False)
    assert (calls_of(first), first.finish_reason, first.message.content or None) == (
        [("weather", PARIS)],
        "tool_calls",
        None,
    )
    result = {"role": "tool", "tool_call_id": first.message.tool_calls[0].id, "content": RESULT}
    history = [*QUESTION, first.message.model_dump(exclude_none=True), result]
    assert "31" in chat(server, stream, messages=history, tools=TOOLS[:1], tool_choice="none")[0].message.content
    prompt = prompt_of(server, messages=history, tools=TOOLS)
    assert WEATHER["description"] in prompt and '"arguments": {"city": "Paris"}' in prompt and RESULT in prompt
    counts = [server.post("/tokenize", messages=history, tools=tools).json()["count"] for tools in ([], TOOLS)]
    assert counts[0] < counts[1] == server.post("/tokenize", prompt=prompt).json()["count"]


def test_a_call_counts_only_if_it_is_whole(server):
    extra = {"stop_token_ids": [2], "parallel_tool_calls": False}
    (whole,) = chat(server, extra=extra, tools=TOOLS[:1], tool_choice="required")
    assert whole.finish_reason == "tool_calls"
    tools = [{"type": "function", **WEATHER}]
    cut = respond(server, input=QUESTION, tools=tools, tool_choice="required", extra_body={"stop": ["Paris"]})
    assert (cut.status, cut.output[0].status) == ("incomplete", "incomplete")


@both_ways
def test_two_turns_of_responses(server, stream):
    tools, choice = [{"type": "function", **WEATHER}], {"type": "function", "name": "weather"}
    (call,) = respond(server, stream, input=QUESTION, tools=tools, tool_choice=choice).output
    assert (call.type, call.name, json.loads(call.arguments)) == ("function_call", "weather", PARIS)
    history = [*QUESTION, call, {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}]
    assert "31" in respond(server, stream, input=history, tools=tools, tool_choice="none").output_text


@both_ways
def test_two_turns_of_messages(server, stream):
    first = message(server, stream, tools=[CLAUDE_TOOL], tool_choice={"type": "tool", "name": "weather"})
    (call,) = first.content
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "weather", PARIS)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    history = [*QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    asked = {"messages": history, "tools": [CLAUDE_TOOL], "tool_choice": {"type": "none"}}
    second = message(server, stream, **asked)
    assert "31" in second.content[0].text
    count = claude(server).messages.count_tokens(model="tgi", **asked).input_tokens
    assert count == second.usage.input_tokens + second.usage.cache_read_input_tokens


@pytest.mark.parametrize("options", [{}, {"use_responses_api": True, "streaming": True}], ids=str)
def test_langchain(server, options):
    model = ChatOpenAI(
        base_url=f"{server.url}/v1", api_key="none", model="tgi", temperature=0, max_tokens=90, **options
    )
    history = [HumanMessage(QUESTION[0]["content"])]
    first = model.bind_tools(TOOLS[:1], tool_choice="weather").invoke(history)
    assert [(call["name"], call["args"]) for call in first.tool_calls] == [("weather", PARIS)]
    history += [first, ToolMessage(RESULT, tool_call_id=first.tool_calls[0]["id"])]
    assert "31" in model.bind_tools(TOOLS[:1], tool_choice="none").invoke(history).text
    assert isinstance(model.with_structured_output(Capital).invoke("The capital of France?"), Capital)


def test_each_client_parses_a_pydantic_model(server):
    asked, client = [{"role": "user", "content": "The capital of France, as JSON?"}], server.openai
    parsed = [
        client.chat.completions.parse(model="tgi", messages=asked, response_format=Capital).choices[0].message.parsed,
        client.responses.parse(model="tgi", input=asked, text_format=Capital).output_parsed,
        claude(server).messages.parse(model="tgi", messages=asked, max_tokens=200, output_format=Capital).parsed_output,
    ]
    tool = openai.pydantic_function_tool(Capital)
    reply = client.chat.completions.parse(model="tgi", messages=asked, tools=[tool], tool_choice="Capital")
    parsed.append(reply.choices[0].message.tool_calls[0].function.parsed_arguments)
    assert list(map(type, parsed)) == [Capital] * 4


def test_the_three_dialects_give_one_answer(server):
    brief = "Be brief."
    answer = chat(server, messages=[{"role": "system", "content": brief}, *QUESTION], max_tokens=6)[0].message.content
    response = respond(server, instructions=brief, input=QUESTION[0]["content"], max_output_tokens=6)
    assert (response.output_text, response.status, response.output[0].status) == (answer, "incomplete", "incomplete")
    reply = message(
        server, system=[{"type": "text", "text": brief, "cache_control": {"type": "ephemeral"}}], max_tokens=6
    )
    assert (reply.content[0].text, reply.stop_reason, reply.usage.output_tokens) == (answer, "max_tokens", 6)


@both_ways
def test_messages_prefill_and_stop_sequences(server, stream):
    counting = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "1, 2, 3, 4,"}]
    reply = message(server, stream, messages=counting, stop_sequences=["7"])
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (" 5, 6, ", "stop_sequence", "7")


def function(**fields):
    return [{"type": "function", "function": {"name": "f"} | fields}]


IMAGE = [{"role": "user", "content": [{"type": "image", "source": {}}]}]
BAD_SCHEMA = {"type": "json_schema", "schema": {"type": "strng"}}
PREFILLED = [*QUESTION, {"role": "assistant", "content": "{"}]
CALLED = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]}


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        ("chat/completions", {"tool_choice": "required"}, "`tool_choice` needs `tools`"),
        ("chat/completions", {"tools": function(), "tool_choice": NAMED}, "`tool_choice` names a tool"),
        ("chat/completions", {"tools": function() * 1025}, "1024"),
        ("chat/completions", {"tools": function(name='a"b')}, "`tools.0.function.name`"),
        ("chat/completions", {"tools": function(parameters={"type": "string"}, strict=True)}, "strict tool `f`"),
        ("chat/completions", {"tools": function(parameters={"required": None}, strict=True)}, "`tools` can"),
        ("chat/completions", {"tools": TOOLS, "guided_json": "{"}, "`guided_json` is not valid JSON"),
        ("chat/completions", {"tools": TOOLS, "structural_tag": {}}, "`structural_tag` could not be told"),
        ("responses", {"text": {"format": BAD_SCHEMA}}, "`text.format` cannot be enforced"),
        ("responses", {"text": {"format": {"type": "json_schema"}}}, "`text.format`"),
        ("messages", {"max_tokens": None}, "`max_tokens` is required"),
        ("messages", {"messages": IMAGE}, "`messages.0.content.0.source`"),
        ("messages", {"messages": [*QUESTION, CALLED]}, "`tool_result`"),
        ("messages", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        ("messages", {"messages": PREFILLED, "output_config": {"format": BAD_SCHEMA}}, "the assistant's"),
        ("messages", {"mcp_servers": [{}]}, "`mcp_servers`"),
        ("messages", {"stop_sequences": [""]}, "`stop_sequences`"),
        ("messages", {"output_config": {"format": BAD_SCHEMA}}, "`output_config.format` cannot be enforced"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_field(server, path, fields, named):
    body = {"input": "Hi"} if path == "responses" else {"messages": QUESTION, "max_tokens": 1}
    response = server.post(f"/v1/{path}", **body | fields, stream=True)
    assert response.status_code == 400 and named in response.json()["error"]["message"]


@pytest.fixture(scope="module")
def thinker(tmp_path_factory, smol):
    folder = save_tool_model(tmp_path_factory.mktemp("thinker"), smol, TEMPLATES["hermes"])
    with Server(folder, "--api-key", "none", "--max-total-tokens", 1024, "--reasoning-parser", "qwen3") as server:
        server.http.headers["authorization"] = "Bearer none"
        yield server


WORD = "2915"  # " remember"
# The penalties wear each favoured token down: the model opens its reasoning, repeats a word, closes it, and so on.
SCRIPT = {"temperature": 0, "frequency_penalty": 2, "presence_penalty": 2}
THINKS = {"logit_bias": bias(**{"<think>": 100, "</think>": 90, "<tool_call>": 80}, end=70) | {WORD: 100}} | SCRIPT


def think(server, stream=False, extra=None, **fields):
    return chat(server, stream, THINKS | (extra or {}), **fields)[0]


@both_ways
@pytest.mark.parametrize("opens", [False, True])
def test_reasoning_comes_before_a_call_or_a_constrained_answer(thinker, stream, opens):
    extra = {"chat_template_kwargs": {"opens": opens}}
    choice = think(thinker, stream, extra, tools=TOOLS[:1], parallel_tool_calls=False, max_tokens=200)
    assert (
        choice.message.reasoning == choice.message.reasoning_content != "" and "think>" not in choice.message.reasoning
    )
    assert choice.finish_reason == "tool_calls" and calls_of(choice)[0][1]["city"] in CITIES
    said = think(thinker, stream, extra | {"guided_choice": ["yes"]}).message
    assert (set(said.reasoning.split()), said.content) == ({"remember"}, "yes")
    hidden = think(thinker, stream, extra | {"guided_choice": ["yes"], "include_reasoning": False}).message
    assert hidden.content == "yes" and not hasattr(hidden, "reasoning")


def test_reasoning_is_split_without_a_grammar_and_can_be_turned_off(thinker):
    extra = {"logit_bias": bias(**{"</think>": 98}) | {WORD: 100}, "chat_template_kwargs": {"opens": True}}
    said = think(thinker, extra=extra, max_tokens=12).message
    assert said.reasoning and said.content and "think>" not in said.reasoning
    assert not hasattr(think(thinker, extra=extra, reasoning_effort="none", max_tokens=3).message, "reasoning")
    assert "(Hm.)" in prompt_of(thinker, messages=[*QUESTION, {"role": "assistant", "reasoning": "Hm."}, *QUESTION])


def test_the_events_of_responses_are_the_sdks_and_add_up_to_the_whole(thinker):
    body = THINKS | {"input": "Hi", "tools": [{"type": "function", **WEATHER}], "parallel_tool_calls": False}
    whole, text = (
        Response(**thinker.post("/v1/responses", **body).json()),
        thinker.post("/v1/responses", **body, stream=True).text,
    )
    events = list(map(TypeAdapter(ResponseStreamEvent).validate_python, sse_events(text)))
    assert [line[7:] for line in text.splitlines() if line.startswith("event: ")] == [event.type for event in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [item.type for item in whole.output] == ["reasoning", "message", "function_call"]
    texts = [whole.output[0].content[0].text, whole.output_text, whole.output[2].arguments]
    assert ["".join(e.delta for e in events if "delta" in e.type and e.output_index == i) for i in range(3)] == texts
    assert [e.item for e in events if e.type == "response.output_item.done"] == events[-1].response.output
    assert 0 < whole.usage.output_tokens_details.reasoning_tokens < whole.usage.output_tokens
    again = body | {"input": [*QUESTION, *(item.to_dict() for item in whole.output)], "max_output_tokens": 1}
    assert thinker.post("/v1/responses", **again).json()["incomplete_details"] == {"reason": "max_output_tokens"}


@pytest.mark.parametrize(("path", "last"), [("responses", "response.failed"), ("messages", "error")])
def test_a_failure_is_the_last_named_event(thinker, path, last):
    body = {"input": "Hi"} if path == "responses" else {"messages": QUESTION, "max_tokens": 900}
    with thinker.http.stream("POST", f"/v1/{path}", json=body | {"stream": True, "logit_bias": {WORD: 100}}) as reply:
        lines = reply.iter_lines()
        next(lines)
        thinker.post("/abort_request", abort_all=True)
        name, data = list(filter(None, lines))[-2:]
    assert name == f"event: {last}" and "aborted" in data


@both_ways
def test_messages_thinking_blocks(thinker, stream):
    fields = {"tools": [CLAUDE_TOOL], "tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}
    reply = message(thinker, stream, THINKS, thinking={"type": "adaptive"}, max_tokens=8000, **fields)
    assert [block.type for block in reply.content] == ["thinking", "text", "tool_use"] and reply.content[0].thinking
    assert [block.type for block in message(thinker, stream, THINKS, **fields).content] == ["text", "tool_use"]


def test_messages_take_the_key_in_their_own_header(thinker):
    with pytest.raises(anthropic.AuthenticationError) as error:
        claude(thinker, "wrong").messages.create(model="tgi", messages=QUESTION, max_tokens=1)
    assert (error.value.body["type"], error.value.body["error"]["type"]) == ("error", "authentication_error")
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        message(thinker, model="other")


@both_ways
def test_parallel_calls_in_several_choices_and_a_call_cut_short(thinker, stream):
    extra = {"chat_template_kwargs": {"enable_thinking": False}, "logit_bias": bias(end=-100)}
    choices = chat(
        thinker, stream, extra, tools=TOOLS, tool_choice="required", n=2, temperature=1, seed=1, max_tokens=200
    )
    ids = [call.id for choice in choices for call in choice.message.tool_calls]
    assert len(set(ids)) == len(ids) > 4 and [choice.finish_reason for choice in choices] == ["length"] * 2
    for call in (call.function for choice in choices for call in choice.message.tool_calls[:-1]):
        assert json.loads(call.arguments) in ([{"city": city} for city in CITIES] if call.name == "weather" else [{}])


def test_auto_with_a_response_format_gives_either(thinker):
    fields = {"tools": TOOLS, "response_format": {"type": "json_schema", "schema": PLACE | {"maxProperties": 1}}}
    for weight in (100, -100):
        extra = {"logit_bias": bias(**{"<tool_call>": weight}, end=100)}
        choice = chat(thinker, extra=extra, reasoning_effort="none", **fields)[0]
        assert len(calls_of(choice)) == 1 if weight > 0 else json.loads(choice.message.content)["city"] in CITIES


@pytest.mark.parametrize(("name", "marker"), [("llama", "<|python_tag|>"), ("new mistral", "[TOOL_CALLS]")])
def test_two_turns_in_other_formats(smol, tmp_path, name, marker):
    with Server(save_tool_model(tmp_path, smol, TEMPLATES[name])) as server:
        extra = {"logit_bias": {IDS[marker]: 100, IDS["<think>"]: -100}}
        whole, streamed = (chat(server, s, extra, tools=TOOLS[:1], parallel_tool_calls=False)[0] for s in (False, True))
        assert calls_of(whole) == calls_of(streamed) and calls_of(whole)[0][1]["city"] in CITIES
        assert (whole.finish_reason, chat(server, False, extra, tools=TOOLS, tool_choice=NAMED)[0].finish_reason) == (
            "tool_calls",
            "stop",
        )
        result = {"role": "tool", "tool_call_id": whole.message.tool_calls[0].id, "content": RESULT}
        history = [*QUESTION, whole.message.to_dict(), result]
        said = chat(server, False, extra, messages=history, tools=TOOLS, tool_choice="none", max_tokens=4)[0].message
        assert said.content and not said.tool_calls and marker not in said.content


def test_an_unknown_format_is_refused(tiny_chat):
    with Server(tiny_chat, "--chat-template", TEMPLATES["unknown"]) as server:
        with pytest.raises(openai.BadRequestError, match="--tool-call-parser generic"):
            chat(server, tools=TOOLS)
        assert chat(server, tools=TOOLS, tool_choice="none", max_tokens=2)[0].message.content
