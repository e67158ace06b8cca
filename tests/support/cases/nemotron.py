_MAMBA = {
    "mamba_num_heads": 6,
    "mamba_head_dim": 10,
    "n_groups": 3,
    "ssm_state_size": 13,
    "chunk_size": 32,
    "pad_token_id": 0,
}
_MIXTURE = {
    "n_routed_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 35,
    "moe_shared_expert_intermediate_size": 41,
    "routed_scaling_factor": 2.5,
}

CASES = {
    "nemotron_h": (
        "nemotron_h",
        _MAMBA | {"num_hidden_layers": 5, "hybrid_override_pattern": "M-M*-", "time_step_limit": [0.1, 1.5]},
    ),
    "nemotron 3 with latent experts": (
        "nemotron_h",
        _MAMBA | _MIXTURE | {"num_hidden_layers": 5, "hybrid_override_pattern": "MEM*E", "moe_latent_size": 26},
    ),
}
