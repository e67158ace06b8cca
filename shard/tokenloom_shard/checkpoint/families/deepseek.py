"""DeepSeek V3, and the families that share its latent attention."""

from dataclasses import replace

from tokenloom_shard.checkpoint.family import Family, Values, layer_indices
from tokenloom_shard.checkpoint.mechanisms.mixture import DEEPSEEK_MIXTURE, MixtureStyle
from tokenloom_shard.checkpoint.mechanisms.prediction import DEEPSEEK_HEAD, GLM_HEAD


def _settle_heads(values: Values) -> Values:
    """The rope covers all of a head's rotary dimensions, whatever share of the whole head a config gives."""
    settled = {"head_dim": values["qk_rope_head_dim"]}
    for key in ("rope_parameters", "rope_scaling"):
        if values.get(key):
            settled[key] = values[key] | {"partial_rotary_factor": 1}
    return settled


def _settle_deepseek_v2(values: Values) -> Values:
    """Only its greedy router runs here. `MixtureConfig` is shown the name of any other, and does not accept it."""
    settled = _settle_heads(values) | {"norm_topk_prob": False}  # transformers never normalises for it
    if values["v2_topk_method"] != "greedy":
        return settled | {"topk_method": values["v2_topk_method"]}
    return settled | {"n_group": 1, "topk_group": 1}


def _settle_glm(values: Values) -> Values:
    """transformers writes the kind of each layer's MLP, and GLM's own configs have the number of dense ones."""
    if kinds := values.get("mlp_layer_types"):
        dense_layers = [layer for layer in layer_indices(values) if kinds[layer] != "sparse"]
    else:
        dense_layers = [layer for layer in layer_indices(values) if layer < values["first_k_dense_replace"]]
    return _settle_heads(values) | {"first_k_dense_replace": 0, "mlp_only_layers": dense_layers}


# What all these families read, where their defaults mostly agree.
_SHARED: Values = {
    "attention_bias": False,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "qk_head_dim": None,  # the sum of those two
    "v_head_dim": 128,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "n_group": 1,
    "topk_group": 1,
    "moe_layer_freq": 1,
}
_SIGMOID_ROUTER: Values = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
_RENAMES = {"n_routed_experts": "num_local_experts"}
_MIXERS: dict[str, str | None] = {"full_attention": "latent_attention"}

DEEPSEEK_V3 = Family(
    defaults={
        **_SHARED,
        **_SIGMOID_ROUTER,
        "vocab_size": 129280,
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "num_hidden_layers": 61,
        "num_attention_heads": 128,
        "max_position_embeddings": 4096,
        "rope_interleave": True,
        "first_k_dense_replace": 3,
        "n_routed_experts": 256,
        "moe_intermediate_size": 2048,
        "num_experts_per_tok": 8,
        "routed_scaling_factor": 2.5,
        "n_group": 8,
        "topk_group": 4,
        "num_nextn_predict_layers": None,
        "num_mtp_layers": None,
    },
    renames=_RENAMES,
    settle=_settle_heads,
    mixers=_MIXERS,
    mixture=DEEPSEEK_MIXTURE,
    prediction=DEEPSEEK_HEAD,
)

DEEPSEEK_V2 = Family(
    defaults={
        **_SHARED,
        "vocab_size": 102400,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 2048,
        "mlp_bias": False,
        "first_k_dense_replace": 0,
        "n_routed_experts": 64,
        "n_shared_experts": 2,
        "moe_intermediate_size": 1407,
        "num_experts_per_tok": None,
        "routed_scaling_factor": 1,
        "scoring_func": "softmax",
        "topk_method": "greedy",
    },
    renames={**_RENAMES, "scoring_func": "v2_scoring_func", "topk_method": "v2_topk_method"},
    settle=_settle_deepseek_v2,
    mixers=_MIXERS,
    mixture=MixtureStyle(has_float32_router=True),
)

GLM4_MOE_LITE = replace(
    DEEPSEEK_V3,
    defaults={
        **_SHARED,
        **_SIGMOID_ROUTER,
        "vocab_size": 154880,
        "hidden_size": 2048,
        "intermediate_size": 10240,
        "num_hidden_layers": 47,
        "num_attention_heads": 20,
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "rope_interleave": True,
        "partial_rotary_factor": None,
        "first_k_dense_replace": 1,
        "mlp_layer_types": None,
        "n_routed_experts": 64,
        "moe_intermediate_size": 1536,
        "num_experts_per_tok": 4,
        "routed_scaling_factor": 1.8,
        "num_nextn_predict_layers": None,
    },
    settle=_settle_glm,
    prediction=GLM_HEAD,
)

MISTRAL4 = Family(
    defaults={
        **_SHARED,
        "vocab_size": 131072,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "max_position_embeddings": 1048576,
        "pad_token_id": 11,
        "q_lora_rank": 1024,
        "kv_lora_rank": 256,
        "qk_nope_head_dim": 64,
        "rope_interleave": True,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 128,
            "original_max_position_embeddings": 8192,
            "max_position_embeddings": 1048576,
            "mscale": 1,
            "mscale_all_dim": 1,
            "llama_4_scaling_beta": 0.1,
        },
        "first_k_dense_replace": 0,
        "n_routed_experts": 128,
        "moe_intermediate_size": 2048,
        "num_experts_per_tok": 4,
        "routed_scaling_factor": 1,
    },
    renames=_RENAMES,
    settle=_settle_heads,
    mixers=_MIXERS,
)

FAMILIES: dict[str, Family] = {
    "deepseek_v2": DEEPSEEK_V2,
    "deepseek_v3": DEEPSEEK_V3,
    "kimi_k2": DEEPSEEK_V3,  # the code in its repository is DeepSeek V3's
    "glm4_moe_lite": GLM4_MOE_LITE,
    "mistral4": MISTRAL4,
}

WITH_MEDIA_ENCODERS: dict[str, Values] = {"kimi_k25": {"model_type": "deepseek_v3"}}
