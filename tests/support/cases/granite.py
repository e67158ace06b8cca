_SCALES = {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.4, "logits_scaling": 2.0}
_HYBRID = _SCALES | {
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "position_embedding_type": "nope",
    "shared_intermediate_size": 41,
    "mamba_n_heads": 3,  # of 36 dimensions, and in one group, whose norm spans two uneven ranks
    "mamba_d_state": 13,
    "mamba_chunk_size": 32,
}

CASES = {
    "granite": ("granite", _SCALES),
    "granite 4 with experts": ("granitemoehybrid", _HYBRID | {"num_local_experts": 5, "tie_word_embeddings": True}),
    "granite 4 with rope and biases": (
        "granitemoehybrid",
        _HYBRID
        | {"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "rope"}
        | {"mamba_proj_bias": True, "mamba_conv_bias": False, "attention_bias": True},
    ),
}
