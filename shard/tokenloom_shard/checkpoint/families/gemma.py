"""Google's Gemma."""

from dataclasses import replace

from tokenloom_shard.checkpoint.family import Family, TensorNames, Values, layer_indices
from tokenloom_shard.checkpoint.mechanisms.attention import AttentionStyle
from tokenloom_shard.checkpoint.mechanisms.mixture import MixtureStyle

GEMMA4_IMAGE_TOKENS = 280  # the most that its processor makes of an image, by default

_GEMMA_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "sliding_window": 4096,
    "layer_types": None,
    "tie_word_embeddings": True,
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 256,
    "attention_bias": False,
    "pad_token_id": 0,
    "use_bidirectional_attention": False,
}

GEMMA2 = Family(
    defaults={
        **_GEMMA_DEFAULTS,
        "vocab_size": 256000,
        "max_position_embeddings": 8192,
        "attn_logit_softcapping": 50,
        "final_logit_softcapping": 30,
    },
    renames={"hidden_activation": "hidden_act"},
    has_window=lambda values, layer: layer % 2 == 0,
    names=TensorNames(
        mixer_post_norm="post_attention_layernorm",
        mlp_norm="pre_feedforward_layernorm",
        mlp_post_norm="post_feedforward_layernorm",
    ),
    gain_offset=1,
    scales_embeddings=True,
)

GEMMA3 = replace(
    GEMMA2,
    defaults={
        **_GEMMA_DEFAULTS,
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "final_logit_softcapping": None,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    },
    has_window=lambda values, layer: (layer + 1) % values["sliding_window_pattern"] > 0,
    attention=AttentionStyle(has_head_norm=True),
)


def _settle_gemma4(values: Values) -> Values:
    usual_types = ["sliding_attention" if (layer + 1) % 6 else "full_attention" for layer in layer_indices(values)]
    layer_types = values.get("layer_types", usual_types)
    return {
        "layer_types": [*layer_types[:-1], "full_attention"],  # transformers insists on the last one too
        "attention_multiplier": 1,
        "num_local_experts": values["num_local_experts"] if values.get("enable_moe_block") else 0,
    }


GEMMA4_UNIFIED = Family(
    defaults={
        "vocab_size": 262144,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 30,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 262144,
        "hidden_activation": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
        "pad_token_id": 0,
        "attention_bias": False,
        "sliding_window": 1024,
        "layer_types": None,
        "final_logit_softcapping": None,
        "use_bidirectional_attention": "vision",
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
        "global_head_dim": 512,
        "num_global_key_value_heads": None,
        "per_layer_config": None,
        "attention_k_eq_v": False,
        "num_kv_shared_layers": 0,
        "use_double_wide_mlp": False,
    },
    renames={"hidden_activation": "hidden_act"},
    settle=_settle_gemma4,
    dense_mlp="widened",
    attention=AttentionStyle(has_head_norm=True, norms_values=True, has_causal_full_layers=True),
    # The released files also have keys and values for the layers that read another's.
    names=replace(GEMMA2.names, layer_scalar="layer_scalar", spare=r"\.self_attn\.[kv]_(proj|norm)\."),
    scales_embeddings=True,
)

GEMMA4 = replace(
    GEMMA4_UNIFIED,
    defaults={
        **GEMMA4_UNIFIED.defaults,
        "max_position_embeddings": 131072,
        "sliding_window": 512,
        "use_bidirectional_attention": None,
        "vocab_size_per_layer_input": 262144,
        "hidden_size_per_layer_input": 256,
        "enable_moe_block": False,
        "num_experts": None,
        "top_k_experts": None,
        "expert_intermediate_size": None,  # the earlier name of the next
        "moe_intermediate_size": None,
    },
    renames={
        **GEMMA4_UNIFIED.renames,
        "num_experts": "num_local_experts",
        "top_k_experts": "num_experts_per_tok",
        "expert_intermediate_size": "moe_intermediate_size",
    },
    sparse_mlp="dense_beside_experts",
    mixture=MixtureStyle(router="router.proj", experts="experts", expert_scales="router.per_expert_scale"),
)

FAMILIES: dict[str, Family] = {
    "gemma2": GEMMA2,
    "gemma3_text": GEMMA3,
    "gemma4_text": GEMMA4,
    "gemma4_unified_text": GEMMA4_UNIFIED,
}

WITH_MEDIA_ENCODERS: dict[str, Values] = {
    name: {"model_type": f"{name}_text"} for name in ("gemma3", "gemma4", "gemma4_unified")
}
