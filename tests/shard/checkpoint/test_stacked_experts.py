import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.engines import engine_for
from tests.support.models import save_tiny
from tokenloom_proto.errors import StartupError
from tokenloom_shard.checkpoint.reader import Checkpoint

EXPERTS = 3
USUAL = ("gate_proj", "up_proj", "down_proj")


def save(folder, model_type, tensors):
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return Checkpoint(folder)


def plain(gate, up, down):
    return {"mlp.experts.gate_up_proj": torch.cat([gate, up], 1), "mlp.experts.down_proj": down}


def transposed(gate, up, down):
    return {name: stack.mT for name, stack in plain(gate, up, down).items()}


def interleaved(gate, up, down):
    return {
        "mlp.experts.gate_up_proj": torch.stack([gate, up], 2).flatten(1, 2).mT,
        "mlp.experts.down_proj": down.mT,
    }


def granite(gate, up, down):
    return {
        "block_sparse_moe.input_linear.weight": torch.cat([gate, up], 1),
        "block_sparse_moe.output_linear.weight": down,
    }


def ungated(gate, up, down):
    return {"mixer.experts.up_proj": up, "mixer.experts.down_proj": down}


@pytest.mark.parametrize(("hidden", "intermediate"), [(10, 6), (8, 8), (8, 4), (4, 8)])
@pytest.mark.parametrize(
    ("model_type", "prefix", "stack", "experts", "matmuls"),
    [
        ("qwen3_5_moe", "model.language_model", plain, "mlp.experts", USUAL),
        ("qwen3_vl_moe", "model.language_model", transposed, "mlp.experts", USUAL),
        ("qwen3_vl_moe", "language_model.model", plain, "mlp.experts", USUAL),
        ("gpt_oss", "model", interleaved, "mlp.experts", USUAL),
        ("granitemoehybrid", "model", granite, "block_sparse_moe.experts", USUAL),
        ("minimax_m2", "model", plain, "block_sparse_moe.experts", ("w1", "w3", "w2")),
        ("nemotron_h", "backbone", ungated, "mixer.experts", (None, "up_proj", "down_proj")),
    ],
)
def test_each_expert_appears_by_itself(tmp_path, model_type, prefix, stack, experts, matmuls, hidden, intermediate):
    gate, up = torch.randn(2, EXPERTS, intermediate, hidden)
    down = torch.randn(EXPERTS, hidden, intermediate)
    stored = {f"{prefix}.layers.0.{name}": tensor for name, tensor in stack(gate, up, down).items()}
    checkpoint = save(tmp_path, model_type, stored)

    expected = {
        f"layers.0.{experts}.{expert}.{matmul}.weight": weights[expert]
        for matmul, weights in zip(matmuls, (gate, up, down), strict=True)
        for expert in range(EXPERTS)
        if matmul
    }
    assert checkpoint.unread == expected.keys()
    for name, weight in expected.items():
        assert checkpoint.read(name, weight.shape).equal(weight)
        assert checkpoint.read(name, weight.shape, range(1, 3), range(2, 4)).equal(weight[1:3, 2:4])
    assert not checkpoint.unread
    assert all(tensor[...].equal(stored[name]) for name, tensor in checkpoint.state_dict().items())


def test_biases_alternate_as_the_weights_do(tmp_path):
    bias = torch.randn(EXPERTS, 8)
    stored = {f"model.layers.0.mlp.experts.{name}_proj_bias": bias.clone() for name in ("gate_up", "down")}
    checkpoint = save(tmp_path, "gpt_oss", stored)
    assert checkpoint.read("layers.0.mlp.experts.2.gate_proj.bias", (4,)).equal(bias[2, 0::2])
    assert checkpoint.read("layers.0.mlp.experts.1.up_proj.bias", (4,), range(1, 3)).equal(bias[1, 3:7:2])
    assert checkpoint.read("layers.0.mlp.experts.0.down_proj.bias", (8,)).equal(bias[0])


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe"])
def test_a_raw_state_dict_is_the_same_model(tmp_path, model_type):
    saved = save_tiny(tmp_path / "saved", model_type, num_local_experts=4, num_experts_per_tok=2)
    raw = shutil.copytree(saved, tmp_path / "raw")
    save_file(transformers.AutoModelForCausalLM.from_pretrained(saved).state_dict(), raw / "model.safetensors")
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(raw / "model.safetensors")
    assert engine_for(raw).info.fingerprint == engine_for(saved).info.fingerprint


def test_a_fault_in_a_stack_names_the_stack(tmp_path):
    stacks = plain(*torch.randn(3, EXPERTS, 4, 4))
    checkpoint = save(tmp_path, "qwen3_moe", {f"model.layers.0.{name}": stack for name, stack in stacks.items()})
    with pytest.raises(StartupError, match=r"0.up_proj.weight \(within model.*gate_up_proj\) has shape \[4, 4\]"):
        checkpoint.read("layers.0.mlp.experts.0.up_proj.weight", (5, 4))
    with pytest.raises(StartupError, match=r"no place, such as .*experts.2.down_proj.weight \(within"):
        checkpoint.check_all_read(lambda name: ".2." not in name)
