"""The C kernels' matmul of integer weights by 8-bit inputs: its sums are exact, and every tile gives the same bits."""

import math

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.shard.kernels.test_gguf_codes import encoded, random_blocks
from tokenloom_shard.kernels import cases, codes
from tokenloom_shard.kernels.codes import GGUF_FORMATS, Coded, CodeFormat

FORMATS = [each for each in CodeFormat if each is not CodeFormat.FP8]
WIDE = [CodeFormat.INT8, CodeFormat.Q8_0, CodeFormat.IQ4_NL, CodeFormat.IQ4_XS]  # their values take all 8 bits
BLOCKS = {CodeFormat.INT4: [32, 64, 128], CodeFormat.INT8: [32, 64, 128]}

each_format = pytest.mark.parametrize("code_format", FORMATS, ids=lambda each: each.name)


@pytest.fixture(scope="session")
def kernels(integer_kernels):
    return integer_kernels


def random_weight(kernels, code_format, outputs, inputs, seed=0):
    block = BLOCKS[code_format][seed % 3] if code_format in BLOCKS else code_format.block
    shape = cases.WeightShape(outputs, inputs, format=code_format, block=block)
    return cases.Inputs(kernels, 1).weight(outputs, inputs, shape)


def uniform_weight(code_format, inputs):
    """Give a row for each byte, in which all codes are that byte. So each format's extremes fill whole blocks."""
    data = torch.arange(256, dtype=torch.uint8)[:, None]
    if code_format in BLOCKS:
        levels = 2**code_format.bits
        values = (data.int() % levels).to(torch.uint8).expand(-1, inputs)
        parts = [
            codes.encode(
                values, torch.ones(256, 1), torch.full((256, 1), zero), torch.zeros(inputs).long(), code_format.bits
            )
            for zero in (0, levels - 1)
        ]
        return Coded.join(parts)
    if code_format is CodeFormat.NVFP4:
        return codes.encode_fp4(
            data.repeat(1, inputs // 2), torch.ones(256, inputs // 16).to(torch.float8_e4m3fn), range(inputs)
        )
    name = next(name for name, each in GGUF_FORMATS.items() if each is code_format)
    one, other = (
        random_blocks(name, 256, inputs, seed).unflatten(1, (inputs // code_format.block, -1)) for seed in (0, 1)
    )
    first, last = {"Q6_K": (0, -2), "MXFP4": (1, None), "Q4_K": (4, None), "Q5_K": (4, None)}.get(name, (2, None))
    one[..., first:last] = data[..., None]
    other[..., first:last] = torch.where(torch.rand(256, 1, other.shape[2]) < 0.5, 0, 255)[..., first:last]
    return encoded(name, torch.cat([one, other]).flatten(1), range(inputs))


def check_within(kernels, coded, x, share):
    """Assert that each result is off by at most this share of the sum of its terms' magnitudes."""
    weight = codes.decode(coded.words, coded.coding).double()
    errors = kernels.linear(x, kernels.pack(coded)) - x.double() @ weight.T
    # A weight with a minimum or a zero point is the difference of two larger numbers.
    magnitudes = weight.abs() + weight.abs().amax(1, keepdim=True).clamp(min=1e-2) / 8
    assert (errors.abs() <= share * (x.double().abs() @ magnitudes.T)).all()


@each_format
def test_each_input_meets_its_own_weight_exactly(kernels, code_format):
    for seed, inputs in enumerate([544, 77, 384]):
        coded = random_weight(kernels, code_format, 37, inputs, seed)
        check_within(kernels, coded, torch.eye(inputs) * -3, 5e-5)


@each_format
def test_a_table_of_embeddings_is_read_exactly(kernels, code_format):
    coded = random_weight(kernels, code_format, 37, 768)
    rows = kernels.embed(torch.arange(37, dtype=torch.int32), kernels.pack(coded), 0)
    assert rows.equal(codes.decode(coded.words, coded.coding))


@each_format
def test_no_sum_overflows_with_extreme_weights_and_inputs(kernels, code_format):
    """Some sums are taken in 16 bits. In every pattern here, the inputs that are not zero have one magnitude."""
    torch.manual_seed(0)
    patterns = [[1], [1, -1], [1, 0], [1, 1, 0, 0], [1, 1, -1, -1], [1, 1] + [0] * 14, [1, 1, 0, 0, 1] + [0] * 11]
    x = torch.tensor([pattern * (512 // len(pattern)) for pattern in patterns], dtype=torch.float32)
    x = torch.cat([x, -x, torch.randint(-1, 2, (9, 512))])
    share = 1 / 60 if code_format in WIDE else 1e-4  # eight inputs of one size round to 31 at the least
    coded = uniform_weight(code_format, 512)
    check_within(kernels, coded, x, share)
    check_within(kernels, coded, x[:1], share)


@each_format
def test_rounding_costs_about_what_8_bits_must(kernels, code_format):
    torch.manual_seed(0)
    coded = random_weight(kernels, code_format, 64, 512)
    for x in (torch.randn(32, 512), torch.randn(32, 512) * torch.randn(32, 512) * 1e-20, torch.randn(32, 512) * 1e33):
        exact = x.double() @ codes.decode(coded.words, coded.coding).double().T
        errors = kernels.linear(x, kernels.pack(coded)) - exact
        assert errors.norm() < 0.015 * exact.norm()


@each_format
def test_inputs_too_small_for_a_scale_give_results_as_small(kernels, code_format):
    torch.manual_seed(0)
    x = torch.randn(5, 512) * torch.tensor([1e-44, 1e-39, 1e-35, 1e-30, 1e-27])[:, None]  # the first two are subnormal
    y = kernels.linear(x, kernels.pack(random_weight(kernels, code_format, 20, 512)))
    assert (y.abs().amax(1) <= 4 * x.abs().amax(1)).all()


@each_format
@settings(max_examples=5)
@given(rows=st.integers(2, 40), outputs=st.integers(1, 100), inputs=st.integers(1, 700))
@example(rows=15, outputs=37, inputs=300)  # each tile that reads stored codes
@example(rows=143, outputs=70, inputs=300)  # two blocks, each with enough tiles to unpack a chunk for them
def test_a_row_has_the_same_bits_in_every_tile(kernels, code_format, rows, outputs, inputs):
    torch.manual_seed(inputs)
    packed = kernels.pack(random_weight(kernels, code_format, outputs, inputs, rows), torch.randn(outputs))
    x = torch.randn(rows, inputs) * torch.randn(rows, inputs).exp()
    alone = torch.cat([kernels.linear(row, packed) for row in x.split(1)])
    assert kernels.linear(x, packed).equal(alone)


@each_format
def test_zeros_give_zeros_and_junk_spoils_only_its_own_row(kernels, code_format):
    torch.manual_seed(0)
    packed = kernels.pack(random_weight(kernels, code_format, 20, 512))
    x = torch.randn(5, 512)
    x[0] = 0
    x[1, 70] = math.nan
    x[2, 511] = math.inf
    x[3, 0] = -math.inf
    y = kernels.linear(x, packed)
    assert not y[0].any()
    assert not y[1:4].isfinite().any()
    assert y[4:].equal(kernels.linear(x[4:], packed))
