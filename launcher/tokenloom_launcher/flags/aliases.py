"""What TGI, vLLM, SGLang, llama.cpp and SageMaker call our settings. Other flags are in the .toml tables."""

from collections.abc import Mapping

# Other names for our settings.
ALIASES = {
    "model_id": ["--model", "--model-path", "-m", "--hf-repo", "-hf"],
    "hostname": ["--host"],
    "port": ["-p"],
    "served_model_name": ["--alias", "-a"],
    "num_threads": ["--threads", "-t"],
    "num_shard": ["--tensor-parallel-size", "--tp-size", "--tp", "-tp"],
    "replicas": ["--data-parallel-size", "--dp-size", "--dp", "-dp"],
    "role": ["--disaggregation-mode"],
    "grpc_port": ["--disaggregation-bootstrap-port"],
    "max_total_tokens": ["--max-model-len", "--context-length", "--ctx-size", "-c"],
    "max_input_tokens": ["--max-input-length"],
    "max_batch_size": ["--max-num-seqs", "--max-running-requests"],
    "max_batch_prefill_tokens": ["--max-num-batched-tokens", "--chunked-prefill-size"],
    "cuda_memory_fraction": [
        "--gpu-memory-utilization",
        "--device-memory-utilization",
        "--mem-fraction-static",
        "--mem",
    ],
    "kv_cache_dtype": ["--cache-type-k", "-ctk", "--cache-type-v", "-ctv"],  # llama.cpp's
    "prefix_caching": ["--enable-prefix-caching"],
    "huggingface_hub_cache": ["--download-dir"],
    "chat_template": ["--tokenizer-config-path"],
    "graceful_termination_timeout": ["-g", "--shutdown-timeout"],
    "log_requests": ["--enable-log-requests"],
    "custom_labels": ["--tokenizer-metrics-allowed-custom-labels"],
    "otlp_endpoint": ["--otlp-traces-endpoint"],
    "admin_key": ["--admin-api-key"],
    "task": ["--convert"],
    "quantize": ["--quantization", "-q"],
    "speculate": ["--num-speculative-tokens", "--speculative-num-draft-tokens"],
    "draft_model": ["--speculative-draft-model-path", "--speculative-draft-model", "-md", "-hfd"],
    "lora_adapters": ["--lora-modules", "--lora-paths"],
    "max_loras": ["--max-device-loras", "--max-loras-per-batch"],
    "auto_truncate": ["--allow-auto-truncate"],
    "http_root_path": ["--root-path", "--fastapi-root-path"],
    "limit_mm_per_prompt": ["--limit-mm-data-per-request"],
    "allowed_local_media_path": ["--allowed-local-media-paths"],
    "media_fetch_timeout": ["--media-url-timeout"],
    "max_concurrent_requests": ["--max-num-queued-reqs"],
    "idle_unload": ["--sleep-idle-seconds"],  # llama.cpp's
    "step_timeout": ["--watchdog-timeout"],
    "generation_config": ["--sampling-defaults"],
}
VARIABLE_ALIASES = {
    "model_id": ["HF_MODEL_ID"],
    "log_level": ["VLLM_LOGGING_LEVEL"],
    "revision": ["HF_MODEL_REVISION"],
    "hf_token": ["HF_API_TOKEN"],
    "num_shard": ["SM_NUM_GPUS"],
    "port": ["SAGEMAKER_BIND_TO_PORT"],
    "max_input_tokens": ["MAX_INPUT_LENGTH"],
    "chat_template": ["TOKENIZER_CONFIG_PATH"],
    "api_key": ["VLLM_API_KEY"],  # ignoring it would leave the server open
    "quantize": ["HF_MODEL_QUANTIZE"],
    "trust_remote_code": ["HF_MODEL_TRUST_REMOTE_CODE"],
}
SIXTEEN_BIT_CACHES = ("bfloat16", "bf16", "float16", "fp16", "f16")  # here, --dtype decides among these
VALUE_ALIASES: dict[str, Mapping[str, str | None]] = {
    "dtype": {"half": "float16", "float": "float32"},
    "kv_cache_dtype": dict.fromkeys(["q8_0", "int8_per_token_head"], "int8")
    | dict.fromkeys(["fp8_e4m3", "fp8_e4m3fn", "fp8_per_token_head"], "fp8")
    | dict.fromkeys(SIXTEEN_BIT_CACHES, "auto"),
    "task": {"embedding": "embed", "score": "auto", "none": "auto"},
    # These parsers have no format of their name here, so the template decides.
    "tool_call_parser": dict.fromkeys(["granite-20b-fc", "solar_open2", "step3", "xlam"], "auto"),
    "quantize": {"gptq_marlin": "gptq", "marlin": "gptq", "awq_marlin": "awq", "none": None, "None": None}
    | dict.fromkeys(["modelopt_fp4", "modelopt_fp8", "modelopt_mxfp8", "modelopt_mixed"], "modelopt"),
    "role": {"null": "both"},
    "pooling": {"last-token": "lasttoken", "last": "lasttoken"},
    "model_impl": {"vllm": "auto", "sglang": "auto"},
    "generation_config": {"model": "auto", "openai": "vllm"},
    "max_total_tokens": {"auto": None, "-1": None, "0": None},
    "num_threads": {"-1": None},
    "max_batch_prefill_tokens": {"-1": None},
}
# For a value that another server has and we lack.
VALUE_REMEDIES = {
    "tool_call_parser": "Without the flag, the format is found from the chat template",
    "quantize": "Without the flag, a checkpoint's own quantisation is recognised",
    "kv_cache_dtype": "Here fp8 is E4M3; int8 is as small, and more precise",
    "generation_config": "Give other defaults as --override-generation-config",
}
# TGI reads these as well as its flags of the same names, which are not settings here.
TGI_VARIABLES = """
    ATTENTION COMPUTE_TYPE CUDA_GRAPHS DISABLE_CUSTOM_KERNELS DISABLE_GRAMMAR_SUPPORT ENABLE_PREFILL_LOGPROBS
    MASTER_ADDR MASTER_PORT MAX_WAITING_TOKENS NGROK NGROK_AUTHTOKEN NGROK_EDGE PROMETHEUS_PORT
    ROPE_FACTOR ROPE_SCALING SHARD_UDS_PATH USAGE_STATS VALIDATION_WORKERS WAITING_SERVED_RATIO WEIGHTS_CACHE_OVERRIDE
"""
