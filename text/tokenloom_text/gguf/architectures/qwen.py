"""The Qwens. Without images, a VL model is the text model that it was made from."""

from tokenloom_text.gguf.architectures.common import attention_bias, decoder, experts
from tokenloom_text.gguf.architectures.metadata import Metadata, Values


def qwen2(metadata: Metadata) -> Values:
    has_biases = attention_bias(metadata)["attention_bias"]
    return decoder(metadata, "qwen2" if has_biases else "llama")


def qwen3(metadata: Metadata) -> Values:
    return decoder(metadata, "qwen3") | attention_bias(metadata)


def qwen3_moe(metadata: Metadata) -> Values:
    return decoder(metadata, "qwen3_moe") | attention_bias(metadata) | _mixture(metadata) | _routing(metadata)


def qwen3_next(metadata: Metadata) -> Values:
    return _hybrid(metadata, "qwen3_next") | _shared_mixture(metadata) | _routing(metadata)


def qwen3_5(metadata: Metadata) -> Values:
    return _hybrid(metadata, "qwen3_5_text")


def qwen3_5_moe(metadata: Metadata) -> Values:
    return _hybrid(metadata, "qwen3_5_moe_text") | _shared_mixture(metadata)


def _mixture(metadata: Metadata) -> Values:
    return experts(metadata, "num_experts") | {"moe_intermediate_size": metadata.count("expert_feed_forward_length")}


def _shared_mixture(metadata: Metadata) -> Values:
    shared_width = metadata.count("expert_shared_feed_forward_length")
    return _mixture(metadata) | {"shared_expert_intermediate_size": shared_width}


def _routing(metadata: Metadata) -> Values:
    return {"norm_topk_prob": metadata.flag("expert_weights_norm", True)}


def _hybrid(metadata: Metadata, model_type: str) -> Values:
    """The delta rule's sizes are stored under the keys that were made for Mamba's."""
    metadata.ignore("attention.recurrent_layers", "full_attention_interval")  # the tensors say the same
    recurrent = set(metadata.layers_with("ssm_out.weight"))
    num_key_heads = metadata.size("ssm.group_count")
    num_value_heads = metadata.size("ssm.time_step_rank")
    if num_value_heads % num_key_heads:
        raise metadata.refusal("ssm.group_count", f"but must divide the {num_value_heads} value heads")
    config = decoder(metadata, model_type) | attention_bias(metadata)
    config["rope_parameters"].setdefault("partial_rotary_factor", 1)  # the family's own default is a quarter
    return config | {
        "layer_types": ["linear_attention" if layer in recurrent else "full_attention" for layer in metadata.layers],
        "linear_num_key_heads": num_key_heads,
        "linear_num_value_heads": num_value_heads,
        "linear_key_head_dim": metadata.size("ssm.state_size"),
        "linear_value_head_dim": metadata.count("ssm.inner_size") // num_value_heads,
        "linear_conv_kernel_dim": metadata.count("ssm.conv_kernel"),
    }
