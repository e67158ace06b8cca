from tests.support.cases.common import rope

_HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 24,
    "linear_num_key_heads": 3,  # so that two ranks hold different numbers of heads
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 10,
}
_MIXTURE = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 35,
    "shared_expert_intermediate_size": 27,
}
_MROPE = rope("default", partial_rotary_factor=0.5, mrope_section=[2, 2, 2], mrope_interleaved=True)

CASES = {
    "qwen3_5": ("qwen3_5", _HYBRID | _MROPE),
    "qwen3_5_moe with one key head": ("qwen3_5_moe", _HYBRID | _MIXTURE | _MROPE | {"linear_num_key_heads": 1}),
    "qwen3_next": ("qwen3_next", _HYBRID | _MIXTURE | {"mlp_only_layers": [1]}),
}
