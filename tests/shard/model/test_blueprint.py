"""What is known of a model before it is loaded, and that a new kind of layer needs only its class and two entries."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.engines import C_KERNELS, answer, engine_for, generate, random_ids, sequence, with_adapters
from tests.support.models import edit_json, save_adapter, save_case
from tokenloom_shard.checkpoint.config import FallbackConfig, read_config
from tokenloom_shard.checkpoint.families import FAMILIES
from tokenloom_shard.checkpoint.families.llama import LLAMA
from tokenloom_shard.hardware.device import Device
from tokenloom_shard.kernels.reference import Kernels
from tokenloom_shard.model.blueprint import Blueprint
from tokenloom_shard.model.layer import MIXERS, MLPS
from tokenloom_shard.model.mixers.attention import AttentionMixer
from tokenloom_shard.model.mlps.dense import GatedMlp
from tokenloom_shard.scheduler.cache_specs import FullContext, SlidingWindow


def test_every_family_names_kinds_that_exist():
    for family in FAMILIES.values():
        assert set(family.mixers.values()) - {None} <= MIXERS.keys()
        assert {family.dense_mlp, family.sparse_mlp, *family.mlps.values()} - {None} <= MLPS.keys()


@pytest.mark.parametrize("name", ["llama", "phi3", "gemma3", "qwen3_moe"])
def test_the_size_is_that_of_the_stored_matrices(tmp_path, name):
    folder = save_case(tmp_path, name)
    matrices = [tensor for tensor in load_file(folder / "model.safetensors").values() if tensor.ndim > 1]
    assert Blueprint(read_config(folder)).num_parameters == sum(matrix.numel() for matrix in matrices)


@pytest.mark.parametrize(("context", "first_layer"), [(41, SlidingWindow(40)), (40, FullContext())])
def test_a_window_is_declared_only_if_a_sequence_can_outgrow_it(tmp_path, context, first_layer):
    blueprint = Blueprint(read_config(save_case(tmp_path, "gemma3")))
    specs = blueprint.cache_specs(Kernels(torch.float32, Device()), context)
    assert [spec.retention for spec in specs] == [first_layer, FullContext()]


def test_a_layer_type_for_which_the_family_has_no_mixer_is_left_to_transformers(tmp_path):
    edit_json(save_case(tmp_path, "mistral") / "config.json", layer_types=["full_attention", "conv"])
    config = read_config(tmp_path)
    assert isinstance(config, FallbackConfig)
    assert "'full_attention' or 'sliding_attention'" in config.reason


class NarrowAttention(AttentionMixer):
    """Has one key/value head for all its query heads, whatever the config says."""

    def head_shape(self):
        return super().head_shape()._replace(kv_heads=1)


def test_a_new_kind_of_mixer_runs_beside_another_with_adapters(tmp_path, monkeypatch):
    """Two equal key/value heads in the last layer mean the same as one."""
    usual = save_case(tmp_path / "usual", "llama")
    narrow = save_case(tmp_path / "narrow", "llama")
    adapter = save_adapter(tmp_path / "adapter", usual, target_modules=["q_proj", "down_proj"])
    weights = load_file(usual / "model.safetensors")
    names = [f"model.layers.1.self_attn.{name}.weight" for name in ("k_proj", "v_proj")]
    one_head = {name: weights[name].chunk(2)[0].clone() for name in names}
    save_file(weights | one_head, narrow / "model.safetensors")
    save_file(weights | {name: head.repeat(2, 1) for name, head in one_head.items()}, usual / "model.safetensors")

    family = replace(
        LLAMA,
        defaults=LLAMA.defaults | {"layer_types": None},
        mixers={"full_attention": "attention", "sliding_attention": "narrow"},
    )
    monkeypatch.setitem(MIXERS, "narrow", NarrowAttention)
    monkeypatch.setitem(FAMILIES, "example", family)
    edit_json(narrow / "config.json", model_type="example", layer_types=["full_attention", "sliding_attention"])

    engines = [with_adapters(engine_for(folder, max_loras=1), a=adapter) for folder in (usual, narrow)]
    requests = [sequence(random_ids(50)), sequence(random_ids(50), adapter="a")]
    expected, found = ([answer(output) for output in generate(engine, requests)] for engine in engines)
    assert found == expected
    assert expected[0] != expected[1]
    assert engines[1].runner.network.page_bytes == engines[0].runner.network.page_bytes * 3 / 4


def test_a_layer_that_computes_with_torch_is_refused_by_the_kernels_that_record_it(tiny, monkeypatch):
    forward = GatedMlp.forward
    monkeypatch.setattr(GatedMlp, "forward", lambda mlp, x, context: forward(mlp, x, context) + x)
    with pytest.raises(RuntimeError, match="must compute through its kernels, but used torch's add"):
        engine_for(tiny, kernels=C_KERNELS[0])


def test_an_activation_may_lie_at_the_start_of_a_region_of_memory(tiny, monkeypatch):
    """Where a region begins depends on the sizes of all that came before, so any buffer can be the first of one."""
    requests = [sequence(random_ids(20))]
    (expected,) = generate(engine_for(tiny, kernels=C_KERNELS[0]), requests)
    for region_bytes in (2**16, 2**18, 2**20, 2**22):
        monkeypatch.setattr("tokenloom_shard.hardware.arena.REGION_BYTES", region_bytes)
        (found,) = generate(engine_for(tiny, kernels=C_KERNELS[0]), requests)
        assert answer(found) == answer(expected)
