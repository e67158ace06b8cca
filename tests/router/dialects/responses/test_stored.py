"""Stored responses, through HTTP and OpenAI's client."""

import re

import openai
import pytest

from tests.router.dialects.responses.support import (
    ADMIN_KEY,
    SAYS,
    STORE_BYTES,
    THINKS,
    WEATHER,
    count,
    create,
    refusal,
    stream,
    user,
)
from tests.support.server import wait_for

LONG = "Tell me about rivers. " * 30


def references(response):
    return [{"type": "item_reference", "id": item["id"]} for item in response["output"]]


def test_the_three_ways_to_continue_make_one_prompt_which_the_cache_has(host):
    first = create(host, input=LONG, **THINKS)
    assert [item["type"] for item in first["output"]] == ["reasoning", "message"]
    seconds = [
        create(host, input="And lakes?", previous_response_id=first["id"]),
        create(host, input=[user(LONG), *references(first), user("And lakes?")]),
        create(host, input=[user(LONG), *({"id": item["id"]} for item in first["output"]), user("And lakes?")]),
        create(host, input=[user(LONG), *first["output"], user("And lakes?")]),
    ]
    (length,) = {second["usage"]["input_tokens"] for second in seconds}
    assert length > first["usage"]["total_tokens"]
    assert seconds[0]["usage"]["input_tokens_details"]["cached_tokens"] >= first["usage"]["input_tokens"] - 32
    assert seconds[0]["previous_response_id"] == first["id"]
    assert count(host, input="And lakes?", previous_response_id=first["id"]) == length


def test_a_chain_has_calls_and_results_but_not_earlier_instructions(host):
    forced = {"tools": [WEATHER], "tool_choice": {"type": "function", "name": "weather"}, "logit_bias": {}}
    first = create(host, instructions=LONG, max_output_tokens=200, reasoning={"effort": "none"}, **forced)
    call = first["output"][-1]
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "Sunny"}
    second = create(host, input=[result], previous_response_id=first["id"], tools=[WEATHER])
    whole = [user("Hi"), *first["output"], result, *second["output"]]
    assert count(host, previous_response_id=second["id"], tools=[WEATHER]) == count(host, input=whole, tools=[WEATHER])


def test_fetching_and_deleting(host):
    made = create(host, metadata={"a": "b"}, instructions="Be brief.", tools=[WEATHER])
    later = create(host, previous_response_id=made["id"])
    assert made["store"] and host.http.get(f"/v1/responses/{made['id']}").json() == made
    assert host.openai.responses.retrieve(made["id"]).output_text == made["output"][0]["content"][0]["text"]
    with pytest.raises(openai.BadRequestError, match="`stream`"):
        host.openai.responses.retrieve(made["id"], stream=True)

    host.openai.responses.delete(made["id"])
    for call in (host.openai.responses.retrieve, host.openai.responses.delete, host.openai.responses.input_items.list):
        with pytest.raises(openai.NotFoundError, match="was deleted"):
            call(made["id"])
    error = refusal(host, previous_response_id=made["id"])
    assert (error["code"], error["param"]) == ("previous_response_not_found", "previous_response_id")
    assert create(host, previous_response_id=later["id"])["usage"]["input_tokens"] > later["usage"]["total_tokens"]


def test_input_items_come_in_pages(host):
    first = create(host, input=[user(str(number)) | {"id": "the same"} for number in range(5)])
    second = create(host, input=[user("again"), user("again")], previous_response_id=first["id"])
    expected = [*"01234", first["output"][0]["content"][0]["text"], "again", "again"]
    for order, texts in (("asc", expected), ("desc", expected[::-1])):
        items = host.openai.responses.input_items.list(second["id"], order=order, limit=3)
        assert [item.content[0].text for item in items] == texts
    for query, field in (("limit=101", "limit"), ("after=nothing", "after")):
        assert host.http.get(f"/v1/responses/{second['id']}/input_items?{query}").json()["error"]["param"] == field


def test_another_key_sees_nothing(host):
    made = create(host)
    path = f"/v1/responses/{made['id']}"
    other = {"authorization": f"Bearer {ADMIN_KEY}"}
    for method, route in (("GET", path), ("GET", f"{path}/input_items"), ("DELETE", path)):
        assert host.http.request(method, route, headers=other).status_code == 404
    for body in ({"previous_response_id": made["id"]}, {"input": references(made)}):
        reply = host.http.post("/v1/responses", json=body, headers=other)
        assert reply.status_code == 400 and "another API key" in reply.text
    assert host.http.get(path, headers={"authorization": "Bearer wrong"}).status_code == 401
    assert host.http.get(path, headers={"authorization": "Bearer wrong", "x-api-key": "none"}).status_code == 200


def test_what_was_not_stored_is_named_with_a_remedy_but_reasoning_is_done_without(host):
    made = create(host, store=False, **THINKS)
    reasoning, message = references(made)
    assert not made["store"] and host.http.get(f"/v1/responses/{made['id']}").status_code == 404
    error = refusal(host, input=[user("Hi"), message])
    assert error["param"] == "input.1" and "store: false" in error["message"]
    assert count(host, input=[user("Hi"), reasoning]) == count(host, input="Hi")


def test_a_stream_is_stored_before_its_last_event(host):
    with host.openai.responses.create(input="Hi", stream=True, extra_body=SAYS) as events:
        last = next(event for event in events if event.type == "response.incomplete")
        assert host.openai.responses.retrieve(last.response.id) == last.response
    assert stream(host, store=False)[-1]["response"]["store"] is False


def test_the_items_of_a_stream_that_was_left_can_be_referred_to(host):
    body = SAYS | {"max_output_tokens": 1000}
    with host.openai.responses.create(input="Hi", stream=True, extra_body=body) as events:
        id_ = next(events).response.id
        item_id = next(event.item_id for event in events if event.type == "response.output_text.delta")
    wait_for(lambda: host.http.get(f"/v1/responses/{id_}").status_code == 200)
    assert host.openai.responses.retrieve(id_).status in ("cancelled", "incomplete")
    assert count(host, input=[user("Hi"), {"id": item_id}]) > count(host, input="Hi")


def test_a_small_body_cannot_name_a_huge_conversation(host):
    made = create(host, max_output_tokens=100)
    assert "bytes from stored responses" in refusal(host, input=references(made) * 1000)["message"]


def test_a_number_too_large_for_a_float_does_not_spoil_what_is_stored(host):
    body = '{"input": [{"role": "user", "content": "Hi", "x": 1e999}], "tools": [{"type": "mcp", "x": 1e999}], '
    id_ = host.http.post("/v1/responses", content=body + '"max_output_tokens": 1}').json()["id"]
    assert host.openai.responses.retrieve(id_).id == id_
    assert count(host, previous_response_id=id_) > count(host, input="Hi")


def test_a_full_store_evicts_and_says_so(host):
    def metric(name):
        return float(re.search(rf"^tokenloom_{name} (.*)", host.http.get("/metrics").text, re.MULTILINE)[1])

    num_before = metric("stored_responses") + metric("evicted_responses_total")
    ids = [create(host, metadata={"note": "x" * (STORE_BYTES // 3)})["id"] for _ in range(4)]
    assert [host.http.get(f"/v1/responses/{id_}").status_code for id_ in ids] == [404, 404, 200, 200]
    assert (metric("stored_responses"), metric("evicted_responses_total")) == (2, num_before + 2)
    assert create(host, metadata={"note": "x" * STORE_BYTES})["store"] is False
    assert host.http.get(f"/v1/responses/{ids[-1]}").status_code == 200
