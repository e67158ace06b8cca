"""Settles the keys of config.json as the family's class in transformers would, whichever version wrote them."""

import re

from tokenloom_shard.checkpoint.families import COMMON_KEYS
from tokenloom_shard.checkpoint.family import Family, Values, layer_indices
from tokenloom_shard.checkpoint.rope import rope_values

# Keys that describe the files, shape only training, or are read elsewhere.
HARMLESS = re.compile(
    r"_.*|.*(dropout|pdrop|_token_id|dtype|_version|_config|_?label2id|id2label)|(output|return|router)_.*|use_cache"
    r"|architectures|auto_map|model_type|initializer_range|pretraining_tp|cache_implementation|problem_type|num_labels"
    r"|ep_size|aux_loss_alpha|seq_aux|length_penalty|max_length|num_beam_groups|num_beams|num_return_sequences"
    r"|repetition_penalty|temperature|top_k|top_p|typical_p"
)


def settle_values(raw: Values, family: Family) -> Values:
    """Give the fields of `ModelConfig`, not yet validated. `unused_keys` lists the keys that had no effect."""
    defaults = COMMON_KEYS | family.defaults
    given = {key: raw.get(key, default) for key, default in defaults.items()}
    values = {family.renames.get(key, key): value for key, value in given.items() if value is not None}
    values["model_type"] = raw["model_type"]
    values["is_encoder"] = family.is_encoder
    if family.is_encoder or values.get("use_bidirectional_attention") in (True, "all"):
        values["is_causal"] = False
    if not values.get("use_sliding_window", True):
        values.pop("sliding_window", None)
    values |= family.settle(values)
    _list_layers(values, family)

    layer_types = ["full_attention", "sliding_attention", *family.mixers]
    ropes = {layer_type: rope_values(values, layer_type) for layer_type in layer_types}
    unused_keys = [key for key in raw if key not in defaults and not _is_harmless(key, raw, family)]
    attn_factors = [rope.pop("attn_factor", None) for rope in ropes.values()]
    if any(attn_factors):  # transformers does not apply it either
        unused_keys.append("attn_factor")
    return values | {"ropes": ropes, "unused_keys": unused_keys}


def _list_layers(values: Values, family: Family) -> None:
    """Add the lists that have an entry for each layer, where the config gives only a rule for them."""
    layers = layer_indices(values)
    interval = values.get("no_rope_layer_interval", len(layers) + 1)
    values.setdefault("no_rope_layers", [(layer + 1) % interval > 0 for layer in layers])

    def layer_type(layer: int) -> str:
        has_window = values.get("sliding_window") and family.has_window(values, layer)
        return "sliding_attention" if has_window else "full_attention"

    values.setdefault("layer_types", [layer_type(layer) for layer in layers])


def _is_harmless(key: str, raw: Values, family: Family) -> bool:
    """Say whether the model is what this key says, although its family does not read the key."""
    if key == "max_window_layers" and not raw.get("use_sliding_window"):
        return True
    if key == "use_qk_norm":
        return bool(raw[key]) == family.attention.has_head_norm
    return not raw[key] or bool(HARMLESS.fullmatch(key))
