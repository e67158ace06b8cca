_ROUTER = {"n_routed_experts": 12, "num_experts_per_tok": 3, "routed_scaling_factor": 2.5}
_GLM = _ROUTER | {"head_dim": 24, "attention_bias": True, "use_qk_norm": True}

# Two ranks split these experts unevenly, so as not to cut a block of codes.
CASES = {"glm4_moe": ("glm4_moe", _GLM | {"n_group": 4, "topk_group": 2, "moe_intermediate_size": 96})}
