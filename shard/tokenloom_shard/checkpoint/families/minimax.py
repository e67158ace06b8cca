"""MiniMax's M2."""

from tokenloom_shard.checkpoint.family import Family, Values
from tokenloom_shard.checkpoint.mechanisms.attention import AttentionStyle
from tokenloom_shard.checkpoint.mechanisms.mixture import MixtureStyle

_FULL_ATTENTION = 1  # in `attn_type_list`


def _settle_m2(values: Values) -> Values:
    """The released configs have keys of their own for the rotated part of a head, and for the types of the layers."""
    settled: Values = {}
    if "rotary_dim" in values and "partial_rotary_factor" not in values:
        settled["partial_rotary_factor"] = values["rotary_dim"] / values["head_dim"]
    if "attn_type_list" in values:
        types = values["attn_type_list"]
        settled["layer_types"] = ["full_attention" if each == _FULL_ATTENTION else "linear_attention" for each in types]
    return settled


MINIMAX_M2 = Family(
    defaults={
        "vocab_size": 200064,
        "hidden_size": 3072,
        "intermediate_size": 1536,
        "num_hidden_layers": 62,
        "num_attention_heads": 48,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 196608,
        "rope_theta": 5e6,
        "partial_rotary_factor": None,
        "rotary_dim": None,
        "attn_type_list": None,
        "num_local_experts": 256,
        "num_experts": None,  # its other name, which wins by coming later
        "num_experts_per_tok": 8,
        "scoring_func": None,
        "use_routing_bias": None,
        # The released configs say "per_layer", the norm over all heads, and transformers has no other.
        "qk_norm_type": None,
        # These tell of prediction heads, which are not read.
        "use_mtp": None,
        "num_mtp_modules": None,
        "mtp_transformer_layers": None,
    },
    renames={"num_experts": "num_local_experts", "use_routing_bias": "use_expert_bias"},
    settle=_settle_m2,
    attention=AttentionStyle(has_head_norm=True, norms_all_heads=True),
    mixture=MixtureStyle(
        router="block_sparse_moe.gate",
        scoring="sigmoid",
        has_float32_router=True,
        correction_bias="block_sparse_moe.e_score_correction_bias",
        experts="block_sparse_moe.experts",
        expert_gate_up=("w1", "w3"),
        expert_down="w2",
    ),
)

FAMILIES = {"minimax_m2": MINIMAX_M2}

WITH_MEDIA_ENCODERS: dict[str, Values] = {}
