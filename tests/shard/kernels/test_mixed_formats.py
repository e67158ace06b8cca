"""Matmuls whose outputs are stored in several formats."""

import torch

from tokenloom_shard.kernels import cases
from tokenloom_shard.kernels.cases import WeightShape
from tokenloom_shard.kernels.cases.matmuls import low_rank_of
from tokenloom_shard.kernels.check import check_kernels
from tokenloom_shard.kernels.codes import CodeFormat
from tokenloom_shard.kernels.operands.experts import Routing
from tokenloom_shard.kernels.operands.weights import Activation


def test_joined_weights_give_each_ones_own_bits_side_by_side(make):
    """No part fills its last panel, so each spills into the next one's columns."""
    kernels = make()
    inputs = cases.Inputs(kernels, 1)
    x = inputs.random(3, 64)
    slots = torch.tensor([0, -1, 0], dtype=torch.int32)
    parts = []
    for outputs, code_format in [(37, CodeFormat.Q4_0), (5, None), (21, CodeFormat.Q8_0)]:
        weight = inputs.weight(outputs, 64, WeightShape(outputs, 64, format=code_format, block=32))
        adapter = (inputs.random(4, 64), inputs.random(outputs, 4), False)
        parts.append((kernels.pack(weight, inputs.random(outputs)), low_rank_of(kernels, [adapter], slots)))
    silu = Activation("silu")
    expected = torch.cat([kernels.linear(x, weight, low_rank, silu) for weight, low_rank in parts], 1)
    assert kernels.joined_linear(x, parts, silu).equal(expected)


def test_experts_whose_gate_is_a_matmul_of_its_own_pass_the_start_up_check(make):
    gate = WeightShape(24, 32, has_bias=True, format=CodeFormat.Q8_0, block=32)
    up = WeightShape(24, 32, has_bias=True)
    case = cases.Mixture(2, up, WeightShape(32, 24), Activation("silu", is_gated=True), Routing(2), gate=gate)
    assert check_kernels(make(), [case], most_rows=3)
