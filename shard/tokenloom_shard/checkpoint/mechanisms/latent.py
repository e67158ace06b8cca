"""What config.json and a family can say about latent attention."""

from dataclasses import dataclass

from pydantic import BaseModel, Field, PositiveInt


class LatentConfig(BaseModel):
    """The fields of `ModelConfig` for latent attention. Its `head_dim` is the width of the rotary key."""

    kv_lora_rank: PositiveInt = 512  # the width of a token's latent
    q_lora_rank: int = Field(0, ge=0)  # of the one that queries are made from; 0 if they come straight from the input
    qk_nope_head_dim: int = Field(128, gt=0, multiple_of=2)  # the dimensions of a head that are not rotated
    v_head_dim: PositiveInt = 128
    rope_interleave: bool = True


@dataclass(frozen=True)
class LatentStyle:
    """What all models of a family have in common."""

    norm_epsilon: float = 1e-6  # of the norms of both latents, whatever `rms_norm_eps` says
    # The names of tensors, as in `TensorNames`.
    kv_down: str = "self_attn.kv_a_proj_with_mqa"
    kv_norm: str = "self_attn.kv_a_layernorm"
    kv_up: str = "self_attn.kv_b_proj"
    query_down: str = "self_attn.q_a_proj"
    query_norm: str = "self_attn.q_a_layernorm"
    query_up: str = "self_attn.q_b_proj"
    query: str = "self_attn.q_proj"  # in place of the three before
