"""OpenAI's routes, through the official client."""

import openai
import pytest

from tests.support.models import SMOL, save_adapter
from tests.support.server import Server, sse_events

HELLO = [{"role": "user", "content": "What is the capital of France?"}]
COUNTING = {
    "model": SMOL,
    "prompt": "one two three four five six seven eight nine ten eleven one two three four five",
    "temperature": 0,
    "max_tokens": 6,
}


def test_models(server):
    assert [model.id for model in server.openai.models.list()] == [SMOL]
    with pytest.raises(openai.NotFoundError, match="`nope` does not exist"):
        server.openai.completions.create(model="nope", prompt="Hi")


def test_one_model(server):
    assert server.openai.models.retrieve(SMOL) == server.openai.models.list().data[0]
    assert server.http.get(f"/v1/models/{SMOL}").json()["id"] == SMOL  # with its slash as it is
    assert server.http.get("/v1/models/").json() == server.http.get("/v1/models").json()
    with pytest.raises(openai.NotFoundError, match="`nope` does not exist"):
        server.openai.models.retrieve("nope")


def test_an_adapter_is_retrieved_by_either_of_its_names(tiny_chat, tmp_path):
    flags = ["--lora-adapters", f"team/tea={save_adapter(tmp_path, tiny_chat)}", "--served-model-name", "base"]
    with Server(tiny_chat, *flags) as server:
        for name in ("team/tea", "base:team/tea"):
            card = server.openai.models.retrieve(name)
            assert (card.id, card.parent) == ("team/tea", "base")


def test_a_top_p_of_0_is_greedy(server):
    def answers(**sampling):
        client, common = server.openai, {"model": SMOL, **sampling}
        return [
            client.completions.create(prompt="My", max_tokens=8, **common).choices[0].text,
            client.chat.completions.create(messages=HELLO, max_tokens=8, **common).choices[0].message.content,
            client.responses.create(input="Hi", max_output_tokens=8, **common).output_text,
        ]

    assert answers(top_p=0, temperature=2) == answers(temperature=0)


def test_chat_streamed_and_whole_agree(server):
    call = {"model": SMOL, "messages": HELLO, "temperature": 0, "logprobs": True, "top_logprobs": 3}
    whole = server.openai.chat.completions.create(**call)
    (choice,) = whole.choices
    assert "Paris" in choice.message.content
    assert (choice.finish_reason, choice.message.role) == ("stop", "assistant")
    assert [len(entry.top_logprobs) for entry in choice.logprobs.content] == [3] * whole.usage.completion_tokens

    *chunks, last = server.openai.chat.completions.create(**call, stream=True, stream_options={"include_usage": True})
    parts = [chunk.choices[0] for chunk in chunks]
    assert parts[0].delta.role == "assistant"
    assert "".join(part.delta.content for part in parts) == choice.message.content
    assert [entry for part in parts[1:] for entry in part.logprobs.content] == choice.logprobs.content
    assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["stop"]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert last.usage.prompt_tokens_details.cached_tokens == 32


def test_a_chat_stream_opens_every_choice_in_order_before_any_text(server):
    chunks = server.openai.chat.completions.create(model=SMOL, messages=HELLO, n=3, max_tokens=2, stream=True)
    roles = [(part.index, part.delta.role) for chunk in chunks for part in chunk.choices]
    assert roles[:3] == [(0, "assistant"), (1, "assistant"), (2, "assistant")]
    assert set(roles[3:]) == {(0, None), (1, None), (2, None)}


def test_histories_as_clients_send_them(server):
    def reply(*messages):
        return server.openai.chat.completions.create(model="tgi", messages=messages, max_tokens=5, seed=1).choices

    plain = reply({"role": "system", "content": "Be brief."}, {"role": "assistant", "content": ""}, *HELLO)
    assert plain == reply(
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "assistant", "content": None, "tool_calls": []},
        *HELLO,
    )


@pytest.mark.parametrize(
    ("stop", "extra", "text", "reason"),
    [
        (None, {}, " six seven eight nine ten eleven", "length"),
        ("seven ei", {}, " six ", "stop"),
        (["eleven!", "zzz"], {}, " six seven eight nine ten eleven", "length"),
        (["seven ei"], {"include_stop_str_in_output": True}, " six seven ei", "stop"),
        (["e"], {"min_tokens": 3}, " six seven eight nin", "stop"),
    ],
)
def test_stop_strings(server, stop, extra, text, reason):
    (whole,) = server.openai.completions.create(**COUNTING, stop=stop, extra_body=extra).choices
    parts = [
        c.choices[0] for c in server.openai.completions.create(**COUNTING, stop=stop, extra_body=extra, stream=True)
    ]
    assert (whole.text, whole.finish_reason) == (text, reason)
    assert ("".join(part.text for part in parts), parts[-1].finish_reason) == (text, reason)
    server.wait_until_idle()


def test_token_prompts_echo_and_logprobs(server):
    call = {"model": SMOL, "max_tokens": 2, "temperature": 0, "logprobs": 2, "echo": True}
    (by_text,) = server.openai.completions.create(prompt="The capital of France is", **call).choices
    assert server.openai.completions.create(prompt=[504, 3575, 282, 4649, 314], **call).choices == [by_text]
    logprobs = by_text.logprobs
    assert by_text.text == "".join(logprobs.tokens) == "The capital of France is Paris."
    assert logprobs.text_offset == [0, 3, 11, 14, 21, 24, 30]
    assert logprobs.token_logprobs[0] is None
    assert logprobs.top_logprobs[5][" Paris"] == logprobs.token_logprobs[5] < 0


def test_logprobs_of_tokens_that_are_parts_of_characters(server):
    reply = server.post("/v1/completions", prompt="很好🦜 ok", echo=True, logprobs=5, max_tokens=0).json()
    logprobs = reply["choices"][0]["logprobs"]
    assert (logprobs["tokens"][-1], logprobs["text_offset"][-1]) == (" ok", 3)
    for name, logprob, top in list(zip(*list(logprobs.values())[:3], strict=True))[1:]:
        assert len(top) >= 5
        assert top[name] == logprob


def test_a_stop_string_may_be_a_special_token(server):
    reply = server.post("/v1/completions", prompt="Hi", logit_bias={"1": 100}, stop="<|im_start|>").json()
    assert (reply["choices"][0]["stop_reason"], reply["usage"]["completion_tokens"]) == ("<|im_start|>", 1)


def test_vllms_extensions(server):
    def complete(**fields):
        return server.post("/v1/completions", **COUNTING | {"max_tokens": 2} | fields).json()["choices"][0]

    assert not complete(bad_words=["six"])["text"].startswith(" six")
    assert complete(bad_words=["six seven"])["text"].split()[1] != "seven"
    assert complete(allowed_token_ids=[30], return_token_ids=True)["token_ids"] == [30, 30]
    assert complete(logit_bias={"30": 100}, stop_token_ids=[30])["stop_reason"] == 30
    assert complete(logprobs=0, return_tokens_as_token_ids=True)["logprobs"]["tokens"][0].startswith("token_id:")
    choice = complete(prompt=[504, 3575], prompt_logprobs=3, logprobs=1)
    first, second = choice["prompt_logprobs"]
    assert (first, second["3575"]["decoded_token"], len(choice["logprobs"]["top_logprobs"][0])) == (None, " capital", 1)
    assert sorted(entry["rank"] for entry in second.values())[:3] == [1, 2, 3]
    assert server.post("/v1/completions", **COUNTING, request_id="x").json()["id"] == "cmpl-x"


def test_continuing_and_echoing_the_last_message(server):
    messages = [*HELLO, {"role": "assistant", "content": "The capital of France is"}]
    extra = {"continue_final_message": True, "echo": True}
    reply = server.openai.chat.completions.create(
        model=SMOL, messages=messages, max_tokens=1, temperature=0, extra_body=extra
    )
    assert reply.choices[0].message.content == "The capital of France is Paris"


def test_tokenizing(server):
    reply = server.post("/tokenize", prompt="Hi é<|im_end|>", return_token_strs=True).json()
    assert (reply["count"], reply["token_strs"][0], reply["max_model_len"]) == (len(reply["tokens"]), "Hi", 8192)
    assert server.post("/detokenize", tokens=reply["tokens"]).json() == {"prompt": "Hi é<|im_end|>", "text": "Hi é"}
    assert server.post("/v1/tokenize", prompt=["a", "a b"]).json()["count"] == [1, 2]
    assert server.post("/detokenize", tokens=[10**6]).status_code == 400
    assert server.http.get("/tokenizer_info").json()["eos_token"] == "<|im_end|>"
    assert server.http.get("/version").json()["version"]


def test_an_unknown_route_is_named(server):
    with pytest.raises(openai.NotFoundError, match="no route GET /v1/files"):
        server.openai.files.list()


def test_ignore_eos(server):
    call = {"model": SMOL, "prompt": "Hi", "max_tokens": 5, "logit_bias": {"2": 100}}
    assert server.openai.completions.create(**call).usage.completion_tokens == 1
    assert server.openai.completions.create(**call, extra_body={"ignore_eos": True}).usage.completion_tokens == 5


def test_several_prompts_and_samples(server):
    call = {"model": SMOL, "max_tokens": 8, "extra_body": {"ignore_eos": True}}
    reply = server.openai.completions.create(prompt=["Once", "In a"], n=2, seed=5, **call)
    alone = server.openai.completions.create(prompt="In a", seed=6, **call)
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    assert reply.choices[2].text != reply.choices[3].text == alone.choices[0].text
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 32)


def test_a_stream_ends_with_done(server):
    response = server.post("/v1/completions", **COUNTING, stream=True)
    assert response.headers["content-type"] == "text/event-stream"
    assert sse_events(response.text)[-1] == "[DONE]"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"prompt": ""}, "`prompt`"),
        ({"prompt": [""]}, "`prompt`"),
        ({"prompt": []}, "`prompt`"),
        ({"prompt": [49152]}, "`prompt`"),
        ({"prompt": [1, -1]}, "`prompt.1`"),
        ({"prompt": None}, "`prompt` is required"),
        ({"prompt": "a " * 9000}, "maximum context length is 8192"),
        ({"prompt": "a" * 5_000_000}, "maximum context length is 8192"),
        ({"top_k": 0.01}, "`top_k`"),
        ({"seed": 2**64}, "`seed`"),
        ({"temperature": -1}, "`temperature`"),
        ({"top_p": -0.1}, "`top_p`"),
        ({"top_p": 0, "temperature": -1}, "`temperature`"),
        ({"custom_labels": {"team": "x" * 257}}, "custom_labels.team"),
        ({"logit_bias": {"x": 1}}, "`logit_bias"),
        ({"stop": ["a"] * 65}, "`stop`"),
        ({"n": 5000}, "`n`"),
        ({"prompt": ["a"] * 5000}, "4096"),
        ({"prompt": ["a"] * 1_000_000}, "32768"),
        ({"stop": [1] * 1_000_000}, "`stop.0`"),
        ({"stop_token_ids": [1] * 20_000}, "`stop_token_ids`"),
        ({"logit_bias": dict.fromkeys(range(20_000), "x")}, "16384"),
        ({"logprobs": 101}, "`logprobs`"),
        ({"min_tokens": 9, "max_tokens": 8}, "`min_tokens`"),
        ({"truncate_prompt_tokens": 9000}, "`truncate_prompt_tokens`"),
        ({"allowed_token_ids": [2], "min_tokens": 1}, "`allowed_token_ids`"),
        ({"prompt": [5] * 8000, "prompt_logprobs": 100, "n": 8}, "prompt logprobs"),
        ({"extra_key": "a"}, "`extra_key`"),
        ({"do_sample": False}, "`do_sample`"),
        ({"suffix": "end"}, "`suffix`"),
        ({"guided_json": {"type": "objct"}}, "`guided_json`"),
        ({"response_format": {"type": "yaml"}}, "`response_format.type`"),
        ({"use_beam_search": True}, "`use_beam_search`"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_requests_are_400_and_name_the_cause(server, fields, named, stream):
    response = server.post("/v1/completions", **{"prompt": "Hi", "stream": stream} | fields)
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": []}, "`messages`"),
        ({"messages": [{"content": "Hi"}]}, "`messages.0.role`"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": ""}}]}]}, "only text"),
        ({"tools": [{"type": "telepathy"}]}, "`tools.0`.*type telepathy"),
        ({"top_logprobs": 2}, "`top_logprobs`"),
    ],
)
def test_bad_chat_requests(server, fields, named):
    with pytest.raises(openai.BadRequestError, match=named):
        server.openai.chat.completions.create(model=SMOL, **{"messages": HELLO} | fields)


def test_neutral_null_and_unknown_fields_are_accepted(server):
    extra = {"top_k": 9999999, "best_of": 1, "suffix": None, "tools": [], "user": "u", "new_field": 3, "stop": None}
    assert server.post("/v1/completions", **COUNTING, **extra).json()["choices"][0]["text"].startswith(" six")
