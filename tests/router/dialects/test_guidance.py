"""Grammars and logit processors, in every dialect's spelling."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
from huggingface_hub import InferenceClient

from tests.support.models import SMOL
from tests.support.schemas import random_schema
from tests.support.server import Server, sse_events

PROMPT = "Is the sky blue? "
SCHEMA = {
    "type": "object",
    "properties": {"is": {"type": "boolean"}},
    "required": ["is"],
    "additionalProperties": False,
}
OBJECT = r'\{\s*"is"\s*:\s*(true|false)\s*\}'
TAG = {
    "type": "structural_tag",
    "format": {"type": "tag", "begin": "<", "content": {"type": "regex", "pattern": "[xy]"}, "end": ">"},
}
EBNF = 'root ::= "<" ("x" | "y") ">"'

PLUGIN = """
def count_up(params):
    step = int(params["step"])

    def process(logits, prompt_ids, generated_ids):
        assert len(generated_ids) != params.get("fails_at"), "as asked"
        logits[prompt_ids[-1] + step * (len(generated_ids) + 1)] += 1000

    return process
"""


@pytest.mark.slow
def test_replies_to_varied_schemas_finish_and_validate(server):
    def is_finished(seed):
        schema = random_schema(seed)
        choice = server.openai.chat.completions.create(
            model=SMOL,
            messages=[{"role": "user", "content": "Make up a short record about a person, as JSON."}],
            response_format={"type": "json_schema", "json_schema": {"name": "record", "schema": schema}},
            temperature=1,
            seed=seed,
            max_tokens=1000,
        ).choices[0]
        if choice.finish_reason == "stop":
            jsonschema.validate(json.loads(choice.message.content), schema, format_checker=jsonschema.FormatChecker())
        return choice.finish_reason == "stop"

    with ThreadPoolExecutor(32) as pool:
        finished = sum(pool.map(is_finished, range(100)))
    print(f"{finished} finished")
    assert finished >= 95


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"response_format": {"type": "json_object", "value": SCHEMA}}, OBJECT),
        ({"response_format": TAG}, "<[xy]>"),
        *(({"structured_outputs": {"json": one}}, OBJECT) for one in (SCHEMA, json.dumps(SCHEMA))),
        ({"structured_outputs": {"json": SCHEMA, "disable_any_whitespace": True}}, OBJECT.replace(r"\s*", "")),
        ({"structured_outputs": {"regex": "<[xy]>"}}, "<[xy]>"),
        ({"structured_outputs": {"choice": ["<x>", "<y>"]}}, "<[xy]>"),
        ({"structured_outputs": {"grammar": EBNF}}, "<[xy]>"),
        ({"structured_outputs": {"structural_tag": json.dumps(TAG)}}, "<[xy]>"),
        ({"guided_json": SCHEMA}, OBJECT),
        *(
            (one, "<[xy]>")
            for one in ({"guided_regex": "<[xy]>"}, {"guided_choice": ["<x>"]}, {"guided_grammar": EBNF})
        ),
        ({"ebnf": EBNF}, "<[xy]>"),
    ],
)
def test_openais_spellings(server, fields, pattern):
    for choice in server.post("/v1/completions", prompt=PROMPT, n=2, seed=1, **fields).json()["choices"]:
        assert re.fullmatch(pattern, choice["text"]) and choice["finish_reason"] == "stop"


def test_any_json_and_the_other_dialects(server):
    messages = [{"role": "user", "content": "Give the capital of France, as short JSON."}]
    fields = {"prompt": '{"x": 1}\n{"x": 1}\n', "response_format": {"type": "json_object"}, "temperature": 0}
    assert json.loads(server.post("/v1/completions", **fields).json()["choices"][0]["text"]) == {"x": 1}
    client = InferenceClient(server.url)
    assert re.fullmatch(OBJECT, client.text_generation(PROMPT, grammar={"type": "json", "value": SCHEMA}))
    assert re.fullmatch(
        "<[xy]>",
        "".join(client.text_generation(PROMPT, grammar={"type": "regex", "value": "<[xy]>"}, stream=True))
        .removesuffix("<|im_end|>")
        .removesuffix("<|endoftext|>"),
    )
    named = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
    assert re.fullmatch(OBJECT, client.chat_completion(messages, response_format=named).choices[0].message.content)
    kinds = [
        {"json_schema": json.dumps(SCHEMA)},
        {"regex": "<[xy]>"},
        {"ebnf": EBNF},
        {"structural_tag": json.dumps(TAG)},
    ]
    params = [kind | {"temperature": 0} for kind in [{"json_schema": "$$ANY$$"}, *kinds]]
    anything, *others = server.post("/generate", text=['{"x": 1}\n{"x": 1}\n'] * 5, sampling_params=params).json()
    assert json.loads(anything["text"]) == {"x": 1}
    assert all(re.fullmatch(f"{OBJECT}|<[xy]>", reply["text"]) for reply in others)


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/v1/completions", {"guided_json": {"type": "strng"}, "stream": True}, "`guided_json` cannot be enforced"),
        ("/v1/completions", {"structured_outputs": {"regex": "("}}, "`structured_outputs.regex`"),
        ("/v1/completions", {"structured_outputs": {"regexp": "a"}}, "`structured_outputs.regexp`"),
        ("/v1/completions", {"guided_regex": "a", "guided_choice": ["a"]}, "together with `guided_regex`"),
        ("/v1/completions", {"guided_regex": "a" * 2_000_000}, "`guided_regex` may have 1000000 bytes"),
        ("/v1/completions", {"guided_regex": "a" * 900_000, "n": 100}, "times the number of sequences"),
        ("/v1/completions", {"response_format": {"type": "json_schema"}}, "needs a schema"),
        ("/v1/completions", {"guided_choice": ["yes"], "allowed_token_ids": [9]}, "`guided_choice` allows only"),
        ("/v1/completions", {"guided_choice": ["1"], "bad_words": ["1"]}, "`guided_choice` allows only"),
        ("/generate", {"inputs": "a", "parameters": {"grammar": {"type": "regex", "value": "("}}}, "`grammar`"),
        ("/generate", {"text": "a", "sampling_params": {"ebnf": "root ::= x"}}, "`ebnf`"),
        ("/generate", {"text": "a", "custom_logit_processor": '{"callable": "80"}'}, "`custom_logit_processor`"),
        ("/generate", {"text": "a", "sampling_params": {"custom_params": {"a": 1}}}, "`custom_params`"),
    ],
)
def test_a_bad_one_is_refused_by_name(server, path, body, words):
    reply = server.post(path, **body | ({"prompt": "a"} if "v1" in path else {}))
    assert reply.status_code in (400, 422) and words in reply.text


def test_an_installed_processor_is_chosen_by_name(tiny_chat, tmp_path):
    (about := tmp_path / "plugin-1.0.dist-info").mkdir()
    (about / "METADATA").write_text("Name: plugin\nVersion: 1.0\n")
    (about / "entry_points.txt").write_text("[tokenloom.logit_processors]\ncount = plugin:count_up\n")
    (tmp_path / "plugin.py").write_text(PLUGIN)

    def run(stream=False, **params):
        sampling = {"max_new_tokens": 3, "custom_params": params}
        return server.post(
            "/generate", input_ids=[100], custom_logit_processor="count", sampling_params=sampling, stream=stream
        )

    with Server(
        tiny_chat, env={"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    ) as server:
        assert "as asked" in sse_events(run(True, step=1, fails_at=1).text)[-2]["message"]
        assert (run().status_code, run().json()["param"]) == (400, "custom_params")
        assert run(step=5).json()["output_ids"] == [105, 110, 115]
        fields = {"custom_logit_processor": "count", "custom_params": {"step": 2}, "return_token_ids": True}
        assert server.post("/v1/completions", prompt=[9], max_tokens=2, **fields).json()["choices"][0]["token_ids"] == [
            11,
            13,
        ]
