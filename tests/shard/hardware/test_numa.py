"""Pinning to memory nodes: the plan on machines that are described in files, and the real system calls on node 0."""

import errno
import json
import logging
import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.server import SHARD, Server
from tokenloom_shard.hardware import machine, numa
from tokenloom_shard.hardware.device import Device, Gpu
from tokenloom_shard.hardware.ranks import Placement
from tokenloom_shard.settings import ShardSettings
from tokenloom_shard.startup.pinning import pin_rank

TWO_SOCKETS = {0: "0-7,16-23", 1: "8-15,24-31"}  # CPUs n and n + 16 are one core
FOUR_NODES = {0: "0-3", 1: "4-7", 2: "8-11", 3: "12-15"}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{text}\n")


class Host:
    """A machine in files, which notes the system calls in place of making them."""

    def __init__(self, root, monkeypatch):
        self.root = root
        self.policy = numa.MPOL_DEFAULT
        monkeypatch.setattr(psutil, "cpu_count", lambda logical: 16)
        monkeypatch.setattr(machine, "allowed_cpus", lambda: self.cpus)
        monkeypatch.setattr(numa, "pin_threads", lambda cpus: setattr(self, "cpus", cpus))
        monkeypatch.setattr(numa, "prefer_memory", lambda nodes: setattr(self, "memory", nodes))
        monkeypatch.setattr(numa, "memory_policy", lambda: self.policy)

    def describe(self, nodes, affinity=None, has_memory=None, cpuset_memory="0-63"):
        online = machine.format_list(nodes)
        write(self.root / numa.NODES / "online", online)
        write(self.root / numa.NODES / "has_memory", has_memory or online)
        write(self.root / "proc/self/status", f"Name:\tpython\nMems_allowed_list:\t{cpuset_memory}")
        for number, cpus in nodes.items():
            write(self.root / numa.NODES / f"node{number}/cpulist", cpus)
        for cpu in range(32):
            siblings = f"{cpu % 16},{cpu % 16 + 16}"
            write(self.root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list", siblings)
        self.affinity = machine.parse_list(affinity or ",".join(nodes.values()))
        self.cpus = self.affinity

    def start(self, placement, device=None, **settings):
        """Give a rank's CPUs, its memory nodes and its number of threads."""
        self.cpus = self.affinity
        self.memory = None
        settled = pin_rank(ShardSettings(**settings), placement, device or Device(), self.root)
        group_threads = settled.num_threads or machine.usable_cores(self.root)
        return machine.format_list(self.cpus), self.memory, group_threads // len(placement.neighbours)

    def start_all(self, size, **settings):
        return [self.start(Placement(rank, size), **settings) for rank in range(size)]


@pytest.fixture
def host(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    return Host(tmp_path, monkeypatch)


MACHINES = {
    "a rank for each socket": (TWO_SOCKETS, {}, [("0-7,16-23", [0], 8), ("8-15,24-31", [1], 8)]),
    "two ranks for each": (
        TWO_SOCKETS,
        {},
        [("0-3,16-19", [0], 4), ("4-7,20-23", [0], 4), ("8-11,24-27", [1], 4), ("12-15,28-31", [1], 4)],
    ),
    "three ranks on two": (TWO_SOCKETS, {}, [("0-4,16-20", [0], 5), ("5-9,21-25", [0, 1], 5), ("10-15,26-31", [1], 5)]),
    "fewer ranks than nodes": (FOUR_NODES, {}, [("0-7", [0, 1], 8), ("8-15", [2, 3], 8)]),
    "CPUs that alternate": ({0: "0,2,4", 1: "1,3,5"}, {}, [("0,2,4", [0], 3), ("1,3,5", [1], 3)]),
    "two cores held back": (TWO_SOCKETS, {"affinity": "2-15"}, [("2-8", [0], 7), ("9-15", [1], 7)]),
    "an affinity of two nodes": (FOUR_NODES, {"affinity": "4-7,12-15"}, [("4-7", [1], 4), ("12-15", [3], 4)]),
    "an affinity of one node": (TWO_SOCKETS, {"affinity": "8-15,24-31"}, [("8-15,24-31", None, 4)] * 2),
    "nodes without CPUs": ({0: "0-3", 1: "", 8: "4-7", 9: ""}, {}, [("0-3", [0], 4), ("4-7", [8], 4)]),
    "nodes without memory": (FOUR_NODES, {"has_memory": "0,2"}, [("0-7", [0], 8), ("8-15", [2], 8)]),
    "a cpuset of one node's memory": (FOUR_NODES, {"cpuset_memory": "3"}, [("0-7", None, 8), ("8-15", [3], 8)]),
    "one node": ({0: "0-7"}, {}, [("0-7", None, 4)] * 2),
}


@pytest.mark.parametrize("name", MACHINES)
def test_ranks_divide_the_nodes(host, name):
    nodes, limits, expected = MACHINES[name]
    host.describe(nodes, **limits)
    assert host.start_all(len(expected)) == expected


@given(sizes=st.lists(st.integers(1, 9), min_size=2, max_size=8), num_ranks=st.integers(2, 20))
def test_no_core_is_lost_and_none_is_shared_while_there_are_enough(sizes, num_ranks):
    nodes = [
        numa.Node(number, [frozenset([10 * number + core]) for core in range(size)], has_memory=True)
        for number, size in enumerate(sizes)
    ]
    plans = [numa.plan_for_cpu(nodes, index, num_ranks) for index in range(num_ranks)]
    assert len(set().union(*(plan.cpus for plan in plans))) == sum(sizes)
    assert sum(len(plan.cores) for plan in plans) == max(sum(sizes), num_ranks)
    for plan in plans:
        assert len(plan.cores) >= max(1, sum(sizes) // num_ranks)
        assert plan.memory_nodes and set(plan.memory_nodes) <= {cpu // 10 for cpu in plan.cpus}


def test_a_lone_rank_keeps_all_cores_and_says_what_is_faster(host, caplog):
    host.describe(TWO_SOCKETS)
    assert host.start_all(2) and "faster" not in caplog.text
    assert host.start(Placement()) == ("0-31", None, 16)
    assert "--replicas 2" in caplog.text and "--num-shard 2" in caplog.text


def test_replicas_and_ranks_under_torchrun_count_only_their_own_host(host):
    host.describe(FOUR_NODES)
    replicas = [Placement(rank, 2, group_index=group, num_groups=2) for group in (0, 1) for rank in (0, 1)]
    second_host = [Placement(4 + local, 8, local_rank=local, local_size=4) for local in range(4)]
    expected = [(cpus, [number], 4) for number, cpus in FOUR_NODES.items()]
    assert [host.start(placement, num_threads=8) for placement in replicas] == expected
    assert [host.start(placement) for placement in second_host] == expected


@pytest.mark.parametrize(
    ("card_node", "affinity", "expected"),
    [("1", None, ("8-15,24-31", [1], 8)), ("-1", None, ("0-31", None, 16)), ("1", "0-8", ("0-8", None, 9))],
)
def test_a_rank_goes_to_its_cards_node(host, monkeypatch, card_node, affinity, expected):
    host.describe(TWO_SOCKETS, affinity)
    write(host.root / "sys/bus/pci/devices/0001:c1:00.0/numa_node", card_node)
    card = SimpleNamespace(pci_domain_id=1, pci_bus_id=193, pci_device_id=0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    gpu = Gpu.__new__(Gpu)
    gpu.torch = torch.device("cuda", 0)
    assert host.start(Placement(), gpu) == expected


def test_the_operator_has_the_last_word(host):
    host.describe(TWO_SOCKETS)
    assert host.start_all(2, numa_bind=False) == [("0-31", None, 8)] * 2
    assert host.start(Placement(1, 2), num_threads=32) == ("8-15,24-31", [1], 16)
    host.policy = numa.MPOL_INTERLEAVE
    assert host.start(Placement(1, 2)) == ("8-15,24-31", None, 8)


@pytest.mark.parametrize(
    ("call", "cpus"), [("memory_policy", "8-15,24-31"), ("prefer_memory", "8-15,24-31"), ("pin_threads", "0-31")]
)
def test_a_forbidden_call_is_only_logged(host, monkeypatch, caplog, call, cpus):
    def forbidden(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    host.describe(TWO_SOCKETS)
    monkeypatch.setattr(numa, call, forbidden)
    assert host.start(Placement(1, 2)) == (cpus, None, 8)
    assert "Operation not permitted" in caplog.text


def test_a_system_that_describes_no_nodes_is_left_alone(host):
    host.affinity = {0, 1}
    assert host.start_all(2) == [("0-1", None, 1)] * 2
    assert numa.own_nodes(host.root) == []


def test_a_rank_knows_its_own_nodes(host):
    host.describe(TWO_SOCKETS | {2: ""})
    assert numa.own_nodes(host.root) == [0, 1]
    host.start(Placement(1, 2))
    assert numa.own_nodes(host.root) == [1]


REAL_CALLS = """
import json, os, sys, threading
from tokenloom_shard.hardware import numa

def policies():
    return sorted({line.split()[1] for line in open("/proc/thread-self/numa_maps")})

older = threading.Thread(target=threading.Event().wait, daemon=True)
older.start()
numa.pin_threads({int(sys.argv[1])})
seen = {"cpus": [list(os.sched_getaffinity(thread)) for thread in (0, older.native_id)]}
numa.prefer_memory([0])
newer = threading.Thread(target=lambda: seen.update(one=policies(), policy=numa.memory_policy()))
newer.start()
newer.join()
numa.prefer_memory([0, 1023])  # Linux leaves out a node that it lacks
seen["several"] = policies()
try:
    numa.prefer_memory([1023])
except OSError as error:
    seen["refusal"] = error.errno
print(json.dumps(seen))
"""


def test_the_real_calls_pin_older_threads_too_and_set_a_policy():
    try:
        numa.memory_policy()
    except OSError as error:
        pytest.skip(f"this system has no memory policies, or forbids them: {error}")
    cpu = max(os.sched_getaffinity(0))
    output = subprocess.check_output([sys.executable, "-c", REAL_CALLS, str(cpu)])
    assert json.loads(output) == {
        "cpus": [[cpu], [cpu]],
        "one": ["prefer:0"],
        "policy": numa.MPOL_PREFERRED,
        "several": ["interleave:0"],
        "refusal": errno.EINVAL,
    }


@pytest.mark.slow
def test_each_replica_of_a_real_server_has_all_its_threads_on_its_node(tiny_chat, tmp_path):
    """Two of this machine's CPUs pass for a node each."""
    cpus = sorted(os.sched_getaffinity(0))[:2]
    if len(cpus) < 2:
        pytest.skip("this needs two CPUs")
    write(tmp_path / numa.NODES / "online", "0-1")
    write(tmp_path / numa.NODES / "has_memory", "0")
    for number, cpu in enumerate(cpus):
        write(tmp_path / numa.NODES / f"node{number}/cpulist", cpu)
    change_root = f"from tokenloom_shard.hardware import machine\nmachine.ROOT = machine.Path({str(tmp_path)!r})"
    write(tmp_path / "sitecustomize.py", change_root)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))

    with Server(tiny_chat, "--replicas", 2, command=SHARD, env={"PYTHONPATH": path}) as server:
        affinities = [
            {tuple(os.sched_getaffinity(thread.id)) for thread in child.threads()}
            for child in psutil.Process(server.process.pid).children(recursive=True)
        ]
        for cpu in cpus:
            assert {(cpu,)} in affinities
            assert f"is pinned to CPUs {cpu}, and" in server.log
