"""While the model is downloaded, the port answers, and a signal ends the server at once."""

import re
import signal
import tempfile
import time
from pathlib import Path

import httpx
import openai
import psutil
import pytest

from tests.support.hub import MODEL, Hub
from tests.support.server import Server, is_gone, wait_for
from tests.support.stalls import stalled


@pytest.fixture
def hub(tiny_chat, tmp_path):
    with Hub(tiny_chat, tmp_path) as hub:
        hub.held_back = "model.safetensors"
        yield hub


@pytest.fixture
def temporary():
    """The server's temporary folder. pytest's own have too long a path for its sockets."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.fixture
def starting(hub, temporary):
    env = {"HF_HUB_OFFLINE": "0", "HF_HUB_DOWNLOAD_TIMEOUT": "120", "no_proxy": "127.0.0.1", "TMPDIR": str(temporary)}
    server = Server(MODEL, env=hub.env | env)
    yield server
    server.process.kill()
    server.process.wait()


def client_of(starting):
    sockets = psutil.Process(starting.process.pid).net_connections()
    (port,) = [each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN]
    return httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=10)


def test_probes_answer_while_the_router_reads_its_files(tiny_chat, tmp_path):
    template = tmp_path / "template.jinja"  # only the router opens it
    template.write_text("Hi")
    with stalled(template) as is_awaited:
        starting = Server(tiny_chat, "--chat-template", template)
        try:
            wait_for(is_awaited)
            assert starting.children("tokenloom_router")
            with client_of(starting) as http:
                assert [http.get(path).status_code for path in ("/livez", "/readyz")] == [200, 503]
        finally:
            starting.process.kill()
            starting.process.wait()


def test_probes_answer_during_a_download(hub, starting):
    assert hub.is_holding.wait(60), starting.log
    with client_of(starting) as http:
        assert http.get("/livez").status_code == 200
        assert {http.get(path).status_code for path in ("/readyz", "/health", "/ping")} == {503}
        refusal = http.post("/generate", json={"inputs": "a" * 5_000_000})
        assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
        client = openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="none", max_retries=0)
        with client, pytest.raises(openai.InternalServerError, match="downloading"):
            client.models.list()
        assert list(http.get("/api/tags").json()) == ["error"]  # as Ollama's errors are

        hub.may_send.set()
        while http.get("/readyz").status_code == 503:
            assert http.get("/livez").status_code == 200
            time.sleep(0.05)
    with starting as server:
        assert server.post("/v1/completions", prompt="Hi", max_tokens=2).status_code == 200
        assert "Traceback" not in server.log
        assert re.findall(r"method='(\w+)' status=503", server.log) == ["POST"]


@pytest.mark.parametrize("phase", ["check", "download"])
def test_ctrl_c_leaves_nothing_behind(hub, starting, temporary, phase):
    if phase == "check":
        (check,) = wait_for(lambda: starting.children("preflight"))
        wait_for(lambda: check.num_threads() > 1)  # it has been told its folder, and watches the launcher
    else:
        assert hub.is_holding.wait(60), starting.log
    children = starting.children()
    starting.process.send_signal(signal.SIGINT)
    assert starting.process.wait(10) == -signal.SIGINT
    wait_for(lambda: all(map(is_gone, children)))
    assert not list(temporary.glob("tokenloom-*"))
    assert "Traceback" not in starting.log
