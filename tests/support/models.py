import copy
import importlib
import json
import shutil

import tokenizers
import torch

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"

TINY = {
    "vocab_size": 301,
    "hidden_size": 54,
    "intermediate_size": 77,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 22,
    "max_position_embeddings": 2048,
    "initializer_range": 0.2,
    "eos_token_id": 2,
}
TINY_ENCODER = {name: TINY[name] for name in TINY.keys() - {"num_key_value_heads", "head_dim"}} | {
    "hidden_size": 60,
    "hidden_dim": 77,
}


def _rope(rope_type, **values):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 500.0} | values}


_STRETCHED = {"factor": 8.0, "original_max_position_embeddings": 64}
_LONG = {"short_factor": [1 + i / 20 for i in range(9)], "long_factor": [1.0 + i for i in range(9)]}
_WINDOW = {"sliding_window": 40, "pad_token_id": 0}
_GEMMA = _WINDOW | {"query_pre_attn_scalar": 30}
_GEMMA3_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 70.0},
}
_QWEN = _WINDOW | {"use_sliding_window": True, "max_window_layers": 1}
# Every family of our decoder and every switch that it has: the model type, and changes to TINY.
CASES = {
    "llama": ("llama", {}),
    "llama tied in shards": (
        "llama",
        {"tie_word_embeddings": True, "num_key_value_heads": 6, "max_shard_size": "50KB"},
    ),
    "llama biased in float16": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1, "dtype": "float16"},
    ),
    "llama3 in bfloat16": (
        "llama",
        _rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **_STRETCHED) | {"dtype": "bfloat16"},
    ),
    "llama linear": ("llama", _rope("linear", factor=3.0)),
    "llama dynamic": ("llama", _rope("dynamic", factor=3.0)),
    "mistral": ("mistral", _WINDOW),
    "mistral yarn": (
        "mistral",
        _rope("yarn", mscale=0.7, mscale_all_dim=0.3, beta_fast=4.0, truncate=False, **_STRETCHED)
        | {"sliding_window": None},
    ),
    "qwen2": ("qwen2", _QWEN),
    "qwen2_vl": ("qwen2_vl", _QWEN | _rope("default", mrope_section=[1, 2, 1]) | {"hidden_size": 48, "head_dim": 8}),
    "qwen3 yarn": ("qwen3", _QWEN | _rope("yarn", **_STRETCHED)),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", _GEMMA | {"sliding_window_pattern": 2, "rope_parameters": _GEMMA3_ROPES}),
    "phi3": ("phi3", _WINDOW),
    "phi3 longrope": (
        "phi3",
        _rope("longrope", partial_rotary_factor=0.75, **_LONG)
        | {"hidden_size": 144, "head_dim": 24, "original_max_position_embeddings": 128, "pad_token_id": 0},
    ),
    "smollm3": ("smollm3", _WINDOW | {"no_rope_layer_interval": 2, "use_sliding_window": True}),
    "granite": (
        "granite",
        {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.4, "logits_scaling": 2.0},
    ),
    "mixtral": ("mixtral", _WINDOW | {"num_local_experts": 4}),
    "qwen3_moe": (
        "qwen3_moe",
        {"num_hidden_layers": 3, "mlp_only_layers": [1], "num_experts": 7, "num_experts_per_tok": 3}
        | {"moe_intermediate_size": 35, "use_sliding_window": True, "sliding_window": 40},
    ),
}


def save_case(folder, name, **options):
    model_type, changes = copy.deepcopy(CASES[name])
    return save_tiny(folder, model_type, **changes | options)


def save_five_windows_in_six(folder, **options):
    """A Gemma 3 with its real pattern. Its 2 full layers and 11 with a window have no common divisor."""
    return save_case(folder, "gemma3", **{"num_hidden_layers": 13, "sliding_window_pattern": 6} | options)


def save_tiny(
    folder, model_type="llama", tokenizer_from=None, max_shard_size="1GB", head="ForCausalLM", seed=0, **changes
):
    import transformers

    if tokenizer_from:
        changes = {"vocab_size": 49152, "tie_word_embeddings": True} | changes
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(tokenizer_from / name, folder)
    sizes = (
        TINY_ENCODER if model_type in ("bert", "roberta", "xlm-roberta", "camembert", "distilbert", "mpnet") else TINY
    )
    values = sizes | changes
    if model_type == "qwen2_vl":
        encoder = {"depth": 1, "embed_dim": 16, "num_heads": 2, "hidden_size": values["hidden_size"]}
        values, head = {"text_config": values, "vision_config": encoder}, "ForImageTextToText"
    config = transformers.AutoConfig.for_model(model_type, **values)
    torch.manual_seed(seed)
    model = getattr(transformers, f"AutoModel{head}").from_config(config)
    for name, parameter in model.named_parameters():
        if "norm" in name.lower() or "bias" in name:  # they start as ones and zeros, which would hide a mix-up
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    return folder


def add_markers(folder, *markers, special=False):
    """Give a tiny model's tokenizer tokens such as `<tool_call>`. Its vocabulary must have room for them."""
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    (tokenizer.add_special_tokens if special else tokenizer.add_tokens)(list(markers))
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def save_adapter(folder, base, seed=0, strength=0.1, **options):
    """Random, and saved by PEFT."""
    import peft

    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"task_type": "CAUSAL_LM", "target_modules": "all-linear"} | options)
    model = peft.get_peft_model(oracle(base), config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # it starts as zeros
            parameter.data.normal_(std=strength)
    model.save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def oracle(folder, dtype=torch.float32, adapter=None):
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    head = (
        "Seq2SeqLM"
        if config.is_encoder_decoder
        else "ImageTextToText"
        if config.sub_configs.get("vision_config")
        else "CausalLM"
    )
    options = {"experts_implementation": "eager"}  # the usual one needs round sizes
    options |= {"attn_implementation": "eager"} if config.model_type == "gemma2" else {}  # sdpa has no soft cap
    model = getattr(transformers, f"AutoModelFor{head}").from_pretrained(folder, dtype=dtype, **options)
    return importlib.import_module("peft").PeftModel.from_pretrained(model, adapter) if adapter else model


@torch.inference_mode()
def oracle_logprobs(model, ids):
    """[tokens, vocabulary]: row i is the distribution of token i + 1."""
    return model(torch.tensor([ids])).logits[0].float().log_softmax(-1)
