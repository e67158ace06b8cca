"""Each fast kernel against its torch twin.

C runs on every instruction set that this machine has or can emulate, and Triton in its interpreter.
"""

import math
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.engines import C_KERNELS
from tests.support.rounding import assert_close_for
from tokenloom_shard.hardware.device import Device
from tokenloom_shard.kernels import codes
from tokenloom_shard.kernels.cases.attention import attend_in_chunks
from tokenloom_shard.kernels.cases.matmuls import low_rank_of
from tokenloom_shard.kernels.check import TOLERANCE
from tokenloom_shard.kernels.operands.attention import Attention
from tokenloom_shard.kernels.operands.experts import Experts, Routing
from tokenloom_shard.kernels.operands.weights import IDENTITY, Activation
from tokenloom_shard.kernels.reference import Kernels

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
SILU_GATE = Activation("silu", is_gated=True)
EXACT = Kernels(torch.float32, Device())


def close(ours, theirs, tolerance):
    torch.testing.assert_close(ours.float(), theirs, atol=tolerance, rtol=tolerance)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def test_the_c_kernels_were_built():
    assert "portable" in C_KERNELS


@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=25)
@given(rows=st.integers(1, 70), inputs=st.integers(1, 200), outputs=st.integers(1, 150), has_bias=st.booleans())
def test_matmuls_match_torch_and_ignore_other_rows(make, dtype, rows, inputs, outputs, has_bias):
    torch.manual_seed(rows)
    kernels = make(dtype)
    x = torch.randn(rows, inputs).to(make(dtype).activation_dtype)
    weight = (torch.randn(2 * outputs, inputs) / inputs**0.5).to(dtype)
    bias = torch.randn(2 * outputs).to(dtype) if has_bias else None
    for activation in [IDENTITY, Activation("gelu"), SILU_GATE]:
        is_gated = activation.is_gated
        packed = kernels.pack(weight, bias, is_gated)
        ours = kernels.linear(x, packed, None, activation)
        close(ours, EXACT.linear(x, EXACT.pack(weight, bias, is_gated), None, activation), TOLERANCE[dtype])
        assert torch.equal(kernels.linear(x[-1:], packed, None, activation), ours[-1:])
    ids = ints([0, 2 * outputs - 1, outputs])
    embedded = kernels.embed(torch.cat([ids + 9, ints([8, 2 * outputs + 9, 5000])]), kernels.pack(weight), 9)
    assert torch.equal(embedded, torch.cat([weight[ids].float(), torch.zeros(3, inputs)]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("rows", "inputs"), [(33, 4200), (33, 2051), (131, 64)])
def test_a_prompt_on_widened_weights_gets_the_bits_of_small_batches(make, dtype, rows, inputs):
    kernels = make(dtype)
    if kernels.name == "triton":
        pytest.skip("only the C kernels widen weights ahead")
    torch.manual_seed(0)
    x = torch.randn(rows, inputs)
    weight = torch.randn(70, inputs).to(dtype)
    weight[3, 40] = 0  # whose group cannot be folded
    packed = kernels.pack(weight)
    in_batches = [kernels.linear(batch, packed) for batch in x.split([6, 17, *[1] * (rows - 23)])]
    assert torch.equal(kernels.linear(x, packed), torch.cat(in_batches))


@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=8)
@given(slots=st.lists(st.integers(-1, 2), min_size=1, max_size=9), run=st.integers(1, 9), rank=st.integers(1, 70))
def test_each_row_gets_its_own_adapter_whatever_the_others_have(make, dtype, slots, run, rank):
    torch.manual_seed(rank)
    kernels = make(dtype)
    slots = ints(slots).repeat_interleave(run)
    x = torch.randn(len(slots), 75).to(kernels.activation_dtype)
    weight = (torch.randn(90, 75) / 9).to(dtype)
    pairs = [((torch.randn(r, 75) / 9).to(dtype), (torch.randn(90, r) / 9).to(dtype)) for r in (rank, 0, 5)]
    merged = torch.stack([weight.float() + up.float() @ down.float() for down, up in pairs] + [weight.float()])
    sums = (merged[slots] @ x.float()[:, :, None])[:, :, 0]
    for is_gated, expected in [(False, sums), (True, torch.nn.functional.silu(sums[:, :45]) * sums[:, 45:])]:
        matmul = partial(kernels.linear, activation=SILU_GATE if is_gated else IDENTITY)
        packed = kernels.pack(weight, is_gated=is_gated)
        adapters = [(*pair, is_gated) for pair in pairs]
        ours = matmul(x, packed, low_rank_of(kernels, adapters, slots))
        close(ours, expected, TOLERANCE[dtype])
        assert torch.equal(ours[slots < 0], matmul(x, packed)[slots < 0])
        assert torch.equal(matmul(x[-1:], packed, low_rank_of(kernels, adapters, slots[-1:])), ours[-1:])


@settings(max_examples=20)
@given(rows=st.integers(1, 20), inputs=st.integers(1, 300), bits=st.sampled_from([4, 8]), data=st.data())
def test_quantised_matmuls_match_their_meaning_and_ignore_other_rows(make, rows, inputs, bits, data):
    torch.manual_seed(inputs)
    kernels = make()
    x = torch.randn(rows, inputs)
    groups = torch.arange(inputs) // data.draw(st.sampled_from([32, 128]))
    groups = groups[torch.randperm(inputs)] if data.draw(st.booleans()) else groups
    values, zeros = (torch.randint(2**bits, (70, width), dtype=torch.uint8) for width in (inputs, 10))
    scales = (torch.randn(70, 10) / 2**bits / inputs**0.5).half().float()
    meant = (values - zeros[:, groups].float()) * scales[:, groups]
    coded = codes.encode(values, scales, zeros, groups, bits)
    assert codes.decode(coded.words, coded.coding).equal(meant)
    for activation in [IDENTITY, SILU_GATE]:
        is_gated = activation.is_gated
        packed = kernels.pack(coded, scales[:, 0], is_gated)
        ours = kernels.linear(x, packed, None, activation)
        assert_close_for(
            kernels, ours, EXACT.linear(x, EXACT.pack(meant, scales[:, 0], is_gated), None, activation), 1e-4
        )
        assert torch.equal(kernels.linear(x[-1:], packed, None, activation), ours[-1:])


@pytest.mark.parametrize("bits", [4, 8])
def test_quantising_stays_within_a_step_and_keeps_zeros_and_junk(make, bits):
    torch.manual_seed(0)
    weight = torch.randn(40, 100)
    x = torch.zeros(3, 100)
    weight[1] = 0
    x[1, 70] = math.nan
    x[2, 3] = math.inf
    packed = make().pack(codes.quantize(weight, bits))
    table = make().embed(torch.arange(40, dtype=torch.int32), packed, 0)
    assert ((table - weight).abs().amax(1) <= (weight.amax(1) - weight.amin(1)) / 2**bits).all()
    zeros, *junk = make().linear(x, packed)
    assert not zeros.any() and not torch.stack(junk).isfinite().any()


@pytest.mark.parametrize("dtype", DTYPES)
def test_adapters_and_experts_on_quantised_weights(make, dtype):
    torch.manual_seed(0)
    x = torch.randn(9, 75).to(dtype)
    slots = ints([0, 0, -1] * 3)
    ups, downs = ([codes.quantize(torch.randn(shape) / 9, 8) for _ in range(3)] for shape in [(90, 75), (75, 45)])
    adapter = ((torch.randn(7, 75) / 9).to(dtype), (torch.randn(90, 7) / 9).to(dtype), False)

    def run(k):
        rows = x.to(k.activation_dtype)
        experts = Experts(k.pack_experts(ups, 3, True), k.pack_experts(downs, 3, False), SILU_GATE, Routing(2))
        adapted = k.linear(rows, k.pack(ups[0]), low_rank_of(k, [adapter], slots))
        return torch.cat([adapted, k.experts(rows, x[:, :3].float().contiguous(), experts)], 1)

    assert_close_for(make(dtype), run(make(dtype)), run(EXACT), 2 * TOLERANCE[dtype])


@pytest.mark.parametrize("rows", [7, 8, 15, 16, 17])
def test_a_small_batch_on_compressed_weights_with_an_adapter_gives_each_row_its_bits_alone(make, rows):
    torch.manual_seed(rows)
    kernels = make(torch.bfloat16)
    x = torch.randn(rows, 72)
    slots = ints([0] * rows)
    packed = kernels.pack(torch.randn(90, 72))
    adapter = (torch.randn(5, 72), torch.randn(90, 5), False)
    alone = [kernels.linear(row, packed, low_rank_of(kernels, [adapter], slots[:1])) for row in x.split(1)]
    assert torch.equal(kernels.linear(x, packed, low_rank_of(kernels, [adapter], slots)), torch.cat(alone))


@settings(max_examples=20)
@given(rows=st.integers(1, 20), spread=st.sampled_from([0, 2, 3, 12]), outputs=st.integers(1, 100))
def test_compressing_changes_no_bit(make, rows, spread, outputs):
    torch.manual_seed(outputs)
    kernels = make(torch.bfloat16)
    plain = make(torch.bfloat16)
    x = torch.randn(rows, 72)
    plain.compress = lambda laid_out: laid_out
    weight = (torch.randn(outputs, 72) * (torch.randn(outputs, 72) * spread).exp2()).bfloat16()
    packed = kernels.pack(weight)
    assert (packed.data.dtype == torch.int16) == kernels.name.startswith("avx")
    assert kernels.embed(torch.arange(outputs, dtype=torch.int32), packed, 0).equal(weight.float())
    assert kernels.linear(x, packed).equal(plain.linear(x, plain.pack(weight)))


def test_scales_and_caps(make):
    kernels = make()
    x = torch.randn(3, 40) * 9
    weight = torch.randn(50, 40)
    close(kernels.logits(x, kernels.pack(weight), 30), (x @ weight.T / 30).tanh() * 30, 1e-4)
    close(kernels.embed(ints([7]), kernels.pack(weight), 0, 3), weight[7:8] * 3, 0)
    close(kernels.norm(x, None, weight[0], 1e-5), EXACT.norm(x, None, weight[0], 1e-5), 1e-5)
    ours = x.clone()
    kernels.norm(ours, weight[:3], weight[0], 1e-5, 0.25)
    close(ours, x + weight[:3] / 4, 0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("pairs", [0, 5])
def test_attention_with_norms_a_cap_three_axes_and_an_image(make, dtype, pairs):
    torch.manual_seed(0)
    angles = torch.randn(90, pairs)
    axes = ints([0, 0, 1, 2, 2]) if pairs else None
    rotary = torch.cat([angles.cos(), angles.sin()], 1)
    gains = 1 + torch.randn(2, 22) / 5
    attention = Attention(6, 2, 22, 0.3, 25, rotary, None, 2, gains, 1e-6, axes)
    qkv = torch.randn(90, 220)
    whole = attend_in_chunks(make(dtype), attention, qkv, 90, range(30, 70))[0]
    close(whole, attend_in_chunks(EXACT, attention, qkv, 90, range(30, 70))[0], TOLERANCE[dtype])
    assert torch.equal(torch.cat(attend_in_chunks(make(dtype), attention, qkv, [29, 41, 19, 1], range(30, 70))), whole)


def test_a_matmul_with_several_blocks_of_rows(make):
    kernels = make()
    x = torch.randn(100, 3000)
    weight = torch.randn(70, 3000) / 55
    close(kernels.linear(x, kernels.pack(weight)), x @ weight.T, 1e-4)


@pytest.mark.parametrize("width", [1, 16, 54, 577])
def test_norm_adds_in_place(make, width):
    x = torch.randn(5, width)
    update = torch.randn(5, width)
    weight = torch.randn(width)
    ours = x.clone()
    theirs = x.clone()
    close(make().norm(ours, update, weight, 1e-5), EXACT.norm(theirs, update, weight, 1e-5), 1e-5)
    assert torch.equal(ours, x + update)
    assert torch.equal(make().take_rows(x, ints([4, 0])), x[[4, 0]])


@pytest.mark.parametrize("width", [1, 16, 54, 577])
def test_layer_norm_replaces_its_input_even_far_from_zero(make, width):
    torch.manual_seed(0)
    x = torch.randn(5, width) + 100
    update = torch.randn(5, width)
    weight = torch.randn(2, width)
    expected = EXACT.layer_norm(x.clone(), update, weight, 1e-5)
    close(make().layer_norm(x, update, weight, 1e-5), expected, 1e-4)
    close(x, expected, 1e-4)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("dim", "length", "has_bias"), [(32, 1, False), (64, 300, True), (10, 33, True)])
def test_attention_that_reads_both_ways(make, dtype, dim, length, has_bias):
    length = min(length, 140) if make().name == "triton" else length
    torch.manual_seed(0)
    bias = torch.randn(2, 2 * length) if has_bias else None
    attention = Attention(2, 2, dim, dim**-0.5, 0, torch.zeros(length, 0), bias)
    qkv = torch.randn(length, 6 * dim)
    ours, theirs = (attend_in_chunks(k, attention, qkv, length, range(length))[0] for k in (make(dtype), EXACT))
    close(ours, theirs, TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window", "length"),
    [(9, 3, 64, 0, 300), (2, 2, 22, 0, 33), (8, 1, 128, 0, 31), (4, 2, 80, 45, 600), (2, 1, 256, 1, 32)],
)
def test_attention_matches_torch_however_it_is_chunked(make, dtype, heads, kv_heads, dim, window, length):
    length = min(length, 210) if make().name == "triton" else length  # three segments
    torch.manual_seed(0)
    angles = torch.randn(length, dim // 2)
    attention = Attention(heads, kv_heads, dim, dim**-0.5, window, torch.cat([angles.cos(), angles.sin()], 1))
    qkv = torch.randn(length, (heads + 2 * kv_heads) * dim)
    whole = torch.cat(attend_in_chunks(make(dtype), attention, qkv, length))
    close(whole, torch.cat(attend_in_chunks(EXACT, attention, qkv, 100)), TOLERANCE[dtype])
    ragged = [1, 1, 7, length - 14, 2, 1, 1, 1]
    for sizes in [ragged] if make().name == "triton" else [ragged, 1, 7, 32]:  # the interpreter is slow
        assert torch.equal(torch.cat(attend_in_chunks(make(dtype), attention, qkv, sizes)), whole)


def check_a_strided_trimmed_table(kernels, window, sizes):
    torch.manual_seed(window)
    length = sum(sizes)
    angles = torch.randn(length, 4)
    attention = Attention(2, 1, 22, 0.3, window, torch.cat([angles.cos(), angles.sin()], 1), cap=5)
    qkv = torch.randn(length, 4 * 22)
    plain = torch.cat(attend_in_chunks(kernels, attention, qkv, sizes, companions=1))
    strided = torch.cat(attend_in_chunks(kernels, attention, qkv, sizes, companions=1, is_strided=True))
    assert torch.equal(strided, plain)
    close(strided, attend_in_chunks(EXACT, attention, qkv, length)[0], TOLERANCE[kernels.dtype])


# Windows and chunks that end on, before and after the edges of pages (32 keys) and of blocks (64 and 256).
WINDOWS_AND_CHUNKS = [
    (0, [31, 2, 37]),
    (1, [32, 1, 30, 1, 1, 32]),
    (33, [63, 1, 1, 30, 1, 1, 9]),
    (45, [77, 1, 62, 1, 114, 2, 42, 1, 1, 33]),
]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("window", "sizes"), WINDOWS_AND_CHUNKS)
def test_a_strided_table_without_the_pages_behind_the_window_changes_no_bit(make, dtype, window, sizes):
    check_a_strided_trimmed_table(make(dtype), window, sizes)


@pytest.mark.parametrize(("window", "sizes"), WINDOWS_AND_CHUNKS)
def test_a_strided_table_without_the_pages_behind_the_window_changes_no_bit_in_torch(window, sizes):
    check_a_strided_trimmed_table(EXACT, window, sizes)


@settings(max_examples=150)
@given(
    vocabulary=st.integers(1, 1500),
    temperature=st.sampled_from([0, 1e-4, 0.3, 1, 50]),
    top_k=st.sampled_from([0, 1, 5, 600, 9999999]),
    top_p=st.sampled_from([1, 0.9, 0.31, 1e-9]),
    min_p=st.sampled_from([0, 0.07, 1]),
    has_ties=st.booleans(),
)
def test_draws_match_torch(make, vocabulary, temperature, top_k, top_p, min_p, has_ties):
    if make().name == "triton" and (vocabulary + top_k) % 16 != 3:
        return
    torch.manual_seed(vocabulary)
    logits = torch.randn(6, vocabulary) * 3
    logits = logits.round() if has_ties else logits
    logits[:, 1::5] = -math.inf
    rows = [[temperature, top_k, top_p, min_p, uniform] for uniform in [0.001, *torch.rand(4).tolist(), 0.999]]
    draw_settings = torch.tensor(rows, dtype=torch.float64)
    (ours, our_floors) = make().draw(logits, draw_settings)
    (theirs, floors) = EXACT.draw(logits, draw_settings)
    assert torch.equal(ours, theirs)
    assert torch.equal(logits >= our_floors[:, None], logits >= floors[:, None])
    close(make().logsumexp(logits), logits.logsumexp(1), 1e-6)


@pytest.mark.parametrize("temperature", [0, 1])
def test_broken_logits_draw_nothing(make, temperature):
    logits = torch.zeros(4, 100)
    logits[0, 99] = math.nan
    logits[1, 3] = math.inf
    logits[2] = -math.inf
    logits[3, 7] = 100
    draw_settings = torch.tensor([[temperature, 0, 1, 0, 0.5]] * 4, dtype=torch.float64)
    for kernels in (make(), EXACT):
        assert kernels.draw(logits, draw_settings)[0].tolist() == [-1, -1, -1, 7]
