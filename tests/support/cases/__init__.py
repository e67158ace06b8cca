"""Every family of our decoder and every switch that it has: the model type, and changes to `TINY` in models.py."""

from tests.support.cases import (
    deepseek,
    gemma,
    glm,
    gpt_oss,
    granite,
    liquid,
    llama,
    minimax,
    mistral,
    nemotron,
    olmo,
    qwen,
    qwen_hybrid,
)

_MAKERS = (deepseek, gemma, glm, gpt_oss, granite, liquid, llama, minimax, mistral, nemotron, olmo, qwen, qwen_hybrid)

CASES = {name: case for maker in _MAKERS for name, case in maker.CASES.items()}
