"""The architectures with DeepSeek's latent attention, and GLM, which has its mixture."""

from gguf import ExpertGatingFuncType

from tokenloom_text.gguf.architectures.common import (
    attention_bias,
    decoder,
    decoder_sizes,
    grouped_experts,
    require_gating,
)
from tokenloom_text.gguf.architectures.metadata import Metadata, Values
from tokenloom_text.gguf.architectures.rope import query_scaling, rope_of

MISTRAL4_QUERY_SCALING = 0.1  # Mistral Small 4's, which the converter leaves out of its files


def deepseek(metadata: Metadata) -> Values:
    """Kimi K2 and GLM-4.7-Flash have this architecture too."""
    return _latent_model(metadata, query_scaling(metadata))


def mistral4(metadata: Metadata) -> Values:
    return _latent_model(metadata, query_scaling(metadata, MISTRAL4_QUERY_SCALING))


def glm4_moe(metadata: Metadata) -> Values:
    require_gating(metadata, ExpertGatingFuncType.SIGMOID)
    config = decoder(metadata, "glm4_moe") | attention_bias(metadata) | _mixture(metadata)
    config["rope_parameters"].setdefault("partial_rotary_factor", 1)  # the family's own default is a half
    return config | {"use_qk_norm": metadata.any_layer_has("attn_q_norm.weight")}


def _latent_model(metadata: Metadata, scaling_of_queries: Values) -> Values:
    config = decoder_sizes(metadata) | attention_bias(metadata) | _latent_heads(metadata) | _mixture(metadata)
    rope = rope_of(metadata, config["qk_rope_head_dim"]) | scaling_of_queries
    if "mscale_all_dim" in rope:  # these files hold a tenth of it, and `mscale` is the same in every model
        rope["mscale"] = rope["mscale_all_dim"] = round(10 * rope["mscale_all_dim"], 6)
    return config | {
        "model_type": _latent_model_type(metadata, config),
        "intermediate_size": metadata.count("feed_forward_length"),
        "rope_parameters": rope,
    }


def _latent_heads(metadata: Metadata) -> Values:
    """Newer files give the sizes of the cached latent as those of keys and values, and a head's under further keys."""
    suffix = "_mla" if "attention.key_length_mla" in metadata else ""
    metadata.ignore("attention.key_length", "attention.value_length", "attention.head_count_kv")
    rotated = metadata.count("rope.dimension_count")
    return {
        "q_lora_rank": metadata.count("attention.q_lora_rank", 0) or None,
        "kv_lora_rank": metadata.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": metadata.count(f"attention.key_length{suffix}") - rotated,
        "v_head_dim": metadata.count(f"attention.value_length{suffix}"),
    }


def _mixture(metadata: Metadata) -> Values:
    return grouped_experts(metadata) | {"first_k_dense_replace": metadata.count("leading_dense_block_count", 0)}


def _latent_model_type(metadata: Metadata, config: Values) -> str:
    """The families differ in their routers. Some files do not name theirs, but only a sigmoid router has a bias."""
    if metadata.any_layer_has("exp_probs_b.bias"):
        require_gating(metadata, ExpertGatingFuncType.SIGMOID)
        is_glm = metadata.header.metadata.get("tokenizer.ggml.pre") == "glm4"  # its prediction head differs
        return "glm4_moe_lite" if is_glm else "deepseek_v3"
    require_gating(metadata, ExpertGatingFuncType.SOFTMAX)
    if config["topk_group"] != config["n_group"]:
        raise metadata.refusal("expert_group_count", "but a softmax router that chooses by groups is not supported")
    return "mistral4" if config["norm_topk_prob"] else "deepseek_v2"
