"""Z.ai's GLM."""

from tokenloom_shard.checkpoint.family import Family, Values
from tokenloom_shard.checkpoint.mechanisms.attention import AttentionStyle
from tokenloom_shard.checkpoint.mechanisms.mixture import DEEPSEEK_MIXTURE
from tokenloom_shard.checkpoint.mechanisms.prediction import GLM_HEAD

# GLM-4.5 to 4.7.
GLM4_MOE = Family(
    defaults={
        "vocab_size": 151552,
        "hidden_size": 4096,
        "intermediate_size": 10944,
        "num_hidden_layers": 46,
        "num_attention_heads": 96,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "attention_bias": False,
        "use_qk_norm": False,
        "first_k_dense_replace": 1,
        "n_routed_experts": 128,
        "num_local_experts": None,  # its other name, which wins by coming later
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 1408,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1,
        "n_group": 1,
        "topk_group": 1,
        "num_mtp_layers": 1,
        "num_nextn_predict_layers": None,  # likewise
    },
    renames={"n_routed_experts": "num_local_experts", "num_mtp_layers": "num_nextn_predict_layers"},
    attention=AttentionStyle(biases_output=False),
    mixture=DEEPSEEK_MIXTURE,
    prediction=GLM_HEAD,
)

FAMILIES = {"glm4_moe": GLM4_MOE}

WITH_MEDIA_ENCODERS: dict[str, Values] = {}
