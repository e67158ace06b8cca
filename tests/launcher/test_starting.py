import json
import os
import re
import shutil
import socket
import subprocess

import psutil
import pytest

from tests.support.hub import MODEL, Hub
from tests.support.models import EMBEDDER, edit_json
from tests.support.server import Server, failure
from tokenloom_launcher.downloads.models import find_model
from tokenloom_launcher.flags.validation import read_settings
from tokenloom_proto.errors import StartupError
from tokenloom_text.pooling_config import read_pooling_config


@pytest.fixture
def hub(tiny_chat, tmp_path):
    """Its one model is larger than any disk, and its main branch moves on during the download."""
    with Hub(tiny_chat, tmp_path) as hub:
        hub.claimed_sizes["model.safetensors"] = 10**16
        hub.moves_on = True
        yield hub


def test_the_ready_lines_curl_works(server):
    reply = subprocess.check_output(re.search("curl .*", server.log)[0], shell=True)
    assert json.loads(reply) == {"generated_text": " Paris."}


def test_a_model_on_disk_needs_no_network_and_little_memory(smol, hub, tmp_path):
    long_folder = tmp_path / ("x" * 150)
    long_folder.mkdir()
    env = {"HF_ENDPOINT": hub.url, "http_proxy": hub.url, "grpc_proxy": hub.url, "TMPDIR": str(long_folder)}
    with Server(env=env) as server:
        processes = [psutil.Process(server.process.pid), *server.children()]
        assert len(processes) == 3
        assert sum(process.memory_info().rss for process in processes) < 1.2e9
        assert [p for p in processes if "libtorch" in str(p.memory_maps())] == server.children("tokenloom_shard")
        assert server.post("/generate", inputs="Hi").status_code == 200
    assert hub.asked == []


@pytest.mark.parametrize(
    ("model_id", "message"),
    [
        ("nobody/nothing", "no such folder or Hub model"),
        ("not a/model/id", "neither a folder nor a Hub id"),
        ("./missing", "is not a folder"),
        (MODEL, "The disk is too full"),
    ],
)
def test_a_model_that_cannot_be_had(hub, tmp_path, model_id, message):
    assert message in failure("--model-id", model_id, env={"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path)})


def test_offline_without_the_model(tmp_path):
    assert "not on disk" in failure(env={"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)})


def test_a_busy_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "is in use" in failure("--port", taken.getsockname()[1])


def test_too_little_memory(tiny_chat):
    assert "Not enough memory" in failure("--model-id", tiny_chat, "--max-batch-total-tokens", 10**12)


def test_a_broken_template_stops_the_start(tiny_chat, tmp_path):
    folder = shutil.copytree(tiny_chat, tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", chat_template="{% if %}")
    assert "chat template" in failure("--model-id", folder)


@pytest.mark.slow
def test_a_checkpoint_without_tokenizer_json_is_converted_once(smol, tiny_chat, tmp_path):
    folder = shutil.copytree(tiny_chat, tmp_path / "my model é", ignore=shutil.ignore_patterns("tokenizer.json"))
    for name in ("vocab.json", "merges.txt"):
        shutil.copy(smol / name, folder)
    for is_first in (True, False):
        with Server("--model-id", folder, env={"XDG_CACHE_HOME": str(tmp_path)}) as server:
            assert server.post("/v1/completions", prompt="The capital of France").json()["usage"]["prompt_tokens"] == 4
            assert ("Converting" in server.log) == is_first


def test_threads_follow_affinity(tiny_chat):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        starting = Server("--model-id", tiny_chat)
    finally:
        os.sched_setaffinity(0, cores)
    with starting as server:
        assert " 1 thread" in server.log


def test_flags_beat_variables_and_stray_variables_are_handled():
    variables = {"PORT": "81", "DTYPE": "float32", "HOSTNAME": "pod-7", "REVISION": "", "PREFIX_CACHING": "0"}
    settings = read_settings({"port": "82"}, variables)
    assert (settings.port, settings.dtype, settings.hostname, settings.revision) == (82, "float32", "127.0.0.1", None)
    assert not settings.prefix_caching
    with pytest.raises(StartupError, match=r"The variable PORT is 'tcp://10\.0\.0\.1:80'"):
        read_settings({}, {"PORT": "tcp://10.0.0.1:80"})


def test_a_copy_that_transformers_left_gets_its_pooling_files(tmp_path):
    source = find_model(EMBEDDER, None)
    pooling_files = shutil.ignore_patterns("modules.json", "1_Pooling", "*sentence*", "trees", ".no_exist")
    shutil.copytree(source.parents[1], tmp_path / source.parents[1].name, symlinks=True, ignore=pooling_files)
    assert read_pooling_config(find_model(EMBEDDER, None, str(tmp_path))) == read_pooling_config(source)
