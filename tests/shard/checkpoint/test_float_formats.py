"""FP8, MXFP4 and NVFP4, which stay compressed."""

import json
import logging
import shutil
import tempfile
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.shard.checkpoint.common import logprobs, one_layer, read_whole, reply, twin
from tests.support.checks import check_same_answer
from tests.support.engines import engine_for, ranks_for_each
from tests.support.hollow import HollowCheckpoint
from tests.support.models import edit_json, save_case, save_tiny
from tests.support.packers import compressed_config, fp8, gpt_oss_mxfp4, mxfp4, mxfp8, nvfp4, quantize, stacked
from tests.support.rounding import EXACT_KERNELS
from tokenloom_proto.errors import StartupError
from tokenloom_shard.checkpoint.config import read_config
from tokenloom_shard.checkpoint.reader import Checkpoint, Piece
from tokenloom_shard.kernels import codes
from tokenloom_shard.kernels.codes import CodeFormat
from tokenloom_shard.startup.weight_sizes import weight_bytes

# Two ranks cut the experts' 96 inputs and the attention's within blocks.
SIZES = {"hidden_size": 64, "intermediate_size": 160, "head_dim": 16, "vocab_size": 304, "initializer_range": 0.1}
MIXTURE = {"mlp_only_layers": [1], "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 96}

FP8 = {"quant_method": "fp8", "weight_block_size": [32, 64]}
MXFP4 = {"quant_method": "mxfp4"}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
COMPRESSED_NVFP4 = compressed_config(
    {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}, format="nvfp4-pack-quantized"
)
COMPRESSED_MXFP4 = compressed_config(
    {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}, format="mxfp4-pack-quantized"
)

fp8_blocks = partial(fp8, block=(32, 64), scale_name="weight_scale_inv")
fp8_stack = partial(stacked, fp8_blocks, suffixes={"weight": "", "weight_scale_inv": "_scale_inv"})
nvfp4_stack = partial(
    stacked, nvfp4, suffixes={"weight": "", "weight_scale": "_weight_scale", "weight_scale_2": "_weight_scale_2"}
)


def mistral_fp8(weight):
    tensors, meant = fp8(weight, scale_name="weight_scale_inv")
    return tensors | {"activation_scale": torch.ones(())}, meant


def modelopt_fp8_blocks(weight):
    tensors, meant = fp8(weight, (128, 128))
    return tensors | {"weight_scale": tensors["weight_scale"][:, None, :, None]}, meant


def modelopt_mixed(name, weight):
    if "o_proj" in name:
        return modelopt_fp8_blocks(weight)
    if "self_attn" in name:
        return fp8(weight)
    return mxfp8(weight) if "layers.1" in name else nvfp4(weight)


def unlike(name, weight):
    """Layers that run as one matmul differ, and so do a layer's experts."""
    if "k_proj" in name:
        return None
    return fp8(weight) if "experts.1.up_proj" in name or "mlp.gate_proj" in name else nvfp4(weight)


def everywhere(packer):
    return lambda _, weight: packer(weight)


# Each has the unquantised model, the config, how layers and stacks are packed, and the formats that are to be kept.
FORMATS = {
    "fp8 blocks": ("one by one", FP8, everywhere(fp8_blocks), None, {"fp8"}),
    "fp8 of Mistral": ("one by one", FP8 | {"weight_block_size": None}, everywhere(mistral_fp8), None, {"fp8"}),
    "fp8 stacks": ("stacked", FP8, everywhere(fp8_blocks), fp8_stack, {"fp8"}),
    "fp8 transposed stacks": ("transposed", FP8, lambda *_: None, partial(fp8_stack, inputs_first=True), {"fp8"}),
    "compressed nvfp4": (
        "one by one",
        COMPRESSED_NVFP4,
        everywhere(partial(nvfp4, library="compressed-tensors")),
        None,
        {"nvfp4"},
    ),
    "compressed mxfp4": ("one by one", COMPRESSED_MXFP4, everywhere(mxfp4), None, {"mxfp4"}),
    "modelopt stacks": ("stacked", MODELOPT, everywhere(nvfp4), nvfp4_stack, {"nvfp4"}),
    "modelopt mixed": ("one by one", {"quant_algo": "MIXED_PRECISION"}, modelopt_mixed, None, {"fp8", "nvfp4"}),
    "modelopt unlike": ("one by one", MODELOPT, unlike, None, {"fp8", "nvfp4"}),
    "gpt-oss": ("gpt-oss", MXFP4, lambda *_: None, gpt_oss_mxfp4, {"mxfp4"}),
}


def stack_experts(folder, inputs_first):
    tensors = load_file(folder / "model.safetensors")
    experts = "model.layers.0.mlp.experts"
    gate, up, down = (
        torch.stack([tensors.pop(f"{experts}.{i}.{matmul}_proj.weight") for i in range(MIXTURE["num_experts"])])
        for matmul in ("gate", "up", "down")
    )
    for name, stack in {"gate_up_proj": torch.cat([gate, up], 1), "down_proj": down}.items():
        tensors[f"{experts}.{name}"] = stack.mT.contiguous() if inputs_first else stack
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def plain_models(tmp_path_factory):
    root = tmp_path_factory.mktemp("plain")
    one_by_one = save_tiny(root / "one by one", "qwen3_moe", **SIZES, **MIXTURE)
    stack_experts(shutil.copytree(one_by_one, root / "stacked"), inputs_first=False)
    stack_experts(shutil.copytree(one_by_one, root / "transposed"), inputs_first=True)
    save_case(root / "gpt-oss", "gpt_oss", **SIZES | {"intermediate_size": 64})  # square, as the real ones are
    return root


@pytest.fixture
def make(plain_models, tmp_path):
    """Gives a model in one of the `FORMATS`, and its expanded twin."""

    def make(kind):
        base, config, packer, stack_packer, _ = FORMATS[kind]
        folder = shutil.copytree(plain_models / base, tmp_path / "model")
        return folder, twin(plain_models / base, quantize(folder, config, packer, stack_packer), tmp_path)

    return make


@pytest.fixture(scope="module")
def two_ranks():
    with ranks_for_each(2) as load:
        yield load


def held_bytes(engine):
    return sum(tensor.nbytes for tensor in engine.runner.network.tensors() if tensor.ndim > 1)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_model_stays_compressed_and_answers_as_its_expanded_twin(make, two_ranks, kind):
    folder, expanded = make(kind)
    torch.testing.assert_close(read_whole(Checkpoint(folder)), read_whole(Checkpoint(expanded)), rtol=1e-6, atol=0)
    expected = pytest.approx(logprobs(reply(engine_for(expanded))), abs=1e-3)
    engine = engine_for(folder, kernels=EXACT_KERNELS)
    assert logprobs(reply(engine)) == expected
    assert logprobs(reply(two_ranks(folder, kernels=EXACT_KERNELS))) == expected

    network = engine.runner.network
    linears = [linear for sublayer in network.blueprint.sublayers() for linear in sublayer.linears]
    weights = [part.weight for linear in linears for part in linear.parts]
    down = network.blueprint.mlps[0].experts.down
    assert down.coding
    assert {weight.coding.format.value for weight in [*weights, down] if weight.coding} == FORMATS[kind][-1]
    (planned,) = weight_bytes(network.config, Checkpoint(folder), torch.float32, 1)
    assert planned == pytest.approx(held_bytes(engine), rel=0.12)  # rows this short are padded


def test_mixed_formats_give_the_same_answer_in_any_batch(make):
    check_same_answer(engine_for(make("modelopt mixed")[0]))


def test_unlike_experts_are_named_in_the_log(make, caplog):
    with caplog.at_level(logging.WARNING):
        engine_for(make("modelopt unlike")[0])
    assert "Expanding layers.0.mlp.experts.0.up_proj.weight" in caplog.text  # one expert's differs from the others'
    assert caplog.text.count("Expanding") == 1


def test_modelopt_may_describe_its_weights_only_in_its_own_file(make):
    folder, _ = make("modelopt mixed")
    expected = engine_for(folder).info.fingerprint
    edit_json(folder / "config.json", quantization_config=None)
    with pytest.raises(StartupError, match="no quantization_config"):
        Checkpoint(folder)
    layers = {"lm_head": {"quant_algo": "W4A16_NVFP4", "group_size": 16}}
    described = {"quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": "FP8", "quantized_layers": layers}
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": described}))
    assert engine_for(folder).info.fingerprint == expected


def test_a_head_that_is_not_loaded_is_not_planned_for(make):
    folder, _ = make("compressed mxfp4")
    config = read_config(folder)
    expected = weight_bytes(config, Checkpoint(folder), torch.float32, 2)
    spare = ("mtp.layers.0.mlp.experts.0.up_proj", "model.layers.2.embed_tokens", "model.visual.blocks.0.mlp.fc1")
    tensors = load_file(folder / "model.safetensors") | {f"{name}.weight": torch.zeros(500, 500) for name in spare}
    save_file(tensors, folder / "model.safetensors")
    assert weight_bytes(config, Checkpoint(folder), torch.float32, 2) == expected


def test_the_config_alone_gives_the_size_of_gpt_oss(make):
    folder, _ = make("gpt-oss")
    left_out = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    edit_json(folder / "config.json", quantization_config=MXFP4 | {"modules_to_not_convert": left_out})
    real = weight_bytes(read_config(folder), Checkpoint(folder), torch.bfloat16, 1)
    hollow = weight_bytes(read_config(folder), HollowCheckpoint(folder, bits=0), torch.bfloat16, 1)
    assert hollow == pytest.approx(real, rel=0.02)


@pytest.mark.parametrize("kind", ["gpt-oss", "modelopt mixed"])
def test_transformers_gets_the_layers_expanded(make, kind):
    folder, expanded = make(kind)
    expected = logprobs(reply(engine_for(expanded)))
    assert logprobs(reply(engine_for(folder, model_impl="transformers"))) == pytest.approx(expected, abs=1e-3)


def test_transformers_gets_stacks_where_it_reads_only_those(plain_models, tmp_path):
    """As real files have it, the quantisation is described within `text_config`."""
    rope = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [4, 2, 2]}
    plain = save_tiny(tmp_path / "plain", "qwen3_vl_moe", **SIZES, **MIXTURE, rope_parameters=rope)
    tensors = {name: tensor for name, tensor in load_file(plain / "model.safetensors").items() if "experts" not in name}
    for name, tensor in load_file(plain_models / "one by one" / "model.safetensors").items():
        if "experts" in name:
            tensors[name.replace("model.", "model.language_model.")] = tensor
    save_file(tensors, plain / "model.safetensors")
    quantize(plain, None, lambda name, weight: nvfp4(weight) if "experts" in name else None)
    text_config = json.loads((plain / "config.json").read_text())["text_config"]
    edit_json(plain / "config.json", text_config=text_config | {"quantization_config": MODELOPT})
    expected = logprobs(reply(engine_for(plain, kernels=EXACT_KERNELS)))
    assert logprobs(reply(engine_for(plain, model_impl="transformers"))) == pytest.approx(expected, abs=1e-3)


def test_transformers_expands_random_bytes_as_we_do(tmp_path):
    torch.manual_seed(0)
    pairs = torch.randint(256, (2, 64, 48), dtype=torch.uint8)
    blocks = pairs.unflatten(2, (3, 16))
    exponents = torch.randint(100, 150, (2, 64, 3), dtype=torch.uint8)
    stack = one_layer(tmp_path, MXFP4, {"down_proj_blocks": blocks, "down_proj_scales": exponents}, "mlp.experts")
    theirs = convert_moe_packed_tensors(blocks, exponents, dtype=torch.float32)
    assert read_whole(stack)["mlp.experts.down_proj"].equal(theirs)
    assert kept(stack, "mlp.experts.1.down_proj.weight", (64, 96)).equal(theirs[1].T)

    dequantize = partial(Fp8Dequantize(None)._dequantize_one, output_dtype=torch.float32)
    scales = torch.randint(127, (64, 6), dtype=torch.uint8).view(torch.float8_e4m3fn)
    tensors = {"weight": pairs[0], "weight_scale": scales, "weight_scale_2": torch.tensor(0.25)}
    theirs = dequantize(pairs[0].view(torch.int8), scales.float() * 0.25)
    assert kept(one_layer(tmp_path, MODELOPT, tensors), "layer.weight", (64, 96)).equal(theirs)

    numbers = torch.randn(64, 128).mul(60).to(torch.float8_e4m3fn)
    for scales in (torch.rand(2, 2), exponents[:, 0, :2].view(torch.float8_e8m0fnu)):
        layer = one_layer(tmp_path, FP8, {"weight": numbers, "weight_scale_inv": scales})
        assert kept(layer, "layer.weight", (64, 128)).equal(dequantize(numbers, scales))


def kept(checkpoint, name, shape, *part):
    coded = checkpoint.read_linear([Piece(name, shape, *(part or map(range, shape)))])
    return codes.decode(coded.words, coded.coding)


STACKS = [
    (MXFP4, gpt_oss_mxfp4, True),
    (FP8, fp8_stack, False),
    (FP8, partial(fp8_stack, inputs_first=True), True),
    (MODELOPT, nvfp4_stack, False),
    (MODELOPT, partial(nvfp4_stack, inputs_first=True), True),
]


@settings(max_examples=30)
@given(st.sampled_from(STACKS), st.sampled_from([32, 64, 160]), st.sampled_from([32, 64, 96]), st.data())
def test_any_slice_of_any_expert(layout, hidden, intermediate, data):
    config, packer, inputs_first = layout
    torch.manual_seed(0)
    stored = {}
    meant = {}
    for name, shape in {"gate_up_proj": (2 * intermediate, hidden), "down_proj": (hidden, intermediate)}.items():
        stack = torch.randn(2, *shape)
        tensors, stack = packer(stack.mT if inputs_first else stack)
        stored |= {name + suffix: tensor for suffix, tensor in tensors.items()}
        meant[name] = stack.mT if inputs_first else stack
    gate_up = meant.pop("gate_up_proj")
    halves = gate_up.unflatten(1, (-1, 2)).unbind(2) if config is MXFP4 else gate_up.chunk(2, 1)
    meant["gate_proj"], meant["up_proj"] = halves

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        one_layer(folder, config, stored, "mlp.experts")
        edit_json(folder / "config.json", model_type="gpt_oss" if config is MXFP4 else "other")
        checkpoint = Checkpoint(folder)
        for matmul, stack in meant.items():
            starts = [data.draw(st.integers(0, size - 1)) for size in stack.shape]
            expert = starts.pop(0)
            ends = [
                data.draw(st.integers(start + 1, size)) for start, size in zip(starts, stack.shape[1:], strict=True)
            ]
            expected = stack[expert, starts[0] : ends[0], starts[1] : ends[1]]
            where = (f"mlp.experts.{expert}.{matmul}.weight", stack.shape[1:], *map(range, starts, ends))
            torch.testing.assert_close(checkpoint.read(*where), expected, rtol=1e-6, atol=0)
            torch.testing.assert_close(kept(checkpoint, *where), expected, rtol=1e-6, atol=0)


def test_int4_rounds_fp8_again_but_not_fp4(tmp_path):
    for packer, expected in [(fp8, CodeFormat.INT4), (nvfp4, CodeFormat.NVFP4)]:
        one_layer(tmp_path, MODELOPT, packer(torch.randn(32, 64))[0])
        coded = Checkpoint(tmp_path, bits=4).read_linear([Piece("layer.weight", (32, 64), range(32), range(64))])
        assert coded.coding.format is expected


@pytest.mark.parametrize(
    ("packer", "changes", "named"),
    [
        (nvfp4, {"weight_scale_2": None}, "no weight_scale_2"),
        (nvfp4, {"weight_scale_2": torch.ones(2)}, "factor has shape"),
        (nvfp4, {"weight_scale_2": torch.tensor(torch.inf)}, "NaN or infinite"),
        (nvfp4, {"weight_scale": torch.full((32, 4), torch.nan).to(torch.float8_e4m3fn)}, "NaN or infinite"),
        (nvfp4, {"weight_scale": torch.ones(32, 4, dtype=torch.uint8)}, "each is for 16 inputs"),
        (nvfp4, {"weight_scale": torch.ones(32, 8).to(torch.float8_e4m3fn)}, "scales of shape"),
        (nvfp4, {"pre_quant_scale": torch.ones(64)}, "scales an activation"),
        (mxfp4, {"weight_scale": torch.full((32, 2), 255, dtype=torch.uint8)}, "NaN or infinite"),
        (fp8, {"weight": torch.full((32, 64), torch.nan).to(torch.float8_e4m3fn)}, "weights are NaN"),
    ],
)
def test_tensors_that_make_no_sense_are_named(tmp_path, packer, changes, named):
    tensors = {name: value for name, value in (packer(torch.randn(32, 64))[0] | changes).items() if value is not None}
    with pytest.raises(StartupError, match=f"layer.*{named}"):
        kept(one_layer(tmp_path, MODELOPT, tensors), "layer.weight", (32, 64))
