import argparse
import json
import random
import subprocess
import sys
import threading
import time

import pytest
from PIL import Image

from tests.launcher.commands.conftest import chunk
from tests.support.server import COMMAND
from tokenloom_launcher.commands import bench
from tokenloom_launcher.commands.bench.load import Measurement
from tokenloom_launcher.commands.bench.results import Race
from tokenloom_launcher.commands.bench.workloads import PRESETS, read_prompts
from tokenloom_proto.errors import TokenloomError

LINES = [{"prompt": "Thé\u2028?", "max_tokens": 2}, {"messages": [{"role": "user", "content": "Hi"}], "seed": 1}]
CLEAN = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in LINES)
NULLS = '{"prompt": "Thé\u2028?", "max_tokens": 2, "messages": null, "seed": null}\n'
NULLS += (
    '{"prompt": null, "max_tokens": null, "messages": [{"role": "user", "content": "Hi", "name": null}], "seed": 1}'
)


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """In this process. Gives the JSON, which is there even if the command then fails."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        bench.add_flags(parser := argparse.ArgumentParser())
        bench.run(parser.parse_args([*map(str, arguments), "--json", "-"]))
        return json.loads(capsys.readouterr().out)

    return run


def test_a_real_server_as_a_table_json_and_a_plot(server, tmp_path):
    flags = "--rounds 2 --requests 3 --prompt-tokens 5 --shared-prefix 40 --new-tokens 4 --json out.json --plot out.png"
    command = [COMMAND, "bench", f"[a]={server.url}", f"$b^$={server.url}/v1", *flags.split()]
    table = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert "[a]" in table
    assert table.count("6 / 0 / 0") == 2
    for figures in json.loads((tmp_path / "out.json").read_text())["workloads"]["synthetic"]["servers"].values():
        assert figures["new_tokens_per_s"] == pytest.approx(4 * figures["requests_per_s"])
        assert figures["prompt_tokens_per_s"] == pytest.approx(45 * figures["requests_per_s"])
        assert 0 < figures["first_token_ms"]["p50"] < figures["latency_ms"]["p50"] <= figures["latency_ms"]["p99"]
    assert Image.open(tmp_path / "out.png").width > 1000
    assert subprocess.check_output([COMMAND, "bench", "--load", "out.json"], cwd=tmp_path, text=True) == table


def test_servers_get_the_same_requests_in_turns_and_each_round_has_new_ones(scripted, run):
    flags = ("--rounds", 2, "--concurrency", 1, "--prompt-tokens", "3-30", "--extra", '{"ignore_eos": null, "x": 1}')
    seed = run(f"a={scripted.url}", f"b={scripted.url}", *flags)["seed"]
    a1, b1, a2, b2 = (scripted.bodies[start : start + 4] for start in range(2, 18, 4))
    assert a1 == b1 != a2 == b2
    assert all(3 <= len(body["prompt"]) <= 30 and body["x"] and "ignore_eos" not in body for body in a1 + a2)
    run(scripted.url, *flags, "--seed", seed)
    assert scripted.bodies[19:] == a1 + a2


@pytest.mark.parametrize(("flags", "together"), [(("--concurrency", 3), 3), (("--rate", 1000), 12)])
def test_how_many_requests_are_open(scripted, run, flags, together):
    barrier, open_now, counts = threading.Barrier(together, timeout=20), [], []

    def script(body):
        if "messages" in body:
            open_now.append(1)
            counts.append(len(open_now))
            barrier.wait()
            open_now.pop()
        return [chunk("a", "length")]

    scripted.script = script
    run(scripted.url, "--rounds", 1, "--requests", 12, "--send", "chat", *flags)
    assert (len(counts), max(counts)) == (12, together)
    assert scripted.bodies[-1]["path"] == "/v1/chat/completions"


def test_every_kind_of_failure_is_counted(scripted, run, capsys):
    good = [chunk(role="assistant"), chunk("a"), chunk("b"), chunk(finish="stop")]
    replies = iter([good, good, 429, 429, 500, [chunk("a")], [{"error": "Died"}], [7], None])
    scripted.script = lambda _: next(replies) or time.sleep(1.5) or []
    with pytest.raises(TokenloomError, match="5 of the requests failed"):
        run(scripted.url, "--rounds", 1, "--requests", 8, "--concurrency", 1, "--timeout", 1)
    printed = capsys.readouterr()
    (figures,) = json.loads(printed.out)["workloads"]["synthetic"]["servers"].values()
    assert [figures[key] for key in ("finished", "refused", "failed", "short", "without_usage")] == [1, 2, 5, 1, 1]
    assert figures["new_tokens_per_s"] == pytest.approx(2 * figures["requests_per_s"])
    for error, words in zip(
        figures["errors"], ["429", "500", "ended before", "Died", "format", "timeout"], strict=True
    ):
        assert words in error
    assert "No \\x1b[31m[/bold]" in printed.err


def test_the_arithmetic():
    def outcome(first):
        return Measurement(200, "", [first, first + 0.01, first + 0.04], first + 1, 10, 3)

    slow = [outcome(index / 100) for index in range(101)]
    race = Race.of({}, "new", {"a": [(1, slow), (3, slow), (101, slow)], "b": [(4, slow), (6, slow), (101, slow)]})
    ours = race.servers["a"]
    assert (ours.new_tokens_per_s, race.servers["b"].ratio) == (101, 2)
    assert (ours.first_token_ms.p50, ours.first_token_ms.p90, ours.latency_ms.p99) == pytest.approx((500, 900, 1990))
    assert ours.between_tokens_ms.p90 == pytest.approx(30)


def test_the_presets(scripted, run):
    races = run(scripted.url, "--preset", "all", "--rounds", 1)["workloads"]
    assert [race["counts"] for race in races.values()] == ["new", "new", "prompt", "new"]
    assert len(scripted.bodies) == 1 + 2 + 32 + 2 + 16
    prompts = [body["prompt"] for body in PRESETS["shared-prefix"].bodies(random.Random(0), 0)]
    assert [len({tuple(ids[:end]) for ids in prompts}) for end in (1536, 1568)] == [1, 16]


def test_a_file_on_a_real_server(server, run, tmp_path):
    (tmp_path / "p.jsonl").write_text(CLEAN * 2)
    results = run(server.url, "--prompts", "p.jsonl", "--rounds", 2, "--new-tokens", 3)
    (figures,) = results["workloads"]["p.jsonl"]["servers"].values()
    assert figures["finished"] == 4
    assert figures["new_tokens_per_s"] == pytest.approx(2.5 * figures["requests_per_s"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("text", [CLEAN.replace("\n", "\r\n"), "\n" + CLEAN.replace("\n", " \n\t\n"), NULLS], ids=len)
def test_files_as_they_are_saved(tmp_path, encoding, text):
    (tmp_path / "p").write_bytes(text.encode(encoding))
    assert read_prompts(tmp_path / "p") == LINES


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b'{"prompt": "caf\xe9"}', "not utf-8 text"),
        (b"{'prompt': 'a'}", "column 2"),
        (b'[{"prompt": "a"}]', "not an object"),
        (b'{"text": "a"}', "one of `prompt` and `messages`"),
        (b'{"prompt": 5}', "`prompt`"),
        (b'{"prompt": "a", "max_tokens": 0}', "`max_tokens`"),
        (b'{"messages": [{"content": "a"}]}', "`messages.0.role`"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, words):
    (tmp_path / "p").write_bytes(b'"fine"\r\n\r\n' + line)
    with pytest.raises(TokenloomError, match=f"line 3: .*{words}"):
        read_prompts(tmp_path / "p")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--plot a.png", "needs matplotlib"),
        ("--plot no/a.png", "Cannot write"),
        ("--preset all --requests 3", "cannot be used with --requests"),
        ("--rate 2 --concurrency 2", "cannot be used with --concurrency"),
        ("--preset fast", "there are all, single"),
    ],
)
def test_mistakes_are_named_before_anything_is_sent(scripted, run, monkeypatch, flags, words):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(TokenloomError, match=words):
        run(scripted.url, *flags.split())
    assert scripted.bodies == []
