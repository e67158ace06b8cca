"""GGUF's formats keep the stand-in card's rules, and their matmuls compile within each card's shared memory.

By default each format's heaviest matmul is compiled for one card. `ALL_VARIANTS=1` compiles all for every card.
"""

import itertools
import os

import pytest
import torch

from tests.rehearsal.card import CARDS, H100, L4, T4, StandIn
from tests.rehearsal.test_compiling import check_binaries, weight_of
from tokenloom_shard.hardware.device import Gpu
from tokenloom_shard.kernels import cases
from tokenloom_shard.kernels.check import check_kernels
from tokenloom_shard.kernels.codes import GGUF_FORMATS, GGUF_LAYOUTS
from tokenloom_shard.kernels.operands.experts import Routing
from tokenloom_shard.kernels.operands.weights import Activation
from tokenloom_shard.kernels.selection import choose_kernels

ALL_VARIANTS = os.environ.get("ALL_VARIANTS")
SILU_GATE = Activation("silu", is_gated=True)
SAMPLE_CARDS = [card for card in CARDS if card is not T4]  # whose binaries, with no tensor cores, compile slowly
PAIRS = itertools.product(GGUF_LAYOUTS, CARDS) if ALL_VARIANTS else zip(GGUF_LAYOUTS, itertools.cycle(SAMPLE_CARDS))


def shape_of(code_format, outputs, inputs):
    return cases.WeightShape(outputs, inputs, format=code_format, block=code_format.block)


def variants_for(card, code_format, dtype):
    """Give the variants that read codes: of a plain matmul, of one that is cut into parts, and of experts."""
    plain = shape_of(code_format, 256, 256)
    matmuls = [cases.Matmul(plain, SILU_GATE)]
    if ALL_VARIANTS:
        matmuls += [
            cases.Matmul(shape_of(code_format, 256, 4096)),
            cases.Mixture(2, plain, plain, SILU_GATE, Routing(1)),
        ]
    with StandIn(card) as stand_in:
        check_kernels(choose_kernels("triton", dtype, Gpu(0, 1)), matmuls, most_rows=4096)
    variants = [variant for variant in stand_in.launches.checked if variant.constants.get("FORMAT")]
    return sorted(variants, key=lambda variant: (weight_of(variant), repr(variant)))


@pytest.mark.parametrize(("code_format", "card"), list(PAIRS), ids=lambda value: value.name)
def test_a_formats_variants_compile_within_a_cards_shared_memory(code_format, card):
    variants = variants_for(card, code_format, torch.bfloat16 if card.capability >= 80 else torch.float16)
    if not ALL_VARIANTS:
        variants = variants[-1:]
    elif card is L4:
        variants += variants_for(card, code_format, torch.float32)
    assert {variant.constants["FORMAT"] for variant in variants} == {code_format.value}
    check_binaries(card, variants)


@pytest.mark.parametrize("name", GGUF_FORMATS)
def test_a_step_uploads_nothing_to_look_up_embeddings_or_to_cut_through_blocks(name):
    with StandIn(H100) as card:
        kernels = choose_kernels("triton", torch.bfloat16, Gpu(0, 1))
        shape = shape_of(GGUF_FORMATS[name], 40, 300)
        weight = kernels.pack(cases.Inputs(kernels, 1).weight(shape.outputs, shape.inputs, shape))
        ids = torch.zeros(3, dtype=torch.int32, device=kernels.device.torch)
        with card.rules.stepping(), card.launches.checking():
            embeddings = kernels.embed(ids, weight, 0)
            logits = kernels.logits(embeddings.to(kernels.dtype), weight)
    assert (embeddings.shape, logits.shape) == ((3, 300), (3, 40))
