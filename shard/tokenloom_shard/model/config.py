"""`config.json`, reduced to the switches of our decoder and our encoder. What it cannot honour is refused."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, PositiveFloat, PositiveInt, ValidationError, model_validator

from tokenloom_proto.errors import StartupError
from tokenloom_shard.model.quantization import read_quantization
from tokenloom_text.files import describe_problem, read_json
from tokenloom_text.recipe import Mode, Recipe, Task, read_recipe


@dataclass(frozen=True)
class Family:
    has_window: bool = False
    defaults: dict[str, Any] = field(default_factory=dict)  # where transformers' differ from Llama's
    is_encoder: bool = False
    renames: dict[str, str] = field(default_factory=dict)  # our names for its keys
    classifier: tuple[str, ...] = ("score",)  # the last layer, perhaps after another and its activation


_BERT = {"hidden_act": "gelu", "max_position_embeddings": 512, "type_vocab_size": 2}
_ROBERTA_HEAD = ("classifier.dense", "tanh", "classifier.out_proj")
_ROBERTA = Family(defaults=_BERT | {"pad_token_id": 1}, is_encoder=True, classifier=_ROBERTA_HEAD)

FAMILIES = {
    "llama": Family(),
    "mistral": Family(True, {"sliding_window": 4096, "num_key_value_heads": 8, "max_position_embeddings": 131072}),
    "bert": Family(defaults=_BERT, is_encoder=True, classifier=("pooler.dense", "tanh", "classifier")),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "camembert": _ROBERTA,
    "mpnet": Family(defaults=_BERT | {"type_vocab_size": 0}, is_encoder=True, classifier=_ROBERTA_HEAD),
    "distilbert": Family(
        defaults=_BERT | {"type_vocab_size": 0},
        is_encoder=True,
        renames={
            "dim": "hidden_size",
            "hidden_dim": "intermediate_size",
            "n_layers": "num_hidden_layers",
            "n_heads": "num_attention_heads",
            "activation": "hidden_act",
        },
        classifier=("pre_classifier", "relu", "classifier"),
    ),
}


class Rope(BaseModel):
    rope_type: Literal["default", "linear", "llama3"] = "default"
    rope_theta: PositiveFloat = 10000
    partial_rotary_factor: Literal[1] = 1
    factor: PositiveFloat = 1
    low_freq_factor: PositiveFloat = 1
    high_freq_factor: PositiveFloat = 4
    original_max_position_embeddings: PositiveInt | None = None


class ModelConfig(BaseModel):
    model_type: str
    recipe: Recipe | None = None  # if it pools
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: int = 0
    head_dim: int = 0
    max_position_embeddings: PositiveInt = 2048
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: int = 0
    rope: Rope
    is_causal: bool = True
    pad_token_id: int | None = None
    # Of encoders.
    layer_norm_eps: float = 1e-12
    type_vocab_size: int = 0
    position_embedding_type: Literal["absolute"] = "absolute"
    relative_attention_num_buckets: Literal[32] = 32

    @property
    def is_encoder(self) -> bool:
        return FAMILIES[self.model_type].is_encoder

    @property
    def first_position(self) -> int:
        """The row of an encoder's position embeddings that a text starts at."""
        is_roberta = FAMILIES[self.model_type] is _ROBERTA
        return (self.pad_token_id or 0) + 1 if is_roberta else 2 if self.model_type == "mpnet" else 0

    @model_validator(mode="after")
    def _complete(self) -> Self:
        self.num_key_value_heads = self.num_key_value_heads or self.num_attention_heads
        self.head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        if self.num_attention_heads % self.num_key_value_heads or self.head_dim % 2:
            raise ValueError("num_key_value_heads must divide num_attention_heads, and head_dim must be even")
        if self.hidden_act != (expected := "gelu" if self.is_encoder else "silu"):
            raise ValueError(f"`hidden_act` must be {expected}, got {self.hidden_act!r}")
        if not self.is_causal and (self.sliding_window or not self.recipe):
            raise ValueError("a model that reads its input both ways can neither generate nor have a sliding window")
        return self


def read_config(folder: Path, task: Task = "auto", mode: Mode | None = None) -> ModelConfig:
    raw = read_json(folder / "config.json")
    raw = {"model_type": "llama"} | raw["text_config"] if "text_config" in raw else raw
    family = FAMILIES.get(str(raw.get("model_type")))
    if family is None:
        raise StartupError(f"Model type {raw.get('model_type')!r} is not supported; these are: {', '.join(FAMILIES)}")
    read_quantization(folder)
    given = family.defaults | {family.renames.get(key, key): value for key, value in raw.items()}
    values = {key: value for key, value in given.items() if value is not None}
    values["recipe"] = read_recipe(folder, task, mode, family.is_encoder)
    if family.is_encoder:
        if raw.get("is_decoder"):
            raise StartupError("Cannot serve this config.json: an encoder with `is_decoder` is not supported")
        values["is_causal"] = False
    if not family.has_window:
        values.pop("sliding_window", None)
    # transformers 5 writes rope_parameters; earlier versions spread them over the top level and rope_scaling.
    rope = values | (values.get("rope_scaling") or values.get("rope_parameters") or {})
    values["rope"] = {"rope_type": rope.get("type", "default")} | rope
    try:
        return ModelConfig.model_validate(values)
    except ValidationError as error:
        raise StartupError(f"Cannot serve this config.json:{describe_problem(error)}") from None
