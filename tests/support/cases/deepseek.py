from tests.support.cases.common import STRETCHED, rope

# No width is a multiple of a panel's. transformers wants a key/value head for each head.
LATENT = {
    "num_key_value_heads": 6,
    "head_dim": 10,
    "qk_rope_head_dim": 10,
    "qk_nope_head_dim": 14,
    "v_head_dim": 19,
    "kv_lora_rank": 38,
    "q_lora_rank": 27,
}
MIXTURE = {"first_k_dense_replace": 1, "n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 35}
YARN = rope("yarn", mscale=0.7, mscale_all_dim=1.3, **STRETCHED)
_GLM = {name: MIXTURE[name] for name in MIXTURE.keys() - {"first_k_dense_replace"}}

# transformers runs Mistral 4 only within a model that has a vision tower.
_MISTRAL4 = LATENT | MIXTURE | {"model_type": "mistral4", "vocab_size": 301, "hidden_size": 54, "intermediate_size": 77}
_MISTRAL4 |= {
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
}
_MISTRAL4 |= {"head_dim": 24, "rope_parameters": YARN["rope_parameters"] | {"llama_4_scaling_beta": 0.3}}
_PIXTRAL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}

CASES = {
    "deepseek_v3": ("deepseek_v3", LATENT | MIXTURE | YARN | {"n_group": 4, "topk_group": 2}),
    "deepseek_v2 lite": ("deepseek_v2", LATENT | MIXTURE | YARN | {"q_lora_rank": None, "routed_scaling_factor": 1.5}),
    "glm4_moe_lite with biases": ("glm4_moe_lite", LATENT | _GLM | {"attention_bias": True, "rope_interleave": False}),
    "mistral4": ("mistral3", {"text_config": _MISTRAL4, "vision_config": _PIXTRAL, "head": "ForImageTextToText"}),
}
