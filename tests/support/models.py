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


def save_tiny(folder, model_type="llama", tokenizer_from=None, max_shard_size="1GB", head="ForCausalLM", **changes):
    import transformers

    if tokenizer_from:
        changes = {"vocab_size": 49152, "tie_word_embeddings": True} | changes
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(tokenizer_from / name, folder)
    sizes = TINY if model_type in ("llama", "mistral") else TINY_ENCODER
    config = transformers.AutoConfig.for_model(model_type, **sizes | changes)
    torch.manual_seed(0)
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
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    return importlib.import_module("peft").PeftModel.from_pretrained(model, adapter) if adapter else model


@torch.inference_mode()
def oracle_logprobs(model, ids):
    """[tokens, vocabulary]: row i is the distribution of token i + 1."""
    return model(torch.tensor([ids])).logits[0].float().log_softmax(-1)
