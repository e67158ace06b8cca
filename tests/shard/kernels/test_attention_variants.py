"""The switches that newer families add to attention, and the norms that span heads, in each fast set against torch."""

from dataclasses import replace

import pytest
import torch

from tokenloom_shard.hardware.device import Device
from tokenloom_shard.kernels.cases.attention import attend_in_chunks
from tokenloom_shard.kernels.cases.split_norm import NormInParts
from tokenloom_shard.kernels.check import TOLERANCE, check_kernels
from tokenloom_shard.kernels.operands.attention import Attention
from tokenloom_shard.kernels.reference import Kernels

EXACT = Kernels(torch.float32, Device())
LENGTH = 75
IMAGE = range(30, 50)


def attention_like(family):
    torch.manual_seed(0)
    angles = torch.randn(LENGTH, 3)
    plain = Attention(6, 2, 22, 0.3, 0, torch.cat([angles.cos(), angles.sin()], 1), epsilon=1e-6)
    normed = replace(plain, head_norm=1 + torch.randn(2, 22) / 5)
    gemma = replace(normed, norms_values=True, pairs_span_head=True)
    return {
        "qwen 3.5": replace(normed, is_gated=True, axes=torch.tensor([0, 1, 2], dtype=torch.int32)),
        "gpt-oss": replace(plain, window=33, sinks=torch.tensor([-200, -1, 1, 2, 4, 200.0])),
        "ministral": replace(plain, rotary=torch.empty(LENGTH, 0), query_scales=1 + torch.rand(LENGTH)),
        "gemma, keys as values": replace(gemma, projections="qk", is_strictly_causal=True),
        "gemma, another's cache": replace(gemma, projections="q", window=33),
    }[family]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "family", ["qwen 3.5", "gpt-oss", "ministral", "gemma, keys as values", "gemma, another's cache"]
)
def test_attention_matches_torch_and_keeps_its_bits_in_chunks_on_spaced_frames(make, dtype, family):
    attention = attention_like(family)
    stored = attention if attention.projections != "q" else replace(attention, projections="qkv")
    qkv = torch.randn(LENGTH, stored.row_width)
    [whole] = attend_in_chunks(make(dtype), attention, qkv, LENGTH, IMAGE)
    [expected] = attend_in_chunks(EXACT, attention, qkv, LENGTH, IMAGE)
    torch.testing.assert_close(whole, expected, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])
    chunks = attend_in_chunks(make(dtype), attention, qkv, [29, 45, 1], IMAGE, is_strided=True)
    assert torch.equal(torch.cat(chunks), whole)


def test_a_strictly_causal_layer_reads_an_image_as_text():
    attention = attention_like("gemma, keys as values")
    qkv = torch.randn(LENGTH, attention.row_width)
    [as_text] = attend_in_chunks(EXACT, attention, qkv, LENGTH)
    [strict] = attend_in_chunks(EXACT, attention, qkv, LENGTH, IMAGE)
    [both_ways] = attend_in_chunks(EXACT, replace(attention, is_strictly_causal=False), qkv, LENGTH, IMAGE)
    assert torch.equal(strict, as_text)
    assert not torch.equal(both_ways, as_text)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_values_are_stored_as_torch_rounds_them(make, dtype):
    torch.manual_seed(0)
    ties = 1 + torch.arange(8) * torch.finfo(dtype).eps / 2
    values = torch.cat([ties, torch.tensor([torch.nan, torch.inf, -torch.inf, 1e-7, 65519]), torch.randn(57)])
    attention = Attention(1, 1, len(values), 1, 0, torch.empty(1, 0))
    qkv = torch.cat([torch.zeros(2 * len(values)), values])
    [result] = attend_in_chunks(make(dtype), attention, qkv[None], 1)
    torch.testing.assert_close(result[0].float(), values.to(dtype).float(), atol=0, rtol=0, equal_nan=True)


def test_heads_of_512(make):
    torch.manual_seed(0)
    angles = torch.randn(35, 64)
    rotary = torch.cat([angles.cos(), angles.sin()], 1)
    attention = Attention(8, 1, 512, 0.04, 0, rotary, pairs_span_head=True, projections="qk")
    qkv = torch.randn(35, attention.row_width)
    ours, expected = (torch.cat(attend_in_chunks(kernels, attention, qkv, [34, 1])) for kernels in (make(), EXACT))
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_norm_in_parts_matches_torch_in_any_batch(make, dtype):
    assert check_kernels(make(dtype), [NormInParts(is_float32=False), NormInParts(is_float32=True)], most_rows=8)
