from tests.support.cases.common import STRETCHED, WINDOW, rope

CASES = {
    "mistral": ("mistral", WINDOW),
    "mistral yarn": (
        "mistral",
        rope("yarn", mscale=0.7, mscale_all_dim=0.3, beta_fast=4.0, truncate=False, **STRETCHED)
        | {"sliding_window": None},
    ),
    "ministral3": (
        "ministral3",
        rope("yarn", mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.4, **STRETCHED)
        | {"max_position_embeddings": 512},
    ),
    "mixtral": ("mixtral", WINDOW | {"num_local_experts": 4}),
}
