"""The Qwens whose layers all attend."""

from dataclasses import replace

from tokenloom_shard.checkpoint.family import Family, Values
from tokenloom_shard.checkpoint.mechanisms.attention import AttentionStyle

QWEN2 = Family(
    defaults={
        "vocab_size": 151936,
        "hidden_size": 4096,
        "intermediate_size": 22016,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
        "layer_types": None,
        "use_sliding_window": False,
        "max_window_layers": 28,
    },
    has_window=lambda values, layer: layer >= values["max_window_layers"],
    attention=AttentionStyle(has_qkv_bias=True),
)

QWEN2_VL = replace(
    QWEN2,
    defaults={
        **QWEN2.defaults,
        "vocab_size": 152064,
        "hidden_size": 8192,
        "intermediate_size": 29568,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "max_window_layers": 80,
        "mrope_section": [16, 24, 24],
    },
)

QWEN3 = Family(
    defaults={**QWEN2.defaults, "head_dim": 128, "attention_bias": False},
    has_window=QWEN2.has_window,
    attention=AttentionStyle(has_head_norm=True),
)

QWEN3_MOE = Family(
    defaults={
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "attention_bias": False,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "num_local_experts": 128,
        "num_experts": None,  # its other name, which wins by coming later
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
        "moe_intermediate_size": 768,
        "decoder_sparse_step": 1,
        "mlp_only_layers": None,
    },
    renames={"num_experts": "num_local_experts"},
    attention=AttentionStyle(has_head_norm=True),
)

_QWEN3_VL_DEFAULTS = {
    "max_position_embeddings": 128000,
    "attention_bias": False,
    "rope_theta": 5e5,
    "mrope_section": [24, 20, 20],
    "mrope_interleaved": True,
}

QWEN3_VL = Family(
    defaults={
        **_QWEN3_VL_DEFAULTS,
        "vocab_size": 151936,
        "hidden_size": 4096,
        "intermediate_size": 22016,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 32,
        "head_dim": 128,
    },
    attention=QWEN3.attention,
)

QWEN3_VL_MOE = replace(
    QWEN3_MOE,
    defaults={
        **_QWEN3_VL_DEFAULTS,
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "tie_word_embeddings": True,
        "num_local_experts": 60,
        "num_experts": None,
        "num_experts_per_tok": 4,
        "norm_topk_prob": True,
        "moe_intermediate_size": 1408,
        "decoder_sparse_step": 1,
        "mlp_only_layers": None,
    },
)


def count_deepstack_layers(checkpoint: Values) -> int:
    """Give the number of the vision encoder's layers whose features go to the decoder too, from all of config.json."""
    if checkpoint.get("model_type") not in ("qwen3_vl", "qwen3_vl_moe"):
        return 0
    vision = checkpoint.get("vision_config") or {}
    return len(
        {index for index in vision.get("deepstack_visual_indexes", [8, 16, 24]) if index < vision.get("depth", 27)}
    )


FAMILIES: dict[str, Family] = {
    "qwen2": QWEN2,
    **dict.fromkeys(["qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text"], QWEN2_VL),
    "qwen3": QWEN3,
    "qwen3_moe": QWEN3_MOE,
    "qwen3_vl_text": QWEN3_VL,
    "qwen3_vl_moe_text": QWEN3_VL_MOE,
}

WITH_MEDIA_ENCODERS: dict[str, Values] = {
    **{name: {"model_type": "qwen2"} for name in ("llava_onevision", "internvl", "qwen2_audio")},
    **{name: {"model_type": name} for name in ("qwen2_vl", "qwen2_5_vl")},
    **{name: {"model_type": f"{name}_text", "tie_word_embeddings": False} for name in ("qwen3_vl", "qwen3_vl_moe")},
}
