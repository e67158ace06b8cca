"""Tiny GGUF models in an engine, against twins that hold the same weights expanded."""

import json
import logging
import re
import shutil
from pathlib import Path

import pytest
import torch

from tests.shard.checkpoint.common import logprobs, reply
from tests.support.checks import check_against_peft, check_same_answer
from tests.support.engines import (
    C_KERNELS,
    answer,
    engine_for,
    generate,
    random_ids,
    ranks_for_each,
    sequence,
    with_adapters,
)
from tests.support.gguf_files import save_llama_twins
from tests.support.models import edit_json, save_adapter, save_tiny
from tokenloom_proto.errors import InvalidRequest, StartupError
from tokenloom_shard.checkpoint.config import read_config
from tokenloom_shard.checkpoint.gguf.conversions import KEPT
from tokenloom_shard.checkpoint.reader import Checkpoint, Piece
from tokenloom_shard.hardware.device import Device
from tokenloom_shard.hardware.ranks import Placement
from tokenloom_shard.kernels.codes import decode
from tokenloom_shard.settings import ShardSettings
from tokenloom_shard.startup import dry_run
from tokenloom_shard.startup.weight_sizes import weight_bytes

# Two ranks cut through every super-block, and neither the keys nor the values fill a whole number of panels.
SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 32, "head_dim": 8}
EXACT = {"kernels": "torch", "dtype": "float32"}
MIXED = {
    "token_embd": "Q6_K",
    "output": "Q5_K",
    "attn_q": "Q4_K",
    "attn_k": "F16",
    "attn_v": "Q6_K",
    "attn_output": "IQ4_XS",
    "ffn_gate": "Q5_0",
    "ffn_up": "MXFP4",
    "ffn_down": "Q8_0",
    "ffn_gate_inp": "F32",
    "ffn_gate_exps": "IQ4_NL",
    "ffn_up_exps": "Q4_K",
    "ffn_down_exps": "Q5_K",
}


def by_role(**changes):
    return lambda name: (MIXED | changes)[name.split(".")[-2]]


def by_layer(name):
    return KEPT[int(name.split(".")[1])] if name.startswith("blk.") else "Q4_K"


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    root = tmp_path_factory.mktemp("bases")
    sizes = SIZES | {"num_hidden_layers": 1}
    save_tiny(root / "dense", attention_bias=True, mlp_bias=True, **sizes)
    save_tiny(root / "tied", tie_word_embeddings=True, **sizes)
    save_tiny(root / "experts", "mixtral", num_local_experts=3, **sizes)
    save_tiny(root / "deep", tie_word_embeddings=True, **SIZES | {"num_hidden_layers": len(KEPT)})
    return root


@pytest.fixture(scope="module")
def models(bases, tmp_path_factory):
    """Each is a GGUF model's folder and its twin's."""
    types = {"dense": by_role(), "tied": by_role(attn_k="Q4_K", ffn_up="Q5_0"), "experts": by_role(), "deep": by_layer}
    return {kind: save_llama_twins(tmp_path_factory.mktemp(kind), bases / kind, types[kind]) for kind in types}


@pytest.fixture(scope="module")
def two_ranks():
    with ranks_for_each(2) as load:
        yield load


def held_bytes(engine):
    return sum({each.data_ptr(): each.nbytes for each in engine.runner.network.tensors() if each.ndim > 1}.values())


def file_of(folder):
    return folder.with_name("model.gguf")


@pytest.mark.parametrize("kind", ["dense", "tied", "experts", "deep"])
def test_a_model_keeps_its_size_and_answers_as_its_twin_on_one_rank_and_two(models, two_ranks, kind):
    folder, twin = models[kind]
    expected = pytest.approx(logprobs(reply(engine_for(twin, **EXACT))), abs=1e-3)
    for num_ranks, load in [(1, engine_for), (2, two_ranks)]:
        engine = load(folder, **EXACT)
        assert logprobs(reply(engine)) == expected
        planned = weight_bytes(read_config(folder), Checkpoint(folder), torch.float32, num_ranks)
        assert planned[0] == pytest.approx(held_bytes(engine), rel=0.04)
        if num_ranks == 1:
            assert held_bytes(engine) == pytest.approx(file_of(folder).stat().st_size, rel=0.04)
    assert str(file_of(folder)) not in Path("/proc/self/maps").read_text()


@pytest.mark.skipif(not C_KERNELS, reason="needs the C kernels")
@pytest.mark.parametrize("kind", ["dense", "experts", "deep"])
def test_the_c_kernels_give_the_same_answer_under_any_load_in_every_format(models, two_ranks, kind):
    folder, twin = models[kind]
    engine = engine_for(folder)
    assert engine.info.batch_invariant and engine.info.dtype == "bfloat16"
    check_same_answer(engine)

    # Activations are rounded to 8 bits, which may even send a token to another expert.
    expected = torch.tensor(logprobs(reply(engine_for(twin)))[:19])
    for each in (engine, two_ranks(folder)):
        assert each.info.batch_invariant
        assert (torch.tensor(logprobs(reply(each))[:19]) - expected).abs().median() < 0.06


def test_adapters_act_on_each_part_of_a_mixed_matmul(models, two_ranks, tmp_path):
    folder, twin = models["dense"]
    adapters = {"all": save_adapter(tmp_path, twin)}
    for load, settings, tolerance in [(two_ranks, EXACT, 1e-3), (engine_for, {"dtype": "float32"}, 0.15)]:
        engine = with_adapters(load(folder, max_loras=1, **settings), **adapters)
        check_against_peft(engine, twin, adapters, tolerance)


@pytest.mark.parametrize(("name", "dtype"), [("F32", "float32"), ("F16", "float16"), ("BF16", "bfloat16")])
def test_an_unquantised_file_gives_the_bits_of_its_safetensors(bases, tmp_path, name, dtype):
    folder, twin = save_llama_twins(tmp_path, bases / "tied", lambda _: name)
    for quantize in (None, "int4"):
        engine = engine_for(folder, quantize=quantize)
        assert engine.info.dtype == dtype
        assert answer(reply(engine)) == answer(reply(engine_for(twin, dtype=dtype, quantize=quantize)))


def test_converted_types_are_named_in_the_log_and_counted(bases, tmp_path, caplog):
    types = by_role(token_embd="Q2_K", attn_q="Q3_K", ffn_gate="NVFP4", ffn_up="TQ2_0", ffn_down="Q4_1")
    folder, twin = save_llama_twins(tmp_path, bases / "tied", types)
    with caplog.at_level(logging.INFO):
        engine = engine_for(folder, **EXACT)
    assert re.search(r"1 Q3_K \(converted exactly to Q6_K, which takes more memory\)", caplog.text)
    assert re.search(r"1 Q2_K \(converted by rounding to Q6_K", caplog.text)
    assert re.search(r"1 Q4_1 \(converted by rounding to Q8_0", caplog.text)
    assert logprobs(reply(engine))[:19] == pytest.approx(logprobs(reply(engine_for(twin)))[:19], abs=0.05)
    (planned,) = weight_bytes(read_config(folder), Checkpoint(folder), torch.float32, 1)
    assert planned == pytest.approx(held_bytes(engine), rel=0.04)


def test_some_columns_of_a_table_stay_compressed_if_they_are_whole_blocks(models):
    """Per-layer embeddings are read so, and a lookup cannot reorder its columns."""
    checkpoint = Checkpoint(models["tied"][0])
    whole, cut = (Piece("layers.0.mlp.down_proj.weight", (256, 256), range(9), range(64, stop)) for stop in (160, 170))
    table = checkpoint.read_table(whole)
    assert decode(table.words, table.coding).equal(checkpoint.read(*whole))
    assert checkpoint.read_table(cut).equal(checkpoint.read(*cut))


def test_a_gguf_model_drafts(models):
    folder, twin = models["tied"]
    engine = engine_for(twin, draft_model=str(folder), speculate=3)
    request = sequence(random_ids(20), 24)
    assert answer(generate(engine, [request])[0]) == answer(generate(engine_for(twin), [request])[0])
    assert engine.load().accepted_tokens > 0


def test_new_weights_must_have_the_same_types(bases, tmp_path):
    def model(seed, down):
        (tmp_path / f"{seed}").mkdir()
        return save_llama_twins(tmp_path / f"{seed}", bases / "dense", by_role(ffn_down=down), seed)[0]

    engine, new = engine_for(model(0, "Q4_0")), model(1, "Q4_0")
    fresh = engine_for(new)
    assert engine.info.fingerprint != fresh.info.fingerprint
    assert engine.update_weights(str(new)) == fresh.info.fingerprint
    with pytest.raises(InvalidRequest, match="not quantised as the served one"):
        engine.update_weights(str(model(2, "IQ4_NL")))  # whose rows have the size of Q4_0's
    assert answer(reply(engine)) == answer(reply(fresh))


def test_transformers_never_runs_a_gguf_model(models):
    with pytest.raises(StartupError, match="Only tokenloom's own code runs GGUF files, but --model-impl"):
        engine_for(models["tied"][0], model_impl="transformers")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"offset": 10**9}, "it ends before tensor blk.0.ffn_down.weight does"),
        ({"type": "Q8_K"}, "has type Q8_K, which cannot be read"),
        ({"shape": [256, 250]}, "not whole blocks of Q8_0"),
        ({"shape": [256, 128]}, r"down_proj.weight \(stored as blk.0.ffn_down.weight\) has shape \[256, 128\]"),
    ],
)
def test_an_unsound_tensor_is_named_without_reading_weights(models, tmp_path, change, message):
    folder = shutil.copytree(models["tied"][0], tmp_path / "model")
    tensors = json.loads((folder / "gguf.json").read_text())["tensors"]
    tensors["blk.0.ffn_down.weight"] |= change
    edit_json(folder / "gguf.json", tensors=tensors)
    with pytest.raises(StartupError, match=message):
        plan = dry_run.plan_without_weights(folder, ShardSettings(), Placement(), Device())
        dry_run.check_tensors(plan, plan.config)
