"""The sender, against a server that does what no sound one does."""

import argparse
import asyncio
import collections
import contextlib
import json
import re
from types import SimpleNamespace

import pytest

from tests.launcher.commands.run_batch.support import line, opened, outputs, write
from tokenloom_launcher.commands import run_batch
from tokenloom_launcher.commands.run_batch import sender
from tokenloom_launcher.flags.reading import Flags
from tokenloom_proto.errors import TokenloomError

HANG_UP = 0


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(sender, "FIRST_PAUSE_S", 0.001)
    monkeypatch.setattr(sender, "LONGEST_PAUSE_S", 0.002)
    monkeypatch.setattr(sender, "PATIENCE_S", 0.01)


@contextlib.asynccontextmanager
async def scripted_server(script):
    """Gives its URL. `script(body)` gives a status."""

    async def answer(reader, writer):
        try:
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                body = await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
                status = await script(json.loads(body))
                if status == HANG_UP:
                    return
                writer.write(b"HTTP/1.1 %d X\r\ncontent-length: 3\r\n\r\n{\n}" % status)
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        finally:
            writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server, asyncio.timeout(60):
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"


def send(folder, lines, script, *words):
    """Gives each output's status by its id, in the order of the file."""

    async def main(batch):
        async with scripted_server(script) as url:
            await sender.Sender(batch, url, None, has_sole_model="org/b" not in words).run()

    write(folder / "in.jsonl", lines)
    with opened(folder, *words) as batch:
        asyncio.run(main(batch))
    return [(each["custom_id"], each["response"]["status_code"]) for each in outputs(folder / "out.jsonl")]


def test_mishaps_are_not_answers(tmp_path):
    statuses = iter([429, 503, HANG_UP, 500, 429, 504, 503, 200])

    async def script(body):
        return next(statuses)

    assert send(tmp_path, [line("a")], script) == [("a", 200)]


def test_a_line_that_fails_all_around_it_is_the_only_one_to_get_the_error(tmp_path):
    crashes = []
    open_prompts = set()

    async def script(body):
        crashes_before = len(crashes)
        open_prompts.add(body["prompt"])
        await asyncio.sleep(0.02)
        if "poison" in open_prompts:
            crashes.append(body)
        open_prompts.remove(body["prompt"])
        return 500 if len(crashes) > crashes_before else 200

    results = send(tmp_path, [line(name, prompt=name) for name in ("a", "poison", "b")], script)
    assert sorted(results) == [("a", 200), ("b", 200), ("poison", 500)]


def test_a_line_that_is_never_taken_gets_its_error(tmp_path):
    """So it is with a prompt that takes longer than --queue-timeout."""

    async def script(body):
        return 429 if body["prompt"] == "long" else 200

    lines = [line(name, prompt=prompt) for name, prompt in zip("abc", ["long", "long", "short"], strict=True)]
    assert sorted(send(tmp_path, lines, script)) == [("a", 429), ("b", 429), ("c", 200)]


def test_a_line_waits_for_as_long_as_another_fills_the_server(tmp_path):
    asked = []
    is_done = asyncio.Event()

    async def script(body):
        asked.append(body["prompt"])
        if body["prompt"] == "slow":
            await is_done.wait()
        elif len(asked) >= 50:
            is_done.set()
        return 200 if is_done.is_set() else 429

    results = send(tmp_path, [line(name, prompt=name) for name in ("slow", "next")], script)
    assert sorted(results) == [("next", 200), ("slow", 200)]


def test_a_run_ends_with_its_server_and_keeps_its_answers(tmp_path, monkeypatch, capsys):
    output = tmp_path / "out.jsonl"

    async def script(body):
        return 200 if body["prompt"] == "a" else HANG_UP

    async def wait_for_failure():
        while not output.stat().st_size:  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        return "The router was killed"

    @contextlib.asynccontextmanager
    async def owned_server(*_):
        async with scripted_server(script) as url:
            yield SimpleNamespace(url=url, wait_for_failure=wait_for_failure)

    monkeypatch.setattr(run_batch, "owned_server", owned_server)
    write(tmp_path / "in.jsonl", [line(name, prompt=name) for name in "ab"])
    files = argparse.Namespace(input_file=str(tmp_path / "in.jsonl"), output_file=str(output), compare=None)
    with pytest.raises(TokenloomError, match=r"Stopped at 1 of 2 lines.* The same command resumes the batch"):
        run_batch.run(files, [], Flags([], {}))
    assert "The router was killed" in capsys.readouterr().err
    assert [each["custom_id"] for each in outputs(output)] == ["a"]


def test_a_slow_line_holds_up_no_other(tmp_path):
    counts = collections.Counter()
    rest_are_sent = asyncio.Event()

    async def script(body):
        counts.update(["open", "seen"])
        assert counts["open"] <= 4
        if counts["seen"] == 100:
            rest_are_sent.set()
        await (rest_are_sent.wait() if body["prompt"] == 0 else asyncio.sleep(0))
        counts["open"] -= 1
        return 200

    results = send(tmp_path, [line(str(i), prompt=i) for i in range(100)], script, "--max-batch-size", 2)
    assert sorted(results) == sorted((str(i), 200) for i in range(100))
    assert counts["seen"] == 100


def test_models_get_their_lines_in_one_stretch_and_one_that_cannot_load_is_left(tmp_path, capsys):
    asked = []

    async def script(body):
        asked.append(body["model"])
        return 503 if body["model"] == "org/b" else 200

    lines = [line(str(i), model=f"org/{'abc'[i % 3]}") for i in range(9)]
    results = send(tmp_path, lines, script, "org/a", "org/b", "org/c")
    assert sorted(results) == [(str(i), 200) for i in range(9) if i % 3 != 1]
    assert (asked[:3], asked[-3:]) == (["org/a"] * 3, ["org/c"] * 3)
    assert "Leaving the lines for org/b unanswered. HTTP 503" in capsys.readouterr().err
