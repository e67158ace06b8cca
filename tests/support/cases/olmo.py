from tests.support.cases.common import STRETCHED, WINDOW

_OLMO3 = WINDOW | {
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
        "full_attention": {"rope_type": "yarn", "rope_theta": 500.0, "attention_factor": 1.2} | STRETCHED,
    },
}

CASES = {
    "olmo3": ("olmo3", _OLMO3),
    "olmo3 with one key head": ("olmo3", _OLMO3 | {"num_key_value_heads": 1}),  # two ranks each have a copy of it
}
