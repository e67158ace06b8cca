"""Several groups on one host, each half alone, and torchrun."""

import shutil
from pathlib import Path

import pytest

from tests.launcher.flags.test_flags import read
from tests.launcher.processes.test_stopping import open_stream
from tests.support.hosts import kill_tree
from tests.support.models import EMBEDDER
from tests.support.server import COMMAND, ROUTER, Server, failure, is_gone, sse_events, wait_for
from tokenloom_launcher.downloads.models import find_model, find_model_without_weights
from tokenloom_launcher.processes import layout
from tokenloom_proto.errors import StartupError
from tokenloom_shard.hardware import machine
from tokenloom_shard.hardware.device import Device
from tokenloom_shard.hardware.ranks import Placement
from tokenloom_shard.hardware.torchrun import interface_towards
from tokenloom_shard.startup import sizing
from tokenloom_text.pooling_config import read_pooling_config

ASKED = {"prompt": "Hi", "max_tokens": 5, "seed": 1}
TORCHRUN = {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}


def lay_out(flags):
    return layout.lay_out(layout.settle_devices(read(*flags.split())), Path("/run"))


def test_groups_divide_the_host(monkeypatch):
    monkeypatch.setattr(machine, "free_bytes", lambda: 9000)
    groups = lay_out("--device cpu --dp-size 2 --prefill-replicas 1 --num-threads 7 --grpc-port 70 --tgi-grpc-port 0")
    assert [(g.settings.role, g.settings.prefill_peers, g.settings.grpc_port) for g in groups] == [
        ("decode", [f"unix:{groups[2].socket}"], 70),
        ("decode", [f"unix:{groups[2].socket}"], 71),
        ("prefill", [], 72),
    ]
    assert {(g.memory_bytes, g.settings.num_threads, g.settings.tgi_grpc_port) for g in groups} == {(3000, 2, 0)}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--replicas 2", [("7,5", 2, 0.9), ("3,1", 2, 0.9)]),
        ("--replicas 3", [("7", 1, 0.9), ("5", 1, 0.9), ("3", 1, 0.9)]),
        ("--replicas 3 -tp 2", [("7,5", 2, 0.45), ("3,1", 2, 0.9), ("7,5", 2, 0.45)]),
    ],
)
def test_groups_divide_the_gpus(monkeypatch, flags, expected):
    monkeypatch.setattr(layout, "count_gpus", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,5,3,1")
    assert expected == [
        (group.variables["CUDA_VISIBLE_DEVICES"], group.settings.num_shard, group.settings.cuda_memory_fraction)
        for group in lay_out(f"--device cuda {flags}")
    ]


def test_only_a_hosts_own_ranks_count_against_its_memory(monkeypatch):
    monkeypatch.setattr(machine, "free_bytes", lambda: 2 * sizing.WORKING_BYTES + 1000)
    weights = [100, 200, 300, 400]
    assert sizing.check_weights_fit(weights, Placement(3, 4, local_rank=1, local_size=2), Device()) == 300
    with pytest.raises(StartupError, match="Not enough memory"):
        sizing.check_weights_fit(weights, Placement(3, 4), Device())
    with pytest.raises(StartupError, match="free for each replica"):
        sizing.check_weights_fit([100], Placement(memory_bytes=sizing.WORKING_BYTES), Device())


def test_defaults_follow_the_command_and_the_role():
    assert (read().grpc_port, read(command="shard").grpc_port) == (None, 3001)
    assert read("--disaggregation-mode", "prefill").grpc_port == 8998
    assert read("--role", "prefill", "--disaggregation-bootstrap-port", "9").grpc_port == 9
    assert read("--shards", "a:1, [::1]:2", "unix:/s", command="router").shards == ["a:1", "[::1]:2", "unix:/s"]
    assert read(command="shard", PORT="tcp://10.0.0.1:80", **TORCHRUN).num_shard == 2
    assert read(**TORCHRUN).torchrun is None


@pytest.mark.parametrize(
    ("command", "flags", "message"),
    [
        ("router", "", "needs --shards"),
        ("router", "--shards a:1,http://b:2", "--shards has 'http://b:2'"),
        ("router", "--shards a:70000", "--shards has 'a:70000'"),
        ("serve", "--prefill-replicas 1 --role decode", "--role cannot be used with --prefill-replicas"),
        ("serve", "--replicas 2 --grpc-port 65535", "--grpc-port is too high"),
        ("shard", "--num-shard 3", "torchrun has started 2 ranks"),
        ("shard", "--replicas 2", "--replicas cannot be used under torchrun"),
        ("shard", "--max-restarts 2", "--max-restarts cannot be used under torchrun"),
    ],
)
def test_what_cannot_work_is_refused(command, flags, message):
    with pytest.raises(StartupError, match=message):
        read(*flags.split(), command=command, **TORCHRUN)


def test_the_other_halfs_flag_is_refused():
    assert "--dtype is not a flag here; `tokenloom router" in failure("--dtype=float32", command=ROUTER)


def test_loopback_is_no_way_to_other_hosts():
    with pytest.raises(StartupError, match="set GLOO_SOCKET_IFNAME"):
        interface_towards("127.0.0.1")


def test_a_router_downloads_no_weights(tmp_path):
    folder = find_model_without_weights(EMBEDDER, None, str(tmp_path), "auto", False)
    assert read_pooling_config(folder) == read_pooling_config(find_model(EMBEDDER, None))
    assert sum(file.stat().st_size for file in tmp_path.glob("*/blobs/*")) < 2e6


@pytest.mark.slow
def test_each_replica_is_restarted_and_given_up_by_itself(tiny_chat, tmp_path):
    def rank(replica):
        children = sorted(server.children("tokenloom_shard.main"), key=lambda child: (child.create_time(), child.pid))
        return children[replica]

    folder = shutil.copytree(tiny_chat, tmp_path / "model")
    with Server(folder, "--replicas", 2, "--max-restarts", 1, "--grpc-port", 0) as server:
        expected, survivor = server.post("/v1/completions", **ASKED).json()["choices"], rank(1)
        assert len(set(server.grpc_addresses)) == 2
        rank(0).kill()
        wait_for(lambda: len(server.grpc_addresses) == 3)
        assert "rank 0 in replica 0 was killed" in server.log
        rank(-1).kill()
        wait_for(lambda: "Giving up after 1 restarts in replica 0" in server.log)
        assert server.post("/v1/completions", **ASKED).json()["choices"] == expected
        assert not is_gone(survivor)
        survivor.kill()
        (folder / "model.safetensors").write_text("broken")
        assert server.process.wait(60) == 1
    assert "Giving up after 1 restarts in replica 1" in server.log.splitlines()[-1]


@pytest.mark.slow
def test_torchrun_restarts_a_group_and_lets_it_drain(tiny_chat):
    torchrun = [COMMAND.with_name("torchrun"), "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    group = Server(tiny_chat, command=[*torchrun, "--max-restarts=1", "--no-python", COMMAND, "shard", "--grpc-port=0"])
    try:
        wait_for(lambda: group.log.count("Ready in") == 2, 120)
        group.children("tokenloom_shard.main")[1].kill()
        wait_for(lambda: group.log.count("Ready in") == 4, 120)
        with (
            Server(tiny_chat, "--shards", group.grpc_addresses[-1], command=ROUTER) as router,
            open_stream(router, 200) as stream,
        ):
            wait_for(lambda: router.load()["running_sequences"])
            children = group.children()
            group.process.terminate()
            assert sse_events(stream.read().decode())[-2]["choices"][0]["finish_reason"] == "length"
        wait_for(lambda: all(map(is_gone, children)), 15)
    finally:
        kill_tree(group.process)
