_HYBRID = {"num_hidden_layers": 3, "hidden_size": 60, "head_dim": 10}

CASES = {
    "lfm2": ("lfm2", _HYBRID | {"full_attn_idxs": [1], "block_multiple_of": 8, "conv_bias": True}),
    "lfm2_moe": (
        "lfm2_moe",
        _HYBRID
        | {"layer_types": ["conv", "full_attention", "conv"], "conv_L_cache": 4, "num_dense_layers": 1}
        | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 35, "routed_scaling_factor": 1.5},
    ),
}
