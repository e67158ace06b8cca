"""Every GGUF architecture, as llama.cpp's converter lays it out, against what llama.cpp computes from the same file."""

import itertools

import gguf
import numpy as np
import pytest

from tests.support.engines import engine_for, generate, pool, ranks_for_each, sequence
from tests.support.gguf_architectures import PROMPT, RECORDS, save_recorded, tensors_of
from tests.support.gguf_files import Blocks
from tokenloom_proto.errors import StartupError
from tokenloom_shard.checkpoint.config import read_config
from tokenloom_shard.checkpoint.reader import Checkpoint
from tokenloom_text.gguf.architectures import ARCHITECTURES

EXACT = {"dtype": "float32", "kernels": "torch"}
TOLERANCE = 3e-3  # llama.cpp takes GELU from a table in float16


def outputs_of(folder, load=engine_for, count=16):
    engine = load(folder, **EXACT)
    if read_config(folder).pooling:
        return pool(engine, [PROMPT])[0][:count]
    request = sequence(PROMPT, 1)
    request.logprobs.token_ids.extend(range(count))
    return np.array(generate(engine, [request])[0].tokens[0].token_logprobs)


def check_as_recorded(folder, record, tensors=None):
    folder = save_recorded(folder, record, tensors)
    assert outputs_of(folder) == pytest.approx(record["outputs"], abs=TOLERANCE)
    assert not read_config(folder).unused_keys


def test_every_architecture_has_a_record():
    assert {record["architecture"] for record in RECORDS.values()} == set(ARCHITECTURES)


@pytest.mark.parametrize("name", RECORDS)
def test_the_answer_is_that_of_llama_cpp(tmp_path, name):
    check_as_recorded(tmp_path, RECORDS[name])


@pytest.fixture(scope="module")
def on_two_ranks():
    with ranks_for_each(2) as load:
        yield load


@pytest.mark.parametrize(
    "name",
    [
        "llama tied with biases and fused",
        "qwen3_5",
        "qwen3_5_moe",
        "qwen3_next",
        "granite 4 with experts",
        "deepseek_v3",
        "gemma4 like E2B",
        "gpt_oss",
    ],
)
def test_rearranged_tensors_keep_their_values_in_mixed_types_on_two_ranks(tmp_path, on_two_ranks, name):
    types = itertools.cycle(["Q8_0", "Q4_0", "Q5_0", "MXFP4"])
    tensors = tensors_of(RECORDS[name])
    blocks = {}
    for tensor, values in tensors.items():
        if values.ndim > 1 and values.shape[-1] % 32 == 0 and tensor.endswith(".weight") and "norm" not in tensor:
            type_name = next(types)
            blocks[tensor] = Blocks(gguf.quantize(values, gguf.GGMLQuantizationType[type_name]), type_name)
    expanded = {tensor: each.expanded() for tensor, each in blocks.items()}
    expected = outputs_of(save_recorded(tmp_path / "expanded", RECORDS[name], tensors | expanded))
    quantized = save_recorded(tmp_path / "quantized", RECORDS[name], tensors | blocks)
    assert outputs_of(quantized, on_two_ranks) == pytest.approx(expected, abs=1e-3)


def test_older_mixtrals_have_a_tensor_for_each_expert(tmp_path):
    tensors = tensors_of(RECORDS["mixtral"])
    for name in [name for name in tensors if "_exps" in name]:
        tensors |= {name.replace("_exps", f".{expert}"): each for expert, each in enumerate(tensors.pop(name))}
    check_as_recorded(tmp_path, RECORDS["mixtral"], tensors)


def test_older_deepseeks_have_one_matrix_for_keys_and_values(tmp_path):
    record = RECORDS["deepseek_v2 lite"]
    metadata = dict(record["metadata"])
    for key in ("attention.key_length", "attention.value_length"):
        metadata[key] = metadata.pop(f"{key}_mla")
    tensors = tensors_of(record)
    for layer in range(metadata["block_count"]):
        keys = tensors.pop(f"blk.{layer}.attn_k_b.weight")
        values = tensors.pop(f"blk.{layer}.attn_v_b.weight")
        heads = [np.vstack([key.T, value]) for key, value in zip(keys, values, strict=True)]
        tensors[f"blk.{layer}.attn_kv_b.weight"] = np.vstack(heads)
    check_as_recorded(tmp_path, record | {"metadata": metadata}, tensors)


@pytest.mark.parametrize("name", ["qwen3_next", "xlm-roberta reranker", "granite 4 with experts"])
def test_quantising_drops_leading_dimensions_of_one(tmp_path, name):
    tensors = {
        tensor: values[0] if values.shape[:-1] == (1,) else values
        for tensor, values in tensors_of(RECORDS[name]).items()
    }
    check_as_recorded(tmp_path, RECORDS[name], tensors)


@pytest.mark.parametrize(
    ("name", "theirs", "ours", "offset"),
    [
        ("qwen3_5", "blk.2.nextn.enorm", "mtp.pre_fc_norm_embedding", 1),
        ("qwen3_next", "blk.2.nextn.shared_head_norm", "mtp.norm", 1),
        ("glm4_moe", "blk.2.nextn.hnorm", "layers.2.hnorm", 0),
        ("glm4_moe_lite", "blk.2.nextn.shared_head_norm", "layers.2.shared_head.norm", 0),
        ("nemotron 3", "blk.3.post_attention_norm", "mtp.layers.1.norm", 0),
    ],
)
def test_a_prediction_head_is_read_from_the_last_block(tmp_path, name, theirs, ours, offset):
    folder = save_recorded(tmp_path, RECORDS[name])
    stored = tensors_of(RECORDS[name])[f"{theirs}.weight"]
    assert Checkpoint(folder).read(f"{ours}.weight", stored.shape).numpy() + offset == pytest.approx(stored)
    engine = engine_for(folder, prediction_head=True, **EXACT)
    generate(engine, [sequence(PROMPT, 4)])
    assert engine.load().drafted_tokens > 0


@pytest.mark.parametrize(
    ("name", "extra"),
    [("llama", "blk.0.attn_q.scale"), ("llama", "blk.1.attn_q_norm.weight"), ("bert", "dense_2.weight")],
)
def test_a_tensor_that_has_no_place_is_named(tmp_path, name, extra):
    tensors = tensors_of(RECORDS[name]) | {extra: np.ones(22, np.float32)}
    with pytest.raises(StartupError, match=f"no place.*{extra}"):
        engine_for(save_recorded(tmp_path, RECORDS[name], tensors))


@pytest.mark.parametrize("changes", [{"ssm.state_size": 8}, {"ssm.state_size": 500}, {"ssm.inner_size": 32}])
def test_sizes_that_do_not_fit_the_tensors_are_refused(tmp_path, changes):
    record = RECORDS["qwen3_5_moe"]
    with pytest.raises(StartupError, match=r"blk\.0\..* not fit"):
        engine_for(save_recorded(tmp_path, record | {"metadata": record["metadata"] | changes}))
