"""What mixtures of experts promise beyond matching transformers, which `test_families.py` checks."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from tests.support.checks import check_against_peft, check_against_transformers
from tests.support.engines import C_KERNELS, engine_for, with_adapters
from tests.support.models import save_adapter, save_case
from tokenloom_proto.errors import StartupError
from tokenloom_shard.checkpoint.config import FallbackConfig, read_config
from tokenloom_shard.checkpoint.reader import Checkpoint
from tokenloom_shard.hardware.device import Device
from tokenloom_shard.kernels.codes import RUN
from tokenloom_shard.kernels.reference.experts import add_terms
from tokenloom_shard.kernels.selection import choose_kernels
from tokenloom_shard.model.loader import WeightLoader
from tokenloom_shard.model.mlps.experts import SharedExpert
from tokenloom_shard.model.mlps.router import Router
from tokenloom_shard.model.sublayer import LayerConfig


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    return save_case(tmp_path_factory.mktemp("glm"), "glm4_moe")


def config_of(folder, **values):
    (folder / "config.json").write_text(json.dumps(values))
    return read_config(folder)


@pytest.mark.parametrize("name", [C_KERNELS[0], "torch"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_float32_router_is_not_rounded_to_the_models_type(glm, name, dtype):
    config = read_config(glm)
    kernels = choose_kernels(name, dtype, Device())
    router = Router(LayerConfig(config, 1, 0, 1))
    router.load(WeightLoader(config, Checkpoint(glm), kernels, 0, 64))
    stored = load_file(glm / "model.safetensors")
    x = torch.randn(5, config.hidden_size, generator=torch.Generator().manual_seed(0)).to(dtype).float()

    scores = add_terms(kernels.unrounded_logits(x, router.weight), router.routing)
    torch.testing.assert_close(scores, x @ stored["model.layers.1.mlp.gate.weight"].T, atol=5e-6, rtol=0)
    assert router.correction_bias.equal(stored["model.layers.1.mlp.gate.e_score_correction_bias"])


def test_adapters_act_on_a_shared_expert(glm, tmp_path):
    targets = [f"shared_experts.{name}_proj" for name in ("gate", "up", "down")]
    adapters = {"a": save_adapter(tmp_path, glm, target_modules=targets)}
    check_against_peft(with_adapters(engine_for(glm, max_loras=1), **adapters), glm, adapters)


@pytest.mark.parametrize("name", ["glm4_moe", "gpt_oss"])
def test_new_weights_replace_the_routers_vectors_and_the_experts_biases(tmp_path_factory, name):
    engine = engine_for(save_case(tmp_path_factory.mktemp("old"), name))
    new = save_case(tmp_path_factory.mktemp("new"), name, seed=1)
    engine.update_weights(str(new))
    check_against_transformers(engine, new, lengths=(50,))


def test_ranks_share_an_expert_without_cutting_a_block_of_codes(glm):
    config = read_config(glm)

    @given(num_runs=st.integers(8, 100), num_ranks=st.integers(1, 8))
    def check(num_runs, num_ranks):
        wide = config.model_copy(update={"moe_intermediate_size": num_runs * RUN})
        experts = [SharedExpert(LayerConfig(wide, 1, rank, num_ranks)) for rank in range(num_ranks)]
        parts = [expert.down.site.inputs.only_range for expert in experts]
        assert [index for part in parts for index in part] == list(range(num_runs * RUN))
        assert all(part and part.start % RUN == 0 for part in parts)

    check()


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({"n_group": 3}, "equal groups"),
        ({"n_group": 128}, "two or more"),
        ({"n_group": 2, "topk_group": 3}, "more than n_group"),
        ({"n_group": 32}, "more than topk_group groups have"),
    ],
)
def test_groups_that_make_no_sense_are_refused(tmp_path, groups, message):
    with pytest.raises(StartupError, match=message):
        config_of(tmp_path, model_type="glm4_moe", **groups)


@pytest.mark.parametrize("changes", [{"scoring_func": "softmax"}, {"attn_type_list": [0] * 62}])
def test_a_minimax_of_another_kind_is_left_to_transformers(tmp_path, changes):
    assert isinstance(config_of(tmp_path, model_type="minimax_m2", **changes), FallbackConfig)


def test_minimax_says_in_its_own_way_how_much_of_a_head_is_rotated(tmp_path):
    config = config_of(tmp_path, model_type="minimax_m2", rotary_dim=64)
    assert config.ropes["full_attention"].rotated_dims(config.head_dim) == 64
