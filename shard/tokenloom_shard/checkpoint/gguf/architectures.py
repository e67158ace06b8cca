"""Says, for each architecture, how the tensors that a network asks for are made from those that a GGUF file stores."""

import re
from typing import Any

from tokenloom_proto.errors import StartupError
from tokenloom_shard.checkpoint.gguf.views import View, unpermute_rotary

_LLAMA = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_NAME = re.compile(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)")


def name_tensors(architecture: str, stored: dict[str, View], config: dict[str, Any]) -> dict[str, View]:
    """Give the tensors under their Hugging Face names. One that is not known keeps its own, and so finds no place."""
    if architecture != "llama":
        raise StartupError(f"The GGUF architecture {architecture!r} is not supported")
    heads = {"attn_q": config["num_attention_heads"], "attn_k": config["num_key_value_heads"]}
    named = {}
    for name, view in stored.items():
        match = _NAME.fullmatch(name)
        if match and match[2] in _LLAMA:
            layer, module, kind = match.groups()
            name = f"layers.{layer}.{_LLAMA[module]}.{kind}" if layer else f"{_LLAMA[module]}.{kind}"
            if module in heads:
                view = unpermute_rotary(view, heads[module])
        named[name] = view
    return named
