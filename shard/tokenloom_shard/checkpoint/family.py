"""What a row of the table in `families/` can say. Everything that it leaves out is as in Llama."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tokenloom_shard.checkpoint.mechanisms.attention import AttentionStyle
from tokenloom_shard.checkpoint.mechanisms.latent import LatentStyle
from tokenloom_shard.checkpoint.mechanisms.mixture import MixtureStyle
from tokenloom_shard.checkpoint.mechanisms.prediction import PredictionStyle
from tokenloom_shard.checkpoint.mechanisms.recurrent import RecurrentStyle
from tokenloom_shard.checkpoint.mechanisms.scan import ScanStyle

Values = dict[str, Any]  # keys of config.json and their values

MAX_LAYERS = 10_000  # so that an absurd count, which is refused later, fills no memory before that


@dataclass(frozen=True)
class TensorNames:
    """Where a family keeps its layers' tensors. Each name follows `{layers}.{index}.`, and precedes `.weight`."""

    # These three are whole names.
    embedding: str = "embed_tokens"
    layers: str = "layers"
    final_norm: str = "norm"
    # Of attention. `qkv` has one name if the three are stored as one.
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    attention_out: str = "self_attn.o_proj"
    head_norms: tuple[str, str] = ("self_attn.q_norm", "self_attn.k_norm")
    # Of a dense MLP. `up` begins with the gate, if there is one and it is stored apart.
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    # A decoder norms what goes into the mixer and the MLP. An encoder norms the residual stream after each.
    mixer_norm: str | None = "input_layernorm"
    mlp_norm: str | None = "post_attention_layernorm"
    # Some decoders also norm what comes out of them.
    mixer_post_norm: str | None = None
    mlp_post_norm: str | None = None
    layer_scalar: str | None = None  # a number that multiplies the residual stream after the layer; it has no `.weight`
    spare: str | None = None  # a pattern that finds tensors which the files may hold, and the model does not use


@dataclass(frozen=True)
class Classifier:
    """The names of the layers in a family's head for classifying."""

    output: str = "score"
    hidden: str | None = None  # a square layer that comes first
    activation: str = "tanh"  # of that layer


def _attention_only() -> dict[str, str | None]:
    return {"full_attention": "attention", "sliding_attention": "attention"}


def layer_indices(values: Values) -> range:
    return range(min(int(values.get("num_hidden_layers", 0)), MAX_LAYERS))


def nothing_more(values: Values) -> Values:
    return {}


def every_layer(values: Values, layer: int) -> bool:
    return True


@dataclass(frozen=True)
class Family:
    """Says how to read the config.json of one `model_type`, and which kinds of layer its models are made of."""

    # The keys that it reads beside `COMMON_KEYS`, each with the value that transformers takes if it is missing.
    defaults: Values
    # From its keys to the fields of `ModelConfig`, where the two differ.
    renames: dict[str, str] = field(default_factory=dict)
    # Gives the fields that follow from its other keys. It sees the values once they are renamed.
    settle: Callable[[Values], Values] = nothing_more
    # Whether a layer has the sliding window, if config.json has no `layer_types` to say so.
    has_window: Callable[[Values, int], bool] = every_layer

    # The kinds of layer, as keys of the tables in model/layer.py. Each entry of `layer_types` picks a mixer, or none.
    mixers: dict[str, str | None] = field(default_factory=_attention_only)
    dense_mlp: str = "gated"
    sparse_mlp: str = "experts"  # for the layers that have experts
    mlps: dict[str, str | None] = field(default_factory=dict)  # for the types of layer that have another, or none

    attention: AttentionStyle = field(default_factory=AttentionStyle)
    latent: LatentStyle = field(default_factory=LatentStyle)
    recurrent: RecurrentStyle = field(default_factory=RecurrentStyle)
    scan: ScanStyle = field(default_factory=ScanStyle)
    mixture: MixtureStyle = field(default_factory=MixtureStyle)
    prediction: PredictionStyle = field(default_factory=PredictionStyle)

    names: TensorNames = TensorNames()
    classifier: Classifier = Classifier()

    is_encoder: bool = False
    gain_offset: float = 0  # added to the stored gains of every RMS norm
    scales_embeddings: bool = False  # by the square root of their size
