"""Attention over an 8-bit cache, in each fast set against torch, and torch against the unrounded cache."""

import math
from dataclasses import replace

import pytest
import torch

from tests.shard.kernels.test_attention_variants import IMAGE, LENGTH, attention_like
from tests.shard.kernels.test_latent_kernels import EVEN, RAGGED
from tokenloom_shard.hardware.device import Device
from tokenloom_shard.kernels.cases.attention import attend_in_chunks
from tokenloom_shard.kernels.cases.base import Inputs
from tokenloom_shard.kernels.cases.latent import attend_latents_in_chunks
from tokenloom_shard.kernels.operands.attention import Attention
from tokenloom_shard.kernels.reference import Kernels, cache_codes

EXACT = Kernels(torch.float32, Device())
CACHE_DTYPES = ["int8", "fp8"]
MOST_ERROR = {"int8": 0.015, "fp8": 0.07}  # of the results' own size, on normal numbers


def unrotated(head_dim, length, **options):
    return Attention(1, 1, head_dim, head_dim**-0.5, **{"window": 0} | options, rotary=torch.empty(length, 0))


def relative_error(ours, expected):
    return ((ours.float() - expected).norm() / expected.norm()).item()


def check_nearly_all_close(ours, expected, tolerance):
    """A last bit can tip a number to the next code, which moves a few results further."""
    assert ((ours.float() - expected).abs() < tolerance).float().mean() > 0.98
    assert (ours.float() - expected).abs().max() < 0.1


@pytest.mark.parametrize("cache_dtype", CACHE_DTYPES)
def test_values_are_rounded_as_torch_rounds_them(make, cache_dtype):
    """With a window of 1, a token's result is its own value as the cache holds it."""
    torch.manual_seed(0)
    largest = cache_codes.LARGEST_CODES[cache_dtype]
    codes = torch.arange(127, dtype=torch.uint8).view(cache_codes.CODE_DTYPES[cache_dtype]).float()
    ties = torch.cat([(codes[1:] + codes[:-1]) / 2, torch.tensor([largest])])
    every_code = torch.cat([codes[1:], torch.tensor([largest])])
    sizes = torch.tensor([0, 1e-20, 1, 1e20])[:, None]
    values = torch.cat([torch.stack([ties, -ties, every_code, -every_code]), torch.randn(4, 127) * sizes])
    attention = unrotated(127, len(values), window=1, cache_dtype=cache_dtype)
    qkv = torch.cat([torch.randn(len(values), 2 * 127), values], 1)
    [ours] = attend_in_chunks(make(), attention, qkv, len(values))
    expected = cache_codes.from_codes(*cache_codes.to_codes(values, cache_dtype), cache_dtype)
    torch.testing.assert_close(ours, expected, rtol=1e-6, atol=0)
    torch.testing.assert_close(ours[2], every_code, rtol=1e-6, atol=0)


@pytest.mark.parametrize("broken", [math.nan, math.inf])
def test_a_number_that_is_not_finite_is_not_hidden(make, broken):
    qkv = torch.ones(1, 3 * 16)
    qkv[0, -3] = broken
    [result] = attend_in_chunks(make(), unrotated(16, 1, cache_dtype="int8"), qkv, 1)
    assert result.isnan().all()


@pytest.mark.parametrize(
    ("family", "kv_heads", "cache_dtype"), [("gpt-oss", 2, "fp8"), ("gemma, another's cache", 1, "int8")]
)
def test_attention_matches_torch_and_keeps_its_bits_in_chunks_on_spaced_frames(make, family, kv_heads, cache_dtype):
    attention = replace(attention_like(family), kv_heads=kv_heads, cache_dtype=cache_dtype)
    stored = attention if attention.projections != "q" else replace(attention, projections="qkv")
    qkv = torch.randn(LENGTH, stored.row_width)
    [whole] = attend_in_chunks(make(), attention, qkv, LENGTH, IMAGE)
    [expected] = attend_in_chunks(EXACT, attention, qkv, LENGTH, IMAGE)
    check_nearly_all_close(whole, expected, 1e-4)
    chunks = attend_in_chunks(make(), attention, qkv, [29, 45, 1], IMAGE, is_strided=True)
    assert torch.equal(torch.cat(chunks), whole)


@pytest.mark.parametrize(
    ("head_dim", "dtype", "cache_dtype"),
    [
        (12, torch.float32, "fp8"),
        (40, torch.float16, "fp8"),
        (96, torch.float16, "int8"),
        (128, torch.bfloat16, "int8"),
    ],
)
def test_heads_are_rotated_in_blocks_of_any_size(make, head_dim, dtype, cache_dtype):
    torch.manual_seed(0)
    attention = unrotated(head_dim, 35, cache_dtype=cache_dtype)
    qkv = torch.randn(35, attention.row_width).to(dtype).float()
    ours, expected = (torch.cat(attend_in_chunks(each, attention, qkv, [34, 1])) for each in (make(dtype), EXACT))
    check_nearly_all_close(ours, expected, 2e-3)


@pytest.mark.parametrize(("case", "cache_dtype"), [(RAGGED, "int8"), (EVEN, "fp8")])
def test_latent_attention_matches_torch_however_it_is_chunked(make, case, cache_dtype):
    attention, rows = replace(case, cache_dtype=cache_dtype).make_operands(Inputs(EXACT, 38), 38)
    [whole] = attend_latents_in_chunks(make(), attention, rows, 38)
    [expected] = attend_latents_in_chunks(EXACT, attention, rows, 38)
    check_nearly_all_close(whole, expected, 1e-4)
    chunks = attend_latents_in_chunks(make(), attention, rows, [29, 1, 8], companions=1, is_strided=True)
    assert torch.equal(torch.cat(chunks), whole)


@pytest.mark.parametrize("cache_dtype", CACHE_DTYPES)
def test_the_results_are_near_those_of_the_unrounded_cache(cache_dtype):
    torch.manual_seed(0)
    attention = unrotated(96, 100)
    qkv = torch.randn(100, attention.row_width)
    [ours] = attend_in_chunks(EXACT, replace(attention, cache_dtype=cache_dtype), qkv, 100)
    assert 0 < relative_error(ours, *attend_in_chunks(EXACT, attention, qkv, 100)) < MOST_ERROR[cache_dtype]

    unrounded, rows = RAGGED.make_operands(Inputs(EXACT, 70), 70)
    rounded = replace(unrounded, multi_query=replace(unrounded.multi_query, cache_dtype=cache_dtype))
    [ours] = attend_latents_in_chunks(EXACT, rounded, rows, 70)
    assert 0 < relative_error(ours, *attend_latents_in_chunks(EXACT, unrounded, rows, 70)) < MOST_ERROR[cache_dtype]


def test_one_large_dimension_of_the_keys_does_not_drown_the_others():
    torch.manual_seed(0)
    attention = unrotated(64, 100)
    qkv = torch.randn(100, attention.row_width)
    qkv[:, attention.keys_start + 5] += 60
    [ours] = attend_in_chunks(EXACT, replace(attention, cache_dtype="int8"), qkv, 100)
    [expected] = attend_in_chunks(EXACT, attention, qkv, 100)
    keys = qkv[:, attention.keys_start : attention.values_start]
    keys.copy_(cache_codes.from_codes(*cache_codes.to_codes(keys, "int8"), "int8"))
    [without_rotation] = attend_in_chunks(EXACT, attention, qkv, 100)
    assert relative_error(ours, expected) < relative_error(without_rotation, expected) / 3
