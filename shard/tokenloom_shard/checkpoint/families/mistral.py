"""Mistral's families."""

from tokenloom_shard.checkpoint.family import Family, Values
from tokenloom_shard.checkpoint.mechanisms.attention import AttentionStyle
from tokenloom_shard.checkpoint.mechanisms.mixture import MixtureStyle

_SIZES = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}

MISTRAL = Family(defaults={**_SIZES, "sliding_window": 4096, "layer_types": None})

MIXTRAL = Family(
    defaults={
        **_SIZES,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    mixture=MixtureStyle(
        router="block_sparse_moe.gate",
        experts="block_sparse_moe.experts",
        expert_gate_up=("w1", "w3"),
        expert_down="w2",
    ),
)

MINISTRAL3 = Family(
    defaults={
        **_SIZES,
        "vocab_size": 131072,
        "num_hidden_layers": 34,
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5,
        "pad_token_id": 11,
        "sliding_window": None,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 16,
            "original_max_position_embeddings": 16384,
            "max_position_embeddings": 262144,
            "mscale": 1,
            "mscale_all_dim": 1,
            "llama_4_scaling_beta": 0.1,
        },
    },
    attention=AttentionStyle(scales_queries=True),
)

FAMILIES: dict[str, Family] = {"mistral": MISTRAL, "ministral3": MINISTRAL3, "mixtral": MIXTRAL}

WITH_MEDIA_ENCODERS: dict[str, Values] = {
    "mistral3": {"model_type": "mistral"},
    "voxtral": {
        "model_type": "llama",
        "vocab_size": 131072,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "num_hidden_layers": 30,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e8,
    },
}
