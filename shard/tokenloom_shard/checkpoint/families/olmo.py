"""Ai2's Olmo."""

from tokenloom_shard.checkpoint.family import Family, TensorNames, Values
from tokenloom_shard.checkpoint.mechanisms.attention import AttentionStyle

_USUAL_BASE = 5e5


def _settle_ropes(values: Values) -> Values:
    """The layers with a window have the same base as the others, but no scaling reaches them.

    Early versions of transformers 5 wrote one `rope_parameters` for all layers, which means the same.
    """
    parameters = values.get("rope_parameters", {})
    base = parameters.get("rope_theta") or values.get("rope_theta", _USUAL_BASE)
    settled = {"rope_theta": base, "rope_local_base_freq": base}
    if parameters and not any(isinstance(each, dict) for each in parameters.values()):
        settled["rope_parameters"] = {"full_attention": parameters}
    return settled


OLMO3 = Family(
    defaults={
        "vocab_size": 50304,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5,
        "rope_theta": _USUAL_BASE,
        "pad_token_id": 1,
        "attention_bias": False,
        "sliding_window": 4096,
        "layer_types": None,
    },
    settle=_settle_ropes,
    has_window=lambda values, layer: (layer + 1) % 4 > 0,
    attention=AttentionStyle(has_head_norm=True, norms_all_heads=True),
    names=TensorNames(
        mixer_norm=None,
        mixer_post_norm="post_attention_layernorm",
        mlp_norm=None,
        mlp_post_norm="post_feedforward_layernorm",
    ),
)

FAMILIES: dict[str, Family] = {"olmo3": OLMO3}

WITH_MEDIA_ENCODERS: dict[str, Values] = {}
