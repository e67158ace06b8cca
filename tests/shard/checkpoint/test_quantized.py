import json
import logging
import re
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tests.shard.checkpoint.common import logprobs, one_layer, read_whole, reply, twin
from tests.support.checks import check_same_answer
from tests.support.engines import engine_for, ranks_for
from tests.support.models import edit_json, save_tiny
from tests.support.packers import awq, compressed, compressed_config, fp8, gptq, gptq_config, quantize
from tests.support.rounding import EXACT_KERNELS
from tokenloom_proto.errors import InvalidRequest, StartupError
from tokenloom_shard.checkpoint import quantized_tensors as quantized
from tokenloom_shard.checkpoint.config import read_config
from tokenloom_shard.checkpoint.reader import Checkpoint, Piece
from tokenloom_shard.hardware import machine
from tokenloom_shard.kernels import codes
from tokenloom_shard.startup import sizing

# Layers that the libraries themselves packed and expanded. The metadata holds each one's quantization_config.
PINNED = Path(__file__).with_name("quantized_layers.safetensors")
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "modules_to_not_convert": None}
INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
ONE = torch.ones(1)


def adding(packed, **tensors):
    return packed[0] | {name: tensor.clone() for name, tensor in tensors.items()}, packed[1]


MODELS = {
    "gptq": (gptq_config(desc_act=True, lm_head=True), lambda _, w: gptq(w, reorder=True)),
    "gptq with zero biases": (gptq_config(3, -1), lambda _, w: adding(gptq(w, 3, -1), bias=torch.zeros(len(w)))),
    "gptq dynamic": (
        gptq_config(
            checkpoint_format="gptq_v2", dynamic={"+:.*mlp.*": {"bits": 8, "group_size": 16}, "-:.*o_proj": {}}
        ),
        lambda name, w: None if "o_proj" in name else gptq(w, *(8, 16) if "mlp" in name else (), lowered=False),
    ),
    "gptq unlike": (gptq_config(), lambda name, w: gptq(w, reorder="k_proj" in name)),
    "awq": (AWQ, lambda name, w: None if "lm_head" in name else awq(w)),
    "fp8 tensor": ({"quant_method": "fp8"}, lambda _, w: adding(fp8(w), input_scale=ONE, kv_scale=ONE)),
    "fp8 block": (
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        lambda _, w: fp8(w, (128, 128), "weight_scale_inv"),
    ),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, lambda _, w: adding(fp8(w, (1, -1)), input_scale_ub=ONE)),
    "compressed actorder": (
        compressed_config(INT4 | {"actorder": "group", "symmetric": False}, ignore=["lm_head"]),
        lambda name, w: None if "lm_head" in name else compressed(w, symmetric=False, reorder=True),
    ),
    "compressed mixed": (
        compressed_config(INT4, {"type": "float", "strategy": "channel"}, format="mixed-precision"),
        lambda name, w: compressed(w) if "mlp" in name else fp8(w, (1, -1)),
    ),
    "compressed int8": (
        compressed_config({"strategy": "channel"}, format="int-quantized", sparsity_config={"format": "dense"}),
        lambda _, w: adding(compressed(w, 8, (1, -1), packed=False), input_scale=ONE, input_zero_point=ONE),
    ),
}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    sizes = {"hidden_size": 96, "intermediate_size": 160, "head_dim": 16, "vocab_size": 304}
    return save_tiny(tmp_path_factory.mktemp("plain"), **sizes)


@pytest.fixture
def folder(plain, tmp_path):
    return shutil.copytree(plain, tmp_path / "model")


@pytest.mark.parametrize("kind", MODELS)
def test_a_model_answers_as_its_expanded_twin(plain, folder, tmp_path, kind):
    meant = quantize(folder, *MODELS[kind])
    checkpoint = Checkpoint(folder)
    assert checkpoint.unread == Checkpoint(plain).unread
    whole = read_whole(checkpoint)
    assert whole.keys() == meant.keys()
    assert all(whole[name].equal(meant[name]) for name in meant)
    engines = [engine_for(each, kernels=EXACT_KERNELS) for each in (folder, twin(plain, meant, tmp_path))]
    ours, theirs = map(reply, engines)
    parts = [engine.runner.network.layers[0].mixer.qkv.parts for engine in engines]
    assert len(parts[0]) == (3 if kind == "gptq unlike" else 1)
    sizes = [sum(part.weight.data.nbytes for part in each) for each in parts]
    assert sizes[0] < sizes[1] / 3
    assert [token.id for token in ours.tokens] == [token.id for token in theirs.tokens]
    assert logprobs(ours) == pytest.approx(logprobs(theirs), abs=1e-3)


def test_two_ranks_cut_through_reordered_groups(folder):
    quantize(folder, *MODELS["gptq"])
    alone = logprobs(reply(engine_for(folder, kernels=EXACT_KERNELS)))
    with ranks_for(folder, 2, kernels=EXACT_KERNELS) as engine:
        assert logprobs(reply(engine)) == pytest.approx(alone, abs=1e-3)


@pytest.mark.parametrize(("source", "config"), sorted(safe_open(PINNED, "pt").metadata().items()), ids=lambda x: x[:32])
def test_layers_that_the_libraries_wrote(tmp_path, source, config):
    tensors = {name.split("/")[1]: value for name, value in load_file(PINNED).items() if name.startswith(source)}
    expected = tensors.pop("expected")
    checkpoint = one_layer(tmp_path, json.loads(config), tensors)
    assert checkpoint.read("layer.weight", (32, 32)).to(expected.dtype).equal(expected)
    if isinstance(kept := checkpoint.read_linear([Piece("layer.weight", (32, 32), range(32), range(32))]), codes.Coded):
        assert codes.decode(kept.words, kept.coding).to(expected.dtype).equal(expected)


@st.composite
def layers(draw):
    torch.manual_seed(draw(st.integers(0, 99)))
    kind, group = draw(st.sampled_from(["gptq", "awq", "fp8", "compressed"])), draw(st.sampled_from([-1, 16, 24, 128]))
    symmetric, reorder, flag = (draw(st.booleans()) for _ in range(3))
    unit = {"gptq": 32, "awq": 8}.get(kind, 1)
    weight = torch.randn([unit * draw(st.integers(1, 96 // unit)) for _ in range(2)])
    if kind == "gptq":
        bits = draw(st.sampled_from([2, 3, 4, 8]))
        config = gptq_config(bits, group, desc_act=reorder, format="gptq" if flag else "gptq_v2")
        tensors, meant = gptq(weight, bits, group, symmetric, reorder, flag)
        return config, {name: tensors[name] for name in tensors if name != "g_idx" or reorder or symmetric}, meant
    if kind == "awq":
        return AWQ | {"group_size": group}, *awq(weight, group)
    strategy = draw(st.sampled_from(["tensor", "channel", "group", "block"]))
    block = {"tensor": (-1, -1), "channel": (1, -1), "group": (1, 24), "block": (16, 24)}[strategy]
    if kind == "fp8" and strategy != "group":
        return {"quant_method": "fp8", "weight_block_size": [16, 24]}, *fp8(weight, block)
    bits, reorder = draw(st.integers(2, 8)), reorder and strategy == "group"
    weights = {"num_bits": bits, "strategy": strategy, "symmetric": symmetric, "actorder": "group" if reorder else None}
    weights |= {"group": {"group_size": 24}, "block": {"block_structure": block}}.get(strategy, {})
    config = compressed_config(weights, format="pack-quantized" if flag else "naive-quantized")
    return config, *compressed(weight, bits, block, symmetric, reorder, flag)


@settings(max_examples=200)
@given(layers(), st.data())
def test_any_slice_of_any_layer(layer, data):
    config, tensors, meant = layer
    cuts = [data.draw(st.integers(0, size)) for size in meant.shape]
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(quantized, "CHUNK_WEIGHTS", 700):
        checkpoint = one_layer(Path(folder), config, tensors)
        assert checkpoint.num_parameters == meant.numel()
        for rows in (range(cuts[0]), range(cuts[0], len(meant))):
            for columns in (range(cuts[1]), range(cuts[1], meant.shape[1])):
                ours = checkpoint.read("layer.weight", meant.shape, rows, columns)
                assert ours.equal(meant[rows.start : rows.stop, columns.start : columns.stop])
                if config["quant_method"] == "fp8" and not ours.numel():  # no rank's part is empty
                    continue
                kept = checkpoint.read_linear([Piece("layer.weight", meant.shape, rows, columns)])
                if isinstance(kept, codes.Coded):
                    torch.testing.assert_close(codes.decode(kept.words, kept.coding), ours, rtol=2e-5, atol=0)


def test_experts_and_fused_layers_of_a_wrapped_model_over_several_files(tmp_path):
    prefix, stored, meant = "model.language_model.layers.0", {}, {}
    for name in ("self_attn.qkv_proj", "mlp.experts.0.w1", "mlp.experts.1.w1"):
        tensors, weight = gptq(torch.randn(96, 64))
        stored |= {f"{prefix}.{name}.{key}": value.contiguous() for key, value in tensors.items()}
        meant[f"{prefix}.{name}.weight"] = weight.bfloat16()
    meant["model.visual.proj.weight"] = stored["model.visual.proj.weight"] = torch.randn(4, 4).bfloat16()
    files = {name: f"model-{i % 3}.safetensors" for i, name in enumerate(stored)}
    for file in set(files.values()):
        save_file({name: stored[name] for name in stored if files[name] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    inner = {"quantization_config": gptq_config()}
    for config in (inner | {"text_config": {}}, {"text_config": inner}):
        (tmp_path / "config.json").write_text(json.dumps(config))
        checkpoint = Checkpoint(tmp_path)
        assert checkpoint.dtype == torch.bfloat16
        torch.testing.assert_close(read_whole(checkpoint), meant, rtol=0, atol=0)
        assert not checkpoint.unread


@pytest.mark.parametrize(
    ("kind", "file", "config", "stem"),
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": True}, "gptq_model-4bit-32g"),
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32, "model_file_base_name": "mine"}, "mine"),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}, "model"),
    ],
)
def test_checkpoints_from_before_quantization_config(folder, kind, file, config, stem):
    quantize(folder, *MODELS[kind])
    expected = engine_for(folder).info.fingerprint
    edit_json(folder / "config.json", quantization_config=None)
    with pytest.raises(StartupError, match="no quantization_config"):
        engine_for(folder)
    (folder / file).write_text(json.dumps(config))
    (folder / "model.safetensors").rename(folder / f"{stem}.safetensors")
    assert engine_for(folder).info.fingerprint == expected


def test_only_a_bias_of_zeros_needs_no_place(folder, tmp_path):
    tensors = adding(gptq(torch.randn(32, 32)), bias=torch.zeros(32))[0]
    assert one_layer(tmp_path, gptq_config(), tensors).read("layer.bias", (32,)).equal(torch.zeros(32))
    quantize(folder, gptq_config(), lambda _, w: adding(gptq(w), bias=torch.eye(len(w))[-1]))
    with pytest.raises(StartupError, match=r"gives no place, such as .*\.bias"):
        engine_for(folder)


def test_scales_for_the_cache_alone_change_nothing(folder, plain):
    weights = load_file(folder / "model.safetensors") | {"model.layers.0.self_attn.k_scale": ONE}
    save_file(weights, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=compressed_config(format="dense", kv_cache_scheme={}))
    assert engine_for(folder).info.fingerprint == engine_for(plain).info.fingerprint


@pytest.mark.parametrize(
    ("kind", "asked", "fate"),
    [
        ("gptq", None, "15 quantised layers are kept compressed"),
        ("fp8 tensor", None, "15 quantised layers are kept compressed"),
        ("fp8 tensor", "int8", "15 quantised layers are kept compressed"),
        ("gptq dynamic", None, "7 quantised layers are kept compressed and 6 quantised layers are expanded"),
        ("gptq unlike", None, "15 quantised layers"),
        ("fp8 tensor", "int4", "15 quantised layers are requantised to 4 bits"),
    ],
)
def test_memory_is_counted_as_it_is_held(folder, monkeypatch, caplog, kind, asked, fate):
    quantize(folder, *MODELS[kind])
    network = engine_for(folder, quantize=asked, kernels="torch").runner.network
    held = sum(tensor.nbytes for tensor in network.tensors() if tensor.ndim == 2)
    monkeypatch.setattr(sizing, "gigabytes", lambda size: f"{size - sizing.WORKING_BYTES} bytes")
    monkeypatch.setattr(machine, "free_bytes", lambda: sizing.WORKING_BYTES + held // 2)
    with caplog.at_level(logging.INFO), pytest.raises(StartupError, match="Not enough memory") as refusal:
        engine_for(folder, quantize=asked)
    assert int(re.search(r"needs (\d+)", str(refusal.value))[1]) == pytest.approx(held, rel=0.1)
    assert fate in caplog.text and "scales for them are not applied" in caplog.text


@pytest.mark.parametrize("bits", [8, 4])
def test_a_model_quantised_at_load_answers_as_its_rounded_twin_in_any_batch(plain, tmp_path, bits):
    weights = load_file(plain / "model.safetensors")
    for name in [name for name in weights if weights[name].ndim == 2]:
        coded = codes.quantize(weights[name], bits if ".layers." in name else 8)
        weights[name] = codes.decode(coded.words, coded.coding)
    engine, rounded = engine_for(plain, quantize=f"int{bits}"), engine_for(twin(plain, weights, tmp_path))
    expected = logprobs(reply(rounded))
    exact = engine_for(plain, quantize=f"int{bits}", kernels=EXACT_KERNELS)
    assert logprobs(reply(exact)) == pytest.approx(expected, abs=2e-3)
    assert logprobs(reply(engine))[:12] == pytest.approx(expected[:12], abs=0.4)
    assert engine.info.batch_invariant and engine.info.fingerprint != engine_for(plain).info.fingerprint
    check_same_answer(engine)


def test_new_weights_are_quantised_too_and_must_be_stored_alike(plain, folder):
    engine = engine_for(plain, quantize="int8")
    before = engine.info.fingerprint
    weights = load_file(folder / "model.safetensors")
    save_file({name: weight.flip(0) for name, weight in weights.items()}, folder / "model.safetensors")
    assert engine.update_weights(str(folder)) != before
    assert reply(engine) == reply(engine_for(folder, quantize="int8"))
    quantize(folder, *MODELS["awq"])
    with pytest.raises(InvalidRequest, match="not quantised as the served one"):
        engine.update_weights(str(folder))


@pytest.mark.parametrize("ranks", [1, 2, 8])
def test_the_padding_of_reordered_groups_is_counted(tmp_path, ranks):
    tensors = gptq(torch.randn(32, 4096), group=128, reorder=True)[0]
    checkpoint = one_layer(tmp_path, gptq_config(group=128, desc_act=True), tensors, "down_proj")
    piece = Piece("down_proj.weight", (32, 4096), range(32), range(4096 // ranks))
    coded = checkpoint.read_linear([piece])
    estimate = checkpoint.linear_bytes([piece], torch.float32) / (32 * len(piece.columns))
    assert estimate == pytest.approx(coded.words.nbytes * ranks / 2**17, 0.15)


def test_quantised_experts_stay_compressed(tmp_path):
    folder = save_tiny(tmp_path / "model", "mixtral", hidden_size=64, intermediate_size=96, head_dim=16)
    plain = shutil.copytree(folder, tmp_path / "plain")
    meant = quantize(folder, gptq_config(), lambda name, w: gptq(w) if ".experts." in name else None)
    engine = engine_for(folder, kernels=EXACT_KERNELS)
    assert engine.runner.network.layers[0].mlp.experts.down.coding.bits == 4
    assert logprobs(reply(engine)) == pytest.approx(logprobs(reply(engine_for(twin(plain, meant, tmp_path)))), abs=1e-3)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "modelopt", "quant_algo": "INT4_AWQ"}, "quant_algo"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"lm_head": {"quant_algo": "NVFP4_AWQ"}}}, "_AWQ"),
        ("gptq", "quant_method"),
        (gptq_config(5), "bits"),
        (gptq_config(3, meta={"quantizer": ["gptqmodel:2.2.0"]}), "GPTQModel before 7.0"),
        (gptq_config(dynamic={".*": {"bits": 6}}), "bits"),
        (gptq_config(checkpoint_format="marlin"), "marlin"),
        (gptq_config(format="gptq_p"), "gptq_p"),
        (gptq_config(is_marlin_format=True), "is_marlin_format"),
        (gptq_config(pack_dtype="int16"), "pack_dtype"),
        (gptq_config(rotation="hadamard"), "rotation"),
        (AWQ | {"version": "GEMV"}, "gemv"),
        (AWQ | {"backend": "llm-awq"}, "llm-awq"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "expert_dtype"),
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        (compressed_config(INT4, format="marlin-24"), "marlin-24"),
        (compressed_config(INT4, format="dense"), "dense"),
        (compressed_config(INT4, sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config"),
        (compressed_config(INT4, transform_config={"config_groups": {"u": {}}}), "transform_config"),
        (compressed_config(INT4 | {"type": "codebook"}), "codebook"),
        (compressed_config(INT4 | {"novelty": 1}), "novelty"),
    ],
)
def test_the_config_alone_shows_what_is_refused(plain, tmp_path, config, named):
    edit_json(Path(shutil.copy(plain / "config.json", tmp_path)), quantization_config=config)
    with pytest.raises(StartupError, match=named):
        read_config(tmp_path)


@pytest.mark.parametrize(
    ("config", "packer", "changes", "named"),
    [
        (gptq_config(8), gptq, {}, "packed weights of shape"),
        (gptq_config(group=16), gptq, {}, "scales of shape"),
        (gptq_config(), gptq, {"qzeros": None}, "no qzeros"),
        (gptq_config(), gptq, {"qzeros": torch.zeros(3, 4).int()}, "zeros has shape"),
        (gptq_config(desc_act=True), gptq, {"g_idx": None}, "no g_idx"),
        (gptq_config(), gptq, {"g_idx": torch.full([64], 2).int()}, "outside the 2"),
        (gptq_config(), gptq, {"scales": torch.full([2, 32], torch.nan)}, "NaN"),
        (gptq_config(), awq, {}, "packed weights of shape"),
        (AWQ, gptq, {}, "scales of shape"),
        (AWQ, awq, {"act.scales": ONE}, "scales an activation"),
        ({"quant_method": "fp8"}, fp8, {"weight_scale": None}, "is quantised, but"),
        ({"quant_method": "fp8"}, fp8, {"weight": torch.ones(32, 64)}, "type F32"),
        (compressed_config(INT4 | {"symmetric": False}), compressed, {}, "weight_zero_point"),
        (compressed_config(INT4), compressed, {"weight_shape": None}, "no weight_shape"),
        (compressed_config(INT4, INT4 | {"group_size": 48}), compressed, {}, "fit several"),
    ],
)
def test_tensors_that_contradict_the_config_are_named(tmp_path, config, packer, changes, named):
    tensors = {name: value for name, value in (packer(torch.randn(32, 64))[0] | changes).items() if value is not None}
    with pytest.raises(StartupError, match=f"layer.*{named}"):
        read_whole(one_layer(tmp_path, config, tensors))
