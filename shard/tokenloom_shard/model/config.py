"""`config.json`, reduced to the switches of our one decoder. What it cannot honour is refused."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, PositiveFloat, PositiveInt, ValidationError, model_validator

from tokenloom_proto.errors import StartupError
from tokenloom_text.files import read_json


@dataclass(frozen=True)
class Family:
    has_window: bool = False
    defaults: dict[str, Any] = field(default_factory=dict)  # where transformers' differ from Llama's


FAMILIES = {
    "llama": Family(),
    "mistral": Family(True, {"sliding_window": 4096, "num_key_value_heads": 8, "max_position_embeddings": 131072}),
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
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: int = 0
    head_dim: int = 0
    max_position_embeddings: PositiveInt = 2048
    hidden_act: Literal["silu"] = "silu"
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: int = 0
    rope: Rope

    @model_validator(mode="after")
    def _complete(self) -> Self:
        self.num_key_value_heads = self.num_key_value_heads or self.num_attention_heads
        self.head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        if self.num_attention_heads % self.num_key_value_heads or self.head_dim % 2:
            raise ValueError("num_key_value_heads must divide num_attention_heads, and head_dim must be even")
        return self


def read_config(folder: Path) -> ModelConfig:
    raw = read_json(folder / "config.json")
    family = FAMILIES.get(str(raw.get("model_type")))
    if family is None:
        raise StartupError(f"Model type {raw.get('model_type')!r} is not supported; these are: {', '.join(FAMILIES)}")
    if raw.get("quantization_config"):
        raise StartupError("config.json has a quantization_config, and quantised checkpoints are not supported")
    values = {key: value for key, value in (family.defaults | raw).items() if value is not None}
    if not family.has_window:
        values.pop("sliding_window", None)
    # transformers 5 writes rope_parameters; earlier versions spread them over the top level and rope_scaling.
    rope = values | (values.get("rope_scaling") or values.get("rope_parameters") or {})
    values["rope"] = {"rope_type": rope.get("type", "default")} | rope
    try:
        return ModelConfig.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        got = f", got {first['input']!r}" if first["loc"] and first["type"] != "missing" else ""
        where = "".join(f" `{name}`" for name in first["loc"][-1:])
        raise StartupError(f"Cannot serve this config.json:{where} {first['msg']}{got}") from None
