"""What is particular to latent attention. test_families.py compares each of its families with transformers."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import packers
from tests.support.cases import CASES
from tests.support.checks import check_against_peft, check_against_transformers
from tests.support.engines import answer, engine_for, generate, random_ids, sequence, with_adapters
from tests.support.models import edit_json, save_adapter, save_case
from tests.support.rounding import EXACT_KERNELS
from tokenloom_proto.pages import PAGE_SIZE
from tokenloom_shard.checkpoint.config import FallbackConfig, read_config
from tokenloom_shard.kernels import codes

PROJECTIONS = ["q_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
WHOLE_BLOCKS = {"hidden_size": 96, "q_lora_rank": 64, "kv_lora_rank": 64, "v_head_dim": 32}


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return save_case(tmp_path_factory.mktemp("deepseek"), "deepseek_v3")


def answer_of(folder):
    return answer(generate(engine_for(folder), [sequence(random_ids(40))])[0])


def test_the_cache_holds_one_latent_and_one_rotary_key_for_each_token(tmp_path):
    save_case(tmp_path, "deepseek_v3", kv_lora_rank=54)  # with the key's 10, these are whole panels
    network = engine_for(tmp_path, dtype="bfloat16").runner.network
    assert network.page_bytes == network.config.num_hidden_layers * PAGE_SIZE * 64 * torch.bfloat16.itemsize


def test_adapters_act_on_every_projection(deepseek, tmp_path):
    adapters = {
        "all": save_adapter(tmp_path / "all", deepseek, target_modules=PROJECTIONS),
        "absorbed": save_adapter(tmp_path / "absorbed", deepseek, seed=1, r=3, target_modules=["kv_b_proj"]),
    }
    engine = engine_for(deepseek, max_loras=2)
    check_against_peft(with_adapters(engine, **adapters), deepseek, adapters)


def test_new_weights_replace_every_old_one(deepseek, tmp_path):
    engine = engine_for(deepseek)
    engine.update_weights(str(save_case(tmp_path, "deepseek_v3", seed=1)))
    check_against_transformers(engine, tmp_path, lengths=(50,))


def test_an_fp8_checkpoint_matches_its_expanded_twin(tmp_path):
    """As in DeepSeek's own files, the blocks of scales cut across heads, and the last of a layer is partial."""
    packed = save_case(tmp_path / "packed", "deepseek_v3", **WHOLE_BLOCKS)
    twin = save_case(tmp_path / "twin", "deepseek_v3", **WHOLE_BLOCKS)
    weights = load_file(twin / "model.safetensors")
    stored = dict(weights)
    for name in weights:
        if name.split(".")[-2] in PROJECTIONS:
            tensors, weights[name] = packers.fp8(weights[name], (32, 32), "weight_scale_inv")
            stored |= {name.removesuffix("weight") + key: tensor for key, tensor in tensors.items()}
    save_file(stored, packed / "model.safetensors")
    save_file(weights, twin / "model.safetensors")
    edit_json(packed / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})
    check_against_transformers(engine_for(packed), twin, tolerance=5e-3, lengths=(50,))


def test_quantize_rounds_every_projection_but_the_absorbed_one(tmp_path):
    stored = save_case(tmp_path / "stored", "deepseek_v3", first_k_dense_replace=2)
    engine = engine_for(stored, quantize="int8", kernels=EXACT_KERNELS)
    twin = save_case(tmp_path / "twin", "deepseek_v3", first_k_dense_replace=2)
    weights = load_file(twin / "model.safetensors")
    for name, weight in weights.items():
        if weight.dim() == 2 and "kv_b_proj" not in name:
            coded = codes.quantize(weight, 8)
            weights[name] = codes.decode(coded.words, coded.coding).contiguous()
    save_file(weights, twin / "model.safetensors")
    check_against_transformers(engine, twin, tolerance=5e-3, lengths=(50,))


def test_kimi_is_deepseek_under_other_names(deepseek, tmp_path):
    """Kimi K2 names code of its own. K2.5 wraps that in a model with a vision tower."""
    config = json.loads((deepseek / "config.json").read_text())
    config |= {"model_type": "kimi_k2", "auto_map": {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}}
    weights = load_file(deepseek / "model.safetensors")
    wrapped = {f"language_model.{name}": tensor for name, tensor in weights.items()}
    wrapped |= {"vision_tower.encoder.blocks.0.wo.weight": torch.ones(2), "mm_projector.proj.0.weight": torch.ones(2)}
    expected = answer_of(deepseek)
    for values, tensors in [(config, weights), ({"model_type": "kimi_k25", "text_config": config}, wrapped)]:
        folder = tmp_path / values["model_type"]
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(values))
        save_file(tensors, folder / "model.safetensors")
        assert read_config(folder).unused_keys == []
        assert answer_of(folder) == expected


def test_deepseek_v2_with_its_grouped_router_is_left_to_transformers(tmp_path):
    model_type, values = CASES["deepseek_v2 lite"]
    grouped = {"model_type": model_type, "topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2}
    (tmp_path / "config.json").write_text(json.dumps(values | grouped))
    config = read_config(tmp_path)
    assert isinstance(config, FallbackConfig) and "topk_method" in config.reason
