"""The variants that the set-ups need compile for each card, within its shared memory. This needs no card.

By default the heaviest variants of each kernel stand for the rest, and those of `MECHANISMS` are compiled only for the
card with the least shared memory and for the H100. `ALL_VARIANTS=1` compiles them all.
"""

import os
import re
from dataclasses import replace

import pytest
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend

from tests.rehearsal.card import CARDS, H100, T4, StandIn
from tests.rehearsal.deployed import MECHANISMS
from tests.rehearsal.models import SETUPS
from tests.rehearsal.play import start

KERNELS = {"embed", "norm", "layer_norm", "logsumexp", "draw", "add_in_order"}
KERNELS |= {"multiply", "multiply_part", "add_parts", "narrow"}
KERNELS |= {"route", "sort_choices", "multiply_experts", "mix"}
KERNELS |= {"rotate_and_store", "attend", "merge_segments"}
FURTHER_KERNELS = {"add", "gate_rows", "mean_squares", "scale_parts"}  # that only `MECHANISMS` need
FURTHER_KERNELS |= {"convolve", "keep_inputs", "delta_rule", "gated_norm", "selective_scan"}
FURTHER_KERNELS |= {"store_latents", "attend_latents", "multiply_heads"}
MATMULS = {"multiply", "multiply_part", "multiply_experts", "attend"}


def variants_for(card, setups, folder):
    """A card's type and shared memory decide its tiles, so each set-up is started on it."""
    variants = set()
    for setup in setups.values():
        with StandIn(replace(card, gigabytes=80)) as stand_in:
            start(setup.shallow(), folder)
        variants |= stand_in.launches.checked
    return sorted(variants, key=lambda variant: (weight_of(variant), repr(variant)))


def weight_of(variant):
    """Guess how much shared memory it takes, beside other variants of its kernel."""
    constants = variant.constants
    sides = constants.get("ROWS", 0) + constants.get("COLUMNS", 0) + constants.get("PADDED_DIM", 0)
    return sides * constants.get("num_stages", 1) * constants.get("UNROLL", 1)


def kind_of(variant):
    """The sample has a variant of each kind."""
    if variant.name in ("multiply", "multiply_experts"):
        return variant.name, variant.constants["FORMAT"], is_float32(variant)
    return variant.name, variant.constants.get("CACHE"), variant.name in MATMULS and is_float32(variant)


def is_float32(variant):
    first_type, _ = variant.specialization[0]
    return first_type == "*fp32"


def compile_for(card, variant):
    target = GPUTarget("cuda", card.capability, 32)
    kernel = variant.kernel
    options = dict(variant.options)
    values = {name: value for name, (_, value) in zip(kernel.arg_names, variant.specialization, strict=True)}
    parsed, *source = kernel._pack_args(make_backend(target), options, values, variant.specialization, options)
    return triton.compile(ASTSource(kernel, *source), target, parsed.__dict__)


@pytest.mark.parametrize("card", CARDS, ids=lambda card: f"sm_{card.capability}")
def test_variants_compile_within_a_cards_shared_memory(card, tmp_path):
    has_mechanisms = card in (T4, H100) or os.environ.get("ALL_VARIANTS")
    variants = variants_for(card, SETUPS | MECHANISMS if has_mechanisms else SETUPS, tmp_path)
    assert {variant.name for variant in variants} == (KERNELS | FURTHER_KERNELS if has_mechanisms else KERNELS)
    assert ("*bf16" in repr(variants)) == (card.capability >= 80)
    if not os.environ.get("ALL_VARIANTS"):
        heaviest = {kind_of(variant): variant for variant in variants}
        variants = list(heaviest.values())
    check_binaries(card, variants)


def check_binaries(card, variants):
    most_shared = 0
    problems = []
    for variant in variants:
        compiled = compile_for(card, variant)
        ptx = compiled.asm["ptx"]
        shared = compiled.metadata.shared
        most_shared = max(most_shared, shared)
        if shared > card.shared_kib * 1024:
            problems.append(f"{variant} takes {shared} bytes of shared memory")
        if variant.name in MATMULS and card.capability >= 80 and not is_float32(variant):
            if "mma" not in ptx:
                problems.append(f"{variant} uses no tensor cores")
            if not re.search(r"cp\.async\.wait_group\s+[1-9]", ptx):
                problems.append(f"{variant} does not overlap its loads")
    print(
        f"\nsm_{card.capability}: {len(variants)} variants, at most {most_shared / 1024:.0f} of {card.shared_kib} KiB"
    )
    assert not problems, "\n".join(problems)
