"""NVIDIA's Nemotron-H and Nemotron 3, each of whose layers is only Mamba-2, attention, an MLP or a mixture."""

from dataclasses import replace

from tokenloom_shard.checkpoint.family import Family, TensorNames, Values
from tokenloom_shard.checkpoint.mechanisms.mixture import DEEPSEEK_MIXTURE
from tokenloom_shard.checkpoint.mechanisms.prediction import NEMOTRON_HEAD
from tokenloom_shard.checkpoint.mechanisms.scan import OLDER_LAYER_TYPES, ScanStyle

_LAYER_LETTERS = {"M": "linear_attention", "E": "moe", "*": "full_attention", "-": "mlp"}
# Other spellings, which win by coming later.
_OLDER_KEYS = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_conv_bias": "use_conv_bias",
    "mamba_dt_limit": "time_step_limit",
}
# These shape only training or another program's kernels, or repeat what other keys say.
_WITHOUT_EFFECT = [
    "chunk_size",
    "expand",
    "mamba_proj_bias",
    "moe_shared_expert_overlap",
    "norm_eps",
    "num_logits_to_keep",
    "partial_rotary_factor",
    "rescale_prenorm_residual",
    "residual_in_fp32",
    "sliding_window",
    "time_step_floor",
    "time_step_max",
    "time_step_min",
    "time_step_rank",
    "use_mamba_kernels",
]


def _settle(values: Values) -> Values:
    """The layers are given as a list or as a letter for each, and either overrules `num_hidden_layers`."""
    listed = values.get("layer_types") or [_LAYER_LETTERS[letter] for letter in values["hybrid_override_pattern"]]
    return {
        "layer_types": [OLDER_LAYER_TYPES.get(layer_type, layer_type) for layer_type in listed],
        "num_hidden_layers": len(listed),
        "no_rope_layers": [False] * len(listed),
        "head_dim": values.get("head_dim") or values["attention_head_dim"],
    }


NEMOTRON_H = Family(
    defaults={
        "vocab_size": 131072,
        "hidden_size": 4096,
        "intermediate_size": 21504,
        "max_position_embeddings": 4096,
        "layer_norm_epsilon": 1e-5,
        "pad_token_id": 0,
        "layers_block_type": None,
        "layer_types": None,
        "hybrid_override_pattern": "ME*-",
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "attention_head_dim": 128,
        "attention_bias": False,
        "mlp_hidden_act": "relu2",
        "mlp_bias": False,
        "mamba_num_heads": 128,
        "mamba_head_dim": 64,
        "n_groups": 8,
        "ssm_state_size": 128,
        "time_step_limit": None,
        "use_bias": False,
        "conv_kernel": 4,
        "use_conv_bias": True,
        "mamba_hidden_act": "silu",
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 7688,
        "moe_latent_size": None,
        "n_shared_experts": 1,
        "moe_shared_expert_intermediate_size": 7688,
        "routed_scaling_factor": 1,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "num_nextn_predict_layers": 0,
        "mtp_layers_block_type": None,
        "mtp_hybrid_override_pattern": None,
        **dict.fromkeys([*_OLDER_KEYS, *_WITHOUT_EFFECT]),
    },
    renames={
        "layer_norm_epsilon": "rms_norm_eps",
        "layers_block_type": "layer_types",
        "mlp_hidden_act": "hidden_act",
        "n_routed_experts": "num_local_experts",
        "moe_shared_expert_intermediate_size": "shared_expert_intermediate_size",
        **_OLDER_KEYS,
    },
    settle=_settle,
    mixers={"linear_attention": "selective_scan", "full_attention": "attention", "mlp": None, "moe": None},
    mlps={"linear_attention": None, "full_attention": None, "mlp": "gated", "moe": "experts"},
    scan=ScanStyle(module="mixer"),
    mixture=replace(
        DEEPSEEK_MIXTURE,
        router="mixer.gate",
        correction_bias="mixer.gate.e_score_correction_bias",
        experts="mixer.experts",
        expert_gate_up=("up_proj",),
        latent_projections=("mixer.fc1_latent_proj", "mixer.fc2_latent_proj"),
        shared_up=("mixer.shared_experts.up_proj",),
        shared_down="mixer.shared_experts.down_proj",
    ),
    prediction=NEMOTRON_HEAD,
    names=TensorNames(
        embedding="embeddings",
        final_norm="norm_f",
        qkv=("mixer.q_proj", "mixer.k_proj", "mixer.v_proj"),
        attention_out="mixer.o_proj",
        up=("mixer.up_proj",),
        down="mixer.down_proj",
        mixer_norm="norm",
        mlp_norm="norm",
    ),
)

FAMILIES: dict[str, Family] = {"nemotron_h": NEMOTRON_H}

WITH_MEDIA_ENCODERS: dict[str, Values] = {}
