from tests.support.cases.common import STRETCHED, WINDOW, rope

_QWEN = WINDOW | {"use_sliding_window": True, "max_window_layers": 1}
_INTERLEAVED = rope("default", mrope_section=[6, 3, 2], mrope_interleaved=True)

CASES = {
    "qwen2": ("qwen2", _QWEN),
    "qwen2_vl": ("qwen2_vl", _QWEN | rope("default", mrope_section=[1, 2, 1]) | {"hidden_size": 48, "head_dim": 8}),
    "qwen3 yarn": ("qwen3", _QWEN | rope("yarn", **STRETCHED)),
    "qwen3_moe": (
        "qwen3_moe",
        {"num_hidden_layers": 3, "mlp_only_layers": [1], "num_experts": 7, "num_experts_per_tok": 3}
        | {"moe_intermediate_size": 35, "use_sliding_window": True, "sliding_window": 40},
    ),
    "qwen3_vl": ("qwen3_vl", _INTERLEAVED),
    "qwen3_vl_moe": (
        "qwen3_vl_moe",
        _INTERLEAVED | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 35},
    ),
}
