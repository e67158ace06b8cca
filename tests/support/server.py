"""Runs `tokenloom serve`, `shard` or `router` as a user would."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import openai
import psutil

COMMAND = Path(sys.executable).with_name("tokenloom")
SERVE = (COMMAND, "serve", "--port", "0")
SHARD = (COMMAND, "shard", "--grpc-port", "0")
ROUTER = (COMMAND, "router", "--port", "0")
ADMIN_KEY = "admin"


def wait_for(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def sse_events(text):
    data = [line.removeprefix("data: ") for line in text.split("\n") if line.startswith("data: ")]
    return [item if item == "[DONE]" else json.loads(item) for item in data]


def failure(*flags, env=None, command=SERVE):
    """The one line that a failed start prints."""
    command = [*command, *map(str, flags)]
    result = subprocess.run(command, env=os.environ | (env or {}), capture_output=True, text=True, timeout=120)
    lines = [line for line in result.stderr.splitlines() if " INFO " not in line]
    assert (result.returncode, len(lines)) == (1, 1), result.stderr
    return lines[0]


def config_file(folder, *models, **flags):
    """Writes a --config file with these entries of `models:`, and gives its flag. Keys may have underscores."""

    def dashed(entry):
        return {key.replace("_", "-"): value for key, value in entry.items()}

    path = folder / "models.yaml"
    path.write_text(json.dumps(dashed(flags) | {"models": [dashed(model) for model in models]}, default=str))
    return "--config", path


class Server:
    def __init__(self, *flags, env=None, command=SERVE, cwd=None):
        self._clients = contextlib.ExitStack()
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [*command, *map(str, flags)], env=os.environ | (env or {}), stdout=self._log, stderr=self._log, cwd=cwd
        )

    def __enter__(self):
        try:
            wait_for(lambda: "Ready in" in self.log or self.process.poll() is not None, 180)
            assert "Ready in" in self.log, self.log
        except BaseException:
            self.process.kill()
            raise
        if found := re.search(r"s at (https?://\S+)\.", self.log):  # a shard has none
            self.url = found[1]
            self.http = self._clients.enter_context(httpx.Client(base_url=self.url, timeout=120, trust_env=False))
            self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)
            self._clients.enter_context(self.openai)
        return self

    def __exit__(self, *_):
        self._clients.close()
        self.process.terminate()
        try:
            self.process.wait(40)
        finally:
            self.process.kill()

    @property
    def log(self):
        return Path(self._log.name).read_text()

    @property
    def grpc_addresses(self):
        """In the order in which the groups came up."""
        return re.findall(r"gRPC at (\S+:\d+)", self.log)

    def children(self, module=""):
        children = psutil.Process(self.process.pid).children(recursive=True)
        return [child for child in children if not is_gone(child) and module in " ".join(child.cmdline())]

    def post(self, path, **body):
        return self.http.post(path, json=body)

    def admin(self, path, **body):
        """A request with the key that the `several` fixture has."""
        return self.http.post(path, json=body, headers={"authorization": f"Bearer {ADMIN_KEY}"})

    def load(self):
        return self.http.get("/info").json()["load"]

    def wait_until_idle(self):
        counts = ("open_sequences", "running_sequences", "waiting_sequences", "used_pages")
        wait_for(lambda: not any(map(self.load().get, counts)))

    @contextlib.contextmanager
    def raw_post(self, path, **body):
        """A request on a bare socket that nobody reads, and that is closed on the way out."""
        url, data = httpx.URL(self.url), json.dumps(body).encode()
        with socket.socket() as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            connection.connect((url.host, url.port))
            connection.sendall(
                b"POST %s HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % (path.encode(), len(data))
            )
            connection.sendall(data)
            yield connection
