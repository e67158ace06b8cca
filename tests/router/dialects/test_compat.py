"""TGI's own client, and its three generations."""

import pytest
import text_generation
from text_generation.errors import ValidationError
from text_generation.types import Message

from tests.support.prompts import COUNTING
from tests.support.server import Server, sse_events


def test_the_text_generation_client(server):
    client = text_generation.Client(server.url, timeout=60)
    reply = client.generate(COUNTING, max_new_tokens=3, decoder_input_details=True, top_n_tokens=2, truncate=16)
    assert (reply.generated_text, len(reply.details.prefill), len(reply.details.top_tokens)) == (
        " six seven eight",
        16,
        3,
    )
    *_, last = client.generate_stream(COUNTING, stop_sequences=["seven"])
    assert (last.generated_text, last.details.finish_reason) == (" six seven", "stop_sequence")
    assert client.chat([Message(role="user", content="Hi")], max_tokens=3).choices[0].message.content
    with pytest.raises(ValidationError, match="maximum context length"):
        list(client.generate_stream(COUNTING, max_new_tokens=9000))

    def mean(details):
        return sum(token.logprob for token in details.tokens) / len(details.tokens)

    best = client.generate("Once", best_of=3, do_sample=True, typical_p=0.9, max_new_tokens=5).details
    assert [mean(other) <= mean(best) for other in best.best_of_sequences] == [True, True]
    call = {"max_new_tokens": 30, "do_sample": True, "seed": 1}
    assert (
        client.generate("Once", **call, watermark=True).generated_text != client.generate("Once", **call).generated_text
    )


def test_headers_tokenizing_and_vertex(server):
    headers = server.post("/generate", inputs="é b", parameters={"max_new_tokens": 2}).headers
    assert (headers["x-compute-characters"], headers["x-generated-tokens"]) == ("3", "2")
    assert int(headers["x-total-time"]) >= int(headers["x-inference-time"]) >= int(headers["x-time-per-token"]) > 0
    last = server.post("/tokenize", inputs="é b").json()[-1]
    assert (last["text"], last["start"], last["stop"]) == (" b", 2, 4)
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, "seed": 1}
    assert server.post("/chat_tokenize", **chat).json()["templated_text"].endswith("assistant\n")
    instances = [{"inputs": COUNTING, "parameters": {"max_new_tokens": 1, "top_k": 1}}, chat]
    expected = server.post("/v1/chat/completions", **chat).json()["choices"][0]["message"]["content"]
    assert server.post("/vertex", instances=instances).json() == {"predictions": [" six", expected]}
    assert server.post("/vertex", instances=[]).status_code == 422


@pytest.mark.parametrize(
    "parameters", [{"best_of": 2}, {"best_of": 2, "do_sample": True, "seed": 1}, {"best_of": 17}, {"top_n_tokens": 101}]
)
def test_rules_between_parameters(server, parameters):
    reply = server.post("/generate", inputs="Hi", parameters=parameters)
    assert (reply.status_code, f"`{next(iter(parameters))}`" in reply.json()["error"]) == (422, True)


def test_tgi_today(tiny_chat):
    env = {"HF_MODEL_ID": str(tiny_chat), "MAX_TOTAL_TOKENS": "1100"}
    with Server("--hostname", "127.0.0.1", env=env) as server:
        first, second = (server.post("/", inputs="Hi") for _ in range(2))
        assert first.json()[0]["generated_text"].startswith("Hi") and first.json() != second.json()
        opened = server.post("/chat_tokenize", messages=[{"role": "assistant", "content": "Well,"}]).json()
        assert opened["templated_text"].endswith("Well,")
        for parameters in ({}, {"max_new_tokens": 5000}):
            assert server.post("/generate", inputs="Hi", parameters=parameters).headers["x-generated-tokens"] == "1099"
        assert server.post("/generate", inputs="a " * 500, parameters={"max_new_tokens": 900}).status_code == 422


def test_tgi_classic(tiny_chat):
    with Server(tiny_chat, "--compat", "tgi-classic") as server:
        body = {"inputs": "Hi", "parameters": {"details": True, "top_k": 0, "top_p": 1}}
        details = server.post("/", **body).json()["details"]
        assert (details["prefill"], len(details["tokens"])) == ([[26843, "Hi", None]], 20)
        last = sse_events(server.post("/generate_stream", **body).text)[-1]
        assert (last["token"], "index" in last, "input_length" in last["details"]) == (
            details["tokens"][-1],
            False,
            False,
        )
        assert list(server.post("/generate", inputs="").json()) == ["error"]


def test_candle(smol):
    with Server("--compat", "candle") as server:

        def stream(**parameters):
            return sse_events(server.post("/generate_stream", inputs="a a a a a a a a", parameters=parameters).text)

        *tokens, last = stream(temperature=0, top_p=0)
        assert (len(tokens), list(tokens[0])) == (50, ["token"])
        assert (last["token"]["text"], last["token"]["special"], last["details"]["finish_reason"]) == (
            "",
            True,
            "length",
        )
        short = {"max_new_tokens": 6, "repetition_penalty": 5}
        assert stream(**short, top_n_tokens=1) == stream(**short, repeat_last_n=1) != stream(**short)
        assert stream(**short, temperature=1.0)[-1]["details"]["seed"] == 42
