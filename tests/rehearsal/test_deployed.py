"""The most deployed models load and step on the stand-in card.

By default each new mechanism steps through a few layers, and each model is only planned at its full size.
`ALL_MODELS=1` also loads every layer of every model.
"""

import os

import pytest

from tests.rehearsal.card import StandIn
from tests.rehearsal.deployed import DEPLOYED, MECHANISMS
from tests.rehearsal.models import save_model
from tests.rehearsal.play import describe, rehearse, start
from tests.support.engines import leave_group
from tests.support.hollow import HollowCheckpoint
from tokenloom_shard.checkpoint.config import ModelConfig, read_config
from tokenloom_shard.settings import ShardSettings
from tokenloom_shard.startup.weight_sizes import weight_bytes

USABLE_SHARE = ShardSettings().cuda_memory_fraction


@pytest.mark.parametrize("name", MECHANISMS)
def test_each_mechanism_serves_within_the_rules(name, tmp_path):
    setup = MECHANISMS[name].shallow()
    engine, card = rehearse(setup, tmp_path)
    print(describe(name, engine, card))
    assert (engine.info.kernels, engine.info.model_impl) == ("triton", "tokenloom")
    assert card.memory.peak <= card.memory.total * USABLE_SHARE
    assert (engine.planner.load().accepted_tokens > 0) == bool(engine.speculator)


@pytest.mark.parametrize("name", DEPLOYED)
def test_each_model_is_ours_and_its_weights_fit_its_cards(name, tmp_path):
    setup = DEPLOYED[name]
    config = read_config(save_model(tmp_path, setup.shape))
    assert isinstance(config, ModelConfig) and not config.unused_keys
    checkpoint = HollowCheckpoint(tmp_path, bits=0)
    assert max(weight_bytes(config, checkpoint, checkpoint.dtype, setup.ranks)) < setup.card.gigabytes * 1e9


@pytest.mark.skipif(not os.environ.get("ALL_MODELS"), reason="needs ALL_MODELS=1")
@pytest.mark.parametrize("name", DEPLOYED)
def test_each_model_loads_at_its_full_size(name, tmp_path):
    setup = DEPLOYED[name]
    with StandIn(setup.card) as card:
        engine = start(setup, tmp_path)
        leave_group(engine)
    print(describe(name, engine, card))
    assert (engine.info.kernels, engine.info.model_impl) == ("triton", "tokenloom")
    assert card.memory.peak <= card.memory.total * USABLE_SHARE
