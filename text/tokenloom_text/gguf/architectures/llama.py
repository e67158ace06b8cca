"""Llama, and the architectures that differ little from it."""

from gguf import ExpertGatingFuncType

from tokenloom_text.gguf.architectures.common import attention_bias, decoder, experts, require_gating, windows
from tokenloom_text.gguf.architectures.metadata import Metadata, Values
from tokenloom_text.gguf.architectures.rope import original_context, query_scaling, ropes_by_layer_type


def llama(metadata: Metadata) -> Values:
    """Mistral's models have this architecture too. Their files do not record a sliding window."""
    if metadata.count("expert_count", 0):
        return decoder(metadata, "mixtral") | experts(metadata, "num_local_experts")
    if scaling := query_scaling(metadata):
        config = decoder(metadata, "ministral3")
        config["rope_parameters"] |= scaling
        return config
    biases = attention_bias(metadata)
    if biases["attention_bias"] and not metadata.any_layer_has("attn_output.bias"):
        return decoder(metadata, "qwen2")  # which is Llama with just these biases
    return decoder(metadata, "llama") | biases | {"mlp_bias": metadata.any_layer_has("ffn_up.bias")}


def smollm3(metadata: Metadata) -> Values:
    config = decoder(metadata, "smollm3") | attention_bias(metadata)
    if "attention.rope_pattern" in metadata:
        config["no_rope_layers"] = [int(has_rope) for has_rope in metadata.by_layer("attention.rope_pattern")]
    return config


def phi3(metadata: Metadata) -> Values:
    return decoder(metadata, "phi3") | {
        "original_max_position_embeddings": original_context(metadata),
        "sliding_window": metadata.count("attention.sliding_window", 0) or None,
    }


def olmo(metadata: Metadata) -> Values:
    """OLMo 2 is Olmo 3 without windows."""
    config = decoder(metadata, "olmo3") | attention_bias(metadata) | windows(metadata, usual_period=4)
    rope = config["rope_parameters"]
    if rope["rope_type"] == "yarn" and (gain := metadata.number("rope.scaling.yarn_attn_factor", 0)):
        rope["attention_factor"] = gain
    return config | {"rope_parameters": ropes_by_layer_type(metadata, rope, rope["rope_theta"])}


def gpt_oss(metadata: Metadata) -> Values:
    config = decoder(metadata, "gpt_oss") | experts(metadata, "num_local_experts")
    config |= windows(metadata, usual_period=2, usual_window=128)
    config["intermediate_size"] = metadata.count("expert_feed_forward_length")
    rope = config["rope_parameters"]
    if rope["rope_type"] == "yarn":  # most files were made before there was a key for this
        rope["truncate"] = metadata.flag("rope.scaling.yarn_truncate", False)
    return config


def minimax_m2(metadata: Metadata) -> Values:
    require_gating(metadata, ExpertGatingFuncType.SIGMOID)
    config = decoder(metadata, "minimax_m2") | experts(metadata, "num_local_experts")
    return config | {"intermediate_size": metadata.count("expert_feed_forward_length")}
