"""`config.json`, reduced to the switches of our decoder and our encoder, or to the reason why they cannot run it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic_core import PydanticKnownError

from tokenloom_proto.errors import StartupError
from tokenloom_shard.checkpoint.config_keys import settle_values
from tokenloom_shard.checkpoint.families import FAMILIES, MPNET, ROBERTA, WITH_MEDIA_ENCODERS
from tokenloom_shard.checkpoint.family import Family, Values
from tokenloom_shard.checkpoint.quantization_config import read_quantization
from tokenloom_shard.checkpoint.rope import Rope
from tokenloom_text.files import describe_problem, read_json
from tokenloom_text.pooling_config import Mode, PoolingConfig, Task, read_pooling_config

# These errors of pydantic's mean a feature that we lack, and transformers may have. Others mean a broken config.
_UNSUPPORTED = ("literal_error", "extra_forbidden")


def _check_layer_type(layer_type: object, info: ValidationInfo) -> object:
    """Accept the types of layer for which the model's family names a mixer."""
    known = list(FAMILIES[info.data["model_type"]].mixers)
    if layer_type not in known:
        raise PydanticKnownError("literal_error", {"expected": " or ".join(map(repr, known))})
    return layer_type


class NetworkConfig(BaseModel):
    """What the engine must know of any model, whether our code or that of transformers runs it."""

    model_type: str
    pooling: PoolingConfig | None = None  # None if the model generates
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    max_position_embeddings: PositiveInt
    usual_context: int | None = None  # the context that is served unless the operator asks for more
    first_position: int = 0  # the row of an encoder's position embeddings that a text starts at
    is_causal: bool = True  # if not, a prompt must be computed in one step
    is_encoder: bool = False
    is_encoder_decoder: bool = False
    pad_token_id: int | None = None


class ModelConfig(NetworkConfig):
    """The config of a model that our own code runs. Fields have the names that transformers gives them."""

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
    layer_types: list[Annotated[str, BeforeValidator(_check_layer_type)]]
    no_rope_layers: list[bool]  # despite the name, True means that the layer has rope
    ropes: dict[str, Rope]  # by layer type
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
    # Mixtures of experts.
    num_local_experts: int = Field(0, ge=0, le=4096)
    num_experts_per_tok: PositiveInt = 1
    moe_intermediate_size: int = 0
    norm_topk_prob: bool = True
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] = []
    # Encoders.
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
        self._settle_positions()
        self._check_consistent()
        return self

    def _settle_positions(self) -> None:
        # These count positions from after their padding token, which in MPNet is always 1.
        if self.family is ROBERTA:
            self.first_position = (self.pad_token_id or 0) + 1
        elif self.family is MPNET:
            self.first_position = 2

        self.usual_context = self.pooling.max_seq_length if self.pooling else None
        stretched = [rope.stretched_context for rope in self.ropes.values() if rope.stretched_context is not None]
        if len(stretched) == len(self.ropes):
            # Operators add such a rope, and leave max_position_embeddings as it was.
            self.usual_context = self.usual_context or self.max_position_embeddings
            self.max_position_embeddings = max(self.max_position_embeddings, min(stretched))

    def _check_consistent(self) -> None:
        if self.num_attention_heads % self.num_key_value_heads or self.head_dim % 2:
            raise ValueError("num_key_value_heads must divide num_attention_heads, and head_dim must be even")
        if min(len(self.layer_types), len(self.no_rope_layers)) < self.num_hidden_layers:
            raise ValueError("layer_types and no_rope_layers must have an entry for each layer")
        if 0 < self.num_local_experts < self.num_experts_per_tok:
            raise ValueError("num_experts_per_tok is more than there are experts")
        if not self.is_causal and (self.sliding_window or not self.pooling):
            raise ValueError("a model that reads its input both ways can neither generate nor have a sliding window")
        for rope in self.ropes.values():
            rope.check_fits(self.head_dim)


@dataclass(frozen=True)
class FallbackConfig:
    """The little that is known of a model for transformers to run, before transformers is imported."""

    reason: str  # why our own code does not run it
    model_type: str
    has_code: bool  # whether its repository brings Python code
    pooling: None = None


class _UnsupportedError(Exception):
    """A config makes sense, but our own code cannot run it. The message says why."""


def read_config(
    folder: Path, task: Task = "auto", mode: Mode | None = None, impl: str = "auto"
) -> ModelConfig | FallbackConfig:
    """Decide whose code runs a model, or raise `StartupError` if none can.

    The other arguments are the values of --task, --pooling and --model-impl.
    """
    raw = read_json(folder / "config.json")
    read_quantization(folder)  # refuses what cannot be expanded
    model_type = str(raw.get("model_type"))
    has_media_encoders = model_type in WITH_MEDIA_ENCODERS
    text_config = raw
    if has_media_encoders:
        text_config = WITH_MEDIA_ENCODERS[model_type] | (raw.get("text_config") or raw)
    family = FAMILIES.get(str(text_config.get("model_type")))
    is_encoder = family is not None and family.is_encoder
    pooling = read_pooling_config(folder, task, mode, is_encoder)

    if impl == "transformers":
        reason = "--model-impl is transformers"
    elif family is None:
        reason = f"model type {text_config.get('model_type')!r} is not one of tokenloom's own families"
    else:
        try:
            return _validate(text_config, family, pooling, has_media_encoders)
        except _UnsupportedError as error:
            reason = str(error)

    if pooling or is_encoder:  # transformers is used only to generate
        raise StartupError(f"Cannot serve this config.json for the task {pooling.task if pooling else task}: {reason}")
    return FallbackConfig(reason, model_type, has_code="auto_map" in raw)


def _validate(raw: Values, family: Family, pooling: PoolingConfig | None, has_media_encoders: bool) -> ModelConfig:
    try:
        values = settle_values(raw, family) | {"pooling": pooling, "has_media_encoders": has_media_encoders}
        config = ModelConfig.model_validate(values)
    except ValidationError as error:
        if error.errors()[0]["type"] in _UNSUPPORTED:
            raise _UnsupportedError(describe_problem(error).strip()) from None
        raise StartupError(f"Cannot serve this config.json:{describe_problem(error)}") from None
    except (TypeError, LookupError, ArithmeticError, AttributeError) as error:
        raise StartupError(f"Cannot serve this config.json: its layers or rope make no sense ({error!r})") from None

    # The encoder's MLP has only the exact GELU, and the decoder's gates have only the others.
    has_exact_gelu = config.hidden_act == "gelu"
    if has_exact_gelu != family.is_encoder:
        raise _UnsupportedError(f"`hidden_act` is {config.hidden_act!r}")
    return config
