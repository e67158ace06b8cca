"""What an operator can set on a shard. The launcher makes a flag and a variable of each field, so no torch here."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, FilePath, PositiveInt

from tokenloom_proto.settings import SharedSettings
from tokenloom_text.pooling_config import Mode, Task

MOST_DRAFTS = 64
USUAL_DRAFTS = 4  # with a draft model or a prediction head
DISK_CACHE_BUFFER_BYTES = 160 * 2**20  # of the host's memory, for a rank's pages on their way to or from the disk
DISK_CACHE_STOP_S = 10  # the longest that a shard which is stopping goes on writing them

Quantize = Literal[
    "int8", "int4", "gptq", "awq", "fp8", "fbgemm_fp8", "compressed-tensors", "mxfp4", "modelopt", "gguf"
]
CacheDtype = Literal["auto", "int8", "fp8"]


class ShardSettings(BaseModel):
    """Which model code runs, on what hardware, and within what limits."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    task: Task = Field("auto", description="What to use the model for. auto: as its files say.")
    pooling: Mode | None = Field(None, description="How to pool an embedding. Default: as the model's files say.")
    model_impl: Literal["auto", "transformers"] = Field(
        "auto", description="Whose code runs the model. auto: tokenloom's if it has the family."
    )
    trust_remote_code: bool = Field(False, description="Download and run Python code that comes with the model.")
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="auto: cuda if there is a GPU.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto",
        description="Type of the weights, and by default of the cache. auto: as stored; bfloat16 if quantised GGUF.",
    )
    kv_cache_dtype: CacheDtype = Field(
        "auto", description="int8 or fp8: cache keys and values in 8 bits, for nearly twice the tokens. auto: --dtype."
    )
    quantize: Quantize | None = Field(
        None, description="int8 or int4: quantise the weights at load. The others insist on such a checkpoint."
    )
    kernels: Literal[
        "auto", "avx512", "avx512vnni", "avx512f", "avxvnni", "avx2", "dotprod", "portable", "triton", "torch"
    ] = Field("auto", description="Which kernels to run. auto: the fastest that this machine has.")
    num_threads: PositiveInt | None = Field(
        None, description="CPU threads, over all shards. Default: the cores that affinity and quota allow."
    )
    numa_bind: bool = Field(True, description="With several memory nodes, pin each rank and its memory to its own.")
    weight_cache_gb: float = Field(
        50, ge=0, le=10**6, description="Most disk space for packed weights, which speed up a CPU's start; 0 for none."
    )
    weight_cache_dir: Path | None = Field(
        None, description="Where to keep packed weights. Default: ~/.cache/tokenloom/weights."
    )
    weight_checksums: bool = Field(
        False, description="Take checksums of the weights as they load, for a router's audit. --audit-rate does so too."
    )
    max_total_tokens: int | None = Field(
        None, ge=2, description="Most prompt plus new tokens in a sequence. Default: what the model and cache hold."
    )
    max_batch_size: PositiveInt = Field(128, le=4096, description="Most sequences in one step.")
    max_batch_prefill_tokens: PositiveInt | None = Field(
        None,
        le=2**20,
        description="Most prompt tokens in one step. Default: 256 on a CPU, 4096 on GPUs; more to pool, or if an image "
        "must be read whole.",
    )
    max_batch_total_tokens: PositiveInt | None = Field(
        None, description="Most tokens in the KV cache. Default: what fits in memory; on a CPU, in half."
    )
    max_loras: int | None = Field(
        None,
        ge=0,
        le=256,
        description="Most adapters in one step. Default with --lora-adapters or --admin-key: as many as fit, up to 8.",
    )
    max_lora_rank: PositiveInt = Field(64, le=1024, description="The largest rank that an adapter may have.")
    cuda_memory_fraction: float = Field(0.9, gt=0, le=1, description="The share of each GPU's memory to use.")
    step_timeout: PositiveInt = Field(300, description="Seconds that one step may take before the shard gives up.")
    role: Literal["both", "prefill", "decode"] = Field("both", description="Which part of requests to compute.")
    prefill_peers: list[str] = Field(
        [], description="Where a decode group may fetch prompts: host:port; * is a wildcard."
    )
    transfer_timeout: PositiveInt = Field(
        300, description="Seconds that a prefill and a decode group wait for each other."
    )
    prefix_caching: bool = Field(True, description="Reuse the keys and values of prefixes that were seen before.")
    prefix_cache_dir: Path | None = Field(
        None, description="A folder in which to keep the prefix cache across unloads and restarts. Default: none."
    )
    prefix_cache_gb: float = Field(
        20, ge=0, le=10**6, description="Most disk space for that folder, over all models that share it; 0 for none."
    )
    speculate: int | None = Field(
        None,
        ge=0,
        le=MOST_DRAFTS,
        description="Most draft tokens that a step checks for a sequence. Default: 4 with --draft-model or a head.",
    )
    draft_model: str | None = Field(
        None, description="A small model with the same vocabulary, to draft with. Default: n-grams in the context."
    )
    prediction_head: bool = Field(
        False, description="Draft with the checkpoint's own multi-token prediction (MTP) head, if it has one."
    )

    @property
    def bits(self) -> int:
        """The number of bits to which weights are quantised at load, or 0 if they are not."""
        return {"int8": 8, "int4": 4}.get(self.quantize or "", 0)

    @property
    def has_disk_cache(self) -> bool:
        """Whether the prefix cache is to be kept on disk too."""
        return self.prefix_caching and self.prefix_cache_dir is not None and self.prefix_cache_gb > 0

    @property
    def most_drafts(self) -> int:
        """The most draft tokens that a step checks for a sequence, or 0 if there is no speculation."""
        if self.role == "prefill":  # such a group draws a single token
            return 0
        if self.speculate is not None:
            return self.speculate
        return USUAL_DRAFTS if self.draft_model or self.prediction_head else 0


class GrpcSettings(SharedSettings):
    """The ports that other services and machines reach."""

    grpc_port: int | None = Field(None, ge=0, le=65535, description="A port for the shard API; 0 picks a free one.")
    tgi_grpc_port: int | None = Field(None, ge=0, le=65535, description="A port for TGI's shard service.")
    grpc_tls_cert: FilePath | None = Field(None, description="The certificate chain of the gRPC ports, in PEM.")
    grpc_tls_key: FilePath | None = Field(None, description="Its private key.")
    grpc_idle_timeout: PositiveInt = Field(
        30, description="Seconds that a direct gRPC caller may hold cache pages without reading or going on."
    )
    hostname: str = "127.0.0.1"  # the launcher's setting of this name applies here too
