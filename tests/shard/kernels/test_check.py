"""The start-up check: it catches a wrong kernel, and does not take a GPU's rounding for one."""

from dataclasses import replace

import pytest
import torch

from tests.support.engines import C_KERNELS
from tokenloom_shard.hardware.device import Device
from tokenloom_shard.kernels import cases, check, codes, tiles
from tokenloom_shard.kernels.cases import WeightShape
from tokenloom_shard.kernels.codes import CodeFormat
from tokenloom_shard.kernels.operands.experts import Routing
from tokenloom_shard.kernels.operands.weights import IDENTITY, Activation
from tokenloom_shard.kernels.reference import Kernels
from tokenloom_shard.kernels.selection import choose_kernels

SILU_GATE = Activation("silu", is_gated=True)
GATE_UP = WeightShape(14336, 4096)
CODED = replace(GATE_UP, format=CodeFormat.INT4, block=32)
CASES = {
    "embed": cases.Embed(CODED),
    "norm": cases.Norm(4096),
    "layer_norm": cases.Norm(768, "layer"),
    "linear": cases.Matmul(replace(CODED, has_bias=True), has_adapters=True),
    "gated": cases.Matmul(GATE_UP, SILU_GATE, has_adapters=True),
    "experts": cases.Mixture(
        8, CODED, WeightShape(4096, 14336, format=CodeFormat.INT8, block=128), SILU_GATE, Routing(2)
    ),
    "attend": cases.Attend(8, 2, 128, rotated=128, has_head_norm=True),
    "add_in_order": cases.RankSum(8, 8192, is_float32=False),
}


class LikeACard(Kernels):
    """Plain torch at a GPU's sizes. It sums in float32, and rounds to its type where the Triton kernels do."""

    tile_limits = tuple(tiles.TILES)

    def __init__(self, dtype):
        super().__init__(dtype, Device())
        self.device.kind = "cuda"
        self.activation_dtype = dtype
        self._exact = Kernels(torch.float32, self.device)

    def norm(self, *arguments):
        return super().norm(*arguments).to(self.dtype)

    def layer_norm(self, *arguments):
        return super().layer_norm(*arguments).to(self.dtype)

    def linear(self, x, weight, low_rank=None, activation=IDENTITY):
        return self._exact.linear(x, *self._widened(weight, low_rank), activation).to(self.dtype)

    def experts(self, x, scores, experts):
        return super().experts(x.float(), scores, experts).to(self.dtype)

    def logits(self, x, weight):
        return self.linear(x, weight).float()

    def attend(self, qkv, *arguments):
        return super().attend(qkv.float(), *arguments).to(self.dtype)

    def _widened(self, weight, low_rank):
        data = codes.decode(weight.data, weight.coding).to(self.dtype) if weight.coding else weight.data
        bias = None if weight.bias is None else weight.bias.float()
        wide = replace(weight, data=data.float(), bias=bias, coding=None)
        return wide, low_rank and replace(low_rank, pool=low_rank.pool.float())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("operation", CASES)
def test_a_cards_rounding_takes_less_than_half_the_tolerance(monkeypatch, operation, dtype):
    """A false alarm would stop every start on a GPU."""
    monkeypatch.setitem(check.TOLERANCE, dtype, check.TOLERANCE[dtype] / 2)
    check.check_kernels(LikeACard(dtype), [CASES[operation]], most_rows=300)  # raises if it takes more


@pytest.mark.parametrize("code_format", [each for each in CodeFormat if each is not CodeFormat.FP8], ids=str)
def test_the_c_kernels_rounding_of_inputs_takes_less_than_half_the_tolerance(monkeypatch, integer_kernels, code_format):
    monkeypatch.setattr(check, "ROUNDED_TOLERANCE", check.ROUNDED_TOLERANCE / 2)
    block = 128 if code_format in (CodeFormat.INT4, CodeFormat.INT8) else code_format.block
    shapes = [WeightShape(width, width, format=code_format, block=block) for width in (128, 160, 2016)]
    used = [cases.Matmul(shape, SILU_GATE) for shape in shapes] + [cases.Mixture(8, *shapes[:2], SILU_GATE, Routing(2))]
    used.append(cases.Matmul(replace(shapes[2], outputs=1), is_logits=True))  # as a reranker's last layer
    used.append(cases.Mixture(8, *shapes[:2], Activation("relu2"), Routing(1)))
    assert check.check_kernels(integer_kernels, used, most_rows=130)


@pytest.mark.parametrize("code_format", [CodeFormat.Q8_0, CodeFormat.Q4_K], ids=str)
def test_an_integer_matmul_that_stops_after_one_super_block_is_caught(code_format):
    kernels = choose_kernels(C_KERNELS[0], torch.bfloat16, Device())
    right = kernels.linear
    kernels.linear = lambda x, *others: right(x * (torch.arange(x.shape[1]) < codes.SUPER_BLOCK), *others)
    case = cases.Matmul(replace(GATE_UP, format=code_format, block=code_format.block))
    with pytest.raises(check.Mismatch, match="is off by"):
        check.check_kernels(kernels, [case], most_rows=17)


@pytest.mark.parametrize("code_format", [CodeFormat.INT4, CodeFormat.INT8], ids=str)
def test_an_integer_matmul_that_takes_zero_points_to_be_central_is_caught(code_format):
    kernels = choose_kernels(C_KERNELS[0], torch.bfloat16, Device())
    right = kernels.lay_out_codes

    def centred(words, coding):
        words = words.clone()
        words.view(torch.uint8)[:, :: 4 * coding.block_words] = 2 ** (coding.bits - 1)
        return right(words, coding)

    kernels.lay_out_codes = centred
    with pytest.raises(check.Mismatch, match="is off by"):
        check.check_kernels(kernels, [cases.Matmul(replace(CODED, format=code_format))], most_rows=17)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_no_vocabulary_puts_a_draw_on_the_edge_between_two_tokens(dtype):
    """At a GPU's sizes, the temperature's last bits stand in for another rounding of the weights."""
    kernels = LikeACard(dtype)
    draw = kernels.draw
    every_remainder = [cases.Draw(128_000 + remainder) for remainder in range(tiles.PART_MULTIPLE)]
    for factor in (1 - 1e-6, 1 + 1e-6):
        nudge = torch.tensor([factor, 1, 1, 1, 1], dtype=torch.float64)
        kernels.draw = lambda logits, settings, nudge=nudge: draw(logits, settings * nudge)
        assert check.check_kernels(kernels, every_remainder, most_rows=1)


@pytest.mark.parametrize("wrong", [0, 1], ids=["token", "floor"])
def test_a_draw_that_is_slightly_off_is_caught(wrong):
    kernels = LikeACard(torch.bfloat16)
    right = kernels.draw
    kernels.draw = lambda *given: [result + (index == wrong) for index, result in enumerate(right(*given))]
    with pytest.raises(check.Mismatch, match="is off by"):
        check.check_kernels(kernels, [cases.Draw(128_256)], most_rows=1)


@pytest.mark.parametrize("operation", CASES)
def test_one_wrong_number_is_caught(operation):
    kernels = choose_kernels(C_KERNELS[0], torch.bfloat16, Device())
    assert check.check_kernels(kernels, [CASES[operation]], most_rows=300)
    method = "linear" if operation == "gated" else operation
    right = getattr(kernels, method)

    def wrong(*arguments):
        result = right(*arguments)
        written = arguments[1] if result is None else result
        written[(-1,) * written.dim()] += 1
        return result

    setattr(kernels, method, wrong)
    with pytest.raises(check.Mismatch, match="is off by"):
        check.check_kernels(kernels, [CASES[operation]], most_rows=300)


def test_bits_that_vary_with_the_batch_are_reported():
    kernels = choose_kernels(C_KERNELS[0], torch.bfloat16, Device())
    right = kernels.linear
    kernels.linear = lambda x, *others: right(x, *others) * (1 + 1e-6 * (len(x) == 17))
    assert not check.check_kernels(kernels, [CASES["gated"]], most_rows=300)
