"""The fast kernels of latent attention, against their torch twins."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenloom_shard.hardware.device import Device
from tokenloom_shard.kernels.cases.base import Inputs
from tokenloom_shard.kernels.cases.latent import AttendLatents, MultiplyHeads, attend_latents_in_chunks
from tokenloom_shard.kernels.check import TOLERANCE, check_kernels
from tokenloom_shard.kernels.reference import Kernels

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
EXACT = Kernels(torch.float32, Device())
RAGGED = AttendLatents(heads=2, latent_dim=37, rotary_dim=10, plain_dim=14, row_width=50, has_query_scales=True)
EVEN = AttendLatents(heads=3, latent_dim=32, rotary_dim=6, plain_dim=2, row_width=38, is_interleaved=False)


def check_attention(kernels, case, context, sizes):
    """The chunks must match one pass of torch, and one pass of the kernels themselves to the bit."""
    attention, rows = case.make_operands(Inputs(kernels, context), context)
    (expected,) = attend_latents_in_chunks(EXACT, attention, rows, context)
    (whole,) = attend_latents_in_chunks(kernels, attention, rows, context)
    tolerance = TOLERANCE[kernels.dtype]
    torch.testing.assert_close(whole.float(), expected, atol=tolerance, rtol=tolerance)
    chunks = attend_latents_in_chunks(kernels, attention, rows, sizes, companions=1, is_strided=True)
    assert torch.equal(torch.cat(chunks), whole)


@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=4)
@given(outputs=st.integers(1, 80), pairs=st.integers(1, 40), unread=st.integers(0, 9), is_transposed=st.booleans())
def test_each_head_gets_its_own_matrix_and_each_row_its_own_adapter(make, dtype, outputs, pairs, unread, is_transposed):
    inputs = 2 * pairs if is_transposed else 2 * pairs - 1
    case = MultiplyHeads(outputs, inputs, inputs + unread, is_transposed, has_adapters=True)
    assert check_kernels(make(dtype), [case], most_rows=17)


@pytest.mark.parametrize(("dtype", "case"), [(torch.float32, RAGGED), (torch.bfloat16, RAGGED), (torch.float16, EVEN)])
def test_attention_matches_torch_however_it_is_chunked(make, dtype, case):
    check_attention(make(dtype), case, 70, [31, 1, 1, 2, 35])


def test_heads_that_outnumber_a_tiles_rows_are_split_among_tiles(make):
    check_attention(make(), AttendLatents(heads=66, latent_dim=16, rotary_dim=4, plain_dim=2, row_width=20), 3, [2, 1])


def test_a_long_context_is_merged_from_its_parts_in_the_same_order(make):
    """In C, 23 heads fill a wave of tasks several times over, so that some queries' blocks lie in two waves."""
    kernels = make()
    heads, context = (1, 80) if kernels.name == "triton" else (23, 530)
    case = AttendLatents(heads, latent_dim=9, rotary_dim=2, plain_dim=2, row_width=11)
    check_attention(kernels, case, context, [context - 12, 11, 1])
