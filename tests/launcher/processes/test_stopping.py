import re
import signal
import socket

import httpx
import pytest

from tests.support.server import Server, is_gone, sse_events, wait_for


def open_stream(server, max_tokens):
    body = {"prompt": "Hi", "max_tokens": max_tokens, "ignore_eos": True, "stream": True}
    return server.http.stream("POST", "/v1/completions", json=body)


@pytest.mark.parametrize("number", [pytest.param(signal.SIGINT, marks=pytest.mark.slow), signal.SIGTERM])
def test_a_signal_lets_streams_finish_and_leaves_nothing(tiny_chat, tmp_path_factory, number):
    folder = tmp_path_factory.mktemp("t")
    with Server("--model-id", tiny_chat, env={"TMPDIR": str(folder)}) as server, open_stream(server, 1500) as stream:
        children = server.children()
        (shard,) = server.children("tokenloom_shard")
        shard.suspend()  # so that the stream is still open while we look
        server.process.send_signal(number)
        wait_for(lambda: server.http.get("/readyz").status_code == 503)
        assert [server.http.get(path).status_code for path in ("/health", "/livez")] == [503, 200]
        late = server.post("/v1/completions", prompt="Hi")
        assert (late.status_code, "shutting down" in late.text) == (503, True)
        shard.resume()
        events = sse_events(stream.read().decode())
        assert (len(events), events[-1]) == (1501, "[DONE]")
        assert server.process.wait(30) == 0
    assert all(map(is_gone, children))
    assert "Traceback" not in server.log
    assert not list(folder.glob("tokenloom-*"))


def stalled_upload(server):
    url = httpx.URL(server.url)
    upload = socket.create_connection((url.host, url.port), timeout=60)
    upload.sendall(b"POST /generate HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 9\r\n\r\n")
    assert b" 100 " in upload.recv(100)  # so its handler has started
    return upload


def test_what_is_open_at_the_deadline_gets_an_error_and_a_line(smol):
    flags = ["--graceful-termination-timeout", 1]
    with Server(*flags) as server, stalled_upload(server), open_stream(server, 8000) as stream:
        server.process.terminate()
        error = sse_events(stream.read().decode())[-2]["error"]
        assert (error["code"], "shutting down" in error["message"]) == (503, True)
        assert server.process.wait(10) == 0
    reasons = re.findall(r" Request .* reason='(\w+)", server.log)
    assert sorted(reasons) == ["server_stopped", "unavailable"] and "Traceback" not in server.log


@pytest.mark.slow
def test_a_second_ctrl_c_stops_at_once(smol):
    with Server() as server, open_stream(server, 8000):
        children = server.children()
        server.process.send_signal(signal.SIGINT)
        wait_for(lambda: "Stopping" in server.log)
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(10) == 0
    assert all(map(is_gone, children))
    assert "Traceback" not in server.log


def test_children_end_with_a_launcher_that_is_killed_while_they_load(smol):
    server = Server()
    children = wait_for(lambda: len(found := server.children("tokenloom_launcher.processes.child")) == 2 and found)
    server.process.kill()
    server.process.wait()
    wait_for(lambda: all(map(is_gone, children)), 10)
