"""GGUF's quantised formats, kept compressed, against what the `gguf` library makes of the same bytes."""

import math

import gguf
import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.interpreter import prepare_interpreter
from tokenloom_shard.hardware.device import Device
from tokenloom_shard.kernels import cases, check, codes, tiles
from tokenloom_shard.kernels.codes import GGUF_FORMATS, GGUF_LAYOUTS
from tokenloom_shard.kernels.operands.experts import Routing
from tokenloom_shard.kernels.operands.weights import Activation
from tokenloom_shard.kernels.reference import Kernels
from tokenloom_shard.kernels.selection import choose_kernels

EXACT = Kernels(torch.float32, Device())
SILU_GATE = Activation("silu", is_gated=True)
FLOAT16_PLACES = {"Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208], "MXFP4": []}  # in a block; other types start with one
EXTREME_BYTES = np.array([0x00, 0xFF, 0x80, 0x7F, 0x0F, 0xF0], np.uint8)
EXTREME_FLOAT16 = np.array([0, -0.0, 2**-24, -(2**-24), 2**-14, 1, 65504, -65504], np.float16)
EXTREME_E8M0 = np.array([0, 1, 2, 127, 251], np.uint8)

each_type = pytest.mark.parametrize("name", GGUF_FORMATS)
each_layout = pytest.mark.parametrize("name", [code_format.name for code_format in GGUF_LAYOUTS])


def sizes_of(name):
    """Give the weights in a block, and its bytes."""
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]


def random_blocks(name, outputs, inputs, seed=0, is_extreme=False):
    """Give a tensor's bytes, with room for at least so many inputs. Only its scales are not just any bytes."""
    random = np.random.default_rng(seed)
    block, block_bytes = sizes_of(name)
    grid = (outputs, math.ceil(inputs / block))
    data = random.choice(EXTREME_BYTES if is_extreme else np.arange(256, dtype=np.uint8), (*grid, block_bytes))
    for place in FLOAT16_PLACES.get(name, [0]):
        scales = random.choice(EXTREME_FLOAT16, grid) if is_extreme else random.normal(0, 1e-3, grid)
        data[..., place : place + 2] = scales.astype(np.float16)[..., None].view(np.uint8)
    if name == "MXFP4":
        data[..., 0] = random.choice(EXTREME_E8M0, grid) if is_extreme else random.integers(116, 124, grid)
    return torch.from_numpy(data).flatten(1)


def expanded(name, blocks):
    return torch.from_numpy(gguf.dequantize(blocks.numpy(), gguf.GGMLQuantizationType[name]))


def encoded(name, blocks, columns):
    return codes.encode_gguf(blocks, GGUF_FORMATS[name], columns)


@pytest.fixture
def triton():
    prepare_interpreter()
    return lambda dtype=torch.float32: choose_kernels("triton", dtype, Device())


@each_type
@settings(max_examples=25)
@given(start=st.integers(0, 600), width=st.integers(1, 600), beyond=st.sampled_from([0, 256]), is_extreme=st.booleans())
@example(start=0, width=768, beyond=0, is_extreme=True)
@example(start=256, width=256, beyond=256, is_extreme=False)
@example(start=32, width=96, beyond=0, is_extreme=False)
def test_any_columns_decode_to_exactly_what_the_library_gives(name, start, width, beyond, is_extreme):
    blocks = random_blocks(name, 7, start + width + beyond, width, is_extreme)
    expected = expanded(name, blocks)[:, start : start + width]
    coded = encoded(name, blocks, range(start, start + width))
    block, _ = sizes_of(name)
    assert (coded.coding.order is None) == (start % block == 0 and width % block == 0)
    assert coded.words.shape == (7, coded.coding.row_words)
    assert codes.decode(coded.words, coded.coding).equal(expected)


@each_type
def test_a_weight_takes_about_the_room_that_it_has_in_the_file(name):
    blocks = random_blocks(name, 2, 4096)
    words = encoded(name, blocks, range(4096)).words
    assert blocks.nbytes <= words.nbytes <= 1.01 * blocks.nbytes
    assert GGUF_FORMATS[name].bytes_per_weight(1) * 2 * 4096 == pytest.approx(words.nbytes, rel=0.002)


@pytest.mark.parametrize("name", ["Q4_K", "Q5_K", "IQ4_XS"])
def test_the_files_own_layout_is_copied_only_if_it_is_not_aligned(name):
    blocks = random_blocks(name, 3, 512)
    words = encoded(name, blocks, range(256)).words
    assert words.data_ptr() == blocks.data_ptr()
    shifted = torch.cat([blocks.new_zeros(2), blocks.flatten()])[2:].view(blocks.shape)
    copied = encoded(name, shifted, range(256)).words
    assert copied.data_ptr() % 4 == 0
    assert copied.equal(words)


@each_type
@pytest.mark.parametrize("number", [math.nan, math.inf, -math.inf])
def test_a_scale_that_is_not_finite_is_refused(name, number):
    _, block_bytes = sizes_of(name)
    faults = {place: np.float16(number).tobytes() for place in FLOAT16_PLACES.get(name, [0])} or {0: b"\xff"}
    for place, fault in faults.items():
        blocks = random_blocks(name, 3, 512)
        blocks[-1, -block_bytes:][place : place + len(fault)] = torch.tensor(list(fault))
        with pytest.raises(ValueError, match="scales are NaN or infinite"):
            encoded(name, blocks, range(512))


@each_layout
def test_the_start_up_checks_weights_have_results_near_one(name):
    shape = cases.WeightShape(64, 4096, format=GGUF_FORMATS[name], block=GGUF_FORMATS[name].block)
    for inputs in (100, 4096):
        coded = cases.Inputs(EXACT, 1).weight(64, inputs, shape)
        assert coded.coding.format is shape.format
        assert 0.6 < codes.decode(coded.words, coded.coding).square().sum(1).mean() < 1.2


@pytest.mark.slow
@each_layout
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_triton_widens_each_weight_exactly(triton, name, dtype):
    """One-hot rows pick the weights out. Their number leaves half a bundle, or is two super-blocks."""
    kernels = triton(dtype)
    width = 96 if GGUF_FORMATS[name].block == 32 else 512
    blocks = random_blocks(name, 9, width)
    if dtype == torch.float32:
        blocks = torch.cat([blocks, random_blocks(name, 9, width, is_extreme=True)])
    packed = kernels.pack(encoded(name, blocks, range(width)))
    expected = expanded(name, blocks)
    assert kernels.logits(torch.eye(width, dtype=dtype), packed).T.equal(expected.to(dtype).float())
    assert kernels.embed(torch.arange(len(blocks), dtype=torch.int32), packed, 0).equal(expected)


@pytest.mark.slow
@each_type
def test_tritons_ranks_add_up_though_their_inputs_cut_through_blocks(triton, name):
    torch.manual_seed(0)
    kernels = triton()
    blocks = random_blocks(name, 20, 256)
    x = torch.randn(3, 256)
    terms = [
        kernels.linear(x[:, part], kernels.pack(encoded(name, blocks, part))) for part in (range(72), range(72, 256))
    ]
    torch.testing.assert_close(sum(terms), x @ expanded(name, blocks).T, atol=1e-3, rtol=1e-4)


@pytest.mark.slow
@each_layout
def test_tritons_matmuls_pass_the_start_up_check(triton, monkeypatch, name):
    monkeypatch.setattr(tiles, "LEAST_PART_INPUTS", 50)  # so that the parts cut through a super-block
    shape = cases.WeightShape(16, 256, has_bias=True, format=GGUF_FORMATS[name], block=GGUF_FORMATS[name].block)
    assert check.check_kernels(triton(torch.float16), [cases.Matmul(shape, SILU_GATE)], most_rows=17)


@pytest.mark.slow
@pytest.mark.parametrize(("up", "down"), [("Q4_K", "Q6_K"), ("Q8_0", "Q5_0")])
def test_tritons_experts_pass_the_start_up_check_with_blocks_cut(triton, up, down):
    shapes = [
        cases.WeightShape(40, 40, format=GGUF_FORMATS[name], block=GGUF_FORMATS[name].block) for name in (up, down)
    ]
    mixture = cases.Mixture(2, *shapes, SILU_GATE, Routing(1))
    assert check.check_kernels(triton(torch.float16), [mixture], most_rows=33)
