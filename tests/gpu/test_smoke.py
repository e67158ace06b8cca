"""`tokenloom serve` starts on the Triton kernels, answers, and gives the same answer in any batch.

On a GPU the model has SmolLM2-135M's shape. With TRITON_INTERPRET=1 it is cut down, and runs in Triton's interpreter.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import httpx
import pytest

from benchmarks.shapes import SHAPES
from tests.gpu.chat_model import save_chat_model
from tests.support.interpreter import interpreter_variables

pytestmark = pytest.mark.slow

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
WHERE = "in Triton's INTERPRETER on a cut-down shape, NOT ON A GPU" if IS_INTERPRETED else "on the GPU"
CUT_DOWN = {
    "hidden_size": 192,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "vocab_size": 512,
    "max_position_embeddings": 256,
}
# On a GPU, both the prompts and the new tokens of the batch have rows enough for other tiles than a lone request's.
NUM_PROMPTS = 3 if IS_INTERPRETED else 24
PROMPT_TOKENS = 9 if IS_INTERPRETED else 150
NEW_TOKENS = 3 if IS_INTERPRETED else 32
MOST_STEPS_RATIO = 2 if IS_INTERPRETED else 4  # of the batch to a lone request; a GPU may step before all have arrived


def report(line):
    print(f"\nsmoke: {line}", flush=True)


def serve_command(folder):
    """The packed wheels put the command on the PATH. A virtual environment has it beside Python."""
    program = shutil.which("tokenloom", path=Path(sys.executable).parent) or shutil.which("tokenloom")
    assert program, "the tokenloom command is not installed"
    command = [program, "serve", "--model-id", str(folder), "--port", "0", "--num-shard", "1"]
    if IS_INTERPRETED:
        return [*command, "--device", "cpu", "--kernels", "triton", "--max-batch-size", str(NUM_PROMPTS)]
    return [*command, "--device", "cuda"]


def echo(lines):
    for line in lines:
        print(line, end="", flush=True)


def wait_for_url(log):
    for line in log:
        echo([line])
        if found := re.match(r"Ready in .* at (http://\S+)\.", line):
            return found[1]
    pytest.fail("The server ended before it was ready; its log says why", pytrace=False)


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    """A client of the server, whose log is printed as it comes."""
    folder = tmp_path_factory.mktemp("smoke")
    if IS_INTERPRETED:  # which cannot multiply bfloat16
        save_chat_model(folder, SHAPES["135M"] | CUT_DOWN, "float16")
    else:
        save_chat_model(folder, SHAPES["135M"], "bfloat16")
    report(f"serving random weights {WHERE}")
    variables = os.environ | (interpreter_variables() if IS_INTERPRETED else {})
    server = subprocess.Popen(
        serve_command(folder), env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    try:
        url = wait_for_url(server.stdout)
        threading.Thread(target=echo, args=[server.stdout], daemon=True).start()
        with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
            yield client
    finally:
        server.terminate()
        try:
            server.wait(30)
        finally:
            server.kill()


def read(response):
    assert response.status_code == 200, response.text
    return response.json()


def test_the_triton_kernels_run(http):
    info = read(http.get("/info"))
    report(f"{info['kernels']} kernels, {info['model_dtype']}, device {info['model_device_type']}, {WHERE}")
    assert info["kernels"] == "triton"
    assert info["model_device_type"] == ("cpu" if IS_INTERPRETED else "cuda")


def test_the_readmes_curl_gets_an_answer(http):
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    path, body = re.search(r"^curl http://[^/]+(\S+) -d '(.*)'$", readme, re.MULTILINE).groups()
    as_curl_does = {"Content-Type": "application/x-www-form-urlencoded"}
    reply = read(http.post(path, content=body, headers=as_curl_does))
    report(f"POST {path} {body} gave {json.dumps(reply)}")
    assert list(reply) == ["generated_text"]
    assert reply["generated_text"]


def test_a_chat_is_sampled(http):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": NEW_TOKENS, "ignore_eos": True}
    body |= {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "seed": 1}
    reply = read(http.post("/v1/chat/completions", json=body))
    text = reply["choices"][0]["message"]["content"]
    report(f"a sampled chat gave {text!r}")
    assert text
    assert reply["usage"]["completion_tokens"] == NEW_TOKENS


def test_the_start_up_check_found_the_kernels_batch_invariant(http):
    is_invariant = read(http.get("/info"))["batch_invariant"]
    report(f"batch-invariant, says the start-up check: {is_invariant}")
    assert is_invariant


def test_a_request_gets_the_same_bits_alone_and_in_a_batch(http):
    def complete(prompts):
        """Give each prompt's logprobs and the steps taken. With `echo`, no prompt comes from the prefix cache."""
        body = {"prompt": prompts, "max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}
        steps_before = read(http.get("/info"))["load"]["steps"]
        reply = read(http.post("/v1/completions", json=body | {"echo": True, "logprobs": 3}))
        steps = read(http.get("/info"))["load"]["steps"] - steps_before
        return [choice["logprobs"] for choice in reply["choices"]], steps

    prompts = [list(range(10 + index, 10 + 2 * index + PROMPT_TOKENS)) for index in range(NUM_PROMPTS)]
    subject = NUM_PROMPTS // 2
    (alone,), steps_alone = complete([prompts[subject]])
    batch, steps_together = complete(prompts)

    pairs = list(zip(alone["token_logprobs"], batch[subject]["token_logprobs"], strict=True))[1:]
    differences = [abs(ours - theirs) for ours, theirs in pairs if ours != theirs]
    report(
        f"alone and in a batch of {NUM_PROMPTS}, {len(differences)} of {len(pairs)} logprobs differ, "
        f"by at most {max(differences, default=0):g}, {WHERE}"
    )
    assert len(pairs) == len(prompts[subject]) + NEW_TOKENS - 1
    assert steps_together < MOST_STEPS_RATIO * steps_alone, "the requests did not run together"
    assert batch[subject] == alone
