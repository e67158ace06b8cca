"""What a GGUF file's metadata means where tiny models cannot show it, and the files that are refused."""

import json
import math
from dataclasses import replace

import pytest

from tests.support.gguf_architectures import RECORDS, header_of
from tokenloom_text.gguf.architectures import config_of
from tokenloom_text.gguf.architectures.rope import share_of
from tokenloom_text.gguf.header import GgufError, Header


@pytest.mark.parametrize(
    ("name", "layers", "hidden_size", "heads", "head_dim", "scalar"),
    [
        ("gemma2", 42, 3584, 16, 256, 256),  # 9B
        ("gemma2", 46, 4608, 32, 128, 144),  # 27B
        ("gemma3", 48, 3840, 16, 256, 256),  # 12B
        ("gemma3", 62, 5376, 32, 128, 168),  # 27B
    ],
)
def test_gemmas_query_scale_depends_on_its_size(name, layers, hidden_size, heads, head_dim, scalar):
    sizes = {"block_count": layers, "embedding_length": hidden_size, "attention.head_count": heads}
    sizes |= {"attention.key_length": head_dim, "attention.value_length": head_dim}
    assert config_of(header_of(name, sizes))["query_pre_attn_scalar"] == scalar


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        ("gpt_oss", {"rope.scaling.yarn_truncate": None}, {"truncate": False}),
        ("mistral4", {"attention.temperature_scale": None}, {"llama_4_scaling_beta": 0.1}),
        ("llama", {"rope.freq_base": None}, {"rope_theta": 10_000}),
        ("llama", {"rope.scale_linear": 4.0}, {"rope_type": "linear", "factor": 4}),
        ("llama linear", {"rope.scaling.type": "none"}, {"rope_type": "default"}),
    ],
)
def test_ropes_of_files_that_leave_something_out(name, changes, expected):
    assert expected.items() <= config_of(header_of(name, changes))["rope_parameters"].items()


def test_older_gemma_3_files_have_no_base_for_their_windows():
    ropes = config_of(header_of("gemma3", {"rope.freq_base_swa": None}))["rope_parameters"]
    assert ropes["sliding_attention"] == {"rope_type": "default", "rope_theta": 10_000}


def test_a_routers_bias_tells_its_kind_if_no_key_does():
    assert config_of(header_of("deepseek_v3", {"expert_gating_func": None}))["model_type"] == "deepseek_v3"


def test_a_llama_with_qwens_biases_is_served_as_qwen2():
    without = [f"blk.{layer}.attn_output.bias" for layer in range(2)]
    assert config_of(header_of("llama tied with biases and fused", without=without))["model_type"] == "qwen2"


def test_floats_are_the_decimals_that_they_were_made_from():
    config = config_of(header_of("llama", {"attention.layer_norm_rms_epsilon": 9.999999747378752e-06}))
    assert config["rms_norm_eps"] == 1e-5


def test_the_rotated_share_of_a_head_gives_back_its_dimensions():
    assert all(int(whole * share_of(part, whole)) == part for whole in range(1, 300) for part in range(1, whole))


def test_an_unknown_key_is_kept_for_the_warning_unless_it_is_off():
    config = config_of(header_of("llama", {"novelty": 3, "other_novelty": False, "attention.max_alibi_bias": 0.0}))
    assert [key for key in config if "." in key] == ["llama.novelty"]


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"embedding_length": None}, "lacks `llama.embedding_length`"),
        ("llama", {"block_count": 2**31}, "`llama.block_count` is 2147483648"),
        ("llama", {"context_length": 2**31}, "`llama.context_length` is 2147483648, and the limit is"),
        ("llama", {"attention.head_count": "six"}, "is 'six', but must be a whole number"),
        ("llama", {"attention.head_count_kv": [2, 3]}, "layers that differ"),
        ("llama", {"attention.value_length": 8}, "only that of the keys, 22"),
        ("llama", {"attention.max_alibi_bias": 8.0}, "`llama.attention.max_alibi_bias` is 8.0"),
        ("llama", {"rope.scaling.type": "novel"}, "`llama.rope.scaling.type` is 'novel'"),
        ("qwen2", {"attention.rope_pattern": [True, False]}, "`qwen2.attention.rope_pattern`"),
        ("qwen3_moe", {"expert_gating_func": 2}, "`qwen3moe.expert_gating_func` is 2"),
        ("glm4_moe", {"expert_gating_func": 1}, "only sigmoid"),
        ("deepseek_v2 lite", {"expert_group_count": 4, "expert_group_used_count": 2}, "chooses by groups"),
        ("lfm2", {"attention.sliding_window": 128}, "without a window"),
        ("gemma3", {"rope.global.freq_base": 1e6}, "Ollama's own layout"),
        ("qwen3 embedder", {"pooling_type": 4}, "a head for ranking"),
    ],
)
def test_what_would_change_the_answer_is_refused_by_name(name, changes, message):
    with pytest.raises(GgufError, match=message):
        config_of(header_of(name, changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architecture": "falcon"}, "architecture 'falcon' is not one of bert, "),
        ({"architecture": "clip"}, "mmproj"),
        ({"metadata": {"general.type": "adapter"}}, "an adapter"),
        ({"metadata": {"prism.hadamard.version": 1}}, "rotated"),
        ({"tensors": {}}, "no tensor token_embd.weight"),
    ],
)
def test_other_kinds_of_file_are_refused(changes, message):
    with pytest.raises(GgufError, match=message):
        config_of(replace(header_of("llama"), **changes))


@pytest.mark.parametrize("name", RECORDS)
def test_any_value_of_any_key_gives_a_config_or_one_line(name, monkeypatch):
    record = RECORDS[name]
    monkeypatch.setattr(Header, "read_floats", lambda _, tensor: record["values"][tensor])
    for key in record["metadata"]:
        for value in (None, 0, -1, 2**63, 0.5, math.nan, 3e38, True, "text", [], [0] * 9, ["text"] * 9):
            try:
                json.dumps(config_of(header_of(name, {key: value})), allow_nan=False)
            except GgufError as error:
                assert "\n" not in str(error)
