"""What config.json and a family can say about mixtures of experts."""

from dataclasses import dataclass
from typing import Literal, Self

from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator


class MixtureConfig(BaseModel):
    """The fields of `ModelConfig` for mixtures of experts."""

    # Which layers have experts.
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] = []
    first_k_dense_replace: NonNegativeInt = 0  # so many of the first layers are dense
    moe_layer_freq: Literal[1] = 1
    # The experts.
    num_local_experts: int = Field(0, ge=0, le=4096)
    moe_intermediate_size: NonNegativeInt = 0
    moe_latent_size: NonNegativeInt = 0  # the width that rows are projected to for the experts; 0: they are not
    swiglu_limit: PositiveFloat | None = None  # if set, gates are clamped as in gpt-oss
    swiglu_alpha: PositiveFloat = 1
    # The shared expert, which every row takes. Either of these gives its width.
    shared_expert_intermediate_size: NonNegativeInt = 0
    n_shared_experts: NonNegativeInt = 0
    # The router.
    num_experts_per_tok: PositiveInt = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: PositiveFloat = 1
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1  # the groups from which a row may choose
    use_expert_bias: bool = True  # whether the family's correction bias, if it has one, is stored
    # A family that reads these routes in no other way.
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"

    @property
    def shared_expert_size(self) -> int:
        """The intermediate width of the shared expert, or 0 if there is none. Several are stored as one wide one."""
        return self.shared_expert_intermediate_size or self.n_shared_experts * self.moe_intermediate_size

    def has_experts(self, layer: int) -> bool:
        if layer < self.first_k_dense_replace or layer in self.mlp_only_layers:
            return False
        return self.num_local_experts > 0 and (layer + 1) % self.decoder_sparse_step == 0

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        if not self.num_local_experts or self.topk_group == self.n_group:  # every expert can be chosen
            return self
        if self.topk_group > self.n_group:
            raise ValueError("topk_group is more than n_group")
        group_size, left_over = divmod(self.num_local_experts, self.n_group)
        if left_over or group_size < 2:
            raise ValueError("n_group must divide the experts into equal groups of two or more")
        if self.topk_group * group_size < self.num_experts_per_tok:
            raise ValueError("num_experts_per_tok is more than topk_group groups have experts")
        return self


@dataclass(frozen=True)
class MixtureStyle:
    """What all models of a family have in common. Layers are named as in `TensorNames`."""

    router: str = "mlp.gate"
    scoring: Literal["softmax", "sigmoid"] = "softmax"  # what turns the router's scores into the experts' weights
    normalizing_epsilon: float = 0  # added to the sum of the chosen sigmoids, before dividing by it
    has_float32_router: bool = False  # its weight is never rounded to --dtype
    # These two are the whole names of vectors within a layer, with a number for each expert.
    correction_bias: str | None = None  # added to the sigmoids, but only for choosing
    expert_scales: str | None = None

    # An expert's own names follow `{experts}.{index}.`. One without a gate has one name in `expert_gate_up`.
    experts: str = "mlp.experts"
    expert_gate_up: tuple[str, ...] = ("gate_proj", "up_proj")
    expert_down: str = "down_proj"
    has_biases: bool = False  # in the router and in every expert
    # To `moe_latent_size`, and back.
    latent_projections: tuple[str, str] = ("mlp.fc1_latent_proj", "mlp.fc2_latent_proj")

    shared_up: tuple[str, ...] = ("mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj")
    shared_down: str = "mlp.shared_experts.down_proj"
    shared_gate: str | None = None  # a layer with one output, whose sigmoid weighs the shared expert


DEEPSEEK_MIXTURE = MixtureStyle(
    scoring="sigmoid",
    normalizing_epsilon=1e-20,
    has_float32_router=True,
    correction_bias="mlp.gate.e_score_correction_bias",
)

QWEN_SHARED_MIXTURE = MixtureStyle(
    shared_up=("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"),
    shared_down="mlp.shared_expert.down_proj",
    shared_gate="mlp.shared_expert_gate",
)
