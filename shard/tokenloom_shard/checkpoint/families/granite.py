"""IBM's Granite."""

from tokenloom_shard.checkpoint.families.llama import LLAMA
from tokenloom_shard.checkpoint.family import Family, TensorNames, Values, layer_indices
from tokenloom_shard.checkpoint.mechanisms.mixture import MixtureStyle
from tokenloom_shard.checkpoint.mechanisms.scan import OLDER_LAYER_TYPES

GRANITE = Family(
    defaults={
        **LLAMA.defaults,
        "embedding_multiplier": 1,
        "attention_multiplier": 1,
        "residual_multiplier": 1,
        "logits_scaling": 1,
    }
)


def _settle_hybrid(values: Values) -> Values:
    layers = layer_indices(values)
    listed = values.get("layer_types") or ["linear_attention"] * len(layers)
    settled: Values = {
        "layer_types": [OLDER_LAYER_TYPES.get(layer_type, layer_type) for layer_type in listed],
        "no_rope_layers": [values.get("attention_positions") == "rope"] * len(layers),
        "mamba_head_dim": values["mamba_expand"] * values["hidden_size"] // values["mamba_num_heads"],
        "mamba_hidden_act": values.get("hidden_act", "silu"),
    }
    if not values.get("num_local_experts"):  # only the shared expert is left, which is a dense MLP
        settled |= {"intermediate_size": values["shared_expert_intermediate_size"], "num_experts_per_tok": 1}
    return settled


_SHARED_UP = ("shared_mlp.input_linear",)
_SHARED_DOWN = "shared_mlp.output_linear"

GRANITE_HYBRID = Family(
    defaults={
        **{key: value for key, value in GRANITE.defaults.items() if key != "mlp_bias"},
        "layer_types": None,
        "layers_block_type": None,  # its other name, which wins by coming later
        "position_embedding_type": None,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "shared_intermediate_size": 1024,
        "mamba_n_heads": 128,
        "mamba_expand": 2,
        "mamba_n_groups": 1,
        "mamba_d_state": 256,
        "mamba_d_conv": 4,
        "mamba_conv_bias": True,
        "mamba_proj_bias": False,
        "time_step_limit": None,
        # These shape only training or another program's kernels, or repeat what other keys say.
        **dict.fromkeys(["init_method", "mamba_chunk_size", "mamba_d_head", "normalization_function"]),
    },
    renames={
        "layers_block_type": "layer_types",
        "position_embedding_type": "attention_positions",  # `ModelConfig` has that name for an encoder's
        "shared_intermediate_size": "shared_expert_intermediate_size",
        "mamba_n_heads": "mamba_num_heads",
        "mamba_n_groups": "n_groups",
        "mamba_d_state": "ssm_state_size",
        "mamba_d_conv": "conv_kernel",
        "mamba_conv_bias": "use_conv_bias",
        "mamba_proj_bias": "use_bias",
    },
    settle=_settle_hybrid,
    mixers={"linear_attention": "selective_scan", "full_attention": "attention"},
    mixture=MixtureStyle(
        router="block_sparse_moe.router.layer",
        experts="block_sparse_moe.experts",
        shared_up=_SHARED_UP,
        shared_down=_SHARED_DOWN,
    ),
    names=TensorNames(up=_SHARED_UP, down=_SHARED_DOWN),
)

FAMILIES: dict[str, Family] = {"granite": GRANITE, "granitemoehybrid": GRANITE_HYBRID}

WITH_MEDIA_ENCODERS: dict[str, Values] = {}
