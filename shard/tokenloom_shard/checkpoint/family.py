"""What a row of the table in `families.py` can say. Everything that it leaves out is as in Llama."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

Values = dict[str, Any]  # keys of config.json and their values


@dataclass(frozen=True)
class TensorNames:
    """Where a family keeps its layers' tensors. Each name follows `{layers}.{index}.`, and precedes `.weight`."""

    layers: str = "layers"
    # Of attention. `qkv` has one name if the three are stored as one.
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    attention_out: str = "self_attn.o_proj"
    head_norms: tuple[str, str] = ("self_attn.q_norm", "self_attn.k_norm")
    # Of a dense MLP. `up` begins with the gate, if there is one and it is stored apart.
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    # Of a mixture. An expert's own names follow `{experts}.{index}.`.
    router: str = "mlp.gate"
    experts: str = "mlp.experts"
    expert_gate_up: tuple[str, str] = ("gate_proj", "up_proj")
    expert_down: str = "down_proj"
    # A decoder norms what goes into the mixer and the MLP. An encoder norms the residual stream after each.
    mixer_norm: str = "input_layernorm"
    mlp_norm: str = "post_attention_layernorm"
    # Some decoders also norm what comes out of them.
    mixer_post_norm: str | None = None
    mlp_post_norm: str | None = None


@dataclass(frozen=True)
class Classifier:
    """The names of the layers in a family's head for classifying."""

    output: str = "score"
    hidden: str | None = None  # a square layer that comes first
    activation: str = "tanh"  # of that layer


def _attention_only() -> dict[str, str]:
    return {"full_attention": "attention", "sliding_attention": "attention"}


def every_layer(values: Values, layer: int) -> bool:
    return True


@dataclass(frozen=True)
class Family:
    """Says how to read the config.json of one `model_type`, and which kinds of layer its models are made of."""

    # The keys that it reads beside `COMMON_KEYS`, each with the value that transformers takes if it is missing.
    defaults: Values
    # From its keys to the fields of `ModelConfig`, where the two differ.
    renames: dict[str, str] = field(default_factory=dict)
    # Whether a layer has the sliding window, if config.json has no `layer_types` to say so.
    has_window: Callable[[Values, int], bool] = every_layer

    # The kinds of layer, as keys of the tables in model/blueprint.py. Each entry of `layer_types` picks a mixer.
    mixers: dict[str, str] = field(default_factory=_attention_only)
    dense_mlp: str = "gated"
    sparse_mlp: str = "experts"  # for the layers that have experts

    names: TensorNames = TensorNames()
    classifier: Classifier = Classifier()

    is_encoder: bool = False
    has_qkv_bias: bool = False  # whatever `attention_bias` says
    has_head_norm: bool = False  # an RMS norm of each query and key
    gain_offset: float = 0  # added to the stored gains of every RMS norm
    scales_embeddings: bool = False  # by the square root of their size
