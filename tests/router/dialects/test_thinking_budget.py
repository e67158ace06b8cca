"""A thinking budget through chat and completions. Each reply's first token comes from a prefill group."""

import json

import pytest

from tests.support.server import Server
from tests.support.tools import CITIES, PLACE, QUESTION, TEMPLATES, TOOLS, bias, save_tool_model

DEFAULT = 9
WORD = " remember"
# Once it has opened its reasoning, this model would repeat one word for ever.
RAMBLES = {"temperature": 0, "max_tokens": 40, "logit_bias": {"2915": 90}, "chat_template_kwargs": {"opens": True}}


@pytest.fixture(scope="module")
def thinker(tmp_path_factory, smol):
    folder = save_tool_model(tmp_path_factory.mktemp("thinker"), smol, TEMPLATES["hermes"])
    flags = ("--max-total-tokens", 1024, "--default-thinking-budget", DEFAULT, "--prefill-replicas", 1)
    with Server(folder, *flags) as server:
        yield server


def post(server, **fields):
    return server.post("/v1/chat/completions", **{"messages": QUESTION} | RAMBLES | fields)


def message_of(server, **fields):
    response = post(server, **fields)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]


@pytest.mark.parametrize(
    ("fields", "num_words"),
    [
        ({}, DEFAULT),
        ({"thinking_token_budget": None, "reasoning": True}, DEFAULT),
        ({"thinking_token_budget": 0}, 0),
        ({"thinking_token_budget": 20, "thinking_budget": 2}, 20),
        ({"thinking_token_budget": -1}, 40),
        ({"thinking_token_budget": 2**63}, 40),
        ({"thinking_budget": 3}, 3),
        ({"reasoning_budget_tokens": 3}, 3),
        ({"thinking_budget_tokens": 3}, 3),
        ({"max_thinking_tokens": 3}, 3),
        ({"custom_params": {"thinking_budget": 3}}, 3),
        ({"reasoning": {"max_tokens": 3, "summary": "auto"}}, 3),
    ],
    ids=str,
)
def test_the_answer_follows_a_reasoning_of_that_length(thinker, fields, num_words):
    message = message_of(thinker, **fields)
    assert message.get("reasoning", "").split() == [WORD.strip()] * num_words
    assert (WORD in (message["content"] or "")) == (num_words < 40)


def test_the_model_may_open_its_reasoning_or_have_none(thinker):
    opens = {"logit_bias": bias(**{"<think>": 100}), "chat_template_kwargs": {}, "max_tokens": 8}
    assert message_of(thinker, **opens, thinking_token_budget=2)["reasoning"] == "<think>" * 2
    for variables in ({}, {"enable_thinking": False}):
        message = message_of(thinker, chat_template_kwargs=variables, thinking_token_budget=2)
        assert message["content"] == WORD * 40 and "reasoning" not in message


def test_a_call_or_a_constrained_answer_follows(thinker):
    fields = {"thinking_token_budget": 4, "max_tokens": 100}
    called = message_of(thinker, **fields, tools=TOOLS[:1], tool_choice="required", parallel_tool_calls=False)
    schema = {
        "type": "json_schema",
        "json_schema": {"name": "place", "schema": PLACE | {"additionalProperties": False}},
    }
    answered = message_of(thinker, **fields, response_format=schema)
    assert called["reasoning"].split() == answered["reasoning"].split() == [WORD.strip()] * 4
    assert json.loads(called["tool_calls"][0]["function"]["arguments"])["city"] in CITIES
    assert json.loads(answered["content"])["city"] in CITIES


def completed(server, prompt, **fields):
    fields = {"temperature": 0, "max_tokens": 12, "logit_bias": {"2915": 90}, "skip_special_tokens": False} | fields
    return [choice["text"] for choice in server.post("/v1/completions", prompt=prompt, **fields).json()["choices"]]


def test_a_completion_ends_the_reasoning_that_its_prompt_left_open(thinker):
    prompts = ["<think>So</think>Hi<think>Well", "<think>So</think>Hi", "Hi"]
    expected = [WORD * 2 + "</think>" + WORD * 9, WORD * 12, WORD * 12]
    assert completed(thinker, prompts, thinking_token_budget=2) == expected
    ids = [thinker.post("/tokenize", prompt=prompt).json()["tokens"] for prompt in prompts]
    assert completed(thinker, ids, thinking_token_budget=2) == expected
    assert completed(thinker, prompts[0]) == [WORD * 12]  # the server's default is for chat


def test_a_completion_may_open_its_own_reasoning(thinker):
    fields = {"logit_bias": bias(**{"<think>": 100}), "max_tokens": 4, "thinking_token_budget": 2}
    assert completed(thinker, "Hi", **fields) == ["<think>" * 3 + "</think>"]


def test_a_model_that_does_not_reason_is_not_affected(server):
    assert completed(server, "<think>", thinking_token_budget=0) == [WORD * 12]
    assert server.post(
        "/generate", text="Hi", sampling_params={"max_new_tokens": 1}, thinking_token_budget=0
    ).is_success
    fields = {"logit_bias": {}, "max_tokens": 6}
    assert message_of(server, **fields, thinking_token_budget=0) == message_of(server, **fields)


def test_a_bad_budget_is_refused_by_name(thinker):
    assert post(thinker, thinking_budget=-2).json()["error"]["param"] == "thinking_budget"
    assert post(thinker, reasoning={"max_tokens": "many"}).json()["error"]["param"] == "reasoning.max_tokens"
