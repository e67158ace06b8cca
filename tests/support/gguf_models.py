"""Whole GGUF models of a few kilobytes, with all the metadata that a converter writes."""

import functools
import json

import gguf
import numpy as np
from gguf import TokenType
from tokenizers import ByteLevelBPETokenizer

KEY = "tokenizer.ggml."
CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WIDTH = 64


@functools.cache
def _trained():
    tokenizer = ByteLevelBPETokenizer()
    text = "the user and the assistant say hello to the world in 2024"
    tokenizer.train_from_iterator([text] * 2, vocab_size=300, special_tokens=CONTROL_TOKENS, show_progress=False)
    return json.loads(tokenizer.to_str())


def byte_level_metadata(tokenizer=None, pre="gpt-2"):
    """Describe the content of a tokenizer.json as a GGUF file does."""
    tokenizer = tokenizer or _trained()
    ids = tokenizer["model"]["vocab"]
    special = {token["id"] for token in tokenizer["added_tokens"]}
    merges = tokenizer["model"]["merges"]
    return {
        KEY + "model": "gpt2",
        KEY + "pre": pre,
        KEY + "tokens": sorted(ids, key=ids.get),
        KEY + "token_type": [int(TokenType.CONTROL if id_ in special else TokenType.NORMAL) for id_ in range(len(ids))],
        KEY + "merges": [merge if isinstance(merge, str) else " ".join(merge) for merge in merges],
        KEY + "bos_token_id": 1,
        KEY + "eos_token_id": 2,
    }


def save_model(path, changes=None, architecture="llama", tensors_per_part=0, extra_tensors=None, **options):
    """Write a Llama of one layer in Q8_0, and give its files. A change to None leaves a key out."""
    metadata = byte_level_metadata() | {
        "tokenizer.chat_template": TEMPLATE,
        "llama.block_count": 1,
        "llama.context_length": 256,
        "llama.embedding_length": WIDTH,
        "llama.feed_forward_length": WIDTH,
        "llama.attention.head_count": 2,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_per_part, **options)
    for key, value in (metadata | (changes or {})).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    rng = np.random.default_rng(0)
    layers = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    num_rows = {"token_embd": len(metadata[KEY + "tokens"])} | {f"blk.0.{name}": WIDTH for name in layers}
    kind = gguf.GGMLQuantizationType.Q8_0
    for name, count in num_rows.items():
        values = rng.normal(0, 0.2, (count, WIDTH)).astype(np.float32)
        writer.add_tensor(f"{name}.weight", gguf.quantize(values, kind), raw_dtype=kind)
    for name in ("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
    for name, values in (extra_tensors or {}).items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)
