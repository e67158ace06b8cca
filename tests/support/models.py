import copy
import importlib
import json
import shutil

import tokenizers
import torch

from tests.support.cases import CASES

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
    if encoder := _vision_config(model_type, values["hidden_size"]):
        values, head = {"text_config": values, "vision_config": encoder}, "ForImageTextToText"
    config = transformers.AutoConfig.for_model(model_type, **values)
    torch.manual_seed(seed)
    model = getattr(transformers, f"AutoModel{head}").from_config(config)
    randomise_constants(model)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    return folder


def _vision_config(model_type, hidden_size):
    if model_type == "qwen2_vl":
        return {"depth": 1, "embed_dim": 16, "num_heads": 2, "hidden_size": hidden_size}
    if model_type in ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"):
        sizes = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "num_position_embeddings": 16}
        deepstack = {"deepstack_visual_indexes": [0]} if "vl" in model_type else {}
        return sizes | deepstack | {"out_hidden_size": hidden_size}
    return None


def randomise_constants(model):
    """Gains, biases and scales start as ones and zeros, which would hide a mix-up."""
    for name, tensor in model.state_dict().items():
        last = name.rpartition(".")[2]
        if not tensor.is_floating_point():
            continue
        if last == "A_log":  # as it starts, heads forget so quickly that a wrong state would not show
            tensor.uniform_(-4, 1)
        elif last == "sinks":
            tensor.normal_(std=2)
        elif "norm" in name.lower() or "bias" in name or last in ("D", "scale", "per_expert_scale", "layer_scalar"):
            tensor += 0.2 * torch.randn_like(tensor)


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
