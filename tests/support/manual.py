"""The manual's examples. docs/contributing.md says which are run, and how to mark one that cannot be."""

import contextlib
import io
import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.server import COMMAND

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(<!-- not run: .+ -->\s*)?^ *```(\w*)\n((?s:.*?))^ *```$", re.M)
CLIENT = re.compile(r"\b(curl|grpcurl|tokenloom (chat|bench|doctor)) .*")
START = re.compile(r'^(?:tokenloom (serve|shard|router)\b([^#\n]*)|make serve\b(?: ARGS="(.*?)")?).*', re.M)
PREPARATION = re.compile(r"^openssl .*", re.M)
ADDRESS = re.compile(r"(127\.0\.0\.1|localhost):(3000|50051)\b")
CURL = 'curl() { command curl --silent --show-error --fail-with-body "$@" && echo; }\n'

# As if marked: a page, and words that the example has.
NOT_RUN = {
    ("media.md", "photo.jpg"): "it needs the reader's own photo",
    ("models.md", '"example": '): "it is an entry of a table",
    ("operations.md", "/models/v2"): "it needs the reader's own weights",
}


@dataclass(frozen=True)
class Example:
    page: str
    line: int
    language: str
    code: str
    is_marked: bool

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def is_grpc(self):
        return ":50051" in self.code

    @property
    def starts(self):
        """The command and the arguments of each server that it starts."""
        return [(found[1] or "serve", shlex.split(found[2] or found[3] or "")) for found in START.finditer(self.code)]

    @property
    def preparation(self):
        """The lines that make the certificates for its server."""
        return "\n".join(PREPARATION.findall(self.code))

    def run(self, address, folder=None):
        """Against the server at host:port, by default in an empty folder. Gives what it printed."""
        code = PREPARATION.sub("", START.sub("", self.code))
        calls = [found[0] for found in CLIENT.finditer(code) if found[2] != "doctor" and "--load" not in found[0]]
        is_elsewhere = re.search(r"https?://(?!OURS)", ADDRESS.sub("OURS", code)) or not all(map(ADDRESS.search, calls))
        assert not is_elsewhere, "call 127.0.0.1:3000 by name, or put <!-- not run: REASON --> above the example"
        code = ADDRESS.sub(address, code)
        if "grpcurl " in code and not shutil.which("grpcurl"):
            pytest.skip("grpcurl is not installed")
        with tempfile.TemporaryDirectory() as empty, contextlib.chdir(folder or empty):
            if self.language == "python":
                with contextlib.redirect_stdout(io.StringIO()) as output:
                    exec(compile(code, str(self), "exec"), {"__name__": "__main__"})
                return output.getvalue()
            env = os.environ | {"PATH": f"{COMMAND.parent}:{os.environ['PATH']}", "no_proxy": "*"}
            options = {"env": env, "stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 300}
            result = subprocess.run(["bash", "-ec", CURL + code], **options)
        assert result.returncode == 0, result.stdout + result.stderr
        replies = [json.loads(line) for line in result.stdout.splitlines() if re.fullmatch(r"\{.*\}", line)]
        for shown in re.findall(r"^# (\{.*\})$", code, re.M):
            assert json.loads(shown) in replies
        return result.stdout


def examples_in(page, text):
    for found in BLOCK.finditer(text):
        code = textwrap.dedent(found[3])
        language = "sh" if found[2] in ("bash", "shell") else found[2]
        is_marked = bool(found[1]) or any(page == name and words in code for name, words in NOT_RUN)
        line = text.count("\n", 0, found.start(3))
        yield Example(page, line, language, code.replace("\\\n", "") if language == "sh" else code, is_marked)


def is_runnable(example):
    has_client = example.language == "sh" and (CLIENT.search(example.code) or "tokenloom run-batch" in example.code)
    return not example.is_marked and bool(has_client or example.language == "python")


EXAMPLES = [example for page in PAGES for example in examples_in(page.name, page.read_text())]
RUNNABLE = list(filter(is_runnable, EXAMPLES))
