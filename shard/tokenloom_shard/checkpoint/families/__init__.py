"""The table of the families that our decoder and encoder run. `family.py` says what a row can hold.

Decoders give defaults even for their sizes, since the `text_config` of a multimodal checkpoint may leave them out.
"""

from tokenloom_shard.checkpoint.families import (
    bert,
    deepseek,
    gemma,
    glm,
    gpt_oss,
    granite,
    liquid,
    llama,
    minimax,
    mistral,
    nemotron,
    olmo,
    qwen,
    qwen_hybrid,
)
from tokenloom_shard.checkpoint.family import Family, Values

_MAKERS = (
    bert,
    deepseek,
    gemma,
    glm,
    gpt_oss,
    granite,
    liquid,
    llama,
    minimax,
    mistral,
    nemotron,
    olmo,
    qwen,
    qwen_hybrid,
)

# Every family reads these. None stands for the default in `ModelConfig`, if it has one.
COMMON_KEYS: Values = dict.fromkeys(
    [
        "vocab_size",
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "num_key_value_heads",
        "max_position_embeddings",
        "head_dim",
        "hidden_act",
        "rms_norm_eps",
        "tie_word_embeddings",
        "rope_parameters",
        "rope_scaling",
        "rope_theta",
        "original_max_position_embeddings",
        "is_causal",
        "pad_token_id",
    ]
)

# By the `model_type` of config.json.
FAMILIES: dict[str, Family] = {name: family for maker in _MAKERS for name, family in maker.FAMILIES.items()}

# Multimodal checkpoints that hold one of those families, and media encoders that only give it embeddings.
# Each entry has the values that the checkpoint's `text_config` may leave out.
WITH_MEDIA_ENCODERS: dict[str, Values] = {
    name: values for maker in _MAKERS for name, values in maker.WITH_MEDIA_ENCODERS.items()
}
