"""The shapes of real models, as their config.json files give them. Benchmarks and rehearsals fill them with junk."""

import json
from pathlib import Path
from typing import Any


def _shape(model_type: str, hidden: int, inner: int, layers: int, heads: int, kv_heads: int) -> dict[str, Any]:
    return {
        "model_type": model_type,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }


_LLAMA_3 = {"vocab_size": 128256, "max_position_embeddings": 131072}
_QWEN_3 = {"vocab_size": 151936, "max_position_embeddings": 40960, "head_dim": 128}
_SMOL_2 = {"vocab_size": 49152, "max_position_embeddings": 8192, "tie_word_embeddings": True}
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}

SHAPES = {
    "135M": _shape("llama", 576, 1536, 30, 9, 3) | _SMOL_2,  # SmolLM2
    "1B": _shape("llama", 2048, 8192, 16, 32, 8) | _LLAMA_3 | {"tie_word_embeddings": True},  # Llama 3.2
    "8B": _shape("llama", 4096, 14336, 32, 32, 8) | _LLAMA_3,  # Llama 3.1
    "70B": _shape("llama", 8192, 28672, 80, 64, 8) | _LLAMA_3,  # Llama 3.1
    "30B-A3B": _shape("qwen3_moe", 2048, 6144, 48, 32, 4) | _QWEN_3 | _EXPERTS,  # Qwen3
}


def save_config(folder: Path, shape: dict[str, Any]) -> Path:
    """Write a model folder that has a config.json and no weights."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(shape))
    return folder
