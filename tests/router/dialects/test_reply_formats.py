"""Formats whose markers are special tokens, through a real server. The weights are random, so `logit_bias` steers."""

import json

import openai
import pytest

from tests.support.models import add_markers, edit_json, save_tiny
from tests.support.server import Server
from tests.support.tools import QUESTION, TEMPLATES
from tokenloom_text.tokenizer import Tokenizer

PLACE = {"properties": {"city": {"enum": ["12"]}, "days": {"const": 3}}, "required": ["city", "days"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PLACE}}]
# Each family's markers, the one that ends a turn of calls, and the tokens that lead the model into reasoning.
FAMILIES = {
    "harmony": (
        "<|channel|> <|message|> <|start|> <|end|> <|return|> <|call|>",
        "<|call|>",
        ["<|channel|>", "analysis", "<|message|>"],
    ),
    "gemma": (
        '<|channel> <channel|> <|tool_call> <tool_call|> <|"|> <|tool_response>',
        "<|tool_response>",
        ["<|channel>"],
    ),
    "qwen": ("<think> </think> <tool_call> </tool_call>", "<|im_end|>", ["<think>"]),
}


class Family:
    """A server whose model opens its reasoning, repeats a word until its budget is spent, and then ends when it can."""

    def __init__(self, name, server, tokenizer):
        markers, last, leading = FAMILIES[name]
        self.name = name
        self.server = server
        self.markers = markers.split()
        self.last_id = tokenizer.token_id(last)
        self._tokenizer = tokenizer
        self._weights = dict.fromkeys(leading, 70) | {"Ġremember": 40, last: 100}

    def chat(self, stream=False, messages=QUESTION, extra=None, weights=None, **fields):
        bias = {str(self._tokenizer.token_id(token)): one for token, one in (weights or self._weights).items()}
        fields |= {"model": "tgi", "messages": messages, "temperature": 0, "max_tokens": 120, "logit_bias": bias}
        fields["extra_body"] = {"thinking_budget": 4, "return_token_ids": not stream} | (extra or {})
        if not stream:
            return self.server.openai.chat.completions.create(**fields).choices[0]
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in self.server.openai.chat.completions.create(**fields, stream=True):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot.choices[0]


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory, smol):
    markers, last, _ = FAMILIES[request.param]
    folder = save_tiny(tmp_path_factory.mktemp(request.param), tokenizer_from=smol, vocab_size=49161)
    add_markers(folder, *markers.split(), special=True)
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATES[request.param])
    tokenizer = Tokenizer(folder)
    edit_json(folder / "config.json", eos_token_id=[2, tokenizer.token_id(last)])
    with Server(folder) as server:
        yield Family(request.param, server, tokenizer)


def test_info_names_the_format(family):
    info = family.server.http.get("/info").json()
    expected = {"harmony": ["harmony", "harmony"], "gemma": ["gemma4", "gemma4"], "qwen": ["qwen3_coder", "think"]}
    assert [info["tool_call_parser"], info["reasoning_parser"]] == expected[family.name]


def test_a_call_follows_reasoning_and_a_second_turn_follows_the_call(family):
    whole, streamed = (family.chat(stream, tools=TOOLS, tool_choice="required") for stream in (False, True))
    for choice in (whole, streamed):
        (call,) = choice.message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "12", "days": 3})
        assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)
    assert whole.message.reasoning == streamed.message.reasoning != ""
    assert not any(marker in whole.message.reasoning for marker in family.markers)
    assert whole.token_ids[-1] == family.last_id

    result = {"role": "tool", "tool_call_id": whole.message.tool_calls[0].id, "content": "Rain"}
    history = [*QUESTION, whole.message.to_dict(), result]
    answer = family.chat(messages=history, tools=TOOLS, tool_choice="none", extra={"guided_choice": ["Wet"]}).message
    assert (answer.content, answer.tool_calls) == ("Wet", None)


def test_a_response_format_leaves_room_for_reasoning(family):
    schema = {"name": "place", "schema": PLACE | {"type": "object", "additionalProperties": False}}
    message = family.chat(response_format={"type": "json_schema", "json_schema": schema}).message
    assert message.reasoning
    assert json.loads(message.content) == {"city": "12", "days": 3}


@pytest.mark.parametrize("family", ["gemma"], indirect=True)
def test_text_before_and_after_a_call_is_all_content(family):
    # The penalty wears the word down, so that the call comes after a few of it and the end after a few more.
    weights = {"Ġremember": 100, "<|tool_call>": 93, "<|tool_response>": 83}
    fields = {"tools": TOOLS, "parallel_tool_calls": False, "frequency_penalty": 2, "weights": weights}
    whole, streamed = (family.chat(stream, **fields) for stream in (False, True))
    assert whole.message.content == streamed.message.content
    assert whole.message.content.count("remember") > 7
    assert (len(whole.message.tool_calls), whole.finish_reason) == (1, "tool_calls")


@pytest.mark.parametrize("family", ["gemma"], indirect=True)
def test_a_turn_that_the_template_closes_after_a_result_is_opened_again(family):
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "a", "content": "Rain"}
    for text, end in [("", "assistant\n"), ("Wait.", "<turn|>\n<|turn>model\n")]:
        messages = [*QUESTION, {"role": "assistant", "content": text, "tool_calls": [call]}, result]
        reply = family.server.http.post("/chat_tokenize", json={"messages": messages, "tools": TOOLS})
        assert reply.json()["templated_text"].endswith(end)
