"""What config.json and a family can say about Mamba-2."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, NonNegativeFloat, PositiveInt, model_validator

# The makers' own files have these names for two types of layer.
OLDER_LAYER_TYPES = {"mamba": "linear_attention", "attention": "full_attention"}


def _untag(number: object) -> object:
    """JSON has no infinity, so transformers writes {"__float__": "Infinity"}."""
    return number.get("__float__") if isinstance(number, dict) else number


StepLimit = Annotated[NonNegativeFloat, BeforeValidator(_untag)]


class ScanConfig(BaseModel):
    """The fields of `ModelConfig` for Mamba-2. They have Nemotron-H's names."""

    mamba_num_heads: PositiveInt = 1
    mamba_head_dim: PositiveInt = 1
    n_groups: PositiveInt = 1  # of heads that share a B and a C, and are normed together
    ssm_state_size: PositiveInt = 1
    time_step_limit: tuple[StepLimit, StepLimit] = (0, math.inf)
    use_bias: bool = False  # in the two projections
    # Of the convolution.
    conv_kernel: int = Field(4, ge=2)
    use_conv_bias: bool = True
    mamba_hidden_act: Literal["silu", "swish"] = "silu"

    @model_validator(mode="after")
    def _check_scan(self) -> Self:
        if self.mamba_num_heads % self.n_groups:
            raise ValueError("the groups of a Mamba layer must divide its heads")
        if self.time_step_limit[0] > self.time_step_limit[1]:
            raise ValueError("time_step_limit must give the lower limit first")
        return self


@dataclass(frozen=True)
class ScanStyle:
    """What all models of a family have in common."""

    module: str = "mamba"  # the name within a layer that the mixer's tensors follow
