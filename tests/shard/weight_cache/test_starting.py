"""Engines that start with the cache of packed weights."""

import logging
import os
import re
import shutil
import threading

import pytest
from safetensors.torch import load_file, save_file

from tests.support.engines import DEFAULTS, answer, engine_for, generate, pool, random_ids, sequence
from tests.support.gguf_files import save_llama_twins
from tests.support.models import edit_json, save_case, save_tiny
from tests.support.server import Server, wait_for
from tokenloom_proto.errors import InvalidRequest, StartupError
from tokenloom_shard.checkpoint.reader import Checkpoint
from tokenloom_shard.hardware import machine
from tokenloom_shard.hardware.device import Device
from tokenloom_shard.hardware.ranks import Placement
from tokenloom_shard.settings import ShardSettings
from tokenloom_shard.startup import weights
from tokenloom_shard.startup.loading import load_engine
from tokenloom_shard.startup.plan import plan_load
from tokenloom_shard.weight_cache import entry_file, key
from tokenloom_shard.weight_cache.folder import WeightCache


@pytest.fixture
def cache(tmp_path):
    return WeightCache(tmp_path / "cache", 10**9)


@pytest.fixture
def model(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def start(folder, cache, waits=True, **settings):
    settings = ShardSettings(**DEFAULTS | {"num_threads": 2} | settings)
    engine = load_engine("test", Checkpoint(folder, bits=settings.bits), settings, Placement(), cache=cache)
    if waits:
        wait_for_writers()
    return engine


def wait_for_writers():
    for thread in threading.enumerate():
        if thread.name == "weight cache":
            thread.join()


def is_hit(engine):
    return engine.runner.network.weights_origin != "checkpoint"


def results(engine):
    if engine.runner.pooler:
        return engine.info.fingerprint, pool(engine, [random_ids(20)])[0].tobytes()
    return engine.info.fingerprint, answer(generate(engine, [sequence(random_ids(20), new=3)])[0])


def retrain(folder):
    path = folder / "model.safetensors"
    flipped = {name: tensor.flip(-1) for name, tensor in load_file(path).items()}
    save_file(flipped, folder / "flipped", metadata={"format": "pt"})
    before = path.stat()
    path.write_bytes((folder / "flipped").read_bytes())  # the same inode, the same size, and then the same mtime
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    return folder


def save_model(folder, case):
    if case == "mpnet":
        return save_tiny(folder, case, head="")
    if case == "gguf":  # with experts, and with a matmul of two formats
        base = save_case(folder / "base", "mixtral", hidden_size=64, intermediate_size=96, head_dim=16)
        return save_llama_twins(folder, base, lambda name: "Q8_0" if "attn_v" in name else "Q4_0")[0]
    return save_case(folder, case)


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("llama3 in bfloat16", {}),
        ("llama biased in float16", {"kernels": "torch"}),
        ("llama tied in shards", {"quantize": "int4"}),
        ("deepseek_v3", {"quantize": "int8"}),
        ("gemma4 unified", {}),
        ("gguf", {}),
        ("mpnet", {}),  # whose layers share a tensor of the checkpoint
    ],
)
def test_a_miss_a_hit_and_one_thread_without_a_cache_give_the_same_bits(case, settings, tmp_path, cache, monkeypatch):
    folder = save_model(tmp_path / "model", case)
    expected = results(engine_for(folder, num_threads=1, **settings))
    miss = start(folder, cache, **settings)
    monkeypatch.delattr(Checkpoint, "read_linear")  # a hit has no use for it
    hit = start(folder, cache, **settings)
    assert (is_hit(miss), is_hit(hit)) == (False, True)
    assert results(miss) == results(hit) == expected


@pytest.mark.parametrize("change", ["weights", "config", "code", "dtype", "quantize", "kernels"])
def test_whatever_decides_the_bytes_makes_an_entry_stale(change, model, cache, monkeypatch):
    start(model, cache)
    settings = {"dtype": {"dtype": "bfloat16"}, "quantize": {"quantize": "int8"}, "kernels": {"kernels": "torch"}}
    if change == "weights":
        retrain(model)
    if change == "config":
        edit_json(model / "config.json", rms_norm_eps=0.1)
    if change == "code":
        monkeypatch.setattr(key, "CODE_FILES", ("*.py",))  # as if the C library were another
        monkeypatch.setattr(key, "describe_code", key.describe_code.__wrapped__)
    engine = start(model, cache, **settings.get(change, {}))
    assert not is_hit(engine)
    assert results(engine) == results(engine_for(model, **settings.get(change, {})))


def test_a_file_that_is_replaced_after_its_header_was_read_leaves_no_entry_for_later_starts(model, cache):
    path = model / "model.safetensors"
    checkpoint = Checkpoint(model)
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    while path.stat().st_ctime_ns <= checkpoint.opened_ns:  # the file system's clock moves in ticks
        save_file(tensors, path, metadata={"note": "this moves every tensor" * 10})
    load_engine("test", checkpoint, ShardSettings(**DEFAULTS), Placement(), cache=cache)
    wait_for_writers()
    assert results(start(model, cache)) == results(engine_for(model))


def test_code_that_is_replaced_during_a_start_gives_a_key_of_its_own(monkeypatch):
    usual = key.describe_code()
    monkeypatch.setattr(key, "IMPORTED_NS", 0)
    assert key.describe_code.__wrapped__() != usual


def test_fewer_threads_pack_if_their_experts_would_not_fit(tmp_path, monkeypatch):
    folder = save_case(tmp_path, "mixtral", hidden_size=64, intermediate_size=512)
    plan = plan_load(Checkpoint(folder), ShardSettings(num_threads=64), Placement(), Device())
    for_one_thread = 2 * 64 * 512 * weights.TEMPORARY_BYTES_PER_WEIGHT / weights.TEMPORARY_SHARE
    monkeypatch.setattr(machine, "free_bytes", lambda: plan.weight_bytes[0] + 3 * for_one_thread)
    assert weights._packing_threads(plan, plan.config) == 3


def test_an_update_needs_room_for_a_second_copy_only_if_the_first_is_mapped(tiny, cache, monkeypatch):
    size = sum(tensor.nbytes for tensor in start(tiny, cache).runner.network.tensors())
    mapped = start(tiny, cache)
    counts = iter([1, 0])  # as if the mapping had got no huge pages
    monkeypatch.setattr(entry_file, "_mapped_huge_bytes", lambda: next(counts))
    monkeypatch.setattr(entry_file, "_has_huge_pages", lambda: True)
    copied = start(tiny, cache)
    monkeypatch.setattr(machine, "free_bytes", lambda: size)
    copied.update_weights(str(tiny))
    with pytest.raises(InvalidRequest, match="Not enough memory"):
        mapped.update_weights(str(tiny))


def test_a_draft_model_has_an_entry_of_its_own_and_the_context_length_none(tiny, model, cache, caplog):
    caplog.set_level(logging.INFO)
    draft = str(retrain(model))
    start(tiny, cache, draft_model=draft)
    hit = start(tiny, cache, draft_model=draft, max_total_tokens=64)
    assert len(re.findall("packed weights are (mapped|copied)", caplog.text)) == 2
    assert len(list(cache.folder.glob("*.packed"))) == 2
    assert results(hit) == results(engine_for(tiny, max_total_tokens=64))


def test_a_damaged_entry_is_rebuilt(tiny, cache, caplog):
    expected = results(start(tiny, cache))
    (entry,) = cache.folder.glob("*.packed")
    damaged = bytearray(entry.read_bytes())
    damaged[1000] ^= 1
    entry.write_bytes(damaged)
    engine = start(tiny, cache)
    assert (is_hit(engine), results(engine)) == (False, expected)
    assert "is damaged" in caplog.text
    assert is_hit(start(tiny, cache))


def test_new_weights_reach_neither_the_entry_nor_another_replica(tiny, model, cache):
    expected = results(start(tiny, cache))
    updated, other = start(tiny, cache), start(tiny, cache)
    updated.update_weights(str(retrain(model)))
    assert results(updated)[1] == results(engine_for(model))[1] != expected[1]
    later = start(tiny, cache)
    assert is_hit(updated) and is_hit(later)
    assert results(other) == results(later) == expected


def test_weights_that_are_replaced_before_they_are_saved_leave_no_entry(tiny, model, cache):
    with cache._entry_folder().turn_to_write():
        start(tiny, cache, waits=False).update_weights(str(retrain(model)))
    wait_for_writers()
    assert not list(cache.folder.glob("*.packed"))


def test_a_checkpoint_that_is_refused_is_refused_again(model, cache):
    tensors = load_file(model / "model.safetensors")
    save_file(tensors | {"model.layers.0.extra": tensors["model.norm.weight"].clone()}, model / "model.safetensors")
    for _ in range(2):
        with pytest.raises(StartupError, match="no place"):
            start(model, cache)


@pytest.mark.slow
def test_each_rank_maps_its_own_entry_at_the_next_start(tiny_chat, tmp_path):
    flags = [tiny_chat, "--num-shard", 2, "--weight-cache-gb", 1, "--weight-cache-dir", tmp_path]
    body = {"prompt": "Hello", "max_tokens": 4, "temperature": 0, "logprobs": 2}
    replies = []
    for outcome in ("saved", "(mapped|copied)"):
        with Server(*flags) as server:
            wait_for(lambda pattern=f"packed weights are {outcome}": len(re.findall(pattern, server.log)) == 2)
            reply = server.http.post("/v1/completions", json=body).json()
            replies.append((reply["system_fingerprint"], reply["choices"]))
    assert replies[0] == replies[1]
    assert len(list(tmp_path.glob("*.packed"))) == 2


@pytest.mark.parametrize(
    ("is_source", "faults", "outcome"),
    [
        (True, ["memory"], "match their checksum, and are kept"),
        (True, ["memory", "file"], "are damaged, and have been removed"),
        (True, [], "may have been written wrongly, and have been removed"),
        (False, ["memory"], "may have been written wrongly, and have been removed"),
    ],
)
def test_before_a_restart_an_entry_is_removed_unless_it_is_cleared(model, cache, is_source, faults, outcome):
    engine = start(model, cache, weight_checksums=True)
    expected = results(engine)
    if is_source:
        engine = start(model, cache, weight_checksums=True)
    if "memory" in faults:
        engine.runner.network.lm_head.data.zero_()
    if "file" in faults:
        with next(cache.folder.glob("*.packed")).open("r+b") as file:
            file.write(b"damage")
    (finding,) = engine.commands.verify_packed_weights()
    assert finding.endswith(outcome)
    again = start(model, cache)
    assert (is_hit(again), results(again)) == (outcome.endswith("kept"), expected)
