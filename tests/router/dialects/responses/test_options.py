"""The fields of a Responses body that shape its reasoning and its text."""

import pytest

from tests.router.dialects.responses.support import CONTEXT, SAYS, THINKS, count, create, deltas, refusal, stream, user
from tests.support.tools import QUESTION
from tokenloom_router.dialects.responses.body import ResponsesBody


def test_a_summary_is_the_reasoning_itself(host):
    events = stream(host, reasoning={"summary": "auto"}, **THINKS)
    reasoning = events[-1]["response"]["output"][0]
    text = reasoning["content"][0]["text"]
    assert text == reasoning["summary"][0]["text"] == deltas(events, "reasoning_summary_text") != ""
    assert create(host, **THINKS)["output"][0]["summary"] == []


def test_reasoning_survives_in_a_client_that_keeps_only_its_encrypted_content(host):
    reasoning, message = create(host, include=["reasoning.encrypted_content"], **THINKS)["output"]
    sealed = {"type": "reasoning", "summary": [], "encrypted_content": reasoning["encrypted_content"]}

    def length(*items, **fields):
        return count(host, input=[user("Hi"), *items, user("Go on")], **fields)

    assert length(sealed, message) == length(reasoning, message) > length(message)
    assert length(reasoning, message, reasoning={"context": "current_turn"}) == length(message)


@pytest.mark.parametrize("fields", [{"reasoning": {"max_tokens": 2}}, {"thinking_token_budget": 2}], ids=str)
def test_a_thinking_budget(host, fields):
    def spent(**fields):
        return create(host, **THINKS, **fields)["usage"]["output_tokens_details"]["reasoning_tokens"]

    assert spent(**fields) < spent(reasoning={"max_tokens": -1})


def test_an_update_in_the_input_beats_the_body(host):
    schema = {"type": "json_schema", "name": "one", "schema": {"const": 1}}
    update = {"type": "configuration_update", "reasoning": {"effort": "none"}, "text": {"format": schema}}
    made = create(host, input=[update, user("Hi")], reasoning={"effort": "high"}, **THINKS)
    assert [item["content"][0]["text"] for item in made["output"]] == ["1"]


def test_logprobs_are_chats_and_cover_the_text_alone(host):
    events = stream(host, top_logprobs=2, **THINKS)
    (part,) = events[-1]["response"]["output"][1]["content"]
    assert "".join(entry["token"] for entry in part["logprobs"]).strip() == part["text"].strip() != ""
    streamed = [entry for event in events if event["type"].endswith("output_text.delta") for entry in event["logprobs"]]
    assert streamed == part["logprobs"]

    made = create(host, input=QUESTION, top_logprobs=2, include=["message.output_text.logprobs"])
    chat = host.post("/v1/chat/completions", messages=QUESTION, logprobs=True, top_logprobs=2, max_tokens=4, **SAYS)
    assert made["output"][0]["content"][0]["logprobs"] == chat.json()["choices"][0]["logprobs"]["content"]


def test_prewarming_fills_the_cache_and_generates_nothing(host):
    text = "Warm the cache. " * 40
    warmed = create(host, input=text, prompt_cache_options={"prewarm": True})
    assert (warmed["status"], warmed["output"], warmed["usage"]["output_tokens"]) == ("completed", [], 0)
    assert create(host, input=text)["usage"]["input_tokens_details"]["cached_tokens"] >= 128


@pytest.mark.parametrize("num_words", [CONTEXT, 20 * CONTEXT])
@pytest.mark.parametrize("truncation", ["disabled", "auto"])
def test_an_overflow_has_a_word_for_its_code_only_for_codex(host, num_words, truncation):
    body = {"input": "remember " * num_words, "truncation": truncation, "stream": True}
    assert refusal(host, **body)["code"] == 400
    error = host.http.post("/v1/responses", json=body, headers={"originator": "codex_exec"}).json()["error"]
    assert error["code"] == "context_length_exceeded"


def test_a_thinking_budget_may_be_huge_or_no_limit():
    body = ResponsesBody.parse({"input": "Hi", "thinking_token_budget": 2**40, "reasoning": {"max_tokens": -1}})
    assert (body.thinking_token_budget, body.reasoning.max_tokens) == (2**40, -1)
