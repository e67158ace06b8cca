"""The activations that a matmul applies, against transformers' own."""

import math
from types import SimpleNamespace

import pytest
import torch
from transformers.activations import ACT2FN
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

from tokenloom_shard.hardware.device import Device
from tokenloom_shard.kernels.operands.weights import Activation
from tokenloom_shard.kernels.reference import Kernels

EXACT = Kernels(torch.float32, Device())
IN_TRANSFORMERS = {"gelu": "gelu", "tanh_gelu": "gelu_pytorch_tanh", "silu": "silu", "relu2": "relu2"}


def check(kernels, activation, meaning):
    """Run the last of three biased experts' weights on rows whose sums reach well past any limit."""
    torch.manual_seed(0)
    x = torch.randn(7, 21)
    weights = torch.randn(3, 70, 21)
    biases = torch.randn(3, 70)
    x[1, 0] = math.nan
    expected = meaning(x @ weights[2].T + biases[2])
    for each in (EXACT, kernels):
        packed = each.pack_experts(weights, 3, activation.is_gated, biases).of_expert(2)
        ours = each.linear(x, packed, None, activation)
        torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4, equal_nan=True)
    assert torch.equal(kernels.linear(x[-1:], packed, None, activation), ours[-1:])


@pytest.mark.parametrize("function", IN_TRANSFORMERS)
def test_a_function_works_alone_and_as_a_gate(make, function):
    theirs = ACT2FN[IN_TRANSFORMERS[function]]
    check(make(), Activation(function), theirs)
    check(make(), Activation(function, is_gated=True), lambda sums: theirs(sums[:, :35]) * sums[:, 35:])


@pytest.mark.parametrize(("limit", "alpha"), [(7, 1.702), (0.5, 3)])
def test_the_clamped_gate_is_that_of_gpt_oss(make, limit, alpha):
    def meaning(sums):
        alternating = torch.stack(sums.chunk(2, 1), 2).flatten(1)
        return GptOssExperts._apply_gate(SimpleNamespace(limit=limit, alpha=alpha), alternating)

    check(make(), Activation("clamped_silu", is_gated=True, limit=limit, alpha=alpha), meaning)
