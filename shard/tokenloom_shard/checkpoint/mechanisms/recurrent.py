"""What config.json and a family can say about short convolutions and the delta rule."""

from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, PositiveInt, model_validator

MAX_HEAD_DIM = 512  # the kernels hold a head's state on the stack, or a block of it in registers
MAX_TAPS = 64


class RecurrentConfig(BaseModel):
    """The fields of `ModelConfig` for short convolutions and the delta rule."""

    # The gated delta rule, and the convolution before it.
    linear_num_key_heads: PositiveInt = 1
    linear_num_value_heads: PositiveInt = 1
    linear_key_head_dim: int = Field(1, gt=0, le=MAX_HEAD_DIM)
    linear_value_head_dim: int = Field(1, gt=0, le=MAX_HEAD_DIM)
    linear_conv_kernel_dim: int = Field(4, gt=1, le=MAX_TAPS)
    output_gate_type: Literal["silu", "swish", "sigmoid"] = "silu"
    # The convolution that is a mixer by itself.
    conv_kernel_size: int = Field(3, gt=1, le=MAX_TAPS)
    conv_bias: bool = False  # also of its projections

    @model_validator(mode="before")
    @classmethod
    def _check_causal(cls, values: dict[str, Any]) -> dict[str, Any]:
        if not values.get("is_causal", True) and {"linear_attention", "conv"} & set(values["layer_types"]):
            raise ValueError("a model with recurrent layers cannot read its input both ways")
        return values

    @model_validator(mode="after")
    def _check_linear_heads(self) -> Self:
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_key_heads must divide linear_num_value_heads")
        return self


@dataclass(frozen=True)
class RecurrentStyle:
    """What all models of a family have in common."""

    # Whether the delta rule's projections are stored as `in_proj_qkvz` and `in_proj_ba`, key head after key head.
    groups_projections: bool = False
