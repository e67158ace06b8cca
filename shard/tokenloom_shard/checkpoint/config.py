"""`config.json`, reduced to the switches of our decoder and our encoder, or the reason why they cannot run it."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, ValidationError, model_validator

from tokenloom_proto.errors import StartupError
from tokenloom_shard.checkpoint.families import COMMON_KEYS, FAMILIES, ROBERTA, WITH_MEDIA_ENCODERS, Family, Values
from tokenloom_shard.checkpoint.quantization_config import read_quantization
from tokenloom_text.files import describe_problem, read_json
from tokenloom_text.pooling_config import Mode, PoolingConfig, Task, read_pooling_config

LayerType = Literal["full_attention", "sliding_attention"]

# Keys that describe the files, shape only training, or are read elsewhere.
HARMLESS = re.compile(
    r"_.*|.*(dropout|pdrop|_token_id|dtype|_version|_config|_?label2id|id2label)|(output|return|router)_.*|use_cache"
    r"|architectures|auto_map|model_type|initializer_range|pretraining_tp|cache_implementation|problem_type|num_labels"
)
_UNSUPPORTED = ("literal_error", "extra_forbidden")  # as against values that make no sense


class Rope(BaseModel, extra="forbid"):
    # "dynamic" changes nothing within max_position_embeddings, and "mrope" is the old way to announce its sections.
    rope_type: Literal["default", "dynamic", "mrope", "linear", "llama3", "yarn", "longrope"] = "default"
    rope_theta: PositiveFloat = 10000
    partial_rotary_factor: float = Field(1, gt=0, le=1)
    original_max_position_embeddings: PositiveInt
    factor: float | None = Field(None, gt=0, allow_inf_nan=False)
    attention_factor: PositiveFloat | None = None
    low_freq_factor: PositiveFloat = 1
    high_freq_factor: PositiveFloat = 4
    beta_fast: PositiveFloat = 32
    beta_slow: PositiveFloat = 1
    mscale: float = 0
    mscale_all_dim: float = 0
    truncate: bool = True
    finetuned: bool = True  # of no effect
    short_factor: list[PositiveFloat] = []
    long_factor: list[PositiveFloat] = []
    mrope_section: list[PositiveInt] = []


class NetworkConfig(BaseModel):
    """What the engine must know of any model."""

    model_type: str
    pooling: PoolingConfig | None = None  # if it pools
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    max_position_embeddings: PositiveInt
    usual_context: int | None = None  # unless the operator asks for more
    first_position: int = 0  # the row of an encoder's position embeddings that a text starts at
    is_causal: bool = True  # if not, a prompt must come whole
    is_encoder: bool = False
    is_encoder_decoder: bool = False
    pad_token_id: int | None = None


class ModelConfig(NetworkConfig):
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: int = 0
    head_dim: int = 0
    hidden_act: Literal["silu", "swish", "gelu", "gelu_pytorch_tanh", "gelu_new"] = "silu"
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: int = 0
    layer_types: list[LayerType]
    no_rope_layers: list[bool]  # despite the name: whether each has it
    ropes: dict[LayerType, Rope]
    has_media_encoders: bool = False
    unused_keys: Annotated[list[str], Field(repr=False)] = []
    # Scales and caps.
    query_pre_attn_scalar: PositiveFloat | None = None
    attention_multiplier: PositiveFloat | None = None
    embedding_multiplier: float = 1
    residual_multiplier: float = 1
    logits_scaling: PositiveFloat = 1
    attn_logit_softcapping: float = Field(0, ge=0)
    final_logit_softcapping: float = Field(0, ge=0)
    # Of mixtures.
    num_local_experts: int = Field(0, ge=0, le=4096)
    num_experts_per_tok: PositiveInt = 1
    moe_intermediate_size: int = 0
    norm_topk_prob: bool = True
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] = []
    # Of encoders.
    layer_norm_eps: float = 1e-12
    type_vocab_size: int = 0
    position_embedding_type: Literal["absolute"] = "absolute"
    relative_attention_num_buckets: Literal[32] = 32
    is_decoder: Literal[False] = False

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]

    def has_experts(self, layer: int) -> bool:
        is_dense = layer in self.mlp_only_layers or (layer + 1) % self.decoder_sparse_step > 0
        return self.num_local_experts > 0 and not is_dense

    @model_validator(mode="after")
    def _complete(self) -> Self:
        self.num_key_value_heads = self.num_key_value_heads or self.num_attention_heads
        self.head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        self.moe_intermediate_size = self.moe_intermediate_size or self.intermediate_size
        self.usual_context = self.pooling.max_seq_length if self.pooling else None
        if self.family is ROBERTA:
            self.first_position = (self.pad_token_id or 0) + 1
        elif self.model_type == "mpnet":
            self.first_position = 2
        ropes = self.ropes.values()
        if all(rope.rope_type in ("linear", "yarn") and rope.factor for rope in ropes):
            # Operators add such a rope, and leave max_position_embeddings as it was.
            reach = min(int((rope.factor or 1) * rope.original_max_position_embeddings) for rope in ropes)
            self.usual_context = self.usual_context or self.max_position_embeddings
            self.max_position_embeddings = max(self.max_position_embeddings, reach)
        if self.num_attention_heads % self.num_key_value_heads or self.head_dim % 2:
            raise ValueError("num_key_value_heads must divide num_attention_heads, and head_dim must be even")
        if min(len(self.layer_types), len(self.no_rope_layers)) < self.num_hidden_layers:
            raise ValueError("layer_types and no_rope_layers must have an entry for each layer")
        if 0 < self.num_local_experts < self.num_experts_per_tok:
            raise ValueError("num_experts_per_tok is more than there are experts")
        if not self.is_causal and (self.sliding_window or not self.pooling):
            raise ValueError("a model that reads its input both ways can neither generate nor have a sliding window")
        for rope in ropes:
            pairs, is_long = int(self.head_dim * rope.partial_rotary_factor) / 2, rope.rope_type == "longrope"
            counts = [len(rope.short_factor), len(rope.long_factor)] * is_long + [sum(rope.mrope_section) or int(pairs)]
            if set(counts) != {pairs}:
                raise ValueError(f"the rope's dimensions, factors and sections must all make {pairs:g} whole pairs")
        return self


@dataclass(frozen=True)
class FallbackConfig:
    """A model for transformers to run."""

    reason: str
    model_type: str
    has_code: bool  # of its own
    pooling: None = None


def read_config(
    folder: Path, task: Task = "auto", mode: Mode | None = None, impl: str = "auto"
) -> ModelConfig | FallbackConfig:
    raw = read_json(folder / "config.json")
    read_quantization(folder)  # refuses what cannot be expanded
    text = raw
    if (usual := WITH_MEDIA_ENCODERS.get(str(raw.get("model_type")))) is not None:
        text = usual | (raw.get("text_config") or raw)
    family = FAMILIES.get(str(text.get("model_type")))
    pooling_config = read_pooling_config(folder, task, mode, bool(family and family.is_encoder))
    reason = f"model type {text.get('model_type')!r} is not one of tokenloom's own families"
    if impl == "transformers":
        reason = "--model-impl is transformers"
    elif family:
        try:
            values = _values(text, family) | {"pooling": pooling_config, "has_media_encoders": text is not raw}
            config = ModelConfig.model_validate(values)
            if (config.hidden_act == "gelu") == family.is_encoder:
                return config
            reason = f"`hidden_act` is {config.hidden_act!r}"
        except ValidationError as error:
            if error.errors()[0]["type"] not in _UNSUPPORTED:
                raise StartupError(f"Cannot serve this config.json:{describe_problem(error)}") from None
            reason = describe_problem(error).strip()
        except (TypeError, LookupError, ArithmeticError, AttributeError) as error:
            raise StartupError(f"Cannot serve this config.json: its layers or rope make no sense ({error!r})") from None
    if pooling_config or (family and family.is_encoder):
        raise StartupError(
            f"Cannot serve this config.json for the task {pooling_config.task if pooling_config else task}: {reason}"
        )
    return FallbackConfig(reason, str(raw.get("model_type")), "auto_map" in raw)


def _values(raw: Values, family: Family) -> Values:
    """As transformers' class for the family would settle them, in any of the spellings that it has had."""
    keys = COMMON_KEYS | family.keys
    given = {key: raw.get(key, usual) for key, usual in keys.items()}
    values = {family.renames.get(key, key): value for key, value in given.items() if value is not None}
    values["unused_keys"] = [key for key in raw if key not in keys and not _is_harmless(key, raw, family)]
    values |= {"model_type": raw["model_type"], "is_encoder": family.is_encoder}
    if family.is_encoder or values.get("use_bidirectional_attention"):
        values["is_causal"] = False
    if not values.get("use_sliding_window", True):
        values.pop("sliding_window", None)
    layers = range(min(int(values.get("num_hidden_layers", 0)), 10_000))
    interval = values.get("no_rope_layer_interval", len(layers) + 1)
    values.setdefault("no_rope_layers", [(layer + 1) % interval > 0 for layer in layers])
    slides = [values.get("sliding_window") and family.slides(values, layer) for layer in layers]
    values.setdefault("layer_types", ["sliding_attention" if each else "full_attention" for each in slides])
    values["ropes"] = {kind: _rope(values, kind) for kind in ("full_attention", "sliding_attention")}
    # transformers does not apply it either.
    values["unused_keys"] += {"attn_factor" for rope in values["ropes"].values() if rope.pop("attn_factor", None)}
    return values


def _is_harmless(key: str, raw: Values, family: Family) -> bool:
    """Whether the model is what this key says, although its family does not read the key."""
    if key == "max_window_layers" and not raw.get("use_sliding_window"):
        return True
    if key == "use_qk_norm":
        return bool(raw[key]) == family.has_head_norm
    return not raw[key] or bool(HARMLESS.fullmatch(key))


def _rope(values: Values, kind: str) -> dict[str, Any]:
    """transformers 5 writes rope_parameters; earlier versions spread them over the top level and rope_scaling."""
    parameters, scaling = values.get("rope_parameters", {}), values.get("rope_scaling")
    rope: Values = {
        key: values[key] for key in ("rope_theta", "partial_rotary_factor", "mrope_section") if key in values
    }
    if "rope_local_base_freq" not in values:
        rope |= {key: value for key, value in parameters.items() if key == "rope_theta"} | (scaling or parameters)
    elif kind == "sliding_attention":
        rope |= {"rope_theta": values["rope_local_base_freq"]} | (parameters.get(kind) or {})
    else:
        rope |= (parameters.get(kind) or {}) | (scaling or {})
    rope = {key: value for key, value in rope.items() if value is not None}
    rope.setdefault("rope_type", rope.pop("type", "default"))
    if values["model_type"] == "phi3" and rope["rope_type"] in ("su", "yarn"):
        rope["rope_type"] = "longrope"
    original = "original_max_position_embeddings"
    return rope | {original: values.get(original) or rope.get(original) or values.get("max_position_embeddings")}
