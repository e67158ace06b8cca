"""Turns a GGUF file's metadata into the config.json of one of our families.

Each architecture has a function that reads its keys. What a file does not record is told from the names and shapes of
its tensors, or is the same in all the architecture's models. The shard's `checkpoint/gguf/` names the tensors.
"""

from collections.abc import Callable

from tokenloom_text.gguf.architectures import deepseek, gemma, hybrids, llama, pooling, qwen
from tokenloom_text.gguf.architectures.metadata import Metadata, Values
from tokenloom_text.gguf.header import GgufError, Header

# By `general.architecture`.
ARCHITECTURES: dict[str, Callable[[Metadata], Values]] = {
    "bert": pooling.bert,
    "deepseek2": deepseek.deepseek,
    "gemma2": gemma.gemma2,
    "gemma3": gemma.gemma3,
    "gemma4": gemma.gemma4,
    "glm4moe": deepseek.glm4_moe,
    "gpt-oss": llama.gpt_oss,
    "granite": hybrids.granite,
    "granitehybrid": hybrids.granite,
    "granitemoe": hybrids.granite,
    "lfm2": hybrids.lfm2,
    "lfm2moe": hybrids.lfm2_moe,
    "llama": llama.llama,
    "minimax-m2": llama.minimax_m2,
    "mistral3": llama.llama,
    "mistral4": deepseek.mistral4,
    "nemotron_h": hybrids.nemotron_h,
    "nemotron_h_moe": hybrids.nemotron_h,
    "olmo2": llama.olmo,
    "phi3": llama.phi3,
    "qwen2": qwen.qwen2,
    "qwen2vl": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen35": qwen.qwen3_5,
    "qwen35moe": qwen.qwen3_5_moe,
    "qwen3moe": qwen.qwen3_moe,
    "qwen3next": qwen.qwen3_next,
    "qwen3vl": qwen.qwen3,
    "qwen3vlmoe": qwen.qwen3_moe,
    "smollm3": llama.smollm3,
}

# What a file is, if not a model, by `general.type`.
_OTHER_FILES = {
    "adapter": "an adapter, not a model; adapters are read from PEFT's safetensors",
    "mmproj": "the media encoder of a model (mmproj); serve the file with the model's layers, which takes only text",
    "imatrix": "an importance matrix for quantising, not a model",
}

# Only Ollama's own converter writes keys that begin so. Its files leave out others, such as Gemma 3's rope scaling.
_OLLAMAS_KEYS = ("vision.", "mm.", "rope.global.", "rope.local.", "rope.mrope_", "rope.scaling_beta", "ssm.v_head_")

# These keys repeat what others or the tensors say, or matter only to images.
_HARMLESS = (
    "vocab_size",
    "expert_group_used_count",
    "attention.layer_norm_epsilon",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "rope.dimension_sections",
    "rope.section_order",
    "n_deepstack_layers",
    "deepstack_mapping",
)

# These change the answer. Where the architecture's function does not read one, it must have one of these values.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.rope_pattern": (True,),
    "attention.scale": (0,),
    "attention.shared_kv_layers": (0,),
    "attention.temperature_scale": (0,),
    "attn_logit_softcapping": (0,),
    "embedding_length_out": (0,),
    "embedding_scale": (0, 1),
    "expert_count": (0,),
    "expert_gating_func": (0, 1),  # softmax
    "expert_group_count": (0, 1),
    "expert_weights_norm": (True,),
    "expert_weights_scale": (0, 1),
    "final_logit_softcapping": (0,),
    "logit_scale": (0, 1),
    "residual_scale": (0, 1),
    "rope.scaling.alpha": (0,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.factor": (0, 1),
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "swiglu_clamp": (0,),
    "swiglu_clamp_exp": (0,),
    "swiglu_clamp_shexp": (0,),
    "tensor_data_layout": ("reference", "Meta AI original pth"),
}
MAX_UNREAD_KEYS = 20  # enough for a warning


def config_of(header: Header) -> Values:
    """Give the config.json of the file's model, or raise `GgufError` if it cannot be served as it was meant."""
    _check_is_known_model(header)
    metadata = Metadata(header)
    describe = ARCHITECTURES[header.architecture]
    config = describe(metadata) | pooling.task_of(metadata, is_encoder=describe is pooling.bert)
    metadata.ignore(*_HARMLESS)
    return config | _unread_keys(metadata)


def _check_is_known_model(header: Header) -> None:
    kind = "mmproj" if header.architecture == "clip" else str(header.metadata.get("general.type"))
    if kind in _OTHER_FILES:
        raise GgufError(f"it is {_OTHER_FILES[kind]}")
    if header.architecture not in ARCHITECTURES:
        raise GgufError(f"its architecture {header.architecture[:60]!r} is not one of {', '.join(ARCHITECTURES)}")
    prefixes = tuple(f"{header.architecture}.{key}" for key in _OLLAMAS_KEYS)
    if ollamas := [key for key in header.metadata if key.startswith(prefixes)]:
        raise GgufError(f"it has Ollama's own layout (`{ollamas[0][:60]}`); serve a file that llama.cpp has converted")
    if any(key.startswith("prism.hadamard.") for key in header.metadata):
        raise GgufError("its weights are rotated (`prism.hadamard`), which is not supported")


def _unread_keys(metadata: Metadata) -> Values:
    """Refuse the keys that are known to matter. The rest go into config.json, where a start names them in a warning."""
    unknown = []
    for key, value in metadata.unread().items():
        values = value if isinstance(value, list) else [value]
        if key in _NEUTRAL_VALUES:
            if any(each not in _NEUTRAL_VALUES[key] for each in values):
                raise metadata.refusal(key, "which is not supported for this architecture")
        elif any(values):
            unknown.append(f"{metadata.header.architecture}.{key}")
    return dict.fromkeys(unknown[:MAX_UNREAD_KEYS], "unread")
