"""Runs the manual's examples. tests/shard/rpc/test_ports.py has the server for those that use gRPC."""

import contextlib
import re

import pytest

from tests.support import manual
from tests.support.models import CROSS_ENCODER, EMBEDDER, SMOL
from tests.support.server import Server
from tokenloom_launcher.flags.command_line import CommandLine

SHARED = {(): "server", (SMOL,): "server", (EMBEDDER,): "embedder", (CROSS_ENCODER,): "cross_encoder"}
(CHAIN,) = [each for each in manual.RUNNABLE if "chain.invoke" in each.code]
HTTPS = [each for each in manual.RUNNABLE if each.page == "https.md"]  # test_https.py and test_flags_at_work.py
KEYS = [each for each in manual.RUNNABLE if each.page == "keys.md"]  # test_keys_page.py runs these
APART = [CHAIN, *HTTPS, *KEYS]


@pytest.mark.parametrize(
    "example", [each for each in manual.RUNNABLE if not each.is_grpc and each not in APART], ids=str
)
def test_an_example_runs(example, request):
    flags = example.starts[0][1] if example.starts else []
    shared = SHARED.get(tuple(flag for flag in flags if flag != "--model-id"))
    with contextlib.nullcontext(request.getfixturevalue(shared)) if shared else Server(*flags) as server:
        example.run(server.url.removeprefix("http://"))


@pytest.mark.slow
def test_one_command_serves_a_whole_retrieval_chain():
    ((_, flags),) = CHAIN.starts
    with Server(*flags) as server:
        assert [card.state for card in server.openai.models.list()] == ["unloaded"] * 3
        assert "blue flowerpot" in CHAIN.run(server.url.removeprefix("http://"))
        metrics = server.http.get("/metrics").text
    for name in (SMOL, EMBEDDER, CROSS_ENCODER):
        assert f'tokenloom_model_loads_total{{model_name="{name}",outcome="ok"}} 1.0' in metrics


@pytest.mark.parametrize("example", [each for each in manual.EXAMPLES if each.starts], ids=str)
def test_a_command_that_starts_a_server_has_only_real_flags(example):
    for command, arguments in example.starts:
        assert CommandLine(arguments, command).problems == []


@pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub("`.*?`", "", manual.BLOCK.sub("", page.read_text()))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_a_new_example_runs_unless_it_is_marked_and_fails_if_it_is_wrong(server):
    def run(code, above=""):
        (example,) = manual.examples_in("new.md", f"# New\n\n{above}```sh\n{code}\n```\n")
        return manual.is_runnable(example) and example.run(server.url.removeprefix("http://"))

    assert SMOL in run("curl localhost:3000/v1/models")
    assert not run("curl localhost:3000/nothing", "<!-- not run: a test -->\n")
    for wrong in ("curl localhost:3000/nothing", 'curl localhost:3000/v1/models\n# {"data": []}'):
        with pytest.raises(AssertionError):
            run(wrong)
