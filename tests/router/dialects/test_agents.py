"""Two turns of each coding agent and agent SDK, and what they need when a reply is cut, late or has no room."""

import contextlib
import json
import os
import re

import anthropic
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from prometheus_client.parser import text_string_to_metric_families

from tests.support import agents
from tests.support.models import save_tiny
from tests.support.server import Server, sse_events

CAP = 150  # enough for a call that is written a character at a time
CONTEXT = 4096
QUESTIONS = ["What is the weather in Paris?", "And in Rome?"]
RESULT = "It is 31 degrees and sunny."
HELLO = [{"role": "user", "content": "Say hello."}]
TOO_LONG = "loom " * CONTEXT

QUICK_KEEP_ALIVE = """
import sys
if "tokenloom_router" in " ".join(sys.orig_argv):
    from tokenloom_router.http import replies
    replies.KEEP_ALIVE_S = 0.2
"""

both_ways = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def served(tmp_path_factory, smol):
    """A model with random weights. It never ends its text, and calls a tool only if it must."""
    folder = save_tiny(tmp_path_factory.mktemp("agents"), tokenizer_from=smol, max_position_embeddings=CONTEXT)
    site = tmp_path_factory.mktemp("site")
    (site / "sitecustomize.py").write_text(QUICK_KEEP_ALIVE)
    env = {"PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))}
    flags = f"--served-model-name loom --max-reply-tokens {CAP} --override-generation-config.temperature 0"
    with Server(folder, *flags.split(), "--max-input-tokens", CONTEXT - 100, env=env) as running:
        yield running


@pytest.fixture
def claude(served):
    with anthropic.Anthropic(base_url=served.url, api_key="none", max_retries=0) as client:
        yield client


def last_event(served, arguments):
    return list(served.openai.responses.create(**arguments))[-1]


def respond(served, stream, **arguments):
    if stream:
        return last_event(served, {"model": "loom", "stream": True, **arguments}).response
    return served.openai.responses.create(model="loom", **arguments)


def chat(served, arguments):
    """Gives a streamed reply, put together."""
    state = ChatCompletionStreamState()
    for chunk in served.openai.chat.completions.create(**arguments):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def user(content):
    return {"role": "user", "content": content}


def assistant(reply):
    return {"role": "assistant", "content": reply.choices[0].message.content}


def counter(served, name):
    families = text_string_to_metric_families(served.http.get("/metrics").text)
    return next(family.samples[0].value for family in families if family.name == name)


def is_mostly_cached(first_prompt_tokens, cached_tokens):
    return 0.9 * first_prompt_tokens <= cached_tokens


def test_two_turns_of_codex(served):
    items = [agents.codex_message("user", "Say hello.")]
    first = last_event(served, agents.codex(items, turn=1))
    thought = [{"type": "reasoning_text", "text": "A greeting."}]
    items += [
        {"type": "reasoning", "id": "rs_1", "summary": [], "content": thought, "encrypted_content": None},
        *(item.to_dict() for item in first.response.output),
        agents.codex_message("user", "Now say goodbye."),
    ]
    second = last_event(served, agents.codex(items, turn=2))

    assert first.type == second.type == "response.completed"  # Codex fails the turn on any other
    assert first.response.output_text and second.response.output_text
    cached_tokens = second.response.usage.input_tokens_details.cached_tokens
    assert is_mostly_cached(first.response.usage.input_tokens, cached_tokens)


def test_two_turns_of_opencode(served):
    first = chat(served, agents.opencode(HELLO))
    answer = assistant(first) | {"reasoning_content": "A greeting."}
    second = chat(served, agents.opencode([*HELLO, answer, user("Now say goodbye.")]))

    assert first.usage.completion_tokens == second.usage.completion_tokens == CAP
    assert is_mostly_cached(first.usage.prompt_tokens, second.usage.prompt_tokens_details.cached_tokens)


def test_two_turns_of_aider(served):
    """It asks for no usage, so the counts come from the metrics."""

    def turn(history, question):
        names = ("tokenloom_prompt_tokens", "tokenloom_cached_prompt_tokens")
        before = [counter(served, name) for name in names]
        reply = chat(served, agents.aider(history, question))
        served.wait_until_idle()
        return reply, *(counter(served, name) - count for name, count in zip(names, before, strict=True))

    first, prompt_tokens, _ = turn([], "Say hello.")
    second, _, cached_tokens = turn([*HELLO, assistant(first)], "Now say goodbye.")
    assert second.choices[0].message.content
    assert prompt_tokens > 500 and is_mostly_cached(prompt_tokens, cached_tokens)


# In the SDKs' conversations, each turn is a call and then an answer. The SDKs leave the choice of a call to the model;
# random weights would make none, so here the call is forced.


def converse_by_responses(served, stream, carry, **fields):
    """`carry` gives the next request's history, from the last one's input, its response and the new items."""
    responses = []

    def send(items, **choice):
        history = carry(responses[-1][0], responses[-1][1], items) if responses else {"input": items}
        responses.append((history["input"], respond(served, stream, **history, **fields, **choice)))
        return responses[-1][1]

    for question in QUESTIONS:
        (call,) = send([user(question)], tool_choice={"type": "function", "name": "weather"}).output
        assert json.loads(call.arguments)["city"] in ("Paris", "Rome")
        assert send([{"type": "function_call_output", "call_id": call.call_id, "output": RESULT}]).output_text
    return [response.usage.input_tokens for _, response in responses]


def whole_items(earlier, response, new):
    return {"input": [*earlier, *(item.to_dict() for item in response.output), *new]}


def references(earlier, response, new):
    items = [
        item.model_dump(include={"type", "call_id", "name", "arguments"})
        if item.type == "function_call"
        else {"type": "item_reference", "id": item.id}
        for item in response.output
    ]
    return {"input": [*earlier, *items, *new]}


def previous_id(earlier, response, new):
    return {"input": new, "previous_response_id": response.id}


@both_ways
def test_two_turns_of_the_agents_sdk(served, stream):
    schema = agents.CLOSED_CITY | {"title": "weather_args"}
    fields = {"tools": [{"type": "function", **agents.WEATHER, "parameters": schema, "strict": True}], "include": []}
    prompt_lengths = converse_by_responses(served, stream, whole_items, **fields)
    assert prompt_lengths == sorted(set(prompt_lengths))
    assert converse_by_responses(served, stream, previous_id, **fields) == prompt_lengths


@both_ways
def test_two_turns_of_vercels_openai_provider(served, stream):
    tools = [{"type": "function", **agents.WEATHER, "parameters": agents.ZOD_CITY}]
    prompt_lengths = converse_by_responses(served, stream, references, tools=tools)
    assert prompt_lengths == converse_by_responses(served, stream, whole_items, tools=tools)


def test_two_turns_of_vercels_anthropic_provider(claude):
    messages = []

    def send(block, **tool_choice):
        messages.append(user([block]))
        tools = [{**agents.WEATHER, "input_schema": agents.ZOD_CITY}]
        fields = {"model": "loom", "max_tokens": 4096, "tools": tools, "tool_choice": tool_choice}
        reply = claude.messages.create(messages=messages, **fields)
        messages.append({"role": "assistant", "content": [block.to_dict() for block in reply.content]})
        return reply.content

    for question in QUESTIONS:
        (call,) = send({"type": "text", "text": question}, type="tool", name="weather")
        assert call.input["city"] in ("Paris", "Rome")
        (answer,) = send({"type": "tool_result", "tool_use_id": call.id, "content": RESULT}, type="auto")
        assert answer.text


def test_two_turns_of_vercels_compatible_provider(served):
    messages = []

    def send(message, tool_choice):
        messages.append(message)
        tools = [{"type": "function", "function": {**agents.WEATHER, "parameters": agents.ZOD_CITY}}]
        fields = {"model": "loom", "tools": tools, "tool_choice": tool_choice}
        reply = served.openai.chat.completions.create(messages=messages, **fields).choices[0].message
        messages.append(reply.to_dict())
        return reply

    for question in QUESTIONS:
        (call,) = send(user(question), {"type": "function", "function": {"name": "weather"}}).tool_calls
        assert json.loads(call.function.arguments)["city"] in ("Paris", "Rome")
        assert send({"role": "tool", "tool_call_id": call.id, "content": RESULT}, "auto").content


@pytest.mark.parametrize(("asked", "given"), [(None, CAP), (32000, CAP), (CAP + 1, CAP), (3, 3)])
def test_the_cap_holds_in_every_dialect(served, claude, asked, given):
    reply = served.openai.chat.completions.create(model="loom", messages=HELLO, max_tokens=asked)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (given, "length")
    response = respond(served, False, input=HELLO, max_output_tokens=asked)
    assert (response.usage.output_tokens, response.status) == (given, "incomplete")
    if not asked:  # the other dialects need a maximum, or have a low one of their own
        return
    message = claude.messages.create(model="loom", messages=HELLO, max_tokens=asked, timeout=60)
    assert (message.usage.output_tokens, message.stop_reason) == (given, "max_tokens")
    assert (
        served.openai.completions.create(model="loom", prompt="Hi", max_tokens=asked).usage.completion_tokens == given
    )
    tgi = served.post("/generate", inputs="Hi", parameters={"max_new_tokens": asked, "details": True}).json()
    assert tgi["details"]["generated_tokens"] == given
    sglang = served.post("/generate", text="Hi", sampling_params={"max_new_tokens": asked, "temperature": 0}).json()
    assert sglang["meta_info"]["completion_tokens"] == given


def test_a_minimum_cannot_lift_the_cap(served):
    refusal = served.post("/v1/chat/completions", messages=HELLO, min_tokens=CAP + 1).json()["error"]
    assert refusal["message"] == f"`min_tokens` is above --max-reply-tokens, which is {CAP}"


def test_only_text_at_the_servers_own_cap_ends_a_stream_as_completed(served):
    def ending(**fields):
        event = last_event(served, {"model": "loom", "input": HELLO, "stream": True, **fields})
        assert (event.response.status, event.response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        return event.type

    endless = {"type": "object", "properties": {"text": {"type": "string", "minLength": 2000}}, "required": ["text"]}
    tools = [{"type": "function", "name": "write", "parameters": endless}]
    assert ending() == "response.completed"
    assert ending(max_output_tokens=CAP + 1) == "response.incomplete"
    assert ending(tools=tools, tool_choice="required") == "response.incomplete"


@pytest.mark.parametrize("text", [TOO_LONG, TOO_LONG * 100], ids=["over the input limit", "over the context"])
def test_an_overflow_is_reported_as_each_agent_recognises_it(served, claude, text):
    with pytest.raises(openai.BadRequestError) as refusal:
        last_event(served, agents.codex([agents.codex_message("user", text)], turn=1))
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(served, agents.opencode([user(text)]))
    assert re.search(r"[Tt]his model's maximum context length is \d+ tokens", refusal.value.message)  # Aider's too
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        claude.messages.create(model="loom", messages=[user(text)], max_tokens=1)


@contextlib.contextmanager
def silenced(served):
    """Nothing is generated meanwhile, as in a long prefill."""
    (shard,) = served.children("tokenloom_shard")
    shard.suspend()
    try:
        yield
    finally:
        shard.resume()


@pytest.mark.parametrize(
    ("path", "fields", "sign", "last"),
    [
        ("/v1/responses", {"input": HELLO}, "event: response.in_progress", "response.completed"),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 2}, "event: ping", "message_stop"),
        ("/v1/chat/completions", {"messages": HELLO}, ":", "[DONE]"),
    ],
)
def test_a_silent_stream_shows_life_in_its_dialects_way(served, path, fields, sign, last):
    lines = []
    with contextlib.ExitStack() as stack:
        with silenced(served):
            reply = stack.enter_context(served.http.stream("POST", path, json={**fields, "stream": True}))
            arriving = reply.iter_lines()
            while lines.count(sign) < 2:
                lines.append(next(arriving))
                assert len(lines) < 30, lines
        lines += arriving
    assert last in lines[-2]
    if path == "/v1/responses":
        numbers = [event["sequence_number"] for event in sse_events("\n".join(lines))]
        assert numbers == list(range(len(numbers)))
