"""What the start-up check runs: each kernel that a model uses, on random numbers.

Triton compiles a kernel anew for each set of constants, and by whether each size is a multiple of 16. So a case keeps
all of a model's shape that could choose another binary, and shrinks only the rest.
"""

from dataclasses import replace

from tokenloom_shard.kernels.cases.attention import Attend
from tokenloom_shard.kernels.cases.base import Case, Inputs, Run, WeightShape, warm_up_sizes
from tokenloom_shard.kernels.cases.experts import Mixture
from tokenloom_shard.kernels.cases.matmuls import Embed, Matmul
from tokenloom_shard.kernels.cases.rows import Draw, Logsumexp, Norm, RankSum
from tokenloom_shard.kernels.operands.weights import Activation

__all__ = [
    "Attend",
    "Case",
    "Draw",
    "Embed",
    "Inputs",
    "Logsumexp",
    "Matmul",
    "Mixture",
    "Norm",
    "RankSum",
    "Run",
    "WeightShape",
    "usual_cases",
    "warm_up_sizes",
]


def usual_cases() -> list[Case]:
    """Give cases like a small decoder's, for when there are no weights to go by."""
    square = WeightShape(192, 192)
    gated = Matmul(square, Activation("silu", is_gated=True))
    matmuls = [Matmul(square), gated, Matmul(replace(square, has_bias=True), is_logits=True)]
    return [Embed(square), Norm(192), *matmuls, Logsumexp(10_000), Draw(10_000)]
