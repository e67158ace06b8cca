"""The most deployed models, each on the cards that it needs and in the format that it ships in.

A shape has only the keys of the model's config.json that differ from its family's defaults.
"""

from tests.rehearsal.card import A100, B200, H100, L4, RTX_5090
from tests.rehearsal.models import Setup

FP8 = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}}
MXFP4 = {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}}
NVFP4 = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["*.self_attn*"]}}
WITH_HEAD = {"prediction_head": True}
INT8_CACHE = {"kv_cache_dtype": "int8"}
FP8_CACHE = {"kv_cache_dtype": "fp8"}


def _sizes(model_type, hidden, inner, layers, heads, kv_heads, context, **others):
    names = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"]
    sizes = dict(zip(names, (hidden, inner, layers, heads, kv_heads), strict=True))
    return {"model_type": model_type, **sizes, "max_position_embeddings": context, **others}


def _yarn(factor):
    stretched = {"type": "yarn", "factor": factor, "original_max_position_embeddings": 4096}
    return {"rope_scaling": stretched | {"mscale": 1, "mscale_all_dim": 1}}


_LONG = 262144
_FOUR_LAYERS = {"num_hidden_layers": 4}
_SIX_LAYERS = {"num_hidden_layers": 6}

_QWEN3_CODER = _sizes("qwen3_moe", 6144, 8192, 62, 96, 8, _LONG, head_dim=128)
_QWEN3_CODER |= {"num_experts": 160, "moe_intermediate_size": 2560, "norm_topk_prob": True}
_QWEN3_VL_2B = {
    "model_type": "qwen3_vl",
    "text_config": _sizes("qwen3_vl_text", 2048, 6144, 28, 16, 8, _LONG, tie_word_embeddings=True),
    "vision_config": {"deepstack_visual_indexes": [5, 11, 17]},
}
_QWEN3_5_27B = _sizes("qwen3_5_text", 5120, 17408, 64, 24, 4, _LONG, linear_num_value_heads=48)
_QWEN3_5_35B = {"model_type": "qwen3_5_moe_text", "max_position_embeddings": _LONG}
_QWEN3_5_397B = _QWEN3_5_35B | {"hidden_size": 4096, "num_hidden_layers": 60, "num_attention_heads": 32}
_QWEN3_5_397B |= {"linear_num_value_heads": 64, "num_experts": 512, "num_experts_per_tok": 10}
_QWEN3_5_397B |= {"moe_intermediate_size": 1024, "shared_expert_intermediate_size": 1024}

_LARGE_GEMMA4 = {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "sliding_window": 1024}
_LARGE_GEMMA4 |= {"final_logit_softcapping": 30}
_GEMMA4_31B = _sizes("gemma4_text", 5376, 21504, 60, 32, 16, _LONG, num_global_key_value_heads=4) | _LARGE_GEMMA4
_GEMMA4_26B = _sizes("gemma4_text", 2816, 2112, 30, 16, 8, _LONG, num_global_key_value_heads=2) | _LARGE_GEMMA4
_GEMMA4_26B |= {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
_GEMMA4_E2B = _sizes("gemma4_text", 1536, 6144, 35, 8, 1, 131072, num_kv_shared_layers=20, use_double_wide_mlp=True)
_GEMMA4_E2B |= {"layer_types": (4 * ["sliding_attention"] + ["full_attention"]) * 7, "final_logit_softcapping": 30}
_GEMMA4_E4B = _sizes("gemma4_text", 2560, 10240, 42, 8, 2, 131072, num_kv_shared_layers=18)
_TWO_SHARING = _FOUR_LAYERS | {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}

_DEEPSEEK_V3 = {"model_type": "deepseek_v3", "max_position_embeddings": 163840} | _yarn(40)
_KIMI_K2 = {"model_type": "kimi_k2", "vocab_size": 163840, "max_position_embeddings": 131072} | _yarn(32)
_KIMI_K2 |= {"num_attention_heads": 64, "first_k_dense_replace": 1, "n_routed_experts": 384}
_KIMI_K2 |= {"n_group": 1, "topk_group": 1}
_GLM_4_5 = _sizes("glm4_moe", 5120, 12288, 92, 96, 8, 131072, head_dim=128, attention_bias=True, use_qk_norm=True)
_GLM_4_5 |= {"first_k_dense_replace": 3, "n_routed_experts": 160, "moe_intermediate_size": 1536}

_NEMOTRON = {"model_type": "nemotron_h", "max_position_embeddings": _LONG, "num_key_value_heads": 2}
_NEMOTRON_NANO = _NEMOTRON | {"hidden_size": 2688, "mamba_num_heads": 64}
_NEMOTRON_NANO |= {"hybrid_override_pattern": "MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME"}
_NEMOTRON_NANO |= {"n_routed_experts": 128, "num_experts_per_tok": 6, "moe_intermediate_size": 1856}
_NEMOTRON_NANO |= {"moe_shared_expert_intermediate_size": 3712}
_NEMOTRON_SUPER = _NEMOTRON | {"n_routed_experts": 512, "num_experts_per_tok": 22, "moe_intermediate_size": 2688}
_NEMOTRON_SUPER |= {"hybrid_override_pattern": "MEMEMEM*E" * 3 + "MEMEMEMEM*E" * 4 + "MEMEMEM*EMEMEMEME"}
_NEMOTRON_SUPER |= {"moe_latent_size": 1024, "moe_shared_expert_intermediate_size": 5376}
_FEW_LETTERS = {"hybrid_override_pattern": "ME*EM"}

_GRANITE_4_TINY = _sizes("granitemoehybrid", 1536, 512, 40, 12, 4, 131072, vocab_size=100352, tie_word_embeddings=True)
_GRANITE_4_TINY |= {"layer_types": (5 * ["mamba"] + ["attention"] + 4 * ["mamba"]) * 4}
_GRANITE_4_TINY |= {"mamba_n_heads": 48, "mamba_d_head": 64, "mamba_d_state": 128}
_GRANITE_4_TINY |= {"num_local_experts": 64, "num_experts_per_tok": 6, "shared_intermediate_size": 1024}
_LFM2_8B = {"model_type": "lfm2_moe", "num_hidden_layers": 24}
_LFM2_8B |= {"layer_types": ["conv", "conv", "full_attention", "conv"] * 6}

_PHI_4 = _sizes("phi3", 5120, 17920, 40, 40, 10, 16384, vocab_size=100352)
_DEVSTRAL_SMALL_2 = _sizes("ministral3", 5120, 32768, 40, 32, 8, _LONG)

# Between them, these have every mixer, MLP and format that `SETUPS` in models.py lacks.
MECHANISMS = {
    "Qwen3.5-35B-A3B in FP8": Setup(_QWEN3_5_35B | FP8, H100, WITH_HEAD, few_layers=_FOUR_LAYERS),
    "Gemma 4 26B-A4B in NVFP4": Setup(_GEMMA4_26B | NVFP4, RTX_5090, few_layers=_SIX_LAYERS),
    "Gemma 4 E2B with an int8 cache": Setup(_GEMMA4_E2B, L4, INT8_CACHE, few_layers=_TWO_SHARING),
    "gpt-oss-20b": Setup({"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32} | MXFP4, L4),
    "DeepSeek V3": Setup(_DEEPSEEK_V3 | FP8, B200, WITH_HEAD, ranks=8, few_layers=_FOUR_LAYERS),
    "GLM-4.7-Flash with an fp8 cache": Setup({"model_type": "glm4_moe_lite"}, H100, FP8_CACHE),
    "Nemotron 3 Nano": Setup(_NEMOTRON_NANO, H100, {"speculate": 4}, few_layers=_FEW_LETTERS),
    "Olmo 3 7B": Setup({"model_type": "olmo3", "max_position_embeddings": 65536}, L4, ranks=2),
    "LFM2-8B-A1B": Setup(_LFM2_8B, L4),
}

DEPLOYED = MECHANISMS | {
    "Qwen3-8B": Setup(_sizes("qwen3", 4096, 12288, 36, 32, 8, 40960), L4),
    "Qwen3-Coder-480B in FP8": Setup(_QWEN3_CODER | FP8, H100, ranks=8),
    "Qwen3-VL-2B": Setup(_QWEN3_VL_2B, L4),
    "Qwen3-Next-80B": Setup({"model_type": "qwen3_next"}, H100, ranks=4),
    "Qwen3.5-27B": Setup(_QWEN3_5_27B, H100),
    "Qwen3.5-397B in FP8": Setup(_QWEN3_5_397B | FP8, H100, ranks=8),
    "Gemma 3 27B": Setup(_sizes("gemma3_text", 5376, 21504, 62, 32, 16, 131072, head_dim=128), A100),
    "Gemma 4 31B": Setup(_GEMMA4_31B, H100),
    "Gemma 4 E4B": Setup(_GEMMA4_E4B, L4),
    "gpt-oss-120b": Setup({"model_type": "gpt_oss"} | MXFP4, H100),
    "Kimi K2": Setup(_KIMI_K2 | FP8, B200, ranks=8),
    "GLM-4.5": Setup(_GLM_4_5, B200, ranks=8),
    "MiniMax-M2": Setup({"model_type": "minimax_m2", "rotary_dim": 64} | FP8, H100, ranks=4),
    "Nemotron 3 Super in NVFP4": Setup(_NEMOTRON_SUPER | NVFP4, B200),
    "Granite 4 H Tiny": Setup(_GRANITE_4_TINY, L4),
    "Mistral 7B": Setup({"model_type": "mistral", "max_position_embeddings": 32768, "sliding_window": None}, L4),
    "Mixtral 8x7B": Setup({"model_type": "mixtral", "max_position_embeddings": 32768}, H100, ranks=2),
    "Ministral 3 8B": Setup({"model_type": "ministral3"}, A100),
    "Devstral Small 2": Setup(_DEVSTRAL_SMALL_2, H100),
    "Phi-4": Setup(_PHI_4, A100),
}
