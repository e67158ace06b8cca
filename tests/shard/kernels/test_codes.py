"""FP8, MXFP4 and NVFP4 weights, kept compressed, against the weights that their bytes stand for."""

import math
from dataclasses import dataclass

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.rounding import assert_close_for
from tokenloom_shard.hardware.device import Device
from tokenloom_shard.kernels import cases, check, codes, tiles
from tokenloom_shard.kernels.cases.matmuls import low_rank_of
from tokenloom_shard.kernels.codes import Coded, CodeFormat
from tokenloom_shard.kernels.operands.experts import Experts, Routing
from tokenloom_shard.kernels.operands.weights import IDENTITY, Activation
from tokenloom_shard.kernels.reference import Kernels

EXACT = Kernels(torch.float32, Device())
SILU_GATE = Activation("silu", is_gated=True)
E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
GROUPS = {"mxfp4": 32, "nvfp4": 16, "fp8 by block": 128, "fp8 by channel": 2**20}
KINDS = list(GROUPS)


@dataclass
class Stored:
    """A weight as a checkpoint has it."""

    codes: torch.Tensor
    scales: torch.Tensor
    group: int
    factors: torch.Tensor

    def expanded(self):
        if self.codes.dtype == E4M3:
            values = self.codes.float()
        else:
            values = E2M1[torch.stack([self.codes % 16, self.codes // 16], 2).flatten(1).long()]
        scales = 2 ** (self.scales.float() - 127) if self.scales.dtype == torch.uint8 else self.scales.float()
        return values * (scales * self.factors[:, None])[:, torch.arange(values.shape[1]) // self.group]

    def encoded(self, columns):
        if self.codes.dtype == E4M3:
            return codes.encode_fp8(self.codes, self.scales, self.group, columns)
        return codes.encode_fp4(self.codes, self.scales, columns, self.factors)


def random_e4m3(*shape):
    """Every number that there is, including negative ones, subnormal ones and zeros."""
    return (torch.randint(127, shape) + 128 * torch.randint(2, shape)).to(torch.uint8).view(E4M3)


def random_weight(kind, outputs, inputs):
    """Make one whose results are near 1."""
    group = GROUPS[kind]
    grid = (outputs, math.ceil(inputs / group))
    if kind.startswith("fp8"):
        return Stored(random_e4m3(outputs, inputs), torch.rand(grid) / 75 / inputs**0.5, group, torch.ones(outputs))
    pairs = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8)
    if kind == "mxfp4":
        return Stored(pairs, torch.randint(116, 124, grid, dtype=torch.uint8), group, torch.ones(outputs))
    return Stored(pairs, random_e4m3(*grid), group, torch.rand(outputs) / 200 / inputs**0.5)


def close(kernels, kind, ours, theirs, tolerance=3e-4):
    assert_close_for(kernels, ours, theirs, tolerance, CodeFormat(kind.split()[0]))


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=40)
@given(start=st.integers(0, 200), width=st.integers(1, 300), beyond=st.sampled_from([0, 64]))
def test_any_columns_decode_to_exactly_what_was_stored(kind, start, width, beyond):
    torch.manual_seed(width)
    stored = random_weight(kind, 5, math.ceil((start + width) / 16) * 16 + beyond)
    coded = stored.encoded(range(start, start + width))
    assert coded.words.shape[1] == coded.coding.row_words
    assert codes.decode(coded.words, coded.coding).equal(stored.expanded()[:, start : start + width])


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=4)
@given(rows=st.integers(1, 20), start=st.integers(0, 130), width=st.integers(1, 250))
@example(rows=11, start=0, width=384)
@example(rows=2, start=128, width=160)
def test_matmuls_match_their_expanded_twins_and_ignore_other_rows(make, kind, rows, start, width):
    torch.manual_seed(width)
    kernels = make()
    stored = random_weight(kind, 70, 384)
    coded = stored.encoded(range(start, start + width))
    twin = stored.expanded()[:, start : start + width]
    x = torch.randn(rows, width)
    bias = torch.randn(70)
    activation = SILU_GATE if rows % 2 else IDENTITY
    packed = kernels.pack(coded, bias, activation.is_gated)
    ours = kernels.linear(x, packed, None, activation)
    close(kernels, kind, ours, EXACT.linear(x, EXACT.pack(twin, bias, activation.is_gated), None, activation))
    assert torch.equal(kernels.linear(x[-1:], packed, None, activation), ours[-1:])


@pytest.mark.parametrize("kind", ["nvfp4", "fp8 by block"])
def test_bits_are_the_same_in_a_thread_that_flushes_subnormal_numbers(make, kind):
    """Loading a library that was built with -ffast-math is enough to make a thread do so."""
    kernels = make()
    if kernels.name == "triton":
        pytest.skip("a GPU does not have its host's modes")
    torch.manual_seed(0)
    packed = kernels.pack(random_weight(kind, 70, 256).encoded(range(256)))
    x = torch.randn(3, 256)
    expected = kernels.linear(x, packed)
    torch.set_flush_denormal(True)
    try:
        ours = kernels.linear(x, packed)
    finally:
        torch.set_flush_denormal(False)
    assert torch.equal(ours, expected)


@pytest.mark.parametrize("kind", KINDS)
def test_the_ranks_terms_add_up_though_their_inputs_cut_through_blocks(make, kind):
    torch.manual_seed(0)
    kernels = make()
    stored = random_weight(kind, 20, 288)
    x = torch.randn(3, 288)
    parts = [range(start, start + 72) for start in range(0, 288, 72)]
    terms = [kernels.linear(x[:, part], kernels.pack(stored.encoded(part))) for part in parts]
    close(kernels, kind, sum(terms), x @ stored.expanded().T)


@pytest.mark.parametrize("kind", KINDS)
def test_a_table_of_embeddings_is_read_exactly(make, kind):
    torch.manual_seed(0)
    kernels = make()
    stored = random_weight(kind, 40, 176)
    rows = kernels.embed(torch.arange(40, dtype=torch.int32), kernels.pack(stored.encoded(range(176))), 0)
    assert rows.equal(stored.expanded())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", KINDS[:3])
def test_fused_and_stacked_weights_keep_their_own_scales_beside_an_adapter(make, kind, dtype):
    torch.manual_seed(0)
    kernels = make(dtype)
    x = torch.randn(9, 96).to(dtype)
    slots = torch.tensor([0, 0, -1] * 3, dtype=torch.int32)
    adapter = ((torch.randn(7, 96) / 9).to(dtype), (torch.randn(42, 7) / 9).to(dtype), True)
    experts = [[random_weight(kind, 21, 96) for _ in ("gate", "up")] for _ in range(2)]
    halves = [[half.encoded(range(96)) for half in expert] for expert in experts]
    fused = [Coded(torch.cat([gate.words, up.words]), gate.coding) for gate, up in halves]
    stacked = kernels.pack_experts(fused, 2, is_gated=True)
    for index, expert in enumerate(experts):
        twin = EXACT.pack(torch.cat([half.expanded() for half in expert]), is_gated=True)
        low_rank = low_rank_of(kernels, [adapter], slots)
        ours = kernels.linear(x.to(kernels.activation_dtype), stacked.of_expert(index), low_rank, SILU_GATE)
        close(
            kernels,
            kind,
            ours,
            EXACT.linear(x, twin, low_rank_of(EXACT, [adapter], slots), SILU_GATE),
            check.TOLERANCE[dtype],
        )


@pytest.mark.parametrize(("name", "block"), [("mxfp4", 32), ("nvfp4", 16), ("fp8", 128), ("fp8", 32)])
def test_the_start_up_check_runs_the_format_that_the_model_has(make, monkeypatch, name, block):
    monkeypatch.setattr(tiles, "LEAST_PART_INPUTS", 50)  # so that Triton cuts the inputs into parts
    kernels = make()
    shape = cases.WeightShape(24, 4096 if block == 128 else 4128, format=CodeFormat(name), block=block)
    made = cases.Inputs(kernels, 1).weight(8, shape.inputs, shape).coding
    assert (made.format, made.block, made.order) == (shape.format, block, None)
    assert check.check_kernels(kernels, [cases.Matmul(shape, SILU_GATE)], most_rows=17)


@pytest.mark.parametrize(("kind", "most_bits"), [("mxfp4", 4.27), ("nvfp4", 4.52), ("fp8 by channel", 8.5)])
def test_a_weight_of_gpt_oss_width_stays_near_its_stored_size(make, kind, most_bits):
    coded = random_weight(kind, 64, 2880).encoded(range(2880))
    size = make().pack(coded).data.nbytes / (64 * 2880)
    assert 8 * size <= most_bits
    assert coded.coding.format.bytes_per_weight(2880) == pytest.approx(size, rel=0.02)


@pytest.mark.parametrize(
    ("kind", "field", "byte"),
    [
        ("mxfp4", "scales", 0xFF),
        ("nvfp4", "scales", 0x7F),
        ("nvfp4", "factors", 0xFF),
        ("fp8 by block", "scales", 0xFF),
        ("fp8 by block", "codes", 0x7F),
        ("fp8 by block", "codes", 0xFF),
    ],
)
def test_nan_is_refused_since_the_kernels_would_read_it_as_a_number(kind, field, byte):
    stored = random_weight(kind, 4, 128)
    getattr(stored, field).view(torch.uint8).flatten()[-4:] = byte
    with pytest.raises(ValueError, match="NaN"):
        stored.encoded(range(128))


@pytest.mark.parametrize(("name", "block"), [("mxfp4", 32), ("nvfp4", 16), ("fp8", 32)])
def test_biased_experts_match_their_expanded_twins_and_ignore_other_rows(make, name, block):
    kernels = make()
    inputs = cases.Inputs(kernels, most_rows=1)
    shape = cases.WeightShape(96, 96, format=CodeFormat(name), block=block)
    ups, downs = ([inputs.weight(rows, 96, shape) for _ in range(4)] for rows in (192, 96))
    up_biases, down_biases = inputs.random(4, 192), inputs.random(4, 96)
    x, scores = inputs.random(7, 96), inputs.random(7, 4)
    gate = Activation("clamped_silu", is_gated=True, limit=1, alpha=1.702)

    def run(kernels, form, rows):
        up = kernels.pack_experts(map(form, ups), 4, True, up_biases)
        down = kernels.pack_experts(map(form, downs), 4, False, down_biases)
        return kernels.experts(x[rows], scores[rows].clone(), Experts(up, down, gate, Routing(2, True)))

    ours = run(kernels, lambda coded: coded, slice(None))
    close(kernels, name, ours, run(EXACT, lambda coded: codes.decode(coded.words, coded.coding), slice(None)))
    assert torch.equal(run(kernels, lambda coded: coded, slice(6, 7)), ours[6:])
