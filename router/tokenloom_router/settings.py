"""What an operator can set on the router. The launcher makes a flag and a variable of each field."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, DirectoryPath, Field, NonNegativeInt, PositiveInt
from typing_extensions import TypedDict

from tokenloom_proto.settings import SharedServerSettings, SharedSettings
from tokenloom_router.reply_format.tool_formats import GENERIC, TOOL_FORMATS, tool_formats_named
from tokenloom_text.gguf.names import listed_name

BACKLOG = 65535  # connections not yet accepted; the kernel may allow fewer
MAX_ITEMS = 32768  # in a body's list of anything but numbers
Seconds = Annotated[float, Field(gt=0, lt=2**31)]
MediaKind = Annotated[str, Field(pattern="^(image|video|audio)$")]
LabelName = Annotated[str, Field(pattern="^[a-zA-Z][a-zA-Z0-9_]*$")]


def _check_tool_call_parser(name: str) -> str:
    if name != "auto" and not tool_formats_named(name):
        known = sorted({one.name for one in (GENERIC, *TOOL_FORMATS)})
        raise ValueError(f"must be auto or one of {', '.join(known)}")
    return name


class SamplingDefaults(TypedDict, total=False):
    """The keys of a generation_config.json that the router uses."""

    temperature: Annotated[float, Field(ge=0, allow_inf_nan=False)]
    top_p: Annotated[float, Field(gt=0, le=1)]
    top_k: Annotated[int, Field(ge=-1, lt=2**31)]
    min_p: Annotated[float, Field(ge=0, le=1)]
    repetition_penalty: Annotated[float, Field(gt=0, allow_inf_nan=False)]
    max_new_tokens: Annotated[int, Field(gt=0, lt=2**31)]


# `tls.py` checks the file. Settings are checked again whenever a model loads, which a renewal must not disturb.
PemFile = Annotated[Path, AfterValidator(Path.expanduser)]


class TlsSettings(BaseModel):
    """HTTPS on the HTTP port, under vLLM's names."""

    ssl_certfile: PemFile | None = Field(None, description="Serve HTTPS with this certificate chain, in PEM.")
    ssl_keyfile: PemFile | None = Field(None, description="Its private key, unless that is in the same file.")
    ssl_keyfile_password: str | None = Field(None, repr=False, description="The password of a key that is encrypted.")
    ssl_ca_certs: PemFile | None = Field(None, description="The authorities that sign clients' certificates, in PEM.")
    ssl_cert_reqs: int = Field(
        0, ge=0, le=2, description="A client's certificate is 0: not asked for, 1: checked if it has one, 2: required."
    )
    ssl_ciphers: str | None = Field(None, description="The ciphers for TLS 1.2, in OpenSSL's notation.")
    enable_ssl_refresh: bool = Field(False, description="Read the files for HTTPS again whenever they change.")


class RouterServerSettings(TlsSettings, SharedServerSettings):
    """These are the same for all of a server's models."""

    cors_allow_origin: list[str] = Field([], description="Origins whose pages may call the server; * for all.")
    http_root_path: str | None = Field(
        None,
        pattern=r"^[^?#\s]*$",
        description="A proxy's prefix, such as /llm. Routes then answer both with and without it.",
    )
    log_quiet_paths: str | None = Field(
        None, description="Paths whose requests are logged only at the debug level, as probes are: /v1/models,/api/*."
    )
    custom_labels: list[LabelName] = Field([], description="Metric labels that a request's custom_labels may set.")
    sagemaker_enable_stateful_sessions: bool = Field(False, description="Accept SageMaker's stateful sessions.")
    sagemaker_sessions_expiration: int = Field(1200, gt=0, lt=2**31, description="Seconds that such a session lasts.")
    sagemaker_handler_script: str | None = Field(
        None, description="A Python file with your own handlers for /ping and /invocations."
    )
    upload_timeout: Seconds = Field(60, description="Seconds that a TLS handshake, headers or a body may stall.")
    download_timeout: Seconds = Field(
        600, description="Seconds that a client may take none of its reply before it is disconnected."
    )
    payload_limit: PositiveInt = Field(16_000_000, description="Most bytes in a request's body.")
    max_body_memory: PositiveInt = Field(
        2**30, description="Most bytes in the bodies of open requests. Further ones get 429."
    )
    max_response_store_memory: NonNegativeInt = Field(
        2**28, description="Most bytes of stored responses. The least recently used go first. 0 stores none."
    )
    response_store_expiration: Seconds = Field(
        86400, description="Seconds that a stored response lasts after it was last made, fetched or continued."
    )
    allowed_media_domains: list[str] = Field(
        [], description="Hosts that media may be fetched from: example.com, *.example.com or host:port."
    )
    allowed_local_media_path: DirectoryPath | None = Field(None, description="A folder that media may be read from.")

    @property
    def root_path(self) -> str:
        """The proxy's prefix with a slash before it and none after, or else an empty string."""
        prefix = (self.http_root_path or "").strip("/")
        return f"/{prefix}" if prefix else ""


class RouterSettings(RouterServerSettings, SharedSettings):
    """Each model may have its own values of the fields that this class adds."""

    idle_unload: float | None = Field(
        None,
        ge=0,
        lt=2**31,
        description="Unload a model after this long without a request: seconds, or a duration such as 5m. "
        "Default: only when another needs its memory.",
    )
    pinned: bool = Field(False, description="Load a model at the start, and never unload it.")
    served_model_name: list[str] = Field(
        [], description="Names that clients use for the model. Default: its id, or a GGUF file's name."
    )
    chat_template: str | None = Field(
        None, description="A Jinja file, a tokenizer_config.json, or a template itself, in place of the model's."
    )
    default_chat_template_kwargs: dict[str, Any] = Field(
        {}, description='Variables for the chat template, unless a request sets them: {"enable_thinking": false}.'
    )
    tool_call_parser: Annotated[str, AfterValidator(_check_tool_call_parser)] = Field(
        "auto",
        description="How the model writes tool calls. auto: as its chat template does. generic: describe the tools "
        "in the prompt. Or a format's name, as vLLM and SGLang have it.",
    )
    reasoning_parser: str = Field(
        "auto",
        description="How the model marks its reasoning, as vLLM and SGLang name it. It counts only if the model's "
        "own files do not show that.",
    )
    default_thinking_budget: int = Field(
        -1,
        ge=-1,
        lt=2**31,
        description="Most tokens of reasoning in a chat reply, unless its request says. -1: no limit.",
    )
    generation_config: Literal["auto", "vllm"] = Field(
        "auto", description="auto: OpenAI's routes take defaults from generation_config.json. vllm: they do not."
    )
    override_generation_config: SamplingDefaults = Field(
        SamplingDefaults(),
        description="Defaults for OpenAI's routes, over those of generation_config.json: "
        "temperature, top_p, top_k, min_p, repetition_penalty and max_new_tokens.",
    )
    compat: Literal["none", "tgi", "tgi-classic", "candle"] = Field(
        "none", description="Give TGI's routes that server's defaults and shapes."
    )
    lora_adapters: list[str] = Field([], description="PEFT adapters: name=folder, name=Hub id, or a Hub id[@revision].")
    queue_timeout: Seconds | None = Field(
        None, description="Seconds that a request may wait for its first token before it gets 429. Default: no limit."
    )
    request_timeout: Seconds | None = Field(
        None, description="Seconds that a request may take in all before it gets 504. Default: no limit."
    )
    readiness_timeout: Seconds = Field(
        60, description="Seconds that a shard may go without ending a step before it counts as not ready."
    )
    audit_rate: float = Field(
        0,
        ge=0,
        le=1,
        description="The share of answers to score again, such as 0.01. A replica that proves wrong is restarted.",
    )
    auto_truncate: bool = Field(False, description="Cut an input that is too long to pool, unless its request says no.")
    max_client_batch_size: PositiveInt = Field(
        4096, le=MAX_ITEMS, description="Most sequences in one request: prompts times n."
    )
    max_reply_tokens: PositiveInt | None = Field(
        None, description="Most tokens in a reply. A request's own maximum shrinks to it. Default: no limit."
    )
    max_best_of: PositiveInt = Field(16, description="The largest best_of.")
    media_fetch_timeout: PositiveInt = Field(30, description="Seconds that fetching one URL may take.")
    max_media_items: PositiveInt = Field(256, description="Most images, videos and sounds in one prompt.")
    limit_mm_per_prompt: dict[MediaKind, NonNegativeInt] = Field(
        {}, description='Most items of each kind in one prompt: {"image": 4, "video": 0}.'
    )
    max_media_memory: PositiveInt = Field(
        2**32, description="Most bytes of media files and embeddings in open requests. Further ones get 429."
    )

    def listed_names(self, model_id: str) -> list[str]:
        """Returns the names under which the server lists the model."""
        return self.served_model_name or [listed_name(model_id)]

    def accepted_names(self, model_id: str) -> list[str]:
        """Returns the names that a request may use. They include a file's path, which is not listed."""
        return self.served_model_name or [listed_name(model_id), model_id]
