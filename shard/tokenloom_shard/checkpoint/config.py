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
from tokenloom_shard.checkpoint.families import FAMILIES, WITH_MEDIA_ENCODERS
from tokenloom_shard.checkpoint.families.bert import MPNET, ROBERTA
from tokenloom_shard.checkpoint.families.gemma import GEMMA4_IMAGE_TOKENS
from tokenloom_shard.checkpoint.families.qwen import count_deepstack_layers
from tokenloom_shard.checkpoint.family import Family, Values
from tokenloom_shard.checkpoint.mechanisms.attention import AttentionConfig
from tokenloom_shard.checkpoint.mechanisms.latent import LatentConfig
from tokenloom_shard.checkpoint.mechanisms.mixture import MixtureConfig
from tokenloom_shard.checkpoint.mechanisms.prediction import PredictionConfig
from tokenloom_shard.checkpoint.mechanisms.recurrent import RecurrentConfig
from tokenloom_shard.checkpoint.mechanisms.scan import ScanConfig
from tokenloom_shard.checkpoint.quantization_config import read_quantization
from tokenloom_shard.checkpoint.rope import Rope
from tokenloom_shard.settings import CacheDtype
from tokenloom_text.files import describe_problem, is_from_gguf, read_json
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
    num_deepstack_layers: int = 0  # the first layers, after each of which an image's tokens gain more of its features
    bidirectional_image_tokens: int = 0  # of a usual image, if they all see each other and so must fit in one step
    # The operator sets this, and no file does. It says nothing of the weights, so their fingerprint leaves it out.
    kv_cache_dtype: Annotated[CacheDtype, Field(repr=False)] = "auto"

    @property
    def embedding_size(self) -> int:
        """The numbers that stand in for one token of an image."""
        return self.hidden_size * (1 + self.num_deepstack_layers)


class ModelConfig(
    NetworkConfig, AttentionConfig, LatentConfig, RecurrentConfig, ScanConfig, MixtureConfig, PredictionConfig
):
    """The config of a model that our own code runs. Fields have the names that transformers gives them."""

    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: int = Field(0, ge=0)
    head_dim: int = Field(0, ge=0)
    hidden_act: Literal["silu", "swish", "gelu", "gelu_pytorch_tanh", "gelu_new", "relu2"] = "silu"
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    mlp_bias: bool = False
    use_double_wide_mlp: bool = False  # in the layers that read another's cache
    layer_types: list[Annotated[str, BeforeValidator(_check_layer_type)]]
    no_rope_layers: list[bool]  # despite the name, True means that the layer has rope
    ropes: dict[str, Rope]  # by layer type
    has_media_encoders: bool = False
    unused_keys: Annotated[list[str], Field(repr=False)] = []
    # Scales and caps.
    embedding_multiplier: float = 1
    residual_multiplier: float = 1
    logits_scaling: PositiveFloat = 1
    final_logit_softcapping: float = Field(0, ge=0)
    # Inputs that join the residual stream after the first layer.
    hidden_size_per_layer_input: int = Field(0, ge=0)
    vocab_size_per_layer_input: int = Field(0, ge=0)
    # Encoders.
    layer_norm_eps: float = 1e-12
    type_vocab_size: int = 0
    position_embedding_type: Literal["absolute"] = "absolute"
    relative_attention_num_buckets: Literal[32] = 32
    is_decoder: Literal[False] = False

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]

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
        if not self.head_dim:
            raise ValueError("hidden_size is less than num_attention_heads")
        if min(len(self.layer_types), len(self.no_rope_layers)) < self.num_hidden_layers:
            raise ValueError("layer_types and no_rope_layers must have an entry for each layer")
        if 0 < self.num_local_experts < self.num_experts_per_tok:
            raise ValueError("num_experts_per_tok is more than there are experts")
        if not self.is_causal and (self.sliding_window or not self.pooling):
            raise ValueError("a model that reads its input both ways can neither generate nor have a sliding window")
        if not any(self.family.mixers[layer_type] for layer_type in self.layer_types[: self.num_hidden_layers]):
            raise ValueError("no layer has attention or a recurrence")
        if self.hidden_size_per_layer_input:
            self._check_per_layer_tables()
        for rope in self.ropes.values():
            rope.check_fits(self.head_dim)

    def _check_per_layer_tables(self) -> None:
        if self.vocab_size_per_layer_input < self.vocab_size:
            raise ValueError("vocab_size_per_layer_input is less than vocab_size")
        if (self.pad_token_id or 0) not in range(self.vocab_size):  # the tokens of images take its row
            raise ValueError("pad_token_id is not in the vocabulary")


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
    text_config = _text_config(raw, model_type)
    family = FAMILIES.get(str(text_config.get("model_type")))
    is_encoder = family is not None and family.is_encoder
    pooling = read_pooling_config(folder, task, mode, is_encoder)

    if impl == "transformers":
        reason = "--model-impl is transformers"
    elif family is None:
        reason = f"model type {text_config.get('model_type')!r} is not one of tokenloom's own families"
    else:
        try:
            return _validate(text_config, family, pooling, raw)
        except _UnsupportedError as error:
            reason = str(error)

    if pooling or is_encoder:  # transformers is used only to generate
        raise StartupError(f"Cannot serve this config.json for the task {pooling.task if pooling else task}: {reason}")
    if is_from_gguf(folder):
        raise StartupError(f"Only tokenloom's own code runs GGUF files, but {reason}. Serve the model's safetensors")
    return FallbackConfig(reason, model_type, has_code="auto_map" in raw)


def _text_config(checkpoint: Values, model_type: str) -> Values:
    """Give the part of config.json that describes the decoder. Without media encoders, that is all of it."""
    if model_type not in WITH_MEDIA_ENCODERS:
        return checkpoint
    given = checkpoint.get("text_config") or checkpoint
    if not isinstance(given, dict):
        raise StartupError("Cannot serve this config.json: its `text_config` is not an object")
    return WITH_MEDIA_ENCODERS[model_type] | given


def _media_values(checkpoint: Values, text_values: Values) -> Values:
    """Give what the decoder must know of a checkpoint's media encoders, from all of config.json."""
    if checkpoint.get("model_type") not in WITH_MEDIA_ENCODERS:
        return {}
    values: Values = {"has_media_encoders": True, "num_deepstack_layers": count_deepstack_layers(checkpoint)}
    if text_values.get("use_bidirectional_attention") == "vision":
        values["bidirectional_image_tokens"] = checkpoint.get("vision_soft_tokens_per_image") or GEMMA4_IMAGE_TOKENS
    return values


def _validate(text_config: Values, family: Family, pooling: PoolingConfig | None, checkpoint: Values) -> ModelConfig:
    try:
        values = settle_values(text_config, family)
        values |= _media_values(checkpoint, values) | {"pooling": pooling}
        config = ModelConfig.model_validate(values)
    except ValidationError as error:
        if error.errors()[0]["type"] in _UNSUPPORTED:
            raise _UnsupportedError(describe_problem(error).strip()) from None
        raise StartupError(f"Cannot serve this config.json:{describe_problem(error)}") from None
    except (TypeError, ValueError, LookupError, ArithmeticError, AttributeError) as error:
        raise StartupError(f"Cannot serve this config.json: its layers or rope make no sense ({error!r})") from None

    # The encoder's MLP has only the exact GELU, and the decoder's gates have only the others.
    has_exact_gelu = config.hidden_act == "gelu"
    if has_exact_gelu != family.is_encoder:
        raise _UnsupportedError(f"`hidden_act` is {config.hidden_act!r}")
    # LFM2.5's embedders keep their family's `model_type` and keys, and only their own code lifts the causal mask.
    architectures = checkpoint.get("architectures")
    if config.is_causal and "Bidirectional" in str(architectures):
        raise _UnsupportedError(f"`architectures` is {architectures}, whose own code reads its input both ways")
    return config
