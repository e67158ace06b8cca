from tests.support.cases.common import WINDOW

_GEMMA = WINDOW | {"query_pre_attn_scalar": 30}
_GEMMA3_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 70.0},
}
_GEMMA4 = WINDOW | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "global_head_dim": 40,
    "final_logit_softcapping": 3.0,
}
_KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}

CASES = {
    "gemma4 like E2B": (
        "gemma4_text",
        _GEMMA4
        | {"hidden_size_per_layer_input": 12, "vocab_size_per_layer_input": 301, "num_key_value_heads": 1}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    ),
    "gemma4 like 26B-A4B": (
        "gemma4_text",
        _GEMMA4
        | _KEYS_AS_VALUES
        | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
        | {"num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 35},
    ),
    "gemma4 unified": ("gemma4_unified_text", _GEMMA4 | _KEYS_AS_VALUES),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", _GEMMA | {"sliding_window_pattern": 2, "rope_parameters": _GEMMA3_ROPES}),
}
