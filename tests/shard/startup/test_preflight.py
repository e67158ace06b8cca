"""The check before a download must pass whatever a start would load."""

import pytest

from tests.support import packers
from tests.support.engines import engine_for
from tests.support.models import CASES, edit_json, save_case, save_tiny
from tokenloom_proto.errors import StartupError
from tokenloom_shard.hardware.device import Device
from tokenloom_shard.hardware.ranks import Placement
from tokenloom_shard.settings import ShardSettings
from tokenloom_shard.startup import dry_run


def check_tensors(folder, **settings):
    plan = dry_run.plan_without_weights(folder, ShardSettings(**settings), Placement(), Device())
    dry_run.check_tensors(plan, plan.config)
    return plan.checkpoint.unread


@pytest.mark.parametrize("name", CASES)
def test_every_decoder_passes(tmp_path, name):
    assert not {tensor for tensor in check_tensors(save_case(tmp_path, name)) if tensor.startswith("layers.")}


@pytest.mark.parametrize("model_type", ["bert", "roberta", "distilbert", "mpnet"])
def test_every_encoder_passes(tmp_path, model_type):
    assert not check_tensors(save_tiny(tmp_path, model_type, head="ForSequenceClassification", pad_token_id=1))


def test_quantised_experts_and_tied_tables_that_are_both_stored_pass(tmp_path):
    save_tiny(tmp_path, "mixtral", hidden_size=64, intermediate_size=96, head_dim=16)
    packers.quantize(tmp_path, packers.gptq_config(), lambda name, w: packers.gptq(w) if "layers" in name else None)
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    assert not check_tensors(tmp_path, quantize="int8")


@pytest.mark.parametrize("change", [{"num_hidden_layers": 3}, {"num_hidden_layers": 1}, {"intermediate_size": 78}])
def test_a_refusal_is_that_of_a_start(tmp_path, change):
    edit_json(save_tiny(tmp_path) / "config.json", **change)
    with pytest.raises(StartupError) as early:
        check_tensors(tmp_path)
    with pytest.raises(StartupError) as late:
        engine_for(tmp_path)
    assert str(early.value) == str(late.value)
