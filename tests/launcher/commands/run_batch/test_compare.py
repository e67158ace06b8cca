"""`run-batch --compare`, on the replies of real servers."""

import asyncio
import contextlib
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.launcher.commands.run_batch.support import line, outputs, write
from tests.support.models import SMOL
from tokenloom_launcher.commands import run_batch
from tokenloom_launcher.commands.run_batch.compare.answers import answer_of
from tokenloom_launcher.commands.run_batch.compare.chance import samples_without_seed
from tokenloom_launcher.commands.run_batch.compare.difference import differences
from tokenloom_launcher.commands.run_batch.input_file import ROUTES
from tokenloom_launcher.commands.run_batch.lines import RequestLine
from tokenloom_launcher.flags.reading import Flags
from tokenloom_proto.errors import TokenloomError

STORED = Path(__file__).with_name("stored")  # in.jsonl, and the out.jsonl that an earlier release wrote for it
PARIS = {"prompt": "The capital of France is", "max_tokens": 4, "temperature": 0}
CHAT = {"messages": [{"role": "user", "content": "Tell me about the weather in Oslo, " + "please, " * 20}]}
SCHEMA = {"type": "object", "properties": {"id": {"enum": ["Oslo"]}}, "required": ["id"], "additionalProperties": False}
TOOL = {"name": "weather", "parameters": SCHEMA}
CALLING = {"tool_choice": "required", "temperature": 0}


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the command on a shared server, or on none. It gives the status, the verdicts by id, and all lines."""
    monkeypatch.chdir(tmp_path)

    def run(command, server=None):
        @contextlib.asynccontextmanager
        async def owned_server(*_):
            assert server, "nothing should be left to answer"
            yield SimpleNamespace(url=server.url, wait_for_failure=asyncio.Event().wait)

        monkeypatch.setattr(run_batch, "owned_server", owned_server)
        files, words = run_batch.split_flags(["-i", "in.jsonl", *command.split()])
        status = run_batch.run(files, words, Flags(words, {}))
        printed = capsys.readouterr().out.splitlines()
        verdicts = dict(text[1:].split('": ', 1) for text in printed if text.startswith('"'))
        return SimpleNamespace(status=status, verdicts=verdicts, printed=printed)

    return run


@pytest.fixture
def stored(tmp_path):
    """Puts a finished batch in the folder, and gives its output lines by id, for `compared` to write as old.jsonl."""
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    return {each["custom_id"]: each for each in outputs(tmp_path / "out.jsonl")}


def compared(run, earlier, flags=""):
    write(Path("old.jsonl"), map(json.dumps, earlier.values()))
    return run(f"-o out.jsonl --compare old.jsonl {flags}")


def body(output):
    return output["response"]["body"]


def twice(run, server, lines):
    write(Path("in.jsonl"), lines)
    run("-o old.jsonl", server)
    assert [each["error"] for each in outputs(Path("old.jsonl"))] == [None] * len(lines)
    return run("-o new.jsonl --compare old.jsonl", server)


def test_ids_times_and_cache_hits_are_no_differences(run, server):
    nested = {"type": "function", "function": TOOL}
    anthropics = {"tools": [{"name": "weather", "input_schema": SCHEMA}], "tool_choice": {"type": "any"}}
    options = {"options": {"seed": 1, "num_predict": 3}}
    lines = [
        line("completions", **PARIS | {"temperature": 1, "seed": 1, "n": 2, "logprobs": 2}),
        line("chat", "/v1/chat/completions", **CHAT, **CALLING, tools=[nested], parallel_tool_calls=False),
        line(
            "responses",
            "/v1/responses",
            input=CHAT["messages"],
            **CALLING,
            tools=[{"type": "function", **TOOL}],
            parallel_tool_calls=False,
        ),
        line("messages", "/v1/messages", model=SMOL, **CHAT, **anthropics, temperature=0, max_tokens=30),
        line("ollama", "/api/chat", model=SMOL, **CHAT, **options),
        line("ollama generate", "/api/generate", model=SMOL, prompt="Hi", **options),
        line("tgi", "/generate", inputs="Hi", parameters={"max_new_tokens": 2, "details": True, "top_k": 1}),
        line("sglang", "/generate", text=["Hi", "Ho"], sampling_params={"max_new_tokens": 2, "temperature": 0}),
    ]
    result = twice(run, server, lines)
    assert (result.status, list(result.verdicts.values())) == (0, ["identical"] * len(lines))
    assert result.printed[-1] == "Compared with old.jsonl: 8 identical, 0 different, 0 not comparable"
    assert all(word in Path("new.jsonl").read_text() for word in ('"tool_calls":[', '"call_id"', '"tool_use"'))


def test_every_route_that_generates_nothing_agrees_with_itself(run, several):
    tea = {"model": "embedder"}
    pair = {"model": "reranker"}
    bodies = {
        "/v1/embeddings /embeddings /api/embed /pooling": tea | {"input": "Tea"},
        "/embed /embed_all": tea | {"inputs": "Tea"},
        "/v1/embed /v2/embed": tea | {"texts": ["Tea"], "input_type": "search_query", "embedding_types": ["base64"]},
        "/encode": tea | {"text": "Tea"},
        "/api/embeddings": tea | {"prompt": "Tea"},
        "/similarity": tea | {"inputs": {"source_sentence": "Tea", "sentences": ["Wool"]}},
        "/score /v1/score": pair | {"text_1": "Tea?", "text_2": "Tea"},
        "/rerank /v1/rerank /v2/rerank": pair | {"query": "Tea?", "documents": ["Tea", "Wool"]},
        "/classify": pair | {"input": "Tea"},
        "/predict": pair | {"inputs": "Tea"},
        "/tokenize /v1/tokenize": tea | {"prompt": "Tea"},
        "/detokenize /v1/detokenize": tea | {"tokens": [2000]},
        "/chat_tokenize /v1/messages/count_tokens": {"model": "chat", **CHAT},
        "/v1/responses/input_tokens": {"model": "chat", "input": "Tea"},
    }
    lines = [line(url, url, **fields) for urls, fields in bodies.items() for url in urls.split()]
    result = twice(run, several, lines)
    assert result.status == 0, result.printed
    generating = "/v1/chat/completions /v1/completions /v1/responses /v1/messages /generate /api/chat /api/generate"
    assert {*result.verdicts, *generating.split()} == ROUTES


def test_a_file_of_an_earlier_release_is_resumed_whole_and_compared(run, stored):
    result = compared(run, stored)
    assert Path("out.jsonl").read_bytes() == (STORED / "out.jsonl").read_bytes()
    assert result.status == 0
    assert result.verdicts["refused"] == result.verdicts["stream"] == "identical: an error both times"
    assert result.printed[-2] == "Bad lines that have no id of their own are left out: 1"


def test_the_first_token_that_differs_is_named_in_each_choice(run, stored):
    body(stored["text"])["choices"][0]["text"] = " Paris, of course"
    body(stored["text"])["choices"][2]["text"] = " Paris"
    body(stored["ids"])["choices"][0]["token_ids"][0] = 30
    body(stored["logprobs"])["choices"][0]["logprobs"]["token_logprobs"][1] = -9.5
    body(stored["tool"])["choices"][0]["message"]["tool_calls"][0]["function"]["name"] = "news"
    result = compared(run, stored)
    assert result.status == 3
    assert result.verdicts["text"] == (
        'different: token 2 of choices[0].text, after " Paris", was "," (id 28) and is now "." (id 30)'
        " (by tokenizing the text again); "
        'token 2 of choices[2].text, after " Paris", was the end and is now "." (id 30)'
        " (by tokenizing the text again)"
    )
    assert result.verdicts["ids"] == 'different: token 1 of choices[0] was "." (id 30) and is now " Paris" (id 7042)'
    assert "the tokens are the same, but choices[0].logprobs.token_logprobs[1] was -9.5" in result.verdicts["logprobs"]
    assert 'token 1 of choices[0].message.tool_calls[0].function.name was "news"' in result.verdicts["tool"]
    assert result.printed[-1].endswith("3 identical, 4 different, 0 not comparable")


def test_what_cannot_be_compared_is_explained_and_is_no_success(run, stored):
    body(stored["unseeded"])["choices"][0]["text"] = "Other"
    stored["gone"] = stored.pop("text") | {"custom_id": "gone"}
    stored["ids"]["id"] = stored["logprobs"]["id"]
    stored["tool"] |= {"response": {"status_code": 503, "body": None}, "error": {"message": "Line 4: HTTP 503: busy"}}
    result = compared(run, stored)
    assert result.status == 4
    reasons = {"unseeded": "without a seed", "gone": "only the earlier", "text": "does not have it"}
    for custom_id, words in (reasons | {"ids": "something else", "tool": "no answer (HTTP 503: busy)"}).items():
        assert result.verdicts[custom_id].startswith("not comparable") and words in result.verdicts[custom_id]


def test_an_error_in_the_place_of_an_answer_is_a_difference(run, stored):
    stored["text"] |= {key: stored["refused"][key] for key in ("response", "error")}
    stored["refused"] |= {key: stored["ids"][key] for key in ("response", "error")}
    stored["stream"]["error"]["message"] = "Line 9: no streams"
    result = compared(run, stored)
    assert result.status == 3
    assert result.verdicts["text"].startswith("different: it was an error (HTTP 400: ")
    assert result.verdicts["refused"].startswith("different: it was an answer and is now an error (HTTP 400: ")
    assert result.verdicts["stream"] == "identical: an error both times, in other words"


def test_errors_alone_prove_nothing(run, stored):
    Path("in.jsonl").write_text(next(text for text in Path("in.jsonl").read_text().splitlines() if '"stream":' in text))
    run("-o old.jsonl")
    result = run("-o new.jsonl --compare old.jsonl")
    assert (result.status, result.verdicts) == (4, {"stream": "identical: an error both times"})
    assert "nothing is proven" in result.printed[-2]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_earlier_file_may_be_saved_anew_out_of_order_and_cut_short(run, stored, encoding):
    lines = Path("out.jsonl").read_text().splitlines()
    Path("old.jsonl").write_text("\r\n".join(["", *reversed(lines), lines[0][:80]]), encoding)
    assert run("-o out.jsonl --compare old.jsonl").status == 0


@pytest.mark.parametrize(
    ("name", "words"),
    [("in.jsonl", "line 1 of in.jsonl"), ("none", "Cannot read"), ("out.jsonl", "same file"), ("", "needs the output")],
)
def test_a_wrong_earlier_file_is_refused(run, stored, name, words):
    with pytest.raises(TokenloomError, match=words):
        run(f"-o out.jsonl --compare={name}")


@pytest.mark.parametrize("packing", [{}, {"embed_dtype": "float16"}, {"embed_dtype": "bfloat16", "endianness": "big"}])
def test_embeddings_differ_by_their_numbers_however_they_are_packed(embedder, packing):
    def answer(text, **fields):
        reply = httpx.post(f"{embedder.url}/v1/embeddings", json={"input": text, **fields}, trust_env=False)
        return answer_of(reply.json(), fields)

    tea = answer("Tea", encoding_format="base64", **packing)
    assert tea["data"][0]["embedding"] == pytest.approx(answer("Tea")["data"][0]["embedding"], abs=0.003)
    other = json.loads(json.dumps(tea))
    other["data"][0]["embedding"][7] += 0.25
    (found,) = differences(tea, other, lambda: None)
    assert found.startswith("data[0].embedding[7] was ") and found.endswith(
        "(1 of 384 numbers differ, by at most 0.25)"
    )


def test_a_calls_arguments_count_even_if_one_is_named_id():
    def answer(call_id, city):
        return answer_of({"content": [{"type": "tool_use", "id": call_id, "input": {"id": city}}]}, {})

    assert not differences(answer("a", "Oslo"), answer("b", "Oslo"), lambda: None)
    (found,) = differences(answer("a", "Oslo"), answer("a", "Oulu"), lambda: None)
    assert found.startswith("character 9 of content[0].input")


@pytest.mark.parametrize(
    ("url", "by_chance", "fixed"),
    [
        ("/v1/messages", {"seed": None}, {"seed": 0}),
        ("/v1/responses", {"top_k": 2}, {"top_k": 1}),
        ("/api/chat", {"options": {"seed": -1}}, {"options": {"temperature": 0}}),
        ("/generate", {"inputs": "a", "parameters": {"top_p": 0.5}}, {"inputs": "a", "parameters": {"top_p": 1}}),
        ("/generate", {"inputs": "a"}, {"inputs": "a", "parameters": {}}),  # as --compat tgi has it
        ("/generate", {"sampling_params": [{"seed": 1}, {}]}, {"sampling_params": {"sampling_seed": 1}}),
    ],
)
def test_each_dialects_way_to_sample_is_known(url, by_chance, fixed):
    asked = RequestLine(1, "a", url, "", b"")
    assert samples_without_seed(asked, by_chance, {}, "tgi")
    assert not samples_without_seed(asked, fixed, {}, "tgi")


def test_a_model_that_is_greedy_by_default_leaves_nothing_to_chance():
    assert not samples_without_seed(RequestLine(1, "a", "/v1/completions", "", b""), {}, {"temperature": 0}, "none")


VALUES = st.recursive(
    st.integers(-2, 2) | st.sampled_from([0.5, "", "a", "ab"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["text", "choices", "x"]), inner),
    max_leaves=6,
)


@given(VALUES, VALUES)
def test_any_two_values_differ_exactly_if_they_are_unequal(before, after):
    assert bool(differences(before, after, lambda: None)) == (before != after)
