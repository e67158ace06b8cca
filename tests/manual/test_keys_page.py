"""Runs the examples of docs/keys.md, on a server that has the page's own key file."""

import re

import pytest

from tests.support import manual
from tests.support.server import Server
from tokenloom_launcher.flags.reading import Flags
from tokenloom_proto.errors import StartupError
from tokenloom_proto.key_file import parse_keys

EXAMPLES = [each for each in manual.EXAMPLES if each.page == "keys.md"]
FILES = [each.code for each in EXAMPLES if each.language == "yaml"]


def test_the_examples_run_in_turn(tiny_chat, tmp_path):
    start, limited = filter(manual.is_runnable, EXAMPLES)
    ((_, flags),) = start.starts
    (tmp_path / "keys.yaml").write_text(FILES[0])
    with Server(tiny_chat, *flags, cwd=tmp_path) as server:
        address = server.url.removeprefix("http://")
        assert server.http.get("/v1/models").status_code == 401
        assert '"object":"list"' in start.run(address)
        assert re.fullmatch(r"Used \d+ tokens\nRetry after \d+ s\n", limited.run(address))


def test_every_file_is_valid_and_the_mistake_is_reported_as_shown(tmp_path):
    assert all(parse_keys(text.encode(), {}) for text in FILES)
    (shown,) = [each.code for each in EXAMPLES if each.language == "text"]
    (tmp_path / "keys.yaml").write_text(FILES[0].replace("tokens_per_minute", "tokens_per_min"))
    with pytest.raises(StartupError) as raised:
        Flags(["--api-keys-file", str(tmp_path / "keys.yaml")], {}).settings()
    assert shown == f"tokenloom: {raised.value}\n"
