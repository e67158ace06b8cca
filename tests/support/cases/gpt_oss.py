from tests.support.cases.common import STRETCHED, WINDOW, rope

# The limit is low enough for a tiny model's gates to reach it.
_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2, "swiglu_limit": 1.5}

CASES = {"gpt_oss": ("gpt_oss", WINDOW | _EXPERTS | rope("yarn", truncate=False, **STRETCHED))}
