"""The parts of config.json that many architectures describe with the same keys."""

from gguf import ExpertGatingFuncType

from tokenloom_text.gguf.architectures.metadata import Metadata, Values
from tokenloom_text.gguf.architectures.rope import rope_of


def sizes_of(metadata: Metadata) -> Values:
    """Give what decoders and encoders share."""
    return {
        "vocab_size": metadata.shape("token_embd.weight")[0],
        "hidden_size": metadata.size("embedding_length"),
        "num_hidden_layers": len(metadata.layers),
        "num_attention_heads": metadata.size("attention.head_count"),
        "max_position_embeddings": metadata.size("context_length"),
    }


def decoder_sizes(metadata: Metadata) -> Values:
    """Give what every decoder has, even one whose layers differ in size."""
    sizes = sizes_of(metadata)
    has_only_plain_epsilon = (
        "attention.layer_norm_epsilon" in metadata and "attention.layer_norm_rms_epsilon" not in metadata
    )
    epsilon = "attention.layer_norm_epsilon" if has_only_plain_epsilon else "attention.layer_norm_rms_epsilon"
    return sizes | {
        "rms_norm_eps": metadata.number(epsilon),
        "tie_word_embeddings": not metadata.has_tensor("output.weight"),
    }


def heads_of(metadata: Metadata) -> Values:
    num_heads = metadata.size("attention.head_count")
    head_dim = metadata.size("attention.key_length", metadata.size("embedding_length") // num_heads)
    if metadata.count("attention.value_length", head_dim) != head_dim:
        raise metadata.refusal("attention.value_length", f"but only that of the keys, {head_dim}, is supported")
    return {"num_key_value_heads": metadata.count("attention.head_count_kv", num_heads), "head_dim": head_dim}


def decoder(metadata: Metadata, model_type: str, usual_base: float = 10_000) -> Values:
    """Give the config of a model that is built like Llama. `usual_base` is the rope's, if the file gives none."""
    config: Values = {"model_type": model_type} | decoder_sizes(metadata) | heads_of(metadata)
    return config | {
        # A model whose layers all have experts may give only their width.
        "intermediate_size": metadata.count("feed_forward_length", 0) or _expert_width(metadata),
        "rope_parameters": rope_of(metadata, config["head_dim"], usual_base),
    }


def attention_bias(metadata: Metadata) -> Values:
    return {"attention_bias": metadata.any_layer_has("attn_q.bias", "attn_qkv.bias", "attn_kv_a_mqa.bias")}


def windows(metadata: Metadata, usual_period: int, usual_window: int = 0) -> Values:
    """Say which layers have a window. Unless the file lists them, they are all but the last of every few."""
    window = metadata.count("attention.sliding_window", usual_window)
    pattern = "attention.sliding_window_pattern"
    if metadata.is_list(pattern):
        has_window = [bool(each) for each in metadata.by_layer(pattern)]
    else:
        period = metadata.count(pattern, usual_period)
        has_window = [not period or (layer + 1) % period > 0 for layer in metadata.layers]
    layer_types = ["sliding_attention" if window and each else "full_attention" for each in has_window]
    return {"sliding_window": window or None, "layer_types": layer_types}


def experts(metadata: Metadata, count_key: str) -> Values:
    """Give how many experts there are, under the family's key for that, and how many each token takes."""
    return {count_key: metadata.count("expert_count"), "num_experts_per_tok": metadata.count("expert_used_count")}


def grouped_experts(metadata: Metadata) -> Values:
    """Give a mixture under DeepSeek's keys."""
    num_groups = metadata.count("expert_group_count", 0) or 1
    return experts(metadata, "n_routed_experts") | {
        "moe_intermediate_size": metadata.count("expert_feed_forward_length"),
        "n_shared_experts": metadata.count("expert_shared_count", 0),
        "n_group": num_groups,
        "topk_group": metadata.count("expert_group_used_count", 0) or num_groups,
        "norm_topk_prob": metadata.flag("expert_weights_norm", False),
        "routed_scaling_factor": metadata.number("expert_weights_scale", 0) or 1,
    }


def require_gating(metadata: Metadata, gating: ExpertGatingFuncType) -> None:
    """Refuse a file whose router scores the experts in another way than its family does."""
    if metadata.count("expert_gating_func", 0) not in (0, gating):
        raise metadata.refusal("expert_gating_func", f"but only {gating.name.lower()} ({gating.value}) is supported")


def _expert_width(metadata: Metadata) -> int:
    has_experts = "expert_feed_forward_length" in metadata
    return metadata.count("expert_feed_forward_length" if has_experts else "feed_forward_length")
