"""The settings that apply both to the router and to a shard's own gRPC ports."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, FilePath, PositiveInt

from tokenloom_proto.rules import MEDIA_LIMITS

Limit = Annotated[int, Field(gt=0, lt=2**31)]


class SharedServerSettings(BaseModel):
    """These are the same for all of a server's models."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    api_key: str | None = Field(
        None,
        min_length=1,
        repr=False,
        description="The bearer key for all routes but probes, metrics and the two pages.",
    )
    api_keys_file: Annotated[Path, AfterValidator(Path.expanduser)] | None = Field(
        None, description="A YAML file of further keys, with names and limits. It is read again when it changes."
    )
    admin_key: str | None = Field(
        None, min_length=1, repr=False, description="The bearer key for routes that change weights or adapters."
    )
    grpc_tls_ca: FilePath | None = Field(
        None, description="Reach other machines' shards by TLS, trusting this PEM file."
    )
    graceful_termination_timeout: int = Field(
        25, ge=0, description="Seconds that open requests get to finish after SIGTERM or Ctrl-C."
    )
    log_requests: bool = Field(True, description="Log a line for each request, without its text.")

    @property
    def needs_key(self) -> bool:
        """Whether a caller without a key is refused. --admin-key alone guards only the admin routes."""
        return bool(self.api_key or self.api_keys_file)


class SharedSettings(SharedServerSettings):
    """Each model may have its own values of the fields that this class adds."""

    max_concurrent_requests: PositiveInt = Field(
        1024, description="Most requests queued or running. More get 429, unless their key is below its share."
    )
    max_input_tokens: PositiveInt | None = Field(
        None, description="Most tokens in a prompt. Default: as many as leave room for the reply."
    )
    max_stop_sequences: PositiveInt = Field(64, description="Most stop strings in one request.")
    max_top_n_tokens: int = Field(100, ge=0, description="The largest top_n_tokens.")
    max_media_bytes: PositiveInt = Field(2**28, le=2**29, description="Most bytes in one media file.")
    max_media_pixels: Limit = Field(MEDIA_LIMITS["max_pixels"], description="Most pixels in an image or a frame.")
    max_media_seconds: Limit = Field(MEDIA_LIMITS["max_seconds"], description="Most seconds in a video or a sound.")
    max_video_frames: Limit = Field(MEDIA_LIMITS["max_frames"], description="Most frames to take from a video.")
    watermark_gamma: float = Field(0.5, gt=0, lt=1, description="The share of tokens that the watermark favours.")
    watermark_delta: float = Field(2.0, gt=0, le=100, description="What the watermark adds to their logits.")
