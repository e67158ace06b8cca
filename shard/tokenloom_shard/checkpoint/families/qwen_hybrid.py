"""The Qwens that mix the delta rule with attention."""

from dataclasses import replace

from tokenloom_shard.checkpoint.family import Family, TensorNames, Values, layer_indices
from tokenloom_shard.checkpoint.mechanisms.attention import AttentionStyle
from tokenloom_shard.checkpoint.mechanisms.mixture import QWEN_SHARED_MIXTURE
from tokenloom_shard.checkpoint.mechanisms.prediction import QWEN_HEAD
from tokenloom_shard.checkpoint.mechanisms.recurrent import RecurrentStyle

_SHARED_DEFAULTS: Values = {
    "num_attention_heads": 16,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "attention_bias": False,
    "attn_output_gate": True,
    "partial_rotary_factor": 0.25,
    "layer_types": None,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "output_gate_type": None,
}
_MIXTURE_DEFAULTS: Values = {
    "hidden_size": 2048,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_QWEN3_5_DEFAULTS: Values = {
    **_SHARED_DEFAULTS,
    "vocab_size": 248320,
    "mrope_section": [11, 11, 10],
    "mrope_interleaved": True,
    "mtp_num_hidden_layers": None,
}


def _settle_layers(values: Values) -> Values:
    """Without `layer_types`, every few layers end in one with attention."""
    if "layer_types" in values:
        return {}
    interval = values["full_attention_interval"]
    layers = layer_indices(values)
    return {"layer_types": ["linear_attention" if (layer + 1) % interval else "full_attention" for layer in layers]}


def _settle_without_dense_layers(values: Values) -> Values:
    return _settle_layers(values) | {"intermediate_size": values["moe_intermediate_size"]}


QWEN3_5 = Family(
    defaults={
        **_QWEN3_5_DEFAULTS,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "num_key_value_heads": 4,
    },
    settle=_settle_layers,
    mixers={"full_attention": "attention", "linear_attention": "delta_rule"},
    attention=AttentionStyle(has_head_norm=True, has_output_gate=True),
    prediction=QWEN_HEAD,
    names=TensorNames(spare=r"^visual\."),  # a checkpoint whose config was cut down to the text model may keep them
    gain_offset=1,
)

QWEN3_5_MOE = replace(
    QWEN3_5,
    defaults={
        **_QWEN3_5_DEFAULTS,
        **_MIXTURE_DEFAULTS,
        "num_hidden_layers": 40,
        "num_experts": 256,
        "num_experts_per_tok": 8,
    },
    renames={"num_experts": "num_local_experts"},
    settle=_settle_without_dense_layers,
    mixture=QWEN_SHARED_MIXTURE,
)

QWEN3_NEXT = replace(
    QWEN3_5_MOE,
    defaults={
        **_SHARED_DEFAULTS,
        **_MIXTURE_DEFAULTS,
        "vocab_size": 151936,
        "intermediate_size": 5632,
        "num_hidden_layers": 48,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": None,
    },
    settle=_settle_layers,
    recurrent=RecurrentStyle(groups_projections=True),
)

FAMILIES: dict[str, Family] = {
    "qwen3_next": QWEN3_NEXT,
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe_text": QWEN3_5_MOE,
}

WITH_MEDIA_ENCODERS: dict[str, Values] = {
    "qwen3_5": {"model_type": "qwen3_5_text"},
    "qwen3_5_moe": {"model_type": "qwen3_5_moe_text"},
}
