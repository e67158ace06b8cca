"""Spellings that published checkpoints have and today's transformers does not write, and configs that make no sense."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.engines import answer, engine_for, generate, random_ids, sequence
from tests.support.models import save_case
from tokenloom_proto.errors import StartupError
from tokenloom_shard.checkpoint.config import read_config

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 8192, "attention_factor": 1.2}


@pytest.fixture
def read(tmp_path):
    def read(model_type, task="auto", **values):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type} | values))
        return read_config(tmp_path, task)

    return read


def test_one_rope_for_all_of_olmos_layers_stretches_only_those_without_a_window(read):
    released = read("olmo3", rope_theta=700, rope_scaling=YARN)
    assert [(rope.rope_type, rope.rope_theta) for rope in released.ropes.values()] == [("yarn", 700), ("default", 700)]
    assert read("olmo3", rope_parameters=YARN | {"rope_theta": 700}) == released
    assert read("olmo3", rope_parameters=YARN | {"rope_theta": 700}, rope_theta=None, rope_scaling=None) == released


def test_other_names_of_keys(read):
    layers = ["mamba", "attention"] * 16
    assert read("granitemoehybrid", layers_block_type=layers) == read("granitemoehybrid", layer_types=layers)
    mixture = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2}
    assert read("gemma4_text", **mixture, expert_intermediate_size=704).moe_intermediate_size == 704


def test_an_embedder_whose_own_code_reads_both_ways_is_not_run_causally(read):
    assert read("lfm2", "embed", architectures=["Lfm2Model"]).is_causal
    with pytest.raises(StartupError, match="Lfm2BidirectionalModel"):
        read("lfm2", "embed", architectures=["Lfm2BidirectionalModel"])
    assert not read("qwen2", "embed", architectures=["Qwen2BidirectionalModel"], is_causal=False).is_causal


@pytest.mark.parametrize(
    ("model_type", "values", "words"),
    [
        ("lfm2", {"num_hidden_layers": "many"}, "make no sense"),
        ("olmo3", {"hidden_size": 7}, "hidden_size is less"),
        ("gpt_oss", {"num_key_value_heads": -1}, "num_key_value_heads"),
        ("gemma4", {"text_config": [1]}, "text_config"),
        ("gemma4_text", {"pad_token_id": -1}, "pad_token_id"),
        ("nemotron_h", {"hybrid_override_pattern": "-E"}, "no layer has attention"),
    ],
)
def test_a_config_that_makes_no_sense_is_refused_with_its_cause(read, model_type, values, words):
    with pytest.raises(StartupError, match=words):
        read(model_type, **values)


def test_a_text_only_qwen_may_keep_its_vision_encoder_and_have_vectors_in_float32(tmp_path):
    def ask():
        return answer(generate(engine_for(tmp_path, dtype="auto"), [sequence(random_ids(20))])[0])

    weights_path = save_case(tmp_path, "qwen3_5") / "model.safetensors"
    weights = {name: tensor.to(torch.bfloat16) for name, tensor in load_file(weights_path).items()}
    save_file(weights, weights_path)
    expected = ask()

    config_path = tmp_path / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text())["text_config"]))
    widened = {name: weights[name].float() for name in weights if name.endswith(("A_log", "linear_attn.norm.weight"))}
    save_file(weights | widened, weights_path)
    assert ask() == expected
