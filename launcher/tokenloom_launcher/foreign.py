"""The flags and variables of TGI, vLLM and SGLang. Each works, is named as having no effect, or is refused."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

# Other names for our settings.
ALIASES = {
    "model_id": ["--model", "--model-path"],
    "hostname": ["--host"],
    "port": ["-p"],
    "num_shard": ["--tensor-parallel-size", "--tp-size", "--tp", "-tp"],
    "replicas": ["--data-parallel-size", "--dp-size", "--dp", "-dp"],
    "role": ["--disaggregation-mode"],
    "grpc_port": ["--disaggregation-bootstrap-port"],
    "max_total_tokens": ["--max-model-len", "--context-length"],
    "max_input_tokens": ["--max-input-length"],
    "max_batch_size": ["--max-num-seqs", "--max-running-requests"],
    "max_batch_prefill_tokens": ["--max-num-batched-tokens", "--chunked-prefill-size"],
    "cuda_memory_fraction": ["--gpu-memory-utilization", "--mem-fraction-static"],
    "prefix_caching": ["--enable-prefix-caching"],
    "huggingface_hub_cache": ["--download-dir"],
    "chat_template": ["--tokenizer-config-path"],
    "graceful_termination_timeout": ["-g"],
    "log_requests": ["--enable-log-requests"],
    "custom_labels": ["--tokenizer-metrics-allowed-custom-labels"],
    "otlp_endpoint": ["--otlp-traces-endpoint"],
    "admin_key": ["--admin-api-key"],
    "task": ["--convert"],
    "quantize": ["--quantization"],
    "speculate": ["--num-speculative-tokens", "--speculative-num-draft-tokens"],
    "draft_model": ["--speculative-draft-model-path"],
    "lora_adapters": ["--lora-modules", "--lora-paths"],
    "max_loras": ["--max-loras-per-batch"],
    "auto_truncate": ["--allow-auto-truncate"],
}
VARIABLE_ALIASES = {
    "model_id": ["HF_MODEL_ID"],
    "revision": ["HF_MODEL_REVISION"],
    "num_shard": ["SM_NUM_GPUS"],
    "port": ["SAGEMAKER_BIND_TO_PORT"],
    "max_input_tokens": ["MAX_INPUT_LENGTH"],
    "chat_template": ["TOKENIZER_CONFIG_PATH"],
    "api_key": ["VLLM_API_KEY"],  # ignoring it would leave the server open
    "quantize": ["HF_MODEL_QUANTIZE"],
    "trust_remote_code": ["HF_MODEL_TRUST_REMOTE_CODE"],
}
VALUE_ALIASES: dict[str, Mapping[str, str | None]] = {
    "dtype": {"half": "float16", "float": "float32"},
    "task": {"embedding": "embed", "score": "auto", "none": "auto"},
    "tool_call_parser": {"qwen": "hermes", "qwen25": "hermes", "llama3": "llama3_json"},
    "quantize": {"gptq_marlin": "gptq", "marlin": "gptq", "awq_marlin": "awq", "none": None},
    "role": {"null": "both"},
    "pooling": {"last-token": "lasttoken", "last": "lasttoken"},
}


@dataclass(frozen=True)
class Foreign:
    reason: str
    is_switch: bool = False
    is_refused: bool = False  # because ignoring it would change answers
    sets: Mapping[str, object] = field(default_factory=dict)  # if so, it works
    has_variable: bool = True  # TGI's do
    neutral: str = ""  # one more value at which it changes nothing


def _table(names: str, reason: str, **options: bool | str) -> dict[str, Foreign]:
    return dict.fromkeys(names.split(), Foreign(reason, **options))  # type: ignore[arg-type]


_ALWAYS = "that is always on"

FOREIGN = {
    "disable_custom_kernels": Foreign("", is_switch=True, sets={"kernels": "torch"}),
    "disable_radix_cache": Foreign("", is_switch=True, sets={"prefix_caching": False}, has_variable=False),
    "is_embedding": Foreign("", is_switch=True, sets={"task": "embed"}, has_variable=False),
    **_table("runner", "the checkpoint decides, or --task", has_variable=False),
    **_table("pooler_config override_pooler_config", "use --pooling", is_refused=True, has_variable=False),
    **_table("kv_cache_dtype", "the cache has the model's dtype", is_refused=True),
    **_table("rope_scaling rope_factor", "set rope_scaling in the model's config.json", is_refused=True),
    **_table("weights_cache_override", "give that folder as --model-id", is_refused=True),
    **_table("ngrok", "there is no tunnel; run one in front of the port", is_switch=True, is_refused=True),
    **_table("enable_lora", "--lora-adapters or --admin-key turns adapters on", is_switch=True, has_variable=False),
    **_table("max_cpu_loras max_loaded_loras", "every adapter stays in the host's memory", has_variable=False),
    **_table("lora_backend lora_target_modules", "the same kernels serve every layer", has_variable=False),
    **_table("tokenizer tokenizer_path", "the model folder's own is used", is_refused=True, has_variable=False),
    **_table("load_format", "only safetensors are read", is_refused=True, has_variable=False, neutral="safetensors"),
    **_table(
        "pipeline_parallel_size pp_size",
        "use --num-shard, which also works across hosts",
        is_refused=True,
        has_variable=False,
        neutral="1",
    ),
    **_table("enable_auto_tool_choice", _ALWAYS, is_switch=True, has_variable=False),
    **_table("reasoning_parser", "reasoning in <think> tags is always split from the answer", has_variable=False),
    **_table("swap_space", "a preempted sequence is computed again", has_variable=False),
    **_table(
        "disable_log_requests disable_log_stats", "neither is logged by default", is_switch=True, has_variable=False
    ),
    **_table("ngrok_authtoken ngrok_edge", "there is no tunnel"),
    **_table(
        "speculative_config speculative_algorithm",
        "use --speculate, and --draft-model for drafts other than n-grams",
        has_variable=False,
    ),
    **_table("waiting_served_ratio max_waiting_tokens", "prompts are computed in chunks beside decoding"),
    **_table("validation_workers", "tokenizer threads are sized automatically"),
    **_table("enable_prefill_logprobs", _ALWAYS, is_switch=True),
    **_table("disable_grammar_support", "grammars cost nothing until one is used", is_switch=True),
    **_table("guided_decoding_backend grammar_backend", "it is always llguidance", has_variable=False),
    **_table("prometheus_port", "metrics are at /metrics on the main port"),
    **_table("shard_uds_path master_addr master_port", "shards meet in a private folder, or where torchrun says"),
    **_table("cuda_graphs attention", "kernels and graphs are chosen automatically"),
    **_table("log_level", "the level is always info"),
    **_table("enable_trace", "--otlp-endpoint turns tracing on", is_switch=True, has_variable=False),
    **_table("usage_stats", "there is no telemetry"),
    **_table("compute_type", "that header names the device"),
    **_table("env", "the log always names the device and kernels", is_switch=True, has_variable=False),
    **_table("enforce_eager disable_cuda_graph", "graphs are chosen automatically", is_switch=True, has_variable=False),
    **_table("seed random_seed", "send a seed with each request", has_variable=False),
    **_table(
        "enable_chunked_prefill enable_metrics enable_prompt_tokens_details enable_return_hidden_states "
        "enable_priority_scheduling enable_deterministic_inference enable_tokenizer_info_endpoint "
        "enable_custom_logit_processor enable_request_id_headers",
        _ALWAYS,
        is_switch=True,
        has_variable=False,
    ),
}
NEUTRAL_VALUES = ("", "false", "0", "off", "no", "none", "auto")


def sagemaker_defaults(environment: Mapping[str, str]) -> dict[str, object]:
    """What SageMaker expects of a container, if we are in one."""
    folder = Path(environment.get("SAGEMAKER_MODEL_PATH") or "/opt/ml/model")
    has_model = (folder / "config.json").is_file()
    signs = ("HF_MODEL_ID", "SAGEMAKER_BIND_TO_PORT", "SAGEMAKER_BATCH", "SM_VLLM_")
    if not has_model and not any(name.startswith(signs) for name in environment):
        return {}
    defaults: dict[str, object] = {"port": 8080, "hostname": "0.0.0.0"}
    if has_model:
        defaults["model_id"] = str(folder)
    if environment.get("HF_MODEL_ID"):
        defaults["compat"] = "tgi"
    if script := environment.get("CUSTOM_SCRIPT_FILENAME"):
        defaults["sagemaker_handler_script"] = str(folder / script)
    return defaults


def sagemaker_flags(environment: Mapping[str, str]) -> list[str]:
    """vLLM's container turns SM_VLLM_FOO_BAR=x into --foo-bar x."""
    flags = []
    for name, value in environment.items():
        if name.startswith("SM_VLLM_"):
            flag, value = name.removeprefix("SM_VLLM_").lower().replace("_", "-"), value.strip()
            flags.append(
                {"": f"--{flag}", "true": f"--{flag}", "false": f"--no-{flag}"}.get(value.lower(), f"--{flag}={value}")
            )
    return flags
