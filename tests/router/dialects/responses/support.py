from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.server import sse_events
from tests.support.tools import PLACE, bias

ADMIN_KEY = "second"
CONTEXT = 1024
STORE_BYTES = 150_000
WORD = "2915"  # " remember"
WEATHER = {"type": "function", "name": "weather", "parameters": PLACE}
SAYS = {"temperature": 0, "logit_bias": {WORD: 100}, "max_output_tokens": 4}
# The penalties wear each favoured token down: the model opens its reasoning, repeats a word, closes it, and so on.
THINKS = {
    "logit_bias": bias(**{"<think>": 100, "</think>": 90}, end=80) | {WORD: 100},
    "temperature": 0,
    "frequency_penalty": 2,
    "presence_penalty": 2,
    "max_output_tokens": 60,
}
EVENT = TypeAdapter(ResponseStreamEvent)


def user(text):
    return {"role": "user", "content": text}


def create(server, **body):
    """Returns the response as it was sent, once the SDK's types have accepted it."""
    reply = server.post("/v1/responses", **SAYS | {"input": "Hi"} | body)
    assert reply.status_code == 200, reply.text
    Response(**reply.json())
    return reply.json()


def stream(server, **body):
    """Returns the events, once the SDK's types have accepted them."""
    reply = server.post("/v1/responses", **SAYS | {"input": "Hi"} | body, stream=True)
    assert reply.status_code == 200, reply.text
    events = sse_events(reply.text)
    assert [EVENT.validate_python(event).sequence_number for event in events] == list(range(len(events)))
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    return events


def refusal(server, **body):
    reply = server.post("/v1/responses", **{"input": "Hi", "max_output_tokens": 1} | body)
    assert reply.status_code == 400, reply.text
    return reply.json()["error"]


def count(server, **body):
    reply = server.post("/v1/responses/input_tokens", **body)
    assert reply.status_code == 200, reply.text
    return reply.json()["input_tokens"]


def deltas(events, kind):
    return "".join(event["delta"] for event in events if event["type"] == f"response.{kind}.delta")
