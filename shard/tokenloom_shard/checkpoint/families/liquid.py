"""Liquid AI's LFM."""

import math

from tokenloom_shard.checkpoint.family import Family, TensorNames, Values, layer_indices
from tokenloom_shard.checkpoint.mechanisms.attention import AttentionStyle
from tokenloom_shard.checkpoint.mechanisms.mixture import MixtureStyle

_SHARED_DEFAULTS: Values = {
    "vocab_size": 65536,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 128_000,
    "rope_theta": 1e6,
    "norm_eps": 1e-5,
    "pad_token_id": 0,
    "tie_word_embeddings": True,
    "tie_embedding": None,
    "layer_types": None,
    "conv_bias": False,
    "conv_L_cache": 3,
}
_RENAMES = {"norm_eps": "rms_norm_eps", "conv_L_cache": "conv_kernel_size", "tie_embedding": "tie_word_embeddings"}
# Real configs have these. They repeat another key or shaped only the training, and transformers reads none of them.
_LEFT_FROM_TRAINING = (
    "block_dim",
    "block_mlp_init_scale",
    "block_norm_eps",
    "block_out_init_scale",
    "block_use_swiglu",
    "block_use_xavier_init",
    "conv_dim",
    "conv_dim_out",
    "conv_use_xavier_init",
    "num_heads",
    "use_pos_enc",
)


def _settle_dense(values: Values) -> Values:
    layers = layer_indices(values)
    with_attention = values.get("full_attn_idxs", layers)
    layer_types = ["full_attention" if layer in with_attention else "conv" for layer in layers]
    return {"layer_types": values.get("layer_types", layer_types), "intermediate_size": _mlp_width(values)}


def _mlp_width(values: Values) -> int:
    """A config may give the width of an MLP without a gate. The gated one then has as many weights, rounded up."""
    width: int = values["intermediate_size"]
    if not values.get("block_auto_adjust_ff_dim"):
        return width
    width = 2 * width // 3
    if "block_ffn_dim_multiplier" not in values:
        return width
    multiple: int = values["block_multiple_of"]
    return multiple * math.ceil(int(values["block_ffn_dim_multiplier"] * width) / multiple)


LFM2 = Family(
    defaults={
        **_SHARED_DEFAULTS,
        **dict.fromkeys(_LEFT_FROM_TRAINING),
        "hidden_size": 2560,
        "intermediate_size": 12288,
        "block_ff_dim": None,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
        "full_attn_idxs": None,
    },
    renames={**_RENAMES, "block_ff_dim": "intermediate_size"},
    settle=_settle_dense,
    mixers={"full_attention": "attention", "conv": "short_convolution"},
    attention=AttentionStyle(has_head_norm=True),
    names=TensorNames(
        attention_out="self_attn.out_proj",
        head_norms=("self_attn.q_layernorm", "self_attn.k_layernorm"),
        up=("feed_forward.w1", "feed_forward.w3"),
        down="feed_forward.w2",
        mixer_norm="operator_norm",
        mlp_norm="ffn_norm",
        final_norm="embedding_norm",
    ),
)

LFM2_MOE = Family(
    defaults={
        **_SHARED_DEFAULTS,
        "hidden_size": 2048,
        "intermediate_size": 7168,
        "moe_intermediate_size": 1792,
        "num_dense_layers": 2,
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "use_expert_bias": True,
        "routed_scaling_factor": 1.0,
        "norm_topk_prob": True,
    },
    renames={**_RENAMES, "num_experts": "num_local_experts", "num_dense_layers": "first_k_dense_replace"},
    mixers=LFM2.mixers,
    attention=LFM2.attention,
    mixture=MixtureStyle(
        router="feed_forward.gate",
        experts="feed_forward.experts",
        expert_gate_up=("w1", "w3"),
        expert_down="w2",
        scoring="sigmoid",
        correction_bias="feed_forward.expert_bias",
        normalizing_epsilon=1e-6,
    ),
    names=LFM2.names,
)

FAMILIES: dict[str, Family] = {"lfm2": LFM2, "lfm2_moe": LFM2_MOE}

WITH_MEDIA_ENCODERS: dict[str, Values] = {}
