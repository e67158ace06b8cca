"""Hosts that are network namespaces, joined only to each other, and that run commands as the image would."""

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import pytest

from tests.support.server import COMMAND, Server

ROOT = Path(__file__).parents[2]
ADDRESSES = ["10.0.0.1", "10.0.0.2"]
# These choose the kernels. A host must compute as the test's other servers do, which inherit them.
ARITHMETIC = ["KERNELS", "ATEN_CPU_CAPABILITY", "MKL_ENABLE_INSTRUCTIONS", "ONEDNN_MAX_CPU_ISA"]
POST = (
    "import sys, urllib.request as r;"
    "print(r.urlopen('http://127.0.0.1:8080' + sys.argv[1], sys.argv[2].encode() or None).read().decode())"
)


def image(instruction):
    """What follows an instruction in the stage of the Dockerfile that both targets share."""
    stage = (ROOT / "Dockerfile").read_text().partition(" AS runtime\n")[2].partition("\nFROM ")[0]
    return re.search(f"^{instruction} (.*)$", stage, re.M)[1]


class Host:
    def __init__(self, name, folder, names, cleanup):
        self.name, self._folder, self._cleanup = name, folder, cleanup
        for part in ("data", "tmp"):
            (folder / part).mkdir(parents=True)
            shutil.chown(folder / part, int(image("USER")))
        (folder / "hosts").write_text("".join(f"{ip} {name}\n" for name, ip in names.items()))

    def command(self, *words, **variables):
        """As the image's user, with its variables and no others. It can write only to its own two folders."""
        own = dict(item.replace("/data", f"{self._folder}/data").split("=") for item in image("ENV").split())
        own |= {"PATH": f"{COMMAND.parent}:{os.defpath}", "TMPDIR": self._folder / "tmp"}
        own |= {"PYTHONPATH": os.environ.get("PYTHONPATH", ""), "OMP_WAIT_POLICY": "PASSIVE"}
        own |= {name: os.environ[name] for name in ARITHMETIC if name in os.environ}
        names = f'mount --bind {shlex.quote(f"{self._folder}/hosts")} /etc/hosts && exec "$@"'  # for this process only
        user = [f"--reuid={image('USER')}", f"--regid={image('USER')}", "--clear-groups"]
        user += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]  # Python may lie in root's home
        settings = [f"{name}={value}" for name, value in (own | variables).items()]
        inside = ["ip", "netns", "exec", self.name, "unshare", "--mount", "sh", "-c", names, "sh"]
        return [*inside, "setpriv", *user, "env", "-i", *settings, *words]

    def start(self, *words, **variables):
        server = Server(command=self.command(*words, **variables))
        self._cleanup.callback(kill_tree, server.process)
        return server

    def run(self, *words):
        return subprocess.run(self.command(*words), capture_output=True, text=True, timeout=60)

    def ask(self, path, **body):
        result = self.run(sys.executable, "-c", POST, path, json.dumps(body) if body else "")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout.strip() or "null")


def kill_tree(process):
    if process.poll() is None:
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


@contextlib.contextmanager
def two_hosts(folder, names_of_first):
    def ip(line):
        subprocess.run(["ip", *line.split()], check=True)

    if os.geteuid() or not all(map(shutil.which, ["ip", "setpriv", "unshare"])):
        pytest.skip("needs root, iproute2 and util-linux")
    if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("cannot make namespaces here")
    spaces = [f"tokenloom-{uuid.uuid4().hex[:8]}" for _ in ADDRESSES]
    names = {"localhost": "127.0.0.1", **dict.fromkeys(names_of_first, ADDRESSES[0])}
    with contextlib.ExitStack() as cleanup:
        for space in spaces:
            ip(f"netns add {space}")
            cleanup.callback(ip, f"netns delete {space}")  # and with it the cable
        ip(f"-n {spaces[0]} link add eth0 type veth peer name eth0 netns {spaces[1]}")
        for space, address in zip(spaces, ADDRESSES, strict=True):
            for line in (f"address add {address}/24 dev eth0", "link set eth0 up", "link set lo up"):
                ip(f"-n {space} {line}")
        yield [Host(space, folder / space, names, cleanup) for space in spaces]
