from tests.support.cases.common import STRETCHED, WINDOW, rope

_LONG = {"short_factor": [1 + i / 20 for i in range(9)], "long_factor": [1.0 + i for i in range(9)]}

CASES = {
    "llama": ("llama", {}),
    "llama tied in shards": (
        "llama",
        {"tie_word_embeddings": True, "num_key_value_heads": 6, "max_shard_size": "50KB"},
    ),
    "llama biased in float16": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1, "dtype": "float16"},
    ),
    "llama3 in bfloat16": (
        "llama",
        rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **STRETCHED) | {"dtype": "bfloat16"},
    ),
    "llama linear": ("llama", rope("linear", factor=3.0)),
    "llama dynamic": ("llama", rope("dynamic", factor=3.0)),
    "phi3": ("phi3", WINDOW),
    "phi3 longrope": (
        "phi3",
        rope("longrope", partial_rotary_factor=0.75, **_LONG)
        | {"hidden_size": 144, "head_dim": 24, "original_max_position_embeddings": 128, "pad_token_id": 0},
    ),
    "smollm3": ("smollm3", WINDOW | {"no_rope_layer_interval": 2, "use_sliding_window": True}),
}
