"""Llama, and the families that differ little from it."""

from tokenloom_shard.checkpoint.family import Family, TensorNames, Values

LLAMA = Family(
    defaults={
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 2048,
        "attention_bias": False,
        "mlp_bias": False,
    }
)

SMOLLM3 = Family(
    defaults={
        **LLAMA.defaults,
        "vocab_size": 128256,
        "hidden_size": 2048,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
        "pad_token_id": 128004,
        "use_sliding_window": False,
        "sliding_window": None,
        "layer_types": None,
        "no_rope_layers": None,
        "no_rope_layer_interval": 4,
    },
    has_window=lambda values, layer: not values["no_rope_layers"][layer],
)

PHI3 = Family(
    defaults={
        "vocab_size": 32064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "pad_token_id": 32000,
        "sliding_window": None,
        "partial_rotary_factor": 1,
    },
    names=TensorNames(qkv=("self_attn.qkv_proj",), up=("mlp.gate_up_proj",)),
)

FAMILIES: dict[str, Family] = {"llama": LLAMA, "phi3": PHI3, "smollm3": SMOLLM3}

WITH_MEDIA_ENCODERS: dict[str, Values] = {
    name: {"model_type": "llama"} for name in ("idefics3", "smolvlm", "llava", "llava_next")
}
