"""The C kernels as built for 64-bit Arm, under qemu-user. This shows their results, but not their speed."""

import contextlib
from dataclasses import replace

import pytest
import torch

from tests.shard.kernels.test_integer_matmul import (  # noqa: F401 (its tests run here too, on this file's `kernels`)
    test_a_table_of_embeddings_is_read_exactly,
    test_each_input_meets_its_own_weight_exactly,
    test_no_sum_overflows_with_extreme_weights_and_inputs,
    test_rounding_costs_about_what_8_bits_must,
    test_zeros_give_zeros_and_junk_spoils_only_its_own_row,
)
from tests.support.arm.host import CPUS, ArmLibrary
from tests.support.engines import answer, engine_for, generate, random_ids, replanned, sequence
from tokenloom_shard.hardware.device import Device
from tokenloom_shard.kernels import cases, selection
from tokenloom_shard.kernels.cases import WeightShape
from tokenloom_shard.kernels.cases.latent import AttendLatents, MultiplyHeads
from tokenloom_shard.kernels.cases.recurrent import Convolve, Delta, NormAndGate
from tokenloom_shard.kernels.cases.rows import Add, GateRows
from tokenloom_shard.kernels.cases.scan import Scan
from tokenloom_shard.kernels.cases.split_norm import NormInParts
from tokenloom_shard.kernels.check import check_kernels
from tokenloom_shard.kernels.codes import CodeFormat
from tokenloom_shard.kernels.cpu import CpuKernels
from tokenloom_shard.kernels.operands.experts import Routing
from tokenloom_shard.kernels.operands.weights import Activation

pytestmark = pytest.mark.slow

SILU_GATE = Activation("silu", is_gated=True)
RAGGED = WeightShape(45, 75, has_bias=True)
ATTEND = cases.Attend(heads=4, kv_heads=2, head_dim=22, rotated=22)
LATENTS = AttendLatents(heads=2, latent_dim=37, rotary_dim=10, plain_dim=14, row_width=50)

# These read weights or a cache, whose type matters.
TYPED_CASES = {
    "usual": cases.usual_cases(),
    "adapters": [cases.Matmul(RAGGED, Activation("gelu"), has_adapters=True)],
    "experts": [cases.Mixture(4, RAGGED, WeightShape(75, 45), SILU_GATE, Routing(2))],
    "attention": [ATTEND, replace(ATTEND, window=45, cap=5, has_head_norm=True, has_sinks=True)],
    "latent attention": [LATENTS, MultiplyHeads(21, 38, 40, is_transposed=True, has_adapters=True)],
}
OTHER_CASES = {
    "rows": [cases.Norm(77, "layer"), Add(77), GateRows(77, "sigmoid"), NormInParts(is_float32=True)],
    "recurrent": [Convolve(6, 2, True, True), Delta(1, 2, 7, 5), Scan(1, 5, 1, 3), NormAndGate(9, 21, "silu")],
    "int8 cache": [replace(case, cache_dtype="int8") for case in (ATTEND, LATENTS)],
    "fp8 cache": [replace(case, cache_dtype="fp8") for case in (ATTEND, LATENTS)],
}

only_portable = pytest.mark.parametrize("name", ["portable"], indirect=True)  # both sets have one code for floats
each_format = pytest.mark.parametrize("code_format", CodeFormat, ids=lambda code_format: code_format.name)


@pytest.fixture(scope="module", params=CPUS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def library(name):
    with contextlib.closing(ArmLibrary(CPUS[name])) as running:
        yield running


@pytest.fixture(scope="module")
def kernels(name, library):
    return CpuKernels(torch.float32, Device(), name, library)


def shape_of(code_format, outputs, inputs):
    return WeightShape(outputs, inputs, format=code_format, block=code_format.block or 64)


def test_a_cpu_is_offered_only_the_sets_that_it_can_run(name, library, monkeypatch):
    expected = {"portable": ["portable"], "dotprod": ["dotprod", "portable"]}[name]
    monkeypatch.setattr(selection, "built_library", lambda: library)
    assert [offered for offered in selection.available_kernels(Device()) if offered in selection.C_SETS] == expected


@only_portable
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("area", TYPED_CASES)
def test_floats_of_each_type_match_torch_in_any_batch(name, library, dtype, area):
    assert check_kernels(CpuKernels(dtype, Device(), name, library), TYPED_CASES[area], most_rows=65)


@only_portable
@pytest.mark.parametrize("area", OTHER_CASES)
def test_the_other_kernels_match_torch_in_any_batch(kernels, area):
    assert check_kernels(kernels, OTHER_CASES[area], most_rows=65)


@each_format
def test_quantised_weights_match_torch_in_any_batch(kernels, code_format):
    shape = shape_of(code_format, 21, 200)  # which cuts through a block
    used = [
        cases.Embed(shape),
        cases.Matmul(replace(shape, has_bias=True), SILU_GATE, has_adapters=True),
        cases.Mixture(3, shape, shape_of(code_format, 200, 21), SILU_GATE, Routing(2)),
    ]
    assert check_kernels(kernels, used, most_rows=33)


@each_format
def test_a_row_has_the_same_bits_alone_and_in_every_tile(kernels, code_format):
    inputs = cases.Inputs(kernels, most_rows=1)
    packed = kernels.pack(inputs.weight(37, 544, shape_of(code_format, 37, 544)), inputs.random(37))
    x = inputs.random(63, 544) * inputs.random(63, 544).exp()
    alone = torch.cat([kernels.linear(row, packed) for row in x[-15:].split(1)])
    assert kernels.linear(x[-15:], packed).equal(alone)  # tiles of 8, 4, 2 and 1 read stored codes
    assert kernels.linear(x, packed)[-15:].equal(alone)  # seven tiles of 8 share unpacked ones


@pytest.mark.parametrize("name", ["dotprod"], indirect=True)
def test_a_quantised_model_answers_as_on_torch_and_alike_in_a_batch(library, monkeypatch, tiny):
    def subject():
        return sequence(random_ids(40, 1), prompt_from=1)

    monkeypatch.setattr(selection, "built_library", lambda: library)
    engine = engine_for(tiny, kernels="auto", quantize="int8")
    assert (engine.info.kernels, engine.info.batch_invariant) == ("dotprod", True)
    (alone,) = generate(engine, [subject()])
    _, crowded = generate(replanned(engine), [sequence(random_ids(9, 2)), subject()])
    assert answer(crowded) == answer(alone)

    (expected,) = generate(engine_for(tiny, kernels="torch", quantize="int8"), [subject()])
    logprobs = [token.logprob for token in alone.prompt_tokens]
    assert len(logprobs) >= 39
    errors = torch.tensor(logprobs) - torch.tensor([token.logprob for token in expected.prompt_tokens])
    assert errors.abs().mean() < 0.1 * torch.tensor(logprobs).std()  # torch does not round its inputs to 8 bits
