"""What an operator can set on the router. The launcher makes a flag and a variable of each field."""

from pydantic import BaseModel, ConfigDict, Field, PositiveInt


class RouterSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    max_concurrent_requests: PositiveInt = Field(
        1024, description="Most sequences queued or running. Further requests get 429."
    )
    max_input_tokens: PositiveInt | None = Field(
        None, description="Most tokens in a prompt. Default: as many as leave room for the reply."
    )
    max_client_batch_size: PositiveInt = Field(4096, description="Most sequences in one request: prompts times n.")
    max_stop_sequences: PositiveInt = Field(64, description="Most stop strings in one request.")
    payload_limit: PositiveInt = Field(16_000_000, description="Most bytes in a request's body.")
    graceful_termination_timeout: int = Field(
        25, ge=0, description="Seconds that open requests get to finish after SIGTERM or Ctrl-C."
    )
