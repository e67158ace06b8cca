"""What the families with a delta rule or a short convolution must do beyond the checks of every family."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.support.checks import check_against_peft, check_against_transformers, check_same_answer
from tests.support.engines import engine_for, generate, random_ids, ranks_for_each, sequence, with_adapters
from tests.support.models import edit_json, oracle, oracle_logprobs, save_adapter, save_case
from tests.support.packers import fp8
from tests.support.rounding import EXACT_KERNELS
from tokenloom_proto.errors import StartupError
from tokenloom_shard.checkpoint.config import read_config
from tokenloom_shard.kernels import codes
from tokenloom_shard.model.blueprint import Blueprint

QWEN_PROJECTIONS = ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj", "q_proj"]
# Sizes at which blocks of scales fit every projection.
ROUND = {"hidden_size": 64, "intermediate_size": 64, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
LFM2_1_2B = {
    "model_type": "lfm2",
    "block_auto_adjust_ff_dim": True,
    "block_dim": 2048,
    "block_ff_dim": 12288,
    "block_ffn_dim_multiplier": 1.0,
    "block_multiple_of": 256,
    "block_use_swiglu": True,
    "conv_dim": 2048,
    "full_attn_idxs": [2, 5, 8, 10, 12, 14],
    "hidden_size": 2048,
    "norm_eps": 1e-5,
    "num_heads": 32,
    "num_hidden_layers": 16,
    "use_pos_enc": True,
}


@pytest.fixture(scope="module")
def on_two_ranks():
    with ranks_for_each(2) as load:
        yield load


def config_of(folder, **raw):
    (folder / "config.json").write_text(json.dumps(raw))
    return read_config(folder)


def twin_with(folder, weights, destination):
    shutil.copytree(folder, destination)
    save_file(weights, destination / "model.safetensors", {"format": "pt"})
    return destination


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("qwen3_5", QWEN_PROJECTIONS),
        ("qwen3_next", ["in_proj_qkvz", "in_proj_ba", "out_proj"]),
        ("lfm2", ["in_proj", "out_proj", "w1"]),
    ],
)
def test_adapters_act_on_the_projections_of_recurrent_layers(on_two_ranks, tmp_path, name, targets):
    base = save_case(tmp_path / "base", name)
    adapters = {"a": save_adapter(tmp_path / "adapter", base, target_modules=targets)}
    check_against_peft(with_adapters(on_two_ranks(base, max_loras=1), **adapters), base, adapters)


@pytest.mark.parametrize("name", ["qwen3_5", "lfm2"])
def test_new_weights_replace_every_old_one(tmp_path, name):
    engine = engine_for(save_case(tmp_path / "old", name))
    check_against_transformers(engine, tmp_path / "old", lengths=(70,))  # which leaves a snapshot of the old state
    engine.update_weights(str(save_case(tmp_path / "new", name, seed=1)))
    check_against_transformers(engine, tmp_path / "new", lengths=(70,))


def test_ranks_that_share_a_key_head_split_grouped_projections(on_two_ranks, tmp_path):
    folder = save_case(tmp_path, "qwen3_next", linear_num_key_heads=1, linear_num_value_heads=3)
    check_against_transformers(on_two_ranks(folder), folder, lengths=(35,))


def test_a_sigmoid_can_gate_the_output(tmp_path):
    """transformers' Qwen 3.5 ignores `output_gate_type`, but its norm takes the activation by name."""
    folder = save_case(tmp_path, "qwen3_next")
    edit_json(folder / "config.json", output_gate_type="sigmoid")
    model = oracle(folder)
    for name, module in model.named_modules():
        if name.endswith("linear_attn.norm"):
            module.activation = "sigmoid"
    prompt = random_ids(20)
    (token,) = generate(engine_for(folder), [sequence(prompt, 1)])[0].tokens
    assert token.logprob == pytest.approx(oracle_logprobs(model, prompt)[-1, token.id].item(), abs=1e-3)


@pytest.mark.parametrize(
    ("name", "large"), [("qwen3_5", ("in_proj_qkv", "in_proj_z")), ("qwen3_next", ("in_proj_qkvz",))]
)
def test_large_projections_stay_compressed_beside_plain_gates(on_two_ranks, tmp_path, name, large):
    folder = save_case(tmp_path / "fp8", name, **ROUND)
    stored = load_file(folder / "model.safetensors")
    meant = dict(stored)
    for weight in [weight for weight in meant if weight.split(".")[-2] in large]:
        tensors, meant[weight] = fp8(stored[weight], (32, 32), "weight_scale_inv")
        stored |= {weight.removesuffix("weight") + role: tensor for role, tensor in tensors.items()}
    expanded = twin_with(folder, meant, tmp_path / "expanded")
    save_file(stored, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})

    engine = on_two_ranks(folder)
    mixer = engine.runner.network.blueprint.layers[0].mixer
    assert mixer.qkvz.weight.coding and not mixer.gates.weight.coding
    check_against_transformers(engine, expanded, tolerance=5e-3, lengths=(35,))


def test_quantising_rounds_all_matmuls_but_the_gates(tmp_path):
    folder = save_case(tmp_path / "plain", "qwen3_5", **ROUND)
    weights = load_file(folder / "model.safetensors")
    for name in [name for name, weight in weights.items() if weight.ndim == 2]:
        if not name.endswith(("in_proj_a.weight", "in_proj_b.weight")):
            coded = codes.quantize(weights[name], 4 if ".layers." in name else 8)
            weights[name] = codes.decode(coded.words, coded.coding)
    exact = engine_for(folder, quantize="int4", kernels=EXACT_KERNELS)
    check_against_transformers(exact, twin_with(folder, weights, tmp_path / "rounded"), 5e-3, lengths=(35,))
    check_same_answer(engine_for(folder, quantize="int4"))


def test_lfm2_works_out_its_layers_and_the_width_of_its_mlps(tmp_path):
    config = config_of(tmp_path, **LFM2_1_2B)
    assert (config.intermediate_size, config.layer_types.count("conv"), config.unused_keys) == (8192, 10, [])
    assert Blueprint(config).num_parameters == pytest.approx(1.17e9, rel=0.001)
    assert config_of(tmp_path, **LFM2_1_2B | {"block_auto_adjust_ff_dim": False}).intermediate_size == 12288
    assert not config_of(tmp_path, **LFM2_1_2B, tie_embedding=False, tie_word_embeddings=True).tie_word_embeddings


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"linear_num_value_heads": 17}, "must divide linear_num_value_heads"),
        ({"linear_key_head_dim": 100_000}, "linear_key_head_dim"),
        ({"linear_conv_kernel_dim": 0}, "linear_conv_kernel_dim"),
        ({"full_attention_interval": 0}, "make no sense"),
        ({"is_causal": False}, "recurrent layers cannot read its input both ways"),
    ],
)
def test_impossible_configs_are_refused(tmp_path, changes, message):
    with pytest.raises(StartupError, match=message):
        config_of(tmp_path, model_type="qwen3_5_text", **changes)


def test_more_ranks_than_recurrent_heads_are_refused(tmp_path):
    config = config_of(tmp_path, model_type="qwen3_5_text", linear_num_key_heads=2, linear_num_value_heads=2)
    with pytest.raises(StartupError, match="--num-shard 4 is more than the model's 2 recurrent heads"):
        Blueprint(config, 0, 4)
