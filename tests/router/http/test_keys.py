"""One server with a key file, through its routes and the official clients."""

import contextlib
import json
import os
import re
import subprocess
from http.client import HTTPConnection

import anthropic
import openai
import pytest

from tests.support.server import Server, wait_for
from tokenloom_proto.allowances import ALLOWANCE_TOKENS

CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}]}
LONG = {"text": "Hi", "stream": True, "sampling_params": {"max_new_tokens": 1500, "ignore_eos": True}}
KEYS = {
    "alice": {},
    "bob": {},
    "friend": {"cache_group": "alice"},
    "single": {"max_open_requests": 1, "tokens_per_minute": 1},  # so that its stream pauses, and stays open
    "spent": {"tokens_per_minute": 100},
    "patient": {"tokens_per_minute": 1500},
    "raised": {"tokens_per_minute": 1},
    "removed": {"tokens_per_minute": 1},
    "leaver": {},
    "slow-a": {"tokens_per_minute": 1},
    "slow-b": {"tokens_per_minute": 1},
}
DIALECTS = [
    ("/v1/chat/completions", CHAT),
    ("/v1/completions", {"prompt": "Hi " * 40}),
    ("/v1/responses", {"input": "Hi"}),
    ("/v1/messages", CHAT | {"max_tokens": 5}),
    ("/api/chat", CHAT),
    ("/generate", {"text": "Hi " * 40}),
    ("/generate", {"inputs": "Hi " * 40}),
    ("/", {"inputs": "Hi " * 40}),
    ("/invocations", CHAT),
]


def value_of(name):
    return f"s3cret-{name}"


class KeyedServer(Server):
    def __init__(self, model, folder):
        self.path = folder / "keys.yaml"
        self.write_keys()
        variables = {"API_KEY": value_of("default"), "ADMIN_KEY": value_of("admin")}
        flags = ["--api-keys-file", self.path, "--served-model-name", "tiny", "--log-requests", "--num-threads", 1]
        super().__init__(model, *flags, env=variables)

    def write_keys(self, **changed):
        keys = {name: {"key": value_of(name), **fields} for name, fields in KEYS.items()}
        self.path.write_text(json.dumps({name: entry for name, entry in (keys | changed).items() if entry}))

    def send(self, name, path, method="POST", **body):
        return self.http.request(method, path, json=body or None, headers={"x-api-key": value_of(name)})

    @contextlib.contextmanager
    def stream(self, name, **body):
        """Gives the lines of a long stream, from its second on."""
        with self.http.stream("POST", "/generate", json=LONG | body, headers={"x-api-key": value_of(name)}) as reply:
            assert reply.status_code == 200
            lines = reply.iter_lines()
            next(lines)
            yield lines

    def load(self):
        return self.send("admin", "/info", "GET").json()["load"]


@pytest.fixture(scope="module")
def keyed(tiny_chat, tmp_path_factory):
    with KeyedServer(tiny_chat, tmp_path_factory.mktemp("keys")) as server:
        yield server
        shown = [server.send("alice", path, "GET").text for path in ("/info", "/server_info", "/metrics")]
        shown += [" ".join(child.cmdline()) for child in server.children()]
    assert "s3cret" not in "".join([*shown, server.log])
    assert "Traceback" not in server.log


def test_the_ready_lines_curl_works_with_a_key_in_its_variable(keyed):
    command = re.search("curl .*", keyed.log)[0]
    reply = subprocess.check_output(f"{command} --fail", shell=True, env=os.environ | {"API_KEY": value_of("alice")})
    assert "generated_text" in json.loads(reply)


def test_every_key_works_and_only_the_admins_reaches_others(keyed):
    def statuses(path, **body):
        return [keyed.send(name, path, **body).status_code for name in ("nobody", "alice", "default", "admin")]

    assert statuses("/v1/completions", prompt="Hi", max_tokens=1) == [401, 200, 200, 200]
    assert statuses("/flush_cache") == [401, 403, 403, 200]
    assert statuses("/api/generate", model="tiny", keep_alive=0) == [401, 403, 403, 200]
    assert statuses("/update_weight_version", new_version="2") == [401, 401, 401, 200]


def test_a_key_is_rotated_and_keeps_its_responses_from_others(keyed):
    path = "/v1/responses/" + keyed.send("bob", "/v1/responses", input="Hi", max_output_tokens=16).json()["id"]
    keyed.write_keys(bob=[value_of("bob"), value_of("bob-2")])
    wait_for(lambda: keyed.send("bob-2", path, "GET").status_code == 200)
    assert [keyed.send(name, path, "GET").status_code for name in ("bob", "alice", "admin")] == [200, 404, 404]
    keyed.path.write_text("bob: 's3cret")
    wait_for(lambda: "The last good keys stay in use" in keyed.log)
    assert keyed.send("bob-2", path, "GET").status_code == 200
    keyed.write_keys()
    wait_for(lambda: keyed.send("bob-2", path, "GET").status_code == 401)


def test_keys_share_cached_prefixes_only_within_a_group(keyed):
    def cached(name, **fields):
        reply = keyed.send(name, "/v1/completions", prompt=list(range(100, 170)), max_tokens=1, **fields)
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(name) for name in ("alice", "alice", "friend", "bob", "default", "admin")] == [0, 64, 64, 0, 0, 0]
    assert [cached(name, cache_salt="alice") for name in ("default", "bob", "alice", "friend")] == [0, 0, 0, 64]


def test_a_session_exists_only_for_its_key(keyed):
    def turn(name):
        body = {"text": "Hi", "sampling_params": {"max_new_tokens": 1}, "session_params": {"id": "s"}}
        return keyed.send(name, "/generate", **body).status_code

    assert keyed.send("alice", "/open_session", session_id="s").status_code == 200
    assert (turn("alice"), turn("bob")) == (200, 400)
    assert keyed.send("bob", "/open_session", session_id="s").status_code == 200
    assert keyed.send("bob", "/close_session", session_id="s").status_code == 200
    assert (turn("alice"), turn("bob")) == (200, 400)


def test_a_key_aborts_only_its_own_requests(keyed):
    with keyed.stream("slow-a", rid="same") as first, keyed.stream("slow-b", rid="same") as second:
        keyed.send("slow-a", "/abort_request", abort_all=True)
        assert '"abort"' in "".join(first)
        keyed.send("alice", "/abort_request", rid="same")
        assert keyed.load()["open_sequences"] == 1
        keyed.send("admin", "/abort_request", rid="same")
        assert '"abort"' in "".join(second)


def test_the_limit_on_open_requests_is_a_429_in_every_dialect(keyed):
    with keyed.stream("single") as lines:
        for path, body in DIALECTS:
            reply = keyed.send("single", path, **body, stream=True)
            assert (reply.status_code, reply.headers["retry-after"], "open requests" in reply.text) == (429, "1", True)
        assert keyed.send("single", "/v1/models", "GET").status_code == 200
        assert keyed.send("single", "/abort_request", abort_all=True).status_code == 200
        list(lines)
    wait_for(lambda: keyed.send("single", "/tokenize", prompt="Hi").status_code == 200)


def test_the_limit_on_tokens_is_a_429_with_the_wait_in_every_dialect(keyed):
    assert keyed.send("spent", "/v1/completions", prompt=[5] * 100, max_tokens=100, ignore_eos=True).status_code == 200
    for path, body in DIALECTS:
        for is_stream in (False, True):
            reply = keyed.send("spent", path, **body, stream=is_stream)
            assert reply.status_code == 429, path
            assert f"Try again in {reply.headers['retry-after']} s" in reply.text


def test_a_prompt_that_its_key_can_never_afford_is_an_overflow_that_agents_know(keyed):
    def error(path, **body):
        reply = keyed.http.post(path, json=body, headers={"x-api-key": value_of("spent"), "originator": "codex_exec"})
        assert (reply.status_code, "a minute" in reply.text) == (400, True)
        return reply.json()["error"]

    chat = CHAT | {"messages": [{"role": "user", "content": "Hi " * 100}], "max_tokens": 32000}
    assert "this model's maximum context length is 100 tokens" in error("/v1/completions", prompt=[5] * 101)["message"]
    assert re.match(r"prompt is too long: 1\d\d tokens > 100 maximum", error("/v1/messages", **chat)["message"])
    assert error("/v1/responses", input="Hi " * 100)["code"] == "context_length_exceeded"


def test_a_long_reply_pauses_at_the_limit_and_follows_the_file(keyed):
    def replies(lines):
        return (json.loads(line.removeprefix("data:")) for line in lines if line.startswith("data: {"))

    sampling = {"max_new_tokens": ALLOWANCE_TOKENS + 10, "ignore_eos": True, "temperature": 0}
    with (
        keyed.stream("raised", sampling_params=sampling) as raised,
        keyed.stream("removed", sampling_params=sampling) as removed,
    ):
        expected = keyed.send("alice", "/generate", text="Hi", sampling_params=sampling).json()["text"]
        next(reply for reply in replies(removed) if reply["meta_info"]["completion_tokens"] == ALLOWANCE_TOKENS)
        keyed.write_keys(raised=value_of("raised"), removed=None)
        assert list(replies(raised))[-1]["text"] == expected
        last = list(replies(removed))[-1]["meta_info"]
        assert (last["completion_tokens"], last["finish_reason"]["type"]) == (ALLOWANCE_TOKENS, "abort")


def test_a_request_that_is_not_yet_queued_ends_with_its_key(keyed):
    body = b'{"prompt": "Hi", "max_tokens": 1}'
    with contextlib.closing(HTTPConnection(keyed.url.removeprefix("http://"), timeout=60)) as connection:
        headers = {"x-api-key": value_of("leaver"), "content-length": len(body), "expect": "100-continue"}
        connection.request("POST", "/v1/completions", headers=headers)
        assert connection.sock.recv(100).startswith(b"HTTP/1.1 100")  # so its key has been accepted
        keyed.write_keys(leaver=None)
        wait_for(lambda: keyed.send("leaver", "/v1/models", "GET").status_code == 401)
        connection.send(body)
        reply = connection.getresponse()
        assert (reply.status, b"has been removed" in reply.read()) == (401, True)


def test_the_official_clients_wait_out_a_limit_by_themselves(keyed):
    gpt = openai.OpenAI(base_url=f"{keyed.url}/v1", api_key=value_of("patient"))
    claude = anthropic.Anthropic(base_url=keyed.url, api_key=value_of("patient"))
    with gpt, claude:
        gpt.completions.create(model="tiny", prompt=[5] * 1500, max_tokens=1)
        assert gpt.chat.completions.create(**CHAT, max_tokens=2).usage.completion_tokens == 2
        with claude.messages.stream(**CHAT, max_tokens=2) as stream:
            assert stream.get_final_message().usage.output_tokens == 2
