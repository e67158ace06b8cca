"""The kernels of a mixture of experts against their torch twin."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenloom_shard.hardware.device import Device
from tokenloom_shard.kernels import cases
from tokenloom_shard.kernels.cases import WeightShape
from tokenloom_shard.kernels.check import TOLERANCE, check_kernels
from tokenloom_shard.kernels.operands.experts import Experts, Routing
from tokenloom_shard.kernels.operands.weights import Activation
from tokenloom_shard.kernels.reference import Kernels

EXACT = Kernels(torch.float32, Device())
SILU = Activation("silu", is_gated=True)
CLAMPED = Activation("clamped_silu", is_gated=True, limit=1.5, alpha=1.702)
ACTIVATIONS = [SILU, CLAMPED, Activation("tanh_gelu", is_gated=True), Activation("relu2")]
GROUPED = Routing(3, scoring="sigmoid", epsilon=1e-20, num_groups=4, num_chosen_groups=2)


def examples(kernels, count):
    """Triton's interpreter is slow."""
    return settings(max_examples=3 if kernels.name == "triton" else count)


@st.composite
def routings(draw):
    """Give a number of experts, and a way to choose among them."""
    num_groups = draw(st.integers(1, 3))
    group_size = draw(st.integers(2, 5))
    num_chosen_groups = draw(st.integers(1, num_groups))
    routing = Routing(
        num_chosen=draw(st.integers(1, min(4, num_chosen_groups * group_size))),
        normalizes=draw(st.booleans()),
        num_terms=draw(st.sampled_from([1, 3])),
    )
    if draw(st.booleans()):
        routing = replace(routing, scoring="sigmoid", epsilon=0.1)
        routing = replace(routing, num_groups=num_groups, num_chosen_groups=num_chosen_groups)
    return num_groups * group_size, routing


def shares_of(kernels, scores, routing, **vectors):
    """Give the weight of every expert for each row, through experts whose result is a one in their own column."""
    count = scores.shape[1] // routing.num_terms
    up = kernels.pack_experts(torch.zeros(count, 2, count), count, is_gated=True)
    down = kernels.pack_experts(torch.zeros(count, count, 1), count, is_gated=False, biases=torch.eye(count))
    return kernels.experts(torch.zeros(len(scores), count), scores, Experts(up, down, SILU, routing, **vectors))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_mixtures_match_torch_and_ignore_other_rows(make, dtype):
    kernels = make(dtype)

    @examples(kernels, 20)
    @given(routings(), st.sampled_from(ACTIVATIONS), st.integers(1, 40), st.booleans(), st.booleans())
    def check(choosing, activation, rows, has_biases, has_scales):
        count, routing = choosing
        torch.manual_seed(rows)
        x = torch.randn(rows, 21).to(dtype)
        scores = torch.randn(rows, routing.num_terms * count)
        ups = (torch.randn(count, 38 if activation.is_gated else 19, 21) / 5).to(dtype)
        downs = (torch.randn(count, 21, 19) / 9).to(dtype)
        up_biases, down_biases = (torch.randn(w.shape[:2]).to(dtype) if has_biases else None for w in (ups, downs))
        correction_bias = torch.randn(count) / 5 if routing.scoring == "sigmoid" else None
        scales = torch.rand(count) if has_scales else None

        def run(kernels, first_row=0):
            up = kernels.pack_experts(ups, count, activation.is_gated, up_biases)
            down = kernels.pack_experts(downs, count, False, down_biases)
            experts = Experts(up, down, activation, routing, correction_bias, scales)
            return kernels.experts(x[first_row:].to(kernels.activation_dtype), scores[first_row:], experts)

        ours = run(kernels)
        torch.testing.assert_close(ours.float(), run(EXACT), atol=2 * TOLERANCE[dtype], rtol=2 * TOLERANCE[dtype])
        assert torch.equal(run(kernels, rows - 1), ours[-1:])

    check()


def test_a_group_is_rated_by_its_best_two_and_the_correction_bias_only_chooses(make):
    sigmoids = torch.tensor([[0.9, 0.1, 0.1, 0.6, 0.5, 0.2, 0.3, 0.3, 0.3, 0.4, 0.3, 0.1]])
    correction_bias = torch.zeros(12)
    correction_bias[11] = 0.7  # the groups are then rated 1, 1.1, 0.6 and 1.2
    expected = torch.zeros(1, 12)
    expected[0, [3, 4, 11]] = 2.5 * torch.tensor([0.6, 0.5, 0.1]) / 1.2
    vectors = {"correction_bias": correction_bias, "scales": torch.full((12,), 2.5)}
    for kernels in (EXACT, make()):
        torch.testing.assert_close(shares_of(kernels, sigmoids.logit(), GROUPED, **vectors), expected)


@pytest.mark.parametrize("routing", [Routing(3), GROUPED], ids=["softmax", "groups"])
def test_ties_go_to_the_lower_index_and_a_broken_row_harms_no_other(make, routing):
    scores = torch.zeros(4, 12)
    scores[0] = math.nan
    scores[1, ::2] = math.nan
    scores[2] = -math.inf
    shares = shares_of(make(), scores, routing)
    assert shares[0].isnan().any()
    torch.testing.assert_close(shares[3], torch.tensor([1 / 3] * 3 + [0] * 9))


@pytest.mark.parametrize(("count", "num_chosen", "rows"), [(512, 22, 300), (3, 2, 300), (200, 200, 130)])
def test_many_small_experts_and_few_busy_ones_pass_the_start_up_check(make, count, num_chosen, rows):
    """The C kernels run these in several waves, of many experts or of one with more rows than a wave usually has."""
    kernels = make()
    if kernels.name == "triton":
        pytest.skip("the interpreter would take minutes, and has no waves")
    kernels.tile_limits = ((rows - 1) * num_chosen / count,)
    shape = WeightShape(24, 24, has_bias=True)
    case = cases.Mixture(count, shape, shape, SILU, Routing(num_chosen, scoring="sigmoid"), has_correction_bias=True)
    assert check_kernels(kernels, [case], most_rows=rows)
