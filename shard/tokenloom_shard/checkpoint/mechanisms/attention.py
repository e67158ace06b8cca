"""What config.json and a family can say about attention."""

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, model_validator


class LayerHeads(BaseModel, extra="forbid"):
    """Says how one layer's heads differ from the model's usual ones."""

    head_dim: int | None = Field(None, gt=0, multiple_of=2)
    num_key_value_heads: PositiveInt | None = None


class AttentionConfig(BaseModel):
    """The fields of `ModelConfig` for attention."""

    attention_bias: bool = False
    sliding_window: int = 0
    query_pre_attn_scalar: PositiveFloat | None = None
    attention_multiplier: PositiveFloat | None = None
    attn_logit_softcapping: float = Field(0, ge=0)
    use_qk_norm: bool | None = None  # if given, it stands in for the style's `has_head_norm`
    per_layer_config: dict[int, LayerHeads] = {}  # by the index of the layer
    attention_k_eq_v: bool = False  # whether the layers without a window use their keys as values
    # So many layers at the end compute only queries. Each reads the cache of the last other layer of its type.
    num_kv_shared_layers: int = Field(0, ge=0)

    @model_validator(mode="before")
    @classmethod
    def _list_global_heads(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Gemma 4's own files give one shape for all layers without a window, where transformers lists each layer's."""
        if "per_layer_config" in values or "global_head_dim" not in values:
            return values
        heads = {"head_dim": values["global_head_dim"]}
        if values.get("attention_k_eq_v"):
            heads["num_key_value_heads"] = values.get("num_global_key_value_heads")
        layers = [index for index, layer_type in enumerate(values["layer_types"]) if layer_type == "full_attention"]
        return values | {"per_layer_config": dict.fromkeys(layers, heads)}


@dataclass(frozen=True)
class AttentionStyle:
    """What all models of a family have in common."""

    has_qkv_bias: bool = False  # whatever `attention_bias` says
    biases_output: bool = True  # if not, `attention_bias` leaves the output's projection without one
    has_head_norm: bool = False  # an RMS norm of each query and key
    norms_all_heads: bool = False  # whether that is instead one norm of all a token's queries, and one of all its keys
    norms_values: bool = False  # each by an RMS norm without gains
    scales_queries: bool = False  # by their position, as the rope's `llama_4_scaling_beta` says
    has_output_gate: bool = False  # the queries' projection then gives each head's query, followed by its gates
    has_sinks: bool = False  # a learned score for each head, which takes a share of the softmax
    has_causal_full_layers: bool = False  # whether only the layers with a window read an image both ways
