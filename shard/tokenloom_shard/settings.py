"""What an operator can set on a shard. The launcher makes a flag and a variable of each field, so no torch here."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt


class ShardSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto", description="Type of the weights and the cache. auto: as the checkpoint stores them."
    )
    kernels: Literal["auto", "avx512", "avx2", "portable", "torch"] = Field(
        "auto", description="Which kernels to run. auto: the fastest that this machine has."
    )
    num_threads: PositiveInt | None = Field(
        None, description="CPU threads for the model. Default: the cores that affinity and container quota allow."
    )
    max_total_tokens: int | None = Field(
        None, ge=2, description="Most prompt plus new tokens in a sequence. Default: what the model and cache hold."
    )
    max_batch_size: PositiveInt = Field(128, description="Most sequences in one step.")
    max_batch_prefill_tokens: PositiveInt | None = Field(
        None, description="Most prompt tokens in one step; longer prompts take several. Default: 256."
    )
    max_batch_total_tokens: PositiveInt | None = Field(
        None, description="Most tokens in the key/value cache. Default: what fits in half of the free memory."
    )
    prefix_caching: bool = Field(True, description="Reuse the keys and values of prefixes that were seen before.")
