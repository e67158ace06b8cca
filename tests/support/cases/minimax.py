_EXPERTS = {"num_local_experts": 7, "num_experts_per_tok": 3}

CASES = {"minimax_m2": ("minimax_m2", _EXPERTS | {"head_dim": 24, "rotary_dim": 12, "bos_token_id": 1})}
