"""One model over several processes."""

import logging
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.checks import check_against_transformers, check_same_answer
from tests.support.engines import engine_for, generate, random_ids, ranks_for, sequence
from tests.support.models import TINY, save_tiny
from tests.support.prompts import VARIED
from tests.support.server import Server, failure
from tokenloom_shard.checkpoint.config import ModelConfig
from tokenloom_shard.hardware import ranks as group
from tokenloom_shard.kernels.cpu import CpuKernels
from tokenloom_shard.model.blueprint import Blueprint


def share_of(blueprint):
    return SimpleNamespace(
        heads=blueprint.mixers[0].heads.only_range,
        kv_heads=blueprint.mixers[0].kv_heads.only_range,
        inner=blueprint.mlps[0].down.site.inputs.only_range,
        vocabulary=blueprint.vocabulary,
    )


@given(kv_heads=st.integers(1, 8), group_size=st.integers(1, 8), size=st.integers(64, 9000), data=st.data())
def test_shares_cover_the_model_once(kv_heads, group_size, size, data):
    heads = {"num_attention_heads": kv_heads * group_size, "num_key_value_heads": kv_heads}
    layers = {"layer_types": ["full_attention"] * 2, "no_rope_layers": [True] * 2}
    layers["ropes"] = {"full_attention": {"original_max_position_embeddings": 64}}
    config = ModelConfig(**TINY | heads | layers | {"vocab_size": size, "intermediate_size": size}, model_type="llama")
    num_ranks = data.draw(st.integers(1, kv_heads * group_size))
    shares = [share_of(Blueprint(config, rank, num_ranks)) for rank in range(num_ranks)]
    for name, count in [("heads", kv_heads * group_size), ("inner", size), ("vocabulary", size)]:
        assert [i for share in shares for i in getattr(share, name)] == list(range(count))
        assert all(getattr(share, name) for share in shares)
    for share in shares:
        local_group = len(share.heads) // len(share.kv_heads)
        for i, head in enumerate(share.heads):
            assert share.kv_heads[i // local_group] == head // group_size


@pytest.mark.slow
def test_the_real_model_on_one_two_and_three_shards(smol):
    replies = []
    weight_bytes = []
    for count in (1, 2, 3):
        with Server("--dtype", "float32", "--num-shard", count) as server:
            ranks = server.children("tokenloom_shard")
            assert len(ranks) == count
            weight_bytes.append(max(rank.memory_info().rss - rank.memory_info().shared for rank in ranks))
            call = {"prompt": VARIED[:8], "max_tokens": 12, "temperature": 0, "logprobs": 0, "echo": True}
            replies.append([choice["logprobs"] for choice in server.post("/v1/completions", **call).json()["choices"]])
    for reply in replies[1:]:
        for ours, alone in zip(reply, replies[0], strict=True):
            assert ours["tokens"] == alone["tokens"]
            assert ours["token_logprobs"][1:] == pytest.approx(alone["token_logprobs"][1:], abs=1e-3)
    whole = 538e6
    assert weight_bytes[0] - weight_bytes[1] > 0.33 * whole  # the rank with 6 of the 9 heads
    assert weight_bytes[0] - weight_bytes[2] > 0.5 * whole


@pytest.mark.parametrize("dtype", [pytest.param("float32", marks=pytest.mark.slow), "bfloat16"])
def test_the_same_answer_whatever_the_load_on_three_shards(tmp_path, dtype):
    """The real model's widths, but two layers: three ranks take turns on the cores at every exchange."""
    widths = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    with ranks_for(save_tiny(tmp_path, **widths, head_dim=64, initializer_range=0.04), 3, dtype=dtype) as engine:
        check_same_answer(engine)
        assert 256 * 576 * 4 > group.SCATTER_FROM_BYTES > 16 * 576 * 4  # both ways of adding up were used


@pytest.mark.parametrize(("size", "kernels"), [(3, "auto"), pytest.param(4, "torch", marks=pytest.mark.slow)])
def test_more_ranks_than_key_value_heads_with_biases(tmp_path, size, kernels):
    folder = save_tiny(tmp_path, attention_bias=True, mlp_bias=True)
    with ranks_for(folder, size, kernels=kernels) as engine:
        assert engine.runner.cache.layers[0].frames.shape[1] == 1
        check_against_transformers(engine, folder, lengths=(300, 4))


def test_more_ranks_than_heads_are_refused(tiny_chat):
    assert "--num-shard 7 is more than the model's 6 heads" in failure("--model-id", tiny_chat, "--num-shard", 7)


def test_a_kernel_that_is_wrong_is_replaced_by_torch_loudly(tiny, monkeypatch, caplog):
    monkeypatch.setattr(CpuKernels, "logsumexp", lambda _, logits: torch.zeros(len(logits)))
    with caplog.at_level(logging.ERROR):
        engine = engine_for(tiny)
    assert "KERNELS ARE WRONG" in caplog.text
    assert "Logsumexp(vocabulary=301) is off" in caplog.text
    assert (engine.info.kernels, engine.info.batch_invariant) == ("torch", False)
    assert generate(engine, [sequence(random_ids(5))])[0].tokens[0].logprob < 0
