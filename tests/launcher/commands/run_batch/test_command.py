"""`tokenloom run-batch`, as a user runs it."""

import argparse
import contextlib
import signal
import subprocess

import psutil
import pytest

from tests.launcher.commands.run_batch.support import line, outputs, write
from tests.support.models import EMBEDDER
from tests.support.server import COMMAND, failure, is_gone, wait_for
from tokenloom_launcher.commands import run_batch
from tokenloom_launcher.flags.reading import Flags
from tokenloom_proto.errors import TokenloomError

HELLO = [{"role": "user", "content": "Hi"}]


@contextlib.contextmanager
def started(folder, *flags):
    command = [COMMAND, "run-batch", "-i", "in.jsonl", "--output-file=out.jsonl", *flags]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def finished(folder, *flags):
    with started(folder, *flags) as process:
        log = process.communicate(timeout=300)[1]
    assert process.returncode == 0, log
    return log


def test_a_batch_survives_a_kill_of_the_command_and_of_its_shard(tmp_path, tiny_chat):
    """Two sequences to a line and a short queue also bring 429s."""
    body = {"max_tokens": 48, "ignore_eos": True, "temperature": 0, "n": 2}
    write(tmp_path / "in.jsonl", [line(str(i), prompt=f"Count {i % 7}", **body) for i in range(120)])
    flags = ["--model", tiny_chat, "--max-concurrent-requests", "4", "--api-key", "secret"]
    output = tmp_path / "out.jsonl"
    output.touch()

    def wait_for_more(process):
        count = output.read_bytes().count(b"\n")
        wait_for(lambda: output.read_bytes().count(b"\n") > count, 180)
        return psutil.Process(process.pid).children(recursive=True)

    with started(tmp_path, *flags) as process:
        children = wait_for_more(process)
        process.kill()
    wait_for(lambda: all(map(is_gone, children)))
    first_answers = output.read_text().split("\n")[:-1]

    with started(tmp_path, *flags) as process:
        children = wait_for_more(process)
        next(child for child in children if "tokenloom_shard.main" in child.cmdline()).kill()
        log = process.communicate(timeout=300)[1]
    assert "Done: 120 of 120 lines, 0 errors" in log
    assert all(map(is_gone, children))

    results = outputs(output)
    assert [each["custom_id"] for each in results] == [str(i) for i in range(120)]
    assert set(first_answers) <= set(output.read_text().split("\n"))
    texts = [each["response"]["body"]["choices"][1]["text"] for each in results]
    assert len(set(texts)) > 1 and texts == [texts[i % 7] for i in range(120)]
    assert finished(tmp_path, *flags).splitlines() == [
        "120 of 120 lines are done already",
        "Done: 120 of 120 lines, 0 errors",
    ]


def test_ctrl_c_leaves_no_process(tmp_path, tiny_chat):
    write(tmp_path / "in.jsonl", [line("a", prompt="Hi")])
    with started(tmp_path, tiny_chat) as process:
        children = wait_for(psutil.Process(process.pid).children)
        process.send_signal(signal.SIGINT)
        log = process.communicate(timeout=60)[1]
    assert (process.returncode, all(map(is_gone, children))) == (130, True)
    assert log.endswith("Stopped at 0 of 1 lines, 0 errors. The same command resumes the batch\n")


def test_several_models_answer_their_routes(tmp_path, tiny_chat):
    (tmp_path / "m.yaml").write_text(f"port: 1\nmodels:\n- model-id: {tiny_chat}\n- model-id: {EMBEDDER}\n")
    chat = str(tiny_chat)
    lines = {
        "choices": line("chat", "/v1/chat/completions", model=chat, messages=HELLO, max_tokens=2),
        "data": line("embed", "/v1/embeddings", input="Tea"),
        "results": line("rerank", "/v1/rerank", model=EMBEDDER, query="Tea?", documents=["Tea", "Wool"]),
        "output": line("response", "/v1/responses", model=chat, input="Hi", max_output_tokens=16),
        "usage": line("score", "/score", model=EMBEDDER, text_1="Tea?", text_2="Tea"),
        "error": line("long", model=chat, prompt="word " * 3000),
    }
    write(tmp_path / "in.jsonl", lines.values())
    ignored = "--ssl-certfile none.pem --ssl-cert-reqs 2 --enable-ssl-refresh --root-path /v1"
    log = finished(tmp_path, "--config", "m.yaml", *ignored.split())
    results = outputs(tmp_path / "out.jsonl")
    for key, result in zip(lines, results, strict=True):
        assert result["response"]["body"][key] and result["response"]["request_id"]
    assert [each["response"]["status_code"] for each in results] == [200] * 5 + [400]
    assert results[-1]["error"]["message"] in log
    assert "Done: 6 of 6 lines, 1 error" in log


def test_a_failed_start_gives_the_launchers_message(tmp_path):
    write(tmp_path / "in.jsonl", [line("a", prompt="Hi")])
    files = ("-i", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl")
    model = tmp_path / "nothing"
    message = failure(model, command=(COMMAND, "run-batch", *files))
    assert message.startswith(f"tokenloom: The model {model} is not a folder")


@pytest.mark.parametrize(
    ("output", "words"),
    [("", "Give the two files"), ("link", "the same file"), ("-", "a plain file"), (".", "a plain file")],
)
def test_a_wrong_output_is_refused(tmp_path, monkeypatch, output, words):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "in.jsonl", [line("a")])
    (tmp_path / "link").hardlink_to("in.jsonl")
    with pytest.raises(TokenloomError, match=words):
        run_batch.run(argparse.Namespace(input_file="in.jsonl", output_file=output, compare=None), [], Flags([], {}))
