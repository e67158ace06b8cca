"""The families that our decoder and encoder run: the keys of config.json that each reads, and what sets it apart."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

Values = dict[str, Any]


@dataclass(frozen=True)
class Family:
    keys: Values  # those that it reads beside COMMON_KEYS, and the value that transformers takes for a missing one
    renames: dict[str, str] = field(default_factory=dict)  # from its keys to fields of `ModelConfig`
    slides: Callable[[Values, int], bool] = lambda _, __: True  # whether a layer has the window, if no key lists them
    has_qkv_bias: bool = False
    has_head_norm: bool = False  # of each query and key
    has_post_norms: bool = False  # of what attention and the MLP add
    is_gemma: bool = False  # gains are stored less 1, and embeddings are scaled by the root of their size
    is_fused: bool = False  # qkv_proj and gate_up_proj
    expert_names: tuple[str, ...] = ("mlp", "gate_proj", "up_proj", "down_proj")
    is_encoder: bool = False
    classifier: tuple[str, ...] = ("score",)  # the last layer, perhaps after another and its activation


_SIZES = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
_SIZES += ["num_key_value_heads", "max_position_embeddings"]
COMMON_KEYS: Values = dict.fromkeys([*_SIZES, "head_dim", "hidden_act", "rms_norm_eps", "tie_word_embeddings"])
COMMON_KEYS |= dict.fromkeys(["rope_parameters", "rope_scaling", "rope_theta", "original_max_position_embeddings"])
COMMON_KEYS |= dict.fromkeys(["is_causal", "pad_token_id"])


def _sizes(*values: int | None) -> Values:
    """The text model of a checkpoint with towers may leave any of them out."""
    return dict(zip(_SIZES, values, strict=True))


_LLAMA = _sizes(32000, 4096, 11008, 32, 32, None, 2048) | {"attention_bias": False, "mlp_bias": False}
_MISTRAL = _sizes(32000, 4096, 14336, 32, 32, 8, 131072)
_WINDOW = {"sliding_window": 4096, "layer_types": None}
_QWEN2 = Family(
    _sizes(151936, 4096, 22016, 32, 32, 32, 32768) | _WINDOW | {"use_sliding_window": False, "max_window_layers": 28},
    slides=lambda values, layer: layer >= values["max_window_layers"],
    has_qkv_bias=True,
)
_QWEN2_VL = replace(
    _QWEN2,
    keys=_QWEN2.keys
    | _sizes(152064, 8192, 29568, 80, 64, 8, 32768)
    | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "max_window_layers": 80, "mrope_section": [16, 24, 24]},
)
_GEMMA = _sizes(256000, 2304, 9216, 26, 8, 4, 8192) | _WINDOW | {"head_dim": 256, "tie_word_embeddings": True}
_GEMMA |= {"hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": 256, "attention_bias": False}
_GEMMA |= {"pad_token_id": 0, "use_bidirectional_attention": False, "final_logit_softcapping": None}
_GEMMA2 = Family(
    _GEMMA | {"attn_logit_softcapping": 50, "final_logit_softcapping": 30},
    renames={"hidden_activation": "hidden_act"},
    slides=lambda _, layer: layer % 2 == 0,
    has_post_norms=True,
    is_gemma=True,
)
_BERT = {"hidden_act": "gelu", "max_position_embeddings": 512, "type_vocab_size": 2, "is_decoder": False}
_BERT |= dict.fromkeys(["layer_norm_eps", "position_embedding_type", "relative_attention_num_buckets"])
_ROBERTA_HEAD = ("classifier.dense", "tanh", "classifier.out_proj")
ROBERTA = Family(_BERT | {"pad_token_id": 1}, is_encoder=True, classifier=_ROBERTA_HEAD)
_DISTILBERT = {"dim": "hidden_size", "hidden_dim": "intermediate_size", "activation": "hidden_act"}
_DISTILBERT |= {"n_layers": "num_hidden_layers", "n_heads": "num_attention_heads"}

FAMILIES = {
    "llama": Family(_LLAMA),
    "mistral": Family(_MISTRAL | _WINDOW),
    "mixtral": Family(
        _MISTRAL
        | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None}
        | {"num_local_experts": 8, "num_experts_per_tok": 2},
        expert_names=("block_sparse_moe", "w1", "w3", "w2"),
    ),
    "qwen2": _QWEN2,
    **dict.fromkeys(["qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text"], _QWEN2_VL),
    "qwen3": replace(
        _QWEN2, keys=_QWEN2.keys | {"head_dim": 128, "attention_bias": False}, has_qkv_bias=False, has_head_norm=True
    ),
    "qwen3_moe": Family(
        _sizes(151936, 2048, 6144, 24, 32, 4, 32768)
        | {"attention_bias": False, "use_sliding_window": False, "sliding_window": 4096}
        | {"num_local_experts": 128, "num_experts": None, "num_experts_per_tok": 8, "norm_topk_prob": False}
        | {"moe_intermediate_size": 768, "decoder_sparse_step": 1, "mlp_only_layers": None},
        renames={"num_experts": "num_local_experts"},
        has_head_norm=True,
    ),
    "gemma2": _GEMMA2,
    "gemma3_text": replace(
        _GEMMA2,
        keys=_GEMMA
        | {"vocab_size": 262208, "max_position_embeddings": 131072, "sliding_window_pattern": 6}
        | {"rope_theta": 1e6, "rope_local_base_freq": 1e4},
        slides=lambda values, layer: (layer + 1) % values["sliding_window_pattern"] > 0,
        has_head_norm=True,
    ),
    "phi3": Family(
        _sizes(32064, 3072, 8192, 32, 32, None, 4096)
        | {"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096, "pad_token_id": 32000}
        | {"sliding_window": None, "partial_rotary_factor": 1},
        is_fused=True,
    ),
    "smollm3": Family(
        _LLAMA
        | _sizes(128256, 2048, 11008, 36, 16, 4, 32768)
        | {"rope_theta": 2e6, "tie_word_embeddings": True, "pad_token_id": 128004}
        | {"use_sliding_window": False, "sliding_window": None, "layer_types": None}
        | {"no_rope_layers": None, "no_rope_layer_interval": 4},
        slides=lambda values, layer: not values["no_rope_layers"][layer],
    ),
    "granite": Family(
        _LLAMA | {"embedding_multiplier": 1, "attention_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1}
    ),
    "bert": Family(_BERT, is_encoder=True, classifier=("pooler.dense", "tanh", "classifier")),
    **dict.fromkeys(["roberta", "xlm-roberta", "camembert"], ROBERTA),
    "mpnet": Family(_BERT | {"type_vocab_size": 0}, is_encoder=True, classifier=_ROBERTA_HEAD),
    "distilbert": Family(
        _BERT | {"type_vocab_size": 0} | dict.fromkeys(_DISTILBERT),
        renames=_DISTILBERT,
        is_encoder=True,
        classifier=("pre_classifier", "relu", "classifier"),
    ),
}

# Checkpoints that are one of those and towers which only give it embeddings: what their `text_config` may leave out.
WITH_MEDIA_ENCODERS: dict[str, Values] = {
    **{name: {"model_type": "llama"} for name in ("idefics3", "smolvlm", "llava", "llava_next")},
    **{name: {"model_type": "qwen2"} for name in ("llava_onevision", "internvl", "qwen2_audio")},
    **{name: {"model_type": name} for name in ("qwen2_vl", "qwen2_5_vl")},
    "gemma3": {"model_type": "gemma3_text"},
    "mistral3": {"model_type": "mistral"},
    "voxtral": _sizes(131072, 3072, 8192, 30, 32, 8, 131072)
    | {"model_type": "llama", "rms_norm_eps": 1e-5, "rope_theta": 1e8, "head_dim": 128},
}
