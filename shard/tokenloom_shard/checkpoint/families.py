"""The table of the families that our decoder and encoder run. `family.py` says what a row can hold."""

from dataclasses import replace

from tokenloom_shard.checkpoint.family import Classifier, Family, TensorNames, Values

# Every family reads these. None stands for the default in `ModelConfig`, if it has one.
COMMON_KEYS: Values = dict.fromkeys(
    [
        "vocab_size",
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "num_key_value_heads",
        "max_position_embeddings",
        "head_dim",
        "hidden_act",
        "rms_norm_eps",
        "tie_word_embeddings",
        "rope_parameters",
        "rope_scaling",
        "rope_theta",
        "original_max_position_embeddings",
        "is_causal",
        "pad_token_id",
    ]
)

# Decoders give defaults even for their sizes, since the `text_config` of a multimodal checkpoint may leave them out.

LLAMA = Family(
    defaults={
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 2048,
        "attention_bias": False,
        "mlp_bias": False,
    }
)

GRANITE = Family(
    defaults={
        **LLAMA.defaults,
        "embedding_multiplier": 1,
        "attention_multiplier": 1,
        "residual_multiplier": 1,
        "logits_scaling": 1,
    }
)

SMOLLM3 = Family(
    defaults={
        **LLAMA.defaults,
        "vocab_size": 128256,
        "hidden_size": 2048,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
        "pad_token_id": 128004,
        "use_sliding_window": False,
        "sliding_window": None,
        "layer_types": None,
        "no_rope_layers": None,
        "no_rope_layer_interval": 4,
    },
    has_window=lambda values, layer: not values["no_rope_layers"][layer],
)

_MISTRAL_SIZES = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}

MISTRAL = Family(defaults={**_MISTRAL_SIZES, "sliding_window": 4096, "layer_types": None})

MIXTRAL = Family(
    defaults={
        **_MISTRAL_SIZES,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    names=TensorNames(
        router="block_sparse_moe.gate",
        experts="block_sparse_moe.experts",
        expert_gate_up=("w1", "w3"),
        expert_down="w2",
    ),
)

QWEN2 = Family(
    defaults={
        "vocab_size": 151936,
        "hidden_size": 4096,
        "intermediate_size": 22016,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
        "layer_types": None,
        "use_sliding_window": False,
        "max_window_layers": 28,
    },
    has_window=lambda values, layer: layer >= values["max_window_layers"],
    has_qkv_bias=True,
)

QWEN2_VL = replace(
    QWEN2,
    defaults={
        **QWEN2.defaults,
        "vocab_size": 152064,
        "hidden_size": 8192,
        "intermediate_size": 29568,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "max_window_layers": 80,
        "mrope_section": [16, 24, 24],
    },
)

QWEN3 = Family(
    defaults={**QWEN2.defaults, "head_dim": 128, "attention_bias": False},
    has_window=QWEN2.has_window,
    has_head_norm=True,
)

QWEN3_MOE = Family(
    defaults={
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "attention_bias": False,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "num_local_experts": 128,
        "num_experts": None,  # its other name, which wins by coming later
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
        "moe_intermediate_size": 768,
        "decoder_sparse_step": 1,
        "mlp_only_layers": None,
    },
    renames={"num_experts": "num_local_experts"},
    has_head_norm=True,
)

_GEMMA_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "sliding_window": 4096,
    "layer_types": None,
    "tie_word_embeddings": True,
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 256,
    "attention_bias": False,
    "pad_token_id": 0,
    "use_bidirectional_attention": False,
}

GEMMA2 = Family(
    defaults={
        **_GEMMA_DEFAULTS,
        "vocab_size": 256000,
        "max_position_embeddings": 8192,
        "attn_logit_softcapping": 50,
        "final_logit_softcapping": 30,
    },
    renames={"hidden_activation": "hidden_act"},
    has_window=lambda values, layer: layer % 2 == 0,
    names=TensorNames(
        mixer_post_norm="post_attention_layernorm",
        mlp_norm="pre_feedforward_layernorm",
        mlp_post_norm="post_feedforward_layernorm",
    ),
    gain_offset=1,
    scales_embeddings=True,
)

GEMMA3 = replace(
    GEMMA2,
    defaults={
        **_GEMMA_DEFAULTS,
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "final_logit_softcapping": None,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    },
    has_window=lambda values, layer: (layer + 1) % values["sliding_window_pattern"] > 0,
    has_head_norm=True,
)

PHI3 = Family(
    defaults={
        "vocab_size": 32064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "pad_token_id": 32000,
        "sliding_window": None,
        "partial_rotary_factor": 1,
    },
    names=TensorNames(qkv=("self_attn.qkv_proj",), up=("mlp.gate_up_proj",)),
)

BERT = Family(
    defaults={
        "hidden_act": "gelu",
        "max_position_embeddings": 512,
        "type_vocab_size": 2,
        "is_decoder": False,
        "layer_norm_eps": None,
        "position_embedding_type": None,
        "relative_attention_num_buckets": None,
    },
    dense_mlp="gelu",
    names=TensorNames(
        layers="encoder.layer",
        qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
        attention_out="attention.output.dense",
        mixer_norm="attention.output.LayerNorm",
        up=("intermediate.dense",),
        down="output.dense",
        mlp_norm="output.LayerNorm",
    ),
    classifier=Classifier(hidden="pooler.dense", output="classifier"),
    is_encoder=True,
)

ROBERTA = replace(
    BERT,
    defaults={**BERT.defaults, "pad_token_id": 1},
    classifier=Classifier(hidden="classifier.dense", output="classifier.out_proj"),
)

MPNET = replace(
    BERT,
    defaults={**BERT.defaults, "type_vocab_size": 0},
    mixers={"full_attention": "relative_bias_attention"},
    names=replace(
        BERT.names,
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        attention_out="attention.attn.o",
        mixer_norm="attention.LayerNorm",
    ),
    classifier=ROBERTA.classifier,
)

_DISTILBERT_RENAMES = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "activation": "hidden_act",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
}

DISTILBERT = replace(
    BERT,
    defaults={**BERT.defaults, "type_vocab_size": 0, **dict.fromkeys(_DISTILBERT_RENAMES)},
    renames=_DISTILBERT_RENAMES,
    names=TensorNames(
        layers="transformer.layer",
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        attention_out="attention.out_lin",
        mixer_norm="sa_layer_norm",
        up=("ffn.lin1",),
        down="ffn.lin2",
        mlp_norm="output_layer_norm",
    ),
    classifier=Classifier(hidden="pre_classifier", activation="relu", output="classifier"),
)

# By the `model_type` of config.json.
FAMILIES = {
    "llama": LLAMA,
    "mistral": MISTRAL,
    "mixtral": MIXTRAL,
    "qwen2": QWEN2,
    **dict.fromkeys(["qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text"], QWEN2_VL),
    "qwen3": QWEN3,
    "qwen3_moe": QWEN3_MOE,
    "gemma2": GEMMA2,
    "gemma3_text": GEMMA3,
    "phi3": PHI3,
    "smollm3": SMOLLM3,
    "granite": GRANITE,
    "bert": BERT,
    **dict.fromkeys(["roberta", "xlm-roberta", "camembert"], ROBERTA),
    "mpnet": MPNET,
    "distilbert": DISTILBERT,
}

# Multimodal checkpoints that hold one of those families, and media encoders that only give it embeddings.
# Each entry has the values that the checkpoint's `text_config` may leave out.
WITH_MEDIA_ENCODERS: dict[str, Values] = {
    **{name: {"model_type": "llama"} for name in ("idefics3", "smolvlm", "llava", "llava_next")},
    **{name: {"model_type": "qwen2"} for name in ("llava_onevision", "internvl", "qwen2_audio")},
    **{name: {"model_type": name} for name in ("qwen2_vl", "qwen2_5_vl")},
    "gemma3": {"model_type": "gemma3_text"},
    "mistral3": {"model_type": "mistral"},
    "voxtral": {
        "model_type": "llama",
        "vocab_size": 131072,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "num_hidden_layers": 30,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e8,
    },
}
