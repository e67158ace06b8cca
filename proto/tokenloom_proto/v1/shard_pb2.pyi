from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Task(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    TASK_UNSPECIFIED: _ClassVar[Task]
    TASK_GENERATE: _ClassVar[Task]
    TASK_EMBED: _ClassVar[Task]
    TASK_CLASSIFY: _ClassVar[Task]
    TASK_TOKEN_EMBED: _ClassVar[Task]
    TASK_TOKEN_CLASSIFY: _ClassVar[Task]

class LogprobStage(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    LOGPROB_STAGE_MODEL: _ClassVar[LogprobStage]
    LOGPROB_STAGE_SAMPLED: _ClassVar[LogprobStage]
    LOGPROB_STAGE_SCALED: _ClassVar[LogprobStage]

class FinishReason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FINISH_REASON_UNSPECIFIED: _ClassVar[FinishReason]
    FINISH_REASON_LENGTH: _ClassVar[FinishReason]
    FINISH_REASON_EOS: _ClassVar[FinishReason]
    FINISH_REASON_STOP_TOKEN: _ClassVar[FinishReason]
    FINISH_REASON_RELEASED: _ClassVar[FinishReason]
    FINISH_REASON_INVALID: _ClassVar[FinishReason]
    FINISH_REASON_FAILED: _ClassVar[FinishReason]
    FINISH_REASON_OVERLOADED: _ClassVar[FinishReason]
    FINISH_REASON_UNAVAILABLE: _ClassVar[FinishReason]
    FINISH_REASON_STOP_STRING: _ClassVar[FinishReason]
TASK_UNSPECIFIED: Task
TASK_GENERATE: Task
TASK_EMBED: Task
TASK_CLASSIFY: Task
TASK_TOKEN_EMBED: Task
TASK_TOKEN_CLASSIFY: Task
LOGPROB_STAGE_MODEL: LogprobStage
LOGPROB_STAGE_SAMPLED: LogprobStage
LOGPROB_STAGE_SCALED: LogprobStage
FINISH_REASON_UNSPECIFIED: FinishReason
FINISH_REASON_LENGTH: FinishReason
FINISH_REASON_EOS: FinishReason
FINISH_REASON_STOP_TOKEN: FinishReason
FINISH_REASON_RELEASED: FinishReason
FINISH_REASON_INVALID: FinishReason
FINISH_REASON_FAILED: FinishReason
FINISH_REASON_OVERLOADED: FinishReason
FINISH_REASON_UNAVAILABLE: FinishReason
FINISH_REASON_STOP_STRING: FinishReason

class InfoRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class InfoResponse(_message.Message):
    __slots__ = ("model_id", "tasks", "dtype", "device", "kernels", "num_shards", "fingerprint", "batch_invariant", "vocab_size", "eos_token_ids", "limits", "load", "hidden_size", "pooled_size", "labels", "adapters", "processors", "model_impl", "encoder_decoder", "role", "modalities", "media_refusal", "instance", "num_deepstack_layers", "has_checksums", "key_usage")
    class ModalitiesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Modality
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Modality, _Mapping]] = ...) -> None: ...
    class KeyUsageEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: KeyUsage
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[KeyUsage, _Mapping]] = ...) -> None: ...
    MODEL_ID_FIELD_NUMBER: _ClassVar[int]
    TASKS_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    KERNELS_FIELD_NUMBER: _ClassVar[int]
    NUM_SHARDS_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    BATCH_INVARIANT_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    EOS_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_SIZE_FIELD_NUMBER: _ClassVar[int]
    POOLED_SIZE_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    PROCESSORS_FIELD_NUMBER: _ClassVar[int]
    MODEL_IMPL_FIELD_NUMBER: _ClassVar[int]
    ENCODER_DECODER_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    MODALITIES_FIELD_NUMBER: _ClassVar[int]
    MEDIA_REFUSAL_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    NUM_DEEPSTACK_LAYERS_FIELD_NUMBER: _ClassVar[int]
    HAS_CHECKSUMS_FIELD_NUMBER: _ClassVar[int]
    KEY_USAGE_FIELD_NUMBER: _ClassVar[int]
    model_id: str
    tasks: _containers.RepeatedScalarFieldContainer[Task]
    dtype: str
    device: str
    kernels: str
    num_shards: int
    fingerprint: str
    batch_invariant: bool
    vocab_size: int
    eos_token_ids: _containers.RepeatedScalarFieldContainer[int]
    limits: Limits
    load: Load
    hidden_size: int
    pooled_size: int
    labels: _containers.RepeatedScalarFieldContainer[str]
    adapters: _containers.RepeatedCompositeFieldContainer[Adapter]
    processors: _containers.RepeatedScalarFieldContainer[str]
    model_impl: str
    encoder_decoder: bool
    role: str
    modalities: _containers.MessageMap[str, Modality]
    media_refusal: str
    instance: str
    num_deepstack_layers: int
    has_checksums: bool
    key_usage: _containers.MessageMap[str, KeyUsage]
    def __init__(self, model_id: _Optional[str] = ..., tasks: _Optional[_Iterable[_Union[Task, str]]] = ..., dtype: _Optional[str] = ..., device: _Optional[str] = ..., kernels: _Optional[str] = ..., num_shards: _Optional[int] = ..., fingerprint: _Optional[str] = ..., batch_invariant: bool = ..., vocab_size: _Optional[int] = ..., eos_token_ids: _Optional[_Iterable[int]] = ..., limits: _Optional[_Union[Limits, _Mapping]] = ..., load: _Optional[_Union[Load, _Mapping]] = ..., hidden_size: _Optional[int] = ..., pooled_size: _Optional[int] = ..., labels: _Optional[_Iterable[str]] = ..., adapters: _Optional[_Iterable[_Union[Adapter, _Mapping]]] = ..., processors: _Optional[_Iterable[str]] = ..., model_impl: _Optional[str] = ..., encoder_decoder: bool = ..., role: _Optional[str] = ..., modalities: _Optional[_Mapping[str, Modality]] = ..., media_refusal: _Optional[str] = ..., instance: _Optional[str] = ..., num_deepstack_layers: _Optional[int] = ..., has_checksums: bool = ..., key_usage: _Optional[_Mapping[str, KeyUsage]] = ...) -> None: ...

class KeyUsage(_message.Message):
    __slots__ = ("requests", "prompt_tokens", "cached_tokens", "generated_tokens")
    class RequestsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    GENERATED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    requests: _containers.ScalarMap[str, int]
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    def __init__(self, requests: _Optional[_Mapping[str, int]] = ..., prompt_tokens: _Optional[int] = ..., cached_tokens: _Optional[int] = ..., generated_tokens: _Optional[int] = ...) -> None: ...

class Modality(_message.Message):
    __slots__ = ("marker", "framed", "replaces_framed")
    MARKER_FIELD_NUMBER: _ClassVar[int]
    FRAMED_FIELD_NUMBER: _ClassVar[int]
    REPLACES_FRAMED_FIELD_NUMBER: _ClassVar[int]
    marker: str
    framed: str
    replaces_framed: bool
    def __init__(self, marker: _Optional[str] = ..., framed: _Optional[str] = ..., replaces_framed: bool = ...) -> None: ...

class Adapter(_message.Message):
    __slots__ = ("name", "fingerprint")
    NAME_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    name: str
    fingerprint: str
    def __init__(self, name: _Optional[str] = ..., fingerprint: _Optional[str] = ...) -> None: ...

class Limits(_message.Message):
    __slots__ = ("max_total_tokens", "max_batch_size", "max_batch_prefill_tokens", "max_stream_sequences", "max_top_logprobs", "page_size", "num_pages", "max_batch_adapters", "max_input_tokens", "state_pages")
    MAX_TOTAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    MAX_BATCH_PREFILL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_STREAM_SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    MAX_TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    NUM_PAGES_FIELD_NUMBER: _ClassVar[int]
    MAX_BATCH_ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    MAX_INPUT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STATE_PAGES_FIELD_NUMBER: _ClassVar[int]
    max_total_tokens: int
    max_batch_size: int
    max_batch_prefill_tokens: int
    max_stream_sequences: int
    max_top_logprobs: int
    page_size: int
    num_pages: int
    max_batch_adapters: int
    max_input_tokens: int
    state_pages: int
    def __init__(self, max_total_tokens: _Optional[int] = ..., max_batch_size: _Optional[int] = ..., max_batch_prefill_tokens: _Optional[int] = ..., max_stream_sequences: _Optional[int] = ..., max_top_logprobs: _Optional[int] = ..., page_size: _Optional[int] = ..., num_pages: _Optional[int] = ..., max_batch_adapters: _Optional[int] = ..., max_input_tokens: _Optional[int] = ..., state_pages: _Optional[int] = ...) -> None: ...

class Load(_message.Message):
    __slots__ = ("running_sequences", "waiting_sequences", "used_pages", "cached_pages", "steps", "computed_tokens", "prefix_hit_tokens", "preemptions", "adapter_swaps", "drafted_tokens", "accepted_tokens", "disk_hit_tokens", "disk_written_bytes", "disk_damaged_entries", "disk_failures")
    RUNNING_SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    WAITING_SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    USED_PAGES_FIELD_NUMBER: _ClassVar[int]
    CACHED_PAGES_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    COMPUTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PREFIX_HIT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PREEMPTIONS_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_SWAPS_FIELD_NUMBER: _ClassVar[int]
    DRAFTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    DISK_HIT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    DISK_WRITTEN_BYTES_FIELD_NUMBER: _ClassVar[int]
    DISK_DAMAGED_ENTRIES_FIELD_NUMBER: _ClassVar[int]
    DISK_FAILURES_FIELD_NUMBER: _ClassVar[int]
    running_sequences: int
    waiting_sequences: int
    used_pages: int
    cached_pages: int
    steps: int
    computed_tokens: int
    prefix_hit_tokens: int
    preemptions: int
    adapter_swaps: int
    drafted_tokens: int
    accepted_tokens: int
    disk_hit_tokens: int
    disk_written_bytes: int
    disk_damaged_entries: int
    disk_failures: int
    def __init__(self, running_sequences: _Optional[int] = ..., waiting_sequences: _Optional[int] = ..., used_pages: _Optional[int] = ..., cached_pages: _Optional[int] = ..., steps: _Optional[int] = ..., computed_tokens: _Optional[int] = ..., prefix_hit_tokens: _Optional[int] = ..., preemptions: _Optional[int] = ..., adapter_swaps: _Optional[int] = ..., drafted_tokens: _Optional[int] = ..., accepted_tokens: _Optional[int] = ..., disk_hit_tokens: _Optional[int] = ..., disk_written_bytes: _Optional[int] = ..., disk_damaged_entries: _Optional[int] = ..., disk_failures: _Optional[int] = ...) -> None: ...

class PingRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class PingResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GenerateRequest(_message.Message):
    __slots__ = ("text", "sequence", "stop", "keep_stop", "add_special_tokens", "skip_special_tokens", "truncate")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    KEEP_STOP_FIELD_NUMBER: _ClassVar[int]
    ADD_SPECIAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SKIP_SPECIAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TRUNCATE_FIELD_NUMBER: _ClassVar[int]
    text: str
    sequence: Sequence
    stop: _containers.RepeatedScalarFieldContainer[str]
    keep_stop: bool
    add_special_tokens: bool
    skip_special_tokens: bool
    truncate: int
    def __init__(self, text: _Optional[str] = ..., sequence: _Optional[_Union[Sequence, _Mapping]] = ..., stop: _Optional[_Iterable[str]] = ..., keep_stop: bool = ..., add_special_tokens: bool = ..., skip_special_tokens: bool = ..., truncate: _Optional[int] = ...) -> None: ...

class GenerateResponse(_message.Message):
    __slots__ = ("text", "output", "prompt_ids", "stop")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    PROMPT_IDS_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    text: str
    output: Output
    prompt_ids: _containers.RepeatedScalarFieldContainer[int]
    stop: str
    def __init__(self, text: _Optional[str] = ..., output: _Optional[_Union[Output, _Mapping]] = ..., prompt_ids: _Optional[_Iterable[int]] = ..., stop: _Optional[str] = ...) -> None: ...

class DecodeRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DecodeResponse(_message.Message):
    __slots__ = ("handle", "outputs", "is_stopping")
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    IS_STOPPING_FIELD_NUMBER: _ClassVar[int]
    handle: str
    outputs: _containers.RepeatedCompositeFieldContainer[Output]
    is_stopping: bool
    def __init__(self, handle: _Optional[str] = ..., outputs: _Optional[_Iterable[_Union[Output, _Mapping]]] = ..., is_stopping: bool = ...) -> None: ...

class PrefillRequest(_message.Message):
    __slots__ = ("handle", "sequences")
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    handle: str
    sequences: _containers.RepeatedCompositeFieldContainer[Sequence]
    def __init__(self, handle: _Optional[str] = ..., sequences: _Optional[_Iterable[_Union[Sequence, _Mapping]]] = ...) -> None: ...

class PrefillResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ReleaseRequest(_message.Message):
    __slots__ = ("handle", "ids")
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    handle: str
    ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, handle: _Optional[str] = ..., ids: _Optional[_Iterable[int]] = ...) -> None: ...

class ReleaseResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class AllowRequest(_message.Message):
    __slots__ = ("handle", "allowances")
    class AllowancesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    ALLOWANCES_FIELD_NUMBER: _ClassVar[int]
    handle: str
    allowances: _containers.ScalarMap[int, int]
    def __init__(self, handle: _Optional[str] = ..., allowances: _Optional[_Mapping[int, int]] = ...) -> None: ...

class AllowResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class PoolRequest(_message.Message):
    __slots__ = ("sequences",)
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    sequences: _containers.RepeatedCompositeFieldContainer[Sequence]
    def __init__(self, sequences: _Optional[_Iterable[_Union[Sequence, _Mapping]]] = ...) -> None: ...

class PoolResponse(_message.Message):
    __slots__ = ("outputs",)
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    outputs: _containers.RepeatedCompositeFieldContainer[Output]
    def __init__(self, outputs: _Optional[_Iterable[_Union[Output, _Mapping]]] = ...) -> None: ...

class PrepareRequest(_message.Message):
    __slots__ = ("grammar", "processor")
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    PROCESSOR_FIELD_NUMBER: _ClassVar[int]
    grammar: Grammar
    processor: Processor
    def __init__(self, grammar: _Optional[_Union[Grammar, _Mapping]] = ..., processor: _Optional[_Union[Processor, _Mapping]] = ...) -> None: ...

class PrepareResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class EncodeRequest(_message.Message):
    __slots__ = ("kind", "data", "limits", "shrink_to", "measure_only")
    KIND_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    SHRINK_TO_FIELD_NUMBER: _ClassVar[int]
    MEASURE_ONLY_FIELD_NUMBER: _ClassVar[int]
    kind: str
    data: bytes
    limits: MediaLimits
    shrink_to: int
    measure_only: bool
    def __init__(self, kind: _Optional[str] = ..., data: _Optional[bytes] = ..., limits: _Optional[_Union[MediaLimits, _Mapping]] = ..., shrink_to: _Optional[int] = ..., measure_only: bool = ...) -> None: ...

class MediaLimits(_message.Message):
    __slots__ = ("max_pixels", "max_seconds", "max_frames")
    MAX_PIXELS_FIELD_NUMBER: _ClassVar[int]
    MAX_SECONDS_FIELD_NUMBER: _ClassVar[int]
    MAX_FRAMES_FIELD_NUMBER: _ClassVar[int]
    max_pixels: int
    max_seconds: int
    max_frames: int
    def __init__(self, max_pixels: _Optional[int] = ..., max_seconds: _Optional[int] = ..., max_frames: _Optional[int] = ...) -> None: ...

class EncodeResponse(_message.Message):
    __slots__ = ("text", "placeholder_id", "num_placeholders", "embeddings")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    PLACEHOLDER_ID_FIELD_NUMBER: _ClassVar[int]
    NUM_PLACEHOLDERS_FIELD_NUMBER: _ClassVar[int]
    EMBEDDINGS_FIELD_NUMBER: _ClassVar[int]
    text: str
    placeholder_id: int
    num_placeholders: int
    embeddings: _containers.RepeatedCompositeFieldContainer[Embeddings]
    def __init__(self, text: _Optional[str] = ..., placeholder_id: _Optional[int] = ..., num_placeholders: _Optional[int] = ..., embeddings: _Optional[_Iterable[_Union[Embeddings, _Mapping]]] = ...) -> None: ...

class LoadAdapterRequest(_message.Message):
    __slots__ = ("name", "folder", "replace")
    NAME_FIELD_NUMBER: _ClassVar[int]
    FOLDER_FIELD_NUMBER: _ClassVar[int]
    REPLACE_FIELD_NUMBER: _ClassVar[int]
    name: str
    folder: str
    replace: bool
    def __init__(self, name: _Optional[str] = ..., folder: _Optional[str] = ..., replace: bool = ...) -> None: ...

class UnloadAdapterRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class UnloadAdapterResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class FlushCacheRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class FlushCacheResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class UpdateWeightsRequest(_message.Message):
    __slots__ = ("folder",)
    FOLDER_FIELD_NUMBER: _ClassVar[int]
    folder: str
    def __init__(self, folder: _Optional[str] = ...) -> None: ...

class UpdateWeightsResponse(_message.Message):
    __slots__ = ("fingerprint",)
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    fingerprint: str
    def __init__(self, fingerprint: _Optional[str] = ...) -> None: ...

class CheckWeightsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class CheckWeightsResponse(_message.Message):
    __slots__ = ("damaged", "instance")
    DAMAGED_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    damaged: _containers.RepeatedScalarFieldContainer[str]
    instance: str
    def __init__(self, damaged: _Optional[_Iterable[str]] = ..., instance: _Optional[str] = ...) -> None: ...

class RestartRequest(_message.Message):
    __slots__ = ("instance", "reason")
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    instance: str
    reason: str
    def __init__(self, instance: _Optional[str] = ..., reason: _Optional[str] = ...) -> None: ...

class RestartResponse(_message.Message):
    __slots__ = ("findings",)
    FINDINGS_FIELD_NUMBER: _ClassVar[int]
    findings: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, findings: _Optional[_Iterable[str]] = ...) -> None: ...

class ExportRequest(_message.Message):
    __slots__ = ("key", "fingerprint", "is_computed", "first_page")
    KEY_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    IS_COMPUTED_FIELD_NUMBER: _ClassVar[int]
    FIRST_PAGE_FIELD_NUMBER: _ClassVar[int]
    key: bytes
    fingerprint: str
    is_computed: bool
    first_page: int
    def __init__(self, key: _Optional[bytes] = ..., fingerprint: _Optional[str] = ..., is_computed: bool = ..., first_page: _Optional[int] = ...) -> None: ...

class ExportResponse(_message.Message):
    __slots__ = ("first", "pages")
    FIRST_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    first: Output
    pages: bytes
    def __init__(self, first: _Optional[_Union[Output, _Mapping]] = ..., pages: _Optional[bytes] = ...) -> None: ...

class Transfer(_message.Message):
    __slots__ = ("room", "source")
    ROOM_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    room: str
    source: str
    def __init__(self, room: _Optional[str] = ..., source: _Optional[str] = ...) -> None: ...

class Sequence(_message.Message):
    __slots__ = ("id", "prompt_ids", "generated_ids", "sampling", "stopping", "logprobs", "priority", "cache_salt", "allowance", "embeddings", "hidden_states", "pooling", "grammar", "processor", "adapter", "transfer", "trace", "thinking_budget", "share", "bypass_cache", "reports_wait", "raw_logprobs")
    ID_FIELD_NUMBER: _ClassVar[int]
    PROMPT_IDS_FIELD_NUMBER: _ClassVar[int]
    GENERATED_IDS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    STOPPING_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    ALLOWANCE_FIELD_NUMBER: _ClassVar[int]
    EMBEDDINGS_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_STATES_FIELD_NUMBER: _ClassVar[int]
    POOLING_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    PROCESSOR_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_FIELD_NUMBER: _ClassVar[int]
    TRACE_FIELD_NUMBER: _ClassVar[int]
    THINKING_BUDGET_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    BYPASS_CACHE_FIELD_NUMBER: _ClassVar[int]
    REPORTS_WAIT_FIELD_NUMBER: _ClassVar[int]
    RAW_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    id: int
    prompt_ids: _containers.RepeatedScalarFieldContainer[int]
    generated_ids: _containers.RepeatedScalarFieldContainer[int]
    sampling: Sampling
    stopping: Stopping
    logprobs: Logprobs
    priority: int
    cache_salt: bytes
    allowance: int
    embeddings: _containers.RepeatedCompositeFieldContainer[Embeddings]
    hidden_states: bool
    pooling: Pooling
    grammar: Grammar
    processor: Processor
    adapter: str
    transfer: Transfer
    trace: Trace
    thinking_budget: ThinkingBudget
    share: Share
    bypass_cache: bool
    reports_wait: bool
    raw_logprobs: bool
    def __init__(self, id: _Optional[int] = ..., prompt_ids: _Optional[_Iterable[int]] = ..., generated_ids: _Optional[_Iterable[int]] = ..., sampling: _Optional[_Union[Sampling, _Mapping]] = ..., stopping: _Optional[_Union[Stopping, _Mapping]] = ..., logprobs: _Optional[_Union[Logprobs, _Mapping]] = ..., priority: _Optional[int] = ..., cache_salt: _Optional[bytes] = ..., allowance: _Optional[int] = ..., embeddings: _Optional[_Iterable[_Union[Embeddings, _Mapping]]] = ..., hidden_states: bool = ..., pooling: _Optional[_Union[Pooling, _Mapping]] = ..., grammar: _Optional[_Union[Grammar, _Mapping]] = ..., processor: _Optional[_Union[Processor, _Mapping]] = ..., adapter: _Optional[str] = ..., transfer: _Optional[_Union[Transfer, _Mapping]] = ..., trace: _Optional[_Union[Trace, _Mapping]] = ..., thinking_budget: _Optional[_Union[ThinkingBudget, _Mapping]] = ..., share: _Optional[_Union[Share, _Mapping]] = ..., bypass_cache: bool = ..., reports_wait: bool = ..., raw_logprobs: bool = ...) -> None: ...

class Share(_message.Message):
    __slots__ = ("owner", "client", "request", "crosses_priority", "background", "num_sequences")
    OWNER_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    CROSSES_PRIORITY_FIELD_NUMBER: _ClassVar[int]
    BACKGROUND_FIELD_NUMBER: _ClassVar[int]
    NUM_SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    owner: str
    client: str
    request: int
    crosses_priority: bool
    background: bool
    num_sequences: int
    def __init__(self, owner: _Optional[str] = ..., client: _Optional[str] = ..., request: _Optional[int] = ..., crosses_priority: bool = ..., background: bool = ..., num_sequences: _Optional[int] = ...) -> None: ...

class Trace(_message.Message):
    __slots__ = ("traceparent", "tracestate", "request_id")
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    TRACESTATE_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    traceparent: str
    tracestate: str
    request_id: str
    def __init__(self, traceparent: _Optional[str] = ..., tracestate: _Optional[str] = ..., request_id: _Optional[str] = ...) -> None: ...

class Grammar(_message.Message):
    __slots__ = ("json_schema", "regex", "ebnf", "choices", "structural_tag", "whitespace_pattern")
    JSON_SCHEMA_FIELD_NUMBER: _ClassVar[int]
    REGEX_FIELD_NUMBER: _ClassVar[int]
    EBNF_FIELD_NUMBER: _ClassVar[int]
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    STRUCTURAL_TAG_FIELD_NUMBER: _ClassVar[int]
    WHITESPACE_PATTERN_FIELD_NUMBER: _ClassVar[int]
    json_schema: str
    regex: str
    ebnf: str
    choices: Choices
    structural_tag: str
    whitespace_pattern: str
    def __init__(self, json_schema: _Optional[str] = ..., regex: _Optional[str] = ..., ebnf: _Optional[str] = ..., choices: _Optional[_Union[Choices, _Mapping]] = ..., structural_tag: _Optional[str] = ..., whitespace_pattern: _Optional[str] = ...) -> None: ...

class Choices(_message.Message):
    __slots__ = ("texts",)
    TEXTS_FIELD_NUMBER: _ClassVar[int]
    texts: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, texts: _Optional[_Iterable[str]] = ...) -> None: ...

class ThinkingBudget(_message.Message):
    __slots__ = ("max_tokens", "starts", "ends")
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STARTS_FIELD_NUMBER: _ClassVar[int]
    ENDS_FIELD_NUMBER: _ClassVar[int]
    max_tokens: int
    starts: _containers.RepeatedScalarFieldContainer[str]
    ends: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, max_tokens: _Optional[int] = ..., starts: _Optional[_Iterable[str]] = ..., ends: _Optional[_Iterable[str]] = ...) -> None: ...

class Processor(_message.Message):
    __slots__ = ("name", "params")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PARAMS_FIELD_NUMBER: _ClassVar[int]
    name: str
    params: str
    def __init__(self, name: _Optional[str] = ..., params: _Optional[str] = ...) -> None: ...

class Pooling(_message.Message):
    __slots__ = ("task", "activation", "dimensions", "second_segment", "skip_tokens")
    TASK_FIELD_NUMBER: _ClassVar[int]
    ACTIVATION_FIELD_NUMBER: _ClassVar[int]
    DIMENSIONS_FIELD_NUMBER: _ClassVar[int]
    SECOND_SEGMENT_FIELD_NUMBER: _ClassVar[int]
    SKIP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    task: Task
    activation: bool
    dimensions: int
    second_segment: int
    skip_tokens: int
    def __init__(self, task: _Optional[_Union[Task, str]] = ..., activation: bool = ..., dimensions: _Optional[int] = ..., second_segment: _Optional[int] = ..., skip_tokens: _Optional[int] = ...) -> None: ...

class Embeddings(_message.Message):
    __slots__ = ("start", "values", "offsets", "bidirectional", "deepstack")
    START_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    OFFSETS_FIELD_NUMBER: _ClassVar[int]
    BIDIRECTIONAL_FIELD_NUMBER: _ClassVar[int]
    DEEPSTACK_FIELD_NUMBER: _ClassVar[int]
    start: int
    values: bytes
    offsets: _containers.RepeatedScalarFieldContainer[int]
    bidirectional: bool
    deepstack: bytes
    def __init__(self, start: _Optional[int] = ..., values: _Optional[bytes] = ..., offsets: _Optional[_Iterable[int]] = ..., bidirectional: bool = ..., deepstack: _Optional[bytes] = ...) -> None: ...

class Sampling(_message.Message):
    __slots__ = ("temperature", "top_k", "top_p", "min_p", "seed", "repetition_penalty", "frequency_penalty", "presence_penalty", "logit_bias", "typical_p", "repeat_last_n", "share_penalty", "watermark", "allowed_token_ids", "bad_words")
    class LogitBiasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    TYPICAL_P_FIELD_NUMBER: _ClassVar[int]
    REPEAT_LAST_N_FIELD_NUMBER: _ClassVar[int]
    SHARE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    WATERMARK_FIELD_NUMBER: _ClassVar[int]
    ALLOWED_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    BAD_WORDS_FIELD_NUMBER: _ClassVar[int]
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    logit_bias: _containers.ScalarMap[int, float]
    typical_p: float
    repeat_last_n: int
    share_penalty: float
    watermark: Watermark
    allowed_token_ids: _containers.RepeatedScalarFieldContainer[int]
    bad_words: _containers.RepeatedCompositeFieldContainer[TokenIds]
    def __init__(self, temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., min_p: _Optional[float] = ..., seed: _Optional[int] = ..., repetition_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., presence_penalty: _Optional[float] = ..., logit_bias: _Optional[_Mapping[int, float]] = ..., typical_p: _Optional[float] = ..., repeat_last_n: _Optional[int] = ..., share_penalty: _Optional[float] = ..., watermark: _Optional[_Union[Watermark, _Mapping]] = ..., allowed_token_ids: _Optional[_Iterable[int]] = ..., bad_words: _Optional[_Iterable[_Union[TokenIds, _Mapping]]] = ...) -> None: ...

class Watermark(_message.Message):
    __slots__ = ("gamma", "delta")
    GAMMA_FIELD_NUMBER: _ClassVar[int]
    DELTA_FIELD_NUMBER: _ClassVar[int]
    gamma: float
    delta: float
    def __init__(self, gamma: _Optional[float] = ..., delta: _Optional[float] = ...) -> None: ...

class TokenIds(_message.Message):
    __slots__ = ("ids",)
    IDS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, ids: _Optional[_Iterable[int]] = ...) -> None: ...

class Stopping(_message.Message):
    __slots__ = ("max_new_tokens", "min_new_tokens", "stop_token_ids", "ignore_eos")
    MAX_NEW_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MIN_NEW_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    IGNORE_EOS_FIELD_NUMBER: _ClassVar[int]
    max_new_tokens: int
    min_new_tokens: int
    stop_token_ids: _containers.RepeatedScalarFieldContainer[int]
    ignore_eos: bool
    def __init__(self, max_new_tokens: _Optional[int] = ..., min_new_tokens: _Optional[int] = ..., stop_token_ids: _Optional[_Iterable[int]] = ..., ignore_eos: bool = ...) -> None: ...

class Logprobs(_message.Message):
    __slots__ = ("top", "stage", "prompt_from", "token_ids", "entropy")
    TOP_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FROM_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    ENTROPY_FIELD_NUMBER: _ClassVar[int]
    top: int
    stage: LogprobStage
    prompt_from: int
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    entropy: bool
    def __init__(self, top: _Optional[int] = ..., stage: _Optional[_Union[LogprobStage, str]] = ..., prompt_from: _Optional[int] = ..., token_ids: _Optional[_Iterable[int]] = ..., entropy: bool = ...) -> None: ...

class Output(_message.Message):
    __slots__ = ("id", "prompt_tokens", "tokens", "cached_tokens", "finish", "hidden_states", "pooled", "waited_s")
    ID_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    FINISH_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_STATES_FIELD_NUMBER: _ClassVar[int]
    POOLED_FIELD_NUMBER: _ClassVar[int]
    WAITED_S_FIELD_NUMBER: _ClassVar[int]
    id: int
    prompt_tokens: _containers.RepeatedCompositeFieldContainer[Token]
    tokens: _containers.RepeatedCompositeFieldContainer[Token]
    cached_tokens: int
    finish: Finish
    hidden_states: bytes
    pooled: bytes
    waited_s: float
    def __init__(self, id: _Optional[int] = ..., prompt_tokens: _Optional[_Iterable[_Union[Token, _Mapping]]] = ..., tokens: _Optional[_Iterable[_Union[Token, _Mapping]]] = ..., cached_tokens: _Optional[int] = ..., finish: _Optional[_Union[Finish, _Mapping]] = ..., hidden_states: _Optional[bytes] = ..., pooled: _Optional[bytes] = ..., waited_s: _Optional[float] = ...) -> None: ...

class Token(_message.Message):
    __slots__ = ("id", "logprob", "rank", "top_ids", "top_logprobs", "token_logprobs", "entropy", "raw_logprob")
    ID_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    TOP_IDS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    ENTROPY_FIELD_NUMBER: _ClassVar[int]
    RAW_LOGPROB_FIELD_NUMBER: _ClassVar[int]
    id: int
    logprob: float
    rank: int
    top_ids: _containers.RepeatedScalarFieldContainer[int]
    top_logprobs: _containers.RepeatedScalarFieldContainer[float]
    token_logprobs: _containers.RepeatedScalarFieldContainer[float]
    entropy: float
    raw_logprob: float
    def __init__(self, id: _Optional[int] = ..., logprob: _Optional[float] = ..., rank: _Optional[int] = ..., top_ids: _Optional[_Iterable[int]] = ..., top_logprobs: _Optional[_Iterable[float]] = ..., token_logprobs: _Optional[_Iterable[float]] = ..., entropy: _Optional[float] = ..., raw_logprob: _Optional[float] = ...) -> None: ...

class Finish(_message.Message):
    __slots__ = ("reason", "message")
    REASON_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    reason: FinishReason
    message: str
    def __init__(self, reason: _Optional[_Union[FinishReason, str]] = ..., message: _Optional[str] = ...) -> None: ...
