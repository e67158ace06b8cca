import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.engines import engine_for
from tests.support.models import edit_json
from tokenloom_proto.errors import StartupError
from tokenloom_shard.checkpoint.config import read_config
from tokenloom_shard.hardware import machine


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "no-such"}, "no-such"),
        ({"model_type": "vit"}, "makes text from text"),
        ({"hidden_act": "relu", "architectures": ["LlamaModel"]}, "hidden_act"),
        ({"rope_scaling": {"type": "longrope"}}, "whole pairs"),
        ({"rope_scaling": "yarn"}, "rope"),
        ({"layer_types": [], "model_type": "mistral"}, "each layer"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"vocab_size": None}, "vocab_size"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"intermediate_size": 78}, "gate_proj"),
        ({"num_hidden_layers": 1}, "model.layers.1"),
        ({"attention_bias": True}, "q_proj.bias"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(folder, changes, named):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(StartupError, match=named):
        engine_for(folder)


def test_older_spellings_and_other_encodings_of_the_config(folder):
    path = folder / "config.json"
    edit_json(path, rope_parameters={"rope_type": "linear", "factor": 2, "rope_theta": 500})
    new = read_config(folder)
    edit_json(path, rope_parameters=None, rope_theta=500, rope_scaling={"type": "linear", "factor": 2})
    text = json.dumps(json.loads(path.read_text()), indent=1).replace("\n", "\r\n")
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        path.write_bytes(text.encode(encoding))
        assert read_config(folder) == new


def test_a_git_lfs_pointer_is_named(folder):
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(StartupError, match="Git LFS"):
        engine_for(folder)


def test_the_fingerprint_follows_weights_and_dtype_but_not_batching(folder, tiny):
    original = engine_for(tiny).info.fingerprint
    assert engine_for(folder, max_batch_size=3).info.fingerprint == original
    assert engine_for(folder, dtype="bfloat16").info.fingerprint != original
    weights = load_file(folder / "model.safetensors")
    save_file(weights | {"model.norm.weight": torch.ones(54)}, folder / "model.safetensors")
    assert engine_for(folder).info.fingerprint != original


def test_a_small_cache_shortens_the_context(tiny):
    assert engine_for(tiny, max_batch_total_tokens=256).info.limits.max_total_tokens == 256
    with pytest.raises(StartupError, match="--max-batch-total-tokens must be at least"):
        engine_for(tiny, max_batch_total_tokens=256, max_total_tokens=512)


def test_a_model_that_does_not_fit_is_refused(smol, monkeypatch):
    monkeypatch.setattr(machine, "free_bytes", lambda: 400_000_000)
    with pytest.raises(StartupError, match=r"Not enough memory: the model needs 0.54 GB, and 0.40 GB"):
        engine_for(smol)


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/app",
            "sys/fs/cgroup/pod/app/memory.max": "max",
            "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
            "sys/fs/cgroup/pod/memory.max": "5000",
            "sys/fs/cgroup/pod/memory.current": "3000",
            "sys/fs/cgroup/pod/memory.stat": "anon 2500\ninactive_file 500",
            "sys/fs/cgroup/pod/cpu.max": "50000 100000",
        },
        {
            "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "3000",
            "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 500",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "100000",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
        },
    ],
    ids=["cgroup2", "cgroup1"],
)
def test_container_limits_count(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (machine.free_bytes(tmp_path), machine.usable_cores(tmp_path)) == (2500, 1)
