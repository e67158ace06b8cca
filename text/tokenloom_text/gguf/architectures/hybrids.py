"""Granite, Nemotron-H and LFM2, which mix attention with Mamba-2 or with short convolutions."""

from gguf import ExpertGatingFuncType

from tokenloom_text.gguf.architectures.common import (
    attention_bias,
    decoder,
    decoder_sizes,
    experts,
    grouped_experts,
    heads_of,
    require_gating,
)
from tokenloom_text.gguf.architectures.metadata import Metadata, Values

# A tensor that only this type of layer has.
_NEMOTRON_LAYERS = {"ssm_in": "linear_attention", "attn_output": "full_attention", "ffn_gate_inp": "moe"}


def granite(metadata: Metadata) -> Values:
    """A dense model with a rope in every layer is Granite 3's. Granite 4's family runs all the others."""
    config = decoder(metadata, "granite") | attention_bias(metadata)
    config |= {
        "embedding_multiplier": metadata.number("embedding_scale", 0) or 1,
        "attention_multiplier": metadata.number("attention.scale", 0) or config["head_dim"] ** -0.5,
        "residual_multiplier": metadata.number("residual_scale", 0) or 1,
        "logits_scaling": metadata.number("logit_scale", 0) or 1,
    }
    has_rope = metadata.flag("rope.scaling.finetuned", True)  # the key has this meaning only here
    recurrent = set(metadata.layers_with("ssm_in.weight"))
    has_experts = metadata.any_layer_has("ffn_gate_inp.weight")
    if has_rope and not recurrent and not has_experts:
        metadata.ignore("ssm.", "expert_")
        width = metadata.num_inputs("ffn_down.weight")
        return config | {"intermediate_size": width, "mlp_bias": metadata.any_layer_has("ffn_up.bias")}

    config |= _granite_mamba(metadata) if recurrent else {"mamba_n_heads": 1}
    config |= experts(metadata, "num_local_experts") if has_experts else {"num_local_experts": 0}
    metadata.ignore("ssm.", "expert_count", "expert_used_count", "expert_shared_feed_forward_length")
    return config | {
        "model_type": "granitemoehybrid",
        "layer_types": ["linear_attention" if layer in recurrent else "full_attention" for layer in metadata.layers],
        "position_embedding_type": "rope" if has_rope else "nope",
        "shared_intermediate_size": metadata.num_inputs("ffn_down_shexp.weight" if has_experts else "ffn_down.weight"),
    }


def nemotron_h(metadata: Metadata) -> Values:
    metadata.ignore("rope.", "feed_forward_length")  # it has no rope, and the tensors give each kind of MLP's width
    layer_types = ["mlp"] * len(metadata.layers)
    for tensor, layer_type in _NEMOTRON_LAYERS.items():
        for layer in metadata.layers_with(f"{tensor}.weight"):
            layer_types[layer] = layer_type
    num_heads = metadata.size("ssm.time_step_rank")
    config = decoder_sizes(metadata) | heads_of(metadata) | attention_bias(metadata)
    config |= {
        "model_type": "nemotron_h",
        "layer_norm_epsilon": config.pop("rms_norm_eps"),
        "layer_types": layer_types,
        "intermediate_size": metadata.num_inputs("ffn_down.weight") or metadata.num_inputs("ffn_down_exps.weight"),
        "mlp_bias": metadata.any_layer_has("ffn_up.bias"),
        "mamba_num_heads": num_heads,
        "mamba_head_dim": metadata.count("ssm.inner_size") // num_heads,
        "n_groups": metadata.count("ssm.group_count"),
        "ssm_state_size": metadata.count("ssm.state_size"),
        "conv_kernel": metadata.count("ssm.conv_kernel"),
        "use_conv_bias": metadata.any_layer_has("ssm_conv1d.bias"),
        "use_bias": metadata.any_layer_has("ssm_in.bias"),
    }
    if "moe" not in layer_types:
        metadata.ignore("expert_")
        return config
    require_gating(metadata, ExpertGatingFuncType.SIGMOID)
    config |= grouped_experts(metadata)
    return config | {
        "moe_shared_expert_intermediate_size": metadata.count("expert_shared_feed_forward_length"),
        "moe_latent_size": metadata.count("moe_latent_size", 0) or None,
    }


def lfm2(metadata: Metadata) -> Values:
    return _lfm(metadata, "lfm2") | {"block_auto_adjust_ff_dim": False}  # the file has the adjusted width


def lfm2_moe(metadata: Metadata) -> Values:
    require_gating(metadata, ExpertGatingFuncType.SIGMOID)
    config = _lfm(metadata, "lfm2_moe") | experts(metadata, "num_experts")
    return config | {
        "moe_intermediate_size": metadata.count("expert_feed_forward_length"),
        "num_dense_layers": metadata.count("leading_dense_block_count", 0),
        "use_expert_bias": metadata.any_layer_has("exp_probs_b.bias"),
        "routed_scaling_factor": metadata.number("expert_weights_scale", 0) or 1,
    }


def _granite_mamba(metadata: Metadata) -> Values:
    expansion, left_over = divmod(metadata.count("ssm.inner_size"), metadata.count("embedding_length"))
    if left_over:
        raise metadata.refusal("ssm.inner_size", "but must be a multiple of the embedding's length")
    return {
        "mamba_n_heads": metadata.size("ssm.time_step_rank"),
        "mamba_expand": expansion,
        "mamba_n_groups": metadata.count("ssm.group_count"),
        "mamba_d_state": metadata.count("ssm.state_size"),
        "mamba_d_conv": metadata.count("ssm.conv_kernel"),
        "mamba_conv_bias": metadata.any_layer_has("ssm_conv1d.bias"),
        "mamba_proj_bias": metadata.any_layer_has("ssm_in.bias"),
    }


def _lfm(metadata: Metadata, model_type: str) -> Values:
    if metadata.count("attention.sliding_window", 0):
        raise metadata.refusal("attention.sliding_window", "but LFM2 is supported only without a window")
    convolved = set(metadata.layers_with("shortconv.conv.weight"))
    config = decoder(metadata, model_type)
    config["norm_eps"] = config.pop("rms_norm_eps")
    return config | {
        "layer_types": ["conv" if layer in convolved else "full_attention" for layer in metadata.layers],
        "conv_L_cache": metadata.count("shortconv.l_cache"),
    }
