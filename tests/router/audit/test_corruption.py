"""Real replicas with bits flipped in their memory. Further routers see only two of them, or one."""

import contextlib
import json
import re
from collections import Counter

import pytest

from tests.support.corruption import Corruptor
from tests.support.engines import random_ids
from tests.support.models import save_adapter
from tests.support.server import ADMIN_KEY, ROUTER, Server, wait_for

AUDITED = ("--audit-rate", 1, "--admin-key", ADMIN_KEY)
PREFIX = random_ids(96)
PROMPT = PREFIX + random_ids(70, 1)


class Trio:
    """Three replicas that share both caches on disk."""

    def __init__(self, server, corruptor, model):
        self.server = server
        self.model = model
        self.right = logprobs(server, PROMPT, 0)
        self._corruptor = corruptor
        wait_for(lambda: audits(server))

    def pids(self):
        return [self._corruptor.pid_of(index) for index in range(3)]

    def corrupt(self, index, part):
        """After it, the replica has only the prefix in its cache, so it saves further pages that rest on the damage."""
        settle(self.server)
        self.server.admin("/flush_cache").raise_for_status()
        logprobs(self.server, PREFIX, index)
        settle(self.server)
        getattr(self._corruptor, f"corrupt_{part}")(self.pids()[index])

    @contextlib.contextmanager
    def restarting_only(self, index):
        """Within this, the replica must be restarted and no other. Then all must give the right answer."""
        before = self.pids()
        yield
        wait_for(lambda: self.pids()[index] != before[index], 120)
        wait_for(lambda: all(each["serving"] for each in replicas(self.server)), 120)
        wait_for(lambda: is_audit_matched(self.server, index))
        assert [logprobs(self.server, PROMPT, each) for each in range(3)] == [self.right] * 3
        settle(self.server)
        assert [old != new for old, new in zip(before, self.pids(), strict=True)] == [i == index for i in range(3)]

    def router_for(self, *indices):
        """A `tokenloom router` in front of some of the replicas."""
        ports = [listening_port(self.server, self.pids()[index]) for index in indices]
        shards = ",".join(f"127.0.0.1:{port}" for port in ports)
        return Server(self.model, "--shards", shards, *AUDITED, command=ROUTER)


def listening_port(server, pid):
    (shard,) = [child for child in server.children() if child.pid == pid]
    (port,) = {each.laddr.port for each in shard.net_connections("tcp") if each.status == "LISTEN"}
    return port


def replicas(server):
    return server.http.get("/info").json()["replicas"]


def body(ids, replica, new=12, **fields):
    params = {"max_new_tokens": new, "ignore_eos": True, "temperature": 0}
    return {"input_ids": ids, "sampling_params": params, "data_parallel_rank": replica, **fields}


def logprobs(server, ids, replica):
    reply = server.post("/generate", **body(ids, replica, return_logprob=True))
    assert reply.status_code == 200, reply.text
    return reply.json()["meta_info"]["output_token_logprobs"]


def metric(server, name):
    """By the value of the label beside the model's name."""
    found = re.findall(rf'^{name}{{.*?(?:outcome|cause)="(\w+)".*}} (\S+)', server.http.get("/metrics").text, re.M)
    return +Counter({label: int(float(value)) for label, value in found})


def audits(server):
    return metric(server, "tokenloom_audits_total")


def restarts(server):
    return metric(server, "tokenloom_audit_restarts_total")


def settle(server):
    """Waits until each finished answer has been audited."""
    wait_for(lambda: audits(server).total() >= metric(server, "tokenloom_model_requests_total")["ok"])


def is_audit_matched(server, replica):
    settle(server)
    before = audits(server)["matched"]
    logprobs(server, PROMPT, replica)
    settle(server)
    return audits(server)["matched"] > before


@pytest.fixture(scope="module")
def trio(tiny_chat, tmp_path_factory):
    folder = tmp_path_factory.mktemp("audit")
    corruptor = Corruptor(folder)
    flags = ["--replicas", 3, "--grpc-port", 0, "--dtype", "float32", "--max-batch-total-tokens", 4096]
    flags += ["--prefix-cache-dir", folder / "pages", "--weight-cache-dir", folder / "weights", "--weight-cache-gb", 1]
    flags += ["--speculate", 3, "--lora-adapters", f"sql={save_adapter(folder / 'sql', tiny_chat)}"]
    with Server(tiny_chat, *flags, *AUDITED, env=corruptor.variables) as server:
        yield Trio(server, corruptor, tiny_chat)
        assert "Traceback" not in server.log


def test_healthy_replicas_match_whatever_is_asked_and_no_audit_counts_as_a_request(trio):
    server = trio.server
    settle(server)
    before = audits(server)
    requests_before = metric(server, "tokenloom_model_requests_total")
    prompt = "tea and rain, " * 12
    sampled = {"max_new_tokens": 9, "temperature": 0.7, "top_k": 5, "details": True}
    replies = [
        server.post("/v1/completions", prompt=prompt, max_tokens=20, model="sql"),
        server.post("/v1/completions", prompt=prompt, max_tokens=300, stop="e"),
        server.post("/v1/completions", prompt=prompt, max_tokens=9, guided_regex="[0-9]+"),
        server.post("/generate", inputs=prompt, parameters=sampled),
    ]
    assert [reply.status_code for reply in replies] == [200] * 4
    assert replies[0].json()["choices"][0]["logprobs"] is None
    wait_for(lambda: (audits(server) - before).total() == 4)
    assert audits(server) - before == {"matched": 4}
    wait_for(lambda: metric(server, "tokenloom_model_requests_total") - requests_before == {"ok": 4})


def test_of_three_the_one_with_wrong_pages_is_outvoted_and_its_open_stream_moves_on(trio):
    server = trio.server
    before = restarts(server)
    long = body([5, 6], 1, new=1500, stream=True)
    with trio.restarting_only(1), server.http.stream("POST", "/generate", json=long) as unread:
        lines = unread.iter_lines()
        next(lines)
        trio.corrupt(1, "pages")
        assert logprobs(server, PROMPT, 1) != trio.right
        wait_for(lambda: restarts(server) != before)
        *_, last, _ = filter(None, lines)
    assert json.loads(last.removeprefix("data: "))["meta_info"]["completion_tokens"] == 1500
    assert restarts(server) - before == {"outvoted": 1}


def test_of_three_the_one_with_wrong_weights_is_restarted(trio):
    before = restarts(trio.server)
    with trio.restarting_only(0):
        trio.corrupt(0, "weights")
        trio.server.post("/generate", **body(PROMPT, 0))
    assert restarts(trio.server) - before == {"weights": 1}


def test_of_two_and_then_alone_one_with_wrong_pages_contradicts_itself(trio):
    with trio.router_for(0, 2) as router:
        wait_for(lambda: all(each["serving"] for each in replicas(router)))
        with trio.restarting_only(2):  # it comes back on another port, so this router is left with one replica
            trio.corrupt(2, "pages")
            assert logprobs(router, PROMPT, 1) != trio.right
            wait_for(lambda: restarts(router))
            assert (audits(router), restarts(router)) == ({"wrong": 1}, {"inconsistent": 1})

        wait_for(lambda: is_audit_matched(router, 0))
        with trio.restarting_only(0):
            trio.corrupt(0, "pages")
            assert logprobs(router, PROMPT, 0) != trio.right
            wait_for(lambda: restarts(router) == {"inconsistent": 2})


def test_a_lone_replica_agrees_with_itself_but_not_with_its_checksums(trio):
    with trio.router_for(1) as router, trio.restarting_only(1):
        trio.corrupt(1, "weights")
        router.post("/generate", **body(random_ids(40, 2), 0))
        wait_for(lambda: restarts(router))
        assert restarts(router) == {"weights": 1}
        assert "the weights" in router.log
