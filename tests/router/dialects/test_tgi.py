"""TGI's routes, through `huggingface_hub`."""

import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError

from tests.support.prompts import COUNTING
from tests.support.server import sse_events


@pytest.fixture
def client(server):
    return InferenceClient(server.url)


def test_streamed_and_whole_agree(client):
    call = {"max_new_tokens": 12, "details": True, "top_n_tokens": 2, "seed": 3, "do_sample": True}
    whole = client.text_generation(COUNTING, **call)
    events = list(client.text_generation(COUNTING, **call, stream=True))
    assert (whole.details.finish_reason, whole.details.generated_tokens, whole.details.seed) == ("length", 12, 3)
    assert [dict(event.token) for event in events] == list(map(dict, whole.details.tokens))
    assert [event.index for event in events] == list(range(1, 13))
    assert [event.generated_text for event in events] == [None] * 11 + [whole.generated_text]
    assert "".join(client.text_generation(COUNTING, **call | {"details": False}, stream=True)) == whole.generated_text
    assert events[-1].details.input_length == 16


def test_defaults_are_greedy_and_twenty_tokens(server):
    details = server.post("/generate", inputs=COUNTING, parameters={"details": True}).json()["details"]
    assert (details["generated_tokens"], details["seed"]) == (20, None)
    text = "".join(token["text"] for token in details["tokens"])
    assert server.post("/generate", inputs=COUNTING, parameters={"top_k": 0, "top_p": 1}).json() == {
        "generated_text": text
    }
    assert server.post("/", inputs=COUNTING).json() == [{"generated_text": text}]
    assert sse_events(server.post("/generate_stream", inputs=COUNTING).text)[-1]["generated_text"] == text


def test_stop_text_stays_and_the_prompt_can_be_returned(client):
    reply = client.text_generation(COUNTING, stop=["seven"], return_full_text=True, details=True)
    assert (reply.generated_text, reply.details.finish_reason) == (COUNTING + " six seven", "stop_sequence")


def test_eos_is_listed_but_not_in_the_text(server):
    parameters = {"details": True, "logit_bias": {"2": 100}}
    reply = server.post("/generate", inputs=COUNTING, parameters=parameters).json()
    assert (reply["generated_text"], reply["details"]["finish_reason"]) == ("", "eos_token")
    assert [(token["text"], token["special"]) for token in reply["details"]["tokens"]] == [("<|im_end|>", True)]


def test_prefill_details_and_truncation(client):
    prefill = client.text_generation(COUNTING, details=True, decoder_input_details=True, truncate=3).details.prefill
    assert [token.text for token in prefill] == [" three", " four", " five"]
    assert [token.logprob is None for token in prefill] == [True, False, False]


def test_chat(client):
    call = {"messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 10, "seed": 1}
    chunks = [chunk.choices[0].delta.content for chunk in client.chat_completion(**call, stream=True)]
    assert "".join(chunks) == client.chat_completion(**call).choices[0].message.content != ""


@pytest.mark.parametrize("stream", [False, True])
def test_errors_become_the_clients_exceptions(client, stream):
    with pytest.raises(ValidationError, match="maximum context length"):
        list(client.text_generation(COUNTING, max_new_tokens=9000, stream=stream))
    with pytest.raises(ValidationError, match="`adapter_id`"):
        list(client.text_generation(COUNTING, adapter_id="nope", stream=stream))


def test_health_and_info(server):
    assert server.http.get("/health").status_code == server.http.get("/").status_code == 200
    info = server.http.get("/info").json()
    assert (info["max_input_tokens"], info["max_total_tokens"], info["batch_invariant"]) == (8191, 8192, True)
