"""OpenAI's gpt-oss."""

from tokenloom_shard.checkpoint.family import Family, Values
from tokenloom_shard.checkpoint.mechanisms.attention import AttentionStyle
from tokenloom_shard.checkpoint.mechanisms.mixture import MixtureStyle

_YARN = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}

GPT_OSS = Family(
    defaults={
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000,
        "attention_bias": True,
        "sliding_window": 128,
        "layer_types": None,
        "num_local_experts": 128,
        "num_experts": None,  # its other name, which wins by coming later
        "num_experts_per_tok": 4,
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7,
        # OpenAI's own names for `num_experts_per_tok` and the rope's original context. They only repeat those.
        "experts_per_token": None,
        "initial_context_length": None,
    },
    renames={"num_experts": "num_local_experts"},
    settle=lambda values: {"rope_parameters": values.get("rope_parameters", _YARN)},
    has_window=lambda values, layer: layer % 2 == 0,
    attention=AttentionStyle(has_sinks=True),
    mixture=MixtureStyle(router="mlp.router", has_biases=True),
)

FAMILIES = {"gpt_oss": GPT_OSS}

WITH_MEDIA_ENCODERS: dict[str, Values] = {}
