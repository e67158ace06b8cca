"""Google's Gemma."""

from tokenloom_text.gguf.architectures.common import decoder, decoder_sizes, windows
from tokenloom_text.gguf.architectures.metadata import Metadata, Values
from tokenloom_text.gguf.architectures.rope import read_divisors, ropes_by_layer_type, share_of
from tokenloom_text.gguf.header import DIVISORS, GgufError

GEMMA2_27B_LAYERS = 46
GEMMA3_27B_LAYERS = 62
STILL = 1e20  # a frequency that is divided by as much as this does not turn


def gemma2(metadata: Metadata) -> Values:
    config = decoder(metadata, "gemma2") | windows(metadata, usual_period=2, usual_window=4096)
    return config | {
        "query_pre_attn_scalar": _query_scalar(config, GEMMA2_27B_LAYERS),
        "attn_logit_softcapping": metadata.number("attn_logit_softcapping", 50),
        "final_logit_softcapping": metadata.number("final_logit_softcapping", 30),
    }


def gemma3(metadata: Metadata) -> Values:
    config = decoder(metadata, "gemma3_text", usual_base=1e6) | windows(metadata, usual_period=6)
    return config | {
        "query_pre_attn_scalar": _query_scalar(config, GEMMA3_27B_LAYERS),
        "final_logit_softcapping": metadata.number("final_logit_softcapping", 0) or None,
        "rope_parameters": ropes_by_layer_type(metadata, config["rope_parameters"], usual_window_base=1e4),
    }


def gemma4(metadata: Metadata) -> Values:
    config: Values = {"model_type": "gemma4_text"} | decoder_sizes(metadata) | windows(metadata, usual_period=6)
    if config["layer_types"][-1] != "full_attention":
        raise metadata.refusal("attention.sliding_window_pattern", "but the last layer cannot have a window")
    config |= _gemma4_heads(metadata, config["layer_types"]) | _gemma4_mlps(metadata)
    return config | {
        "rope_parameters": ropes_by_layer_type(metadata, _proportional_rope(metadata), usual_window_base=1e4),
        "final_logit_softcapping": metadata.number("final_logit_softcapping", 0) or None,
        "hidden_size_per_layer_input": metadata.count("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": config["vocab_size"],
    }


def _query_scalar(config: Values, layers_of_27b: int) -> int:
    """No key records it. It is the size of a head, except in the 27B models, which are known by their depth."""
    is_27b = config["num_hidden_layers"] == layers_of_27b
    scalar: int = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return scalar


def _gemma4_heads(metadata: Metadata, layer_types: list[str]) -> Values:
    windowed = [layer for layer in metadata.layers if layer_types[layer] == "sliding_attention"]
    full = [layer for layer in metadata.layers if layer_types[layer] == "full_attention"]
    for suffix in ("", "_swa"):
        head_dim = metadata.size(f"attention.key_length{suffix}")
        for key in (f"attention.value_length{suffix}", f"rope.dimension_count{suffix}"):
            if metadata.count(key, head_dim) != head_dim:
                raise metadata.refusal(key, f"but only the size of the keys, {head_dim}, is supported")
    first_full = f"blk.{full[0]}"
    has_values = any(metadata.has_tensor(f"{first_full}.{name}.weight") for name in ("attn_v", "attn_qkv"))
    return {
        "head_dim": metadata.count("attention.key_length_swa"),
        "global_head_dim": metadata.count("attention.key_length"),
        "num_key_value_heads": metadata.shared_count("attention.head_count_kv", windowed or full),
        "num_global_key_value_heads": metadata.shared_count("attention.head_count_kv", full),
        "attention_k_eq_v": not has_values,
        "num_kv_shared_layers": metadata.count("attention.shared_kv_layers", 0),
    }


def _gemma4_mlps(metadata: Metadata) -> Values:
    widths = metadata.by_layer("feed_forward_length")
    mlps = {"intermediate_size": widths[0], "use_double_wide_mlp": widths[-1] == 2 * widths[0]}
    if not metadata.any_layer_has("ffn_gate_inp.weight"):
        metadata.ignore("expert_")
        return mlps
    return mlps | {
        "enable_moe_block": True,
        "num_experts": metadata.count("expert_count"),
        "top_k_experts": metadata.count("expert_used_count"),
        "moe_intermediate_size": metadata.count("expert_feed_forward_length"),
    }


def _proportional_rope(metadata: Metadata) -> Values:
    """The file stops the slow frequencies of the layers without a window by dividing them by a huge number."""
    divisors = read_divisors(metadata, DIVISORS)
    num_turning = divisors.count(1)
    if not num_turning or any(divisor < STILL for divisor in divisors[num_turning:]):
        raise GgufError(f"its tensor {DIVISORS} scales the rope in a way that Gemma 4 does not")
    return {
        "rope_type": "proportional",
        "rope_theta": metadata.number("rope.freq_base", 1e6),
        "partial_rotary_factor": share_of(2 * num_turning, metadata.count("attention.key_length")),
    }
