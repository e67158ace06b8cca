"""The ways in which the Triton kernels share out their work, run in Triton's interpreter. None may change a bit."""

import itertools
import math
from collections import Counter
from dataclasses import replace

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from triton.runtime.interpreter import InterpreterBuilder

from tests.support.interpreter import prepare_interpreter
from tokenloom_proto.pages import PAGE_SIZE
from tokenloom_shard.hardware.device import Device
from tokenloom_shard.kernels import codes, tiles
from tokenloom_shard.kernels.batch import Batch
from tokenloom_shard.kernels.cases.matmuls import low_rank_of
from tokenloom_shard.kernels.check import TOLERANCE
from tokenloom_shard.kernels.gpu import TritonKernels
from tokenloom_shard.kernels.gpu import attention as gpu_attention
from tokenloom_shard.kernels.kv_cache import LayerCache
from tokenloom_shard.kernels.operands.attention import Attention
from tokenloom_shard.kernels.operands.experts import Experts, Routing
from tokenloom_shard.kernels.operands.weights import IDENTITY, Activation
from tokenloom_shard.kernels.reference import Kernels
from tokenloom_shard.kernels.triton import attention as paged
from tokenloom_shard.kernels.triton import experts as mixture
from tokenloom_shard.kernels.triton import sample
from tokenloom_shard.scheduler.pages import pages_for

ACTIVATIONS = {"linear": IDENTITY, "gated": Activation("silu", is_gated=True), "gelu": Activation("gelu")}
EXACT = Kernels(torch.float32, Device())


class Watched(TritonKernels):
    """Keeps the grid and the arguments of each kernel's last launch."""

    def __init__(self, dtype=torch.float32):
        super().__init__(dtype, Device())
        self.grids = {}
        self.arguments = {}

    def launch(self, kernel, grid, **arguments):
        self.grids[kernel.__name__] = grid
        self.arguments[kernel.__name__] = arguments
        super().launch(kernel, grid, **arguments)


@pytest.fixture(scope="module", autouse=True)
def prepared_interpreter():
    prepare_interpreter()


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def assert_close(ours, theirs, dtype=torch.float32):
    torch.testing.assert_close(ours.float(), theirs, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])


# Narrow weights


@given(inputs=st.integers(1, 60_000), columns=st.integers(1, 9000))
def test_parts_start_at_whole_blocks_and_are_no_more_than_fill_a_card(inputs, columns):
    part_inputs = tiles.inputs_per_part(inputs, columns)
    programs = math.ceil(columns / tiles.TILES[16].COLUMNS)
    if part_inputs is None:
        assert programs >= tiles.FILLING_PROGRAMS or inputs < 2 * tiles.LEAST_PART_INPUTS
    else:
        assert tiles.LEAST_PART_INPUTS <= part_inputs < inputs
        assert all(part_inputs % block == 0 for block in codes.BLOCKS)
        assert (math.ceil(inputs / part_inputs) - 1) * programs < tiles.FILLING_PROGRAMS


def test_a_70b_models_qkv_on_eight_cards_runs_as_160_programs(monkeypatch):
    kernels = Watched()
    grids = []
    monkeypatch.setattr(kernels, "launch", lambda kernel, grid, **_: grids.append(grid))
    kernels.linear(torch.empty(1, 8192), kernels.pack(torch.empty(1280, 8192)))
    assert grids[0] == (40, 4)


@pytest.mark.parametrize(
    ("operation", "inputs", "bits", "has_bias", "has_adapters", "dtype"),
    [
        ("linear", 384, 0, False, False, torch.float32),
        ("linear", 421, 0, True, True, torch.float32),
        ("gated", 421, 0, True, True, torch.float16),
        ("gated", 416, 4, False, False, torch.float32),
        ("linear", 421, 8, True, True, torch.float32),
        ("gelu", 400, 0, True, False, torch.float32),
        ("logits", 400, 0, False, False, torch.float16),
    ],
)
def test_a_narrow_weights_parts_give_the_same_bits_side_by_side_and_one_after_another(
    monkeypatch, operation, inputs, bits, has_bias, has_adapters, dtype
):
    monkeypatch.setattr(tiles, "LEAST_PART_INPUTS", 100)
    torch.manual_seed(inputs)
    x = torch.randn(19, inputs).to(dtype)
    weight = (torch.randn(70, inputs) / inputs**0.5).to(dtype)
    weight = codes.quantize(weight, bits) if bits else weight
    bias = torch.randn(70).to(dtype) if has_bias else None
    is_gated = operation == "gated"
    adapters = [
        ((torch.randn(r, inputs) / 20).to(dtype), (torch.randn(70, r) / 9).to(dtype), is_gated) for r in (5, 20)
    ]
    slots = torch.arange(len(x), dtype=torch.int32) % 3 - 1

    def run(kernels, rows):
        packed = kernels.pack(weight, bias, is_gated)
        if operation == "logits":
            return kernels.logits(x[rows], packed)
        low_rank = low_rank_of(kernels, adapters, slots[rows]) if has_adapters else None
        return kernels.linear(x[rows], packed, low_rank, ACTIVATIONS[operation])

    kernels = Watched(dtype)
    side_by_side = run(kernels, slice(None))
    assert kernels.grids["multiply_part"][1] >= 2
    assert_close(side_by_side, run(EXACT, slice(None)), dtype)
    assert torch.equal(run(kernels, slice(17, 18)), side_by_side[17:18])

    monkeypatch.setattr(tiles, "MOST_ROWS_SIDE_BY_SIDE", 0)
    kernels = Watched(dtype)
    assert torch.equal(run(kernels, slice(None)), side_by_side)
    assert "multiply_part" not in kernels.grids


# Attention

CONTEXT = 224  # three segments


def attention_with(window):
    angles = torch.randn(CONTEXT, 4)
    return Attention(8, 1, 16, 0.25, window, torch.cat([angles.cos(), angles.sin()], 1))  # a tile holds 8 tokens


def batch_of(chunks, padding):
    """Each chunk is a range of positions of its own sequence. `padding` adds so many tokens and empty sequences."""
    pages_each = pages_for(CONTEXT)
    positions = [position for chunk in chunks for position in chunk]
    sequence_indices = [i for i, chunk in enumerate(chunks) for _ in chunk]
    query_starts = [0, *itertools.accumulate(map(len, chunks))]
    batch = Batch(**dict.fromkeys(Batch.__dataclass_fields__, ints(positions + [0] * padding)))
    return replace(
        batch,
        sequence_indices=ints(sequence_indices + [-1] * padding),
        query_starts=ints(query_starts + [len(positions)] * padding),
        table_starts=ints([[i * pages_each for i in range(len(chunks))] + [0] * padding]),
        page_tables=ints(range(len(chunks) * pages_each)),
    )


def attend(kernels, attention, chunks, padding=0):
    """Attend over a seeded cache, in which all that follows a sequence's earlier tokens is NaN."""
    generator = torch.Generator().manual_seed(0)
    cache = torch.randn(len(chunks), CONTEXT, 2, attention.head_dim, generator=generator)
    for own, chunk in zip(cache, chunks, strict=True):
        own[chunk.start :] = math.nan
    cache = cache.view(-1, 1, PAGE_SIZE, 2, attention.head_dim).transpose(2, 3).contiguous()
    tokens = sum(map(len, chunks))
    qkv = torch.randn(tokens, (attention.heads + 2) * attention.head_dim, generator=generator)
    qkv = torch.cat([qkv, qkv.new_full((padding, qkv.shape[1]), math.nan)])
    return kernels.attend(qkv, LayerCache(cache), batch_of(chunks, padding), attention)[:tokens]


class Unmerged(Watched):
    """Leaves NaN in the results of the chunks that attention splits."""

    def launch(self, kernel, grid, **arguments):
        if kernel is paged.attend:
            arguments["y"].fill_(math.nan)
        if kernel is not paged.merge_segments:
            super().launch(kernel, grid, **arguments)


def which_are_split(attention, chunks, padding=0):
    is_left = attend(Unmerged(), attention, chunks, padding).isnan().all(1)
    return [bool(rows.all()) for rows in is_left.split([len(chunk) for chunk in chunks])]


@pytest.mark.parametrize(("window", "padding"), [(0, 0), (70, 3)])
def test_short_chunks_are_split_and_give_the_bits_of_whole_ones(monkeypatch, window, padding):
    torch.manual_seed(0)
    attention = attention_with(window)
    # These cross a segment's end, take two tiles, and have a window that leaves a segment midway.
    chunks = [range(190, 195), range(200, 201), range(0, 2), range(128, 139)]
    assert which_are_split(attention, chunks, padding) == [True] * 4
    split = attend(Watched(), attention, chunks, padding)
    assert_close(split, attend(EXACT, attention, chunks))

    monkeypatch.setattr(paged.SHORT_TOKENS, "value", 1)
    assert which_are_split(attention, chunks) == [False, True, False, False]
    assert torch.equal(attend(Watched(), attention, chunks), split)


def test_when_the_spare_rows_run_out_only_single_tokens_are_still_split(monkeypatch):
    torch.manual_seed(0)
    attention = attention_with(0)
    chunks = [range(62, 66), range(60, 70), range(70, 71), range(63, 66), range(64, 66), range(90, 91), range(5, 6)]
    all_split = attend(Watched(), attention, chunks)

    monkeypatch.setattr(paged.SHORT_TOKENS, "value", 8)
    monkeypatch.setattr(
        gpu_attention, "ALL_SPLIT_TOKENS", 10
    )  # five spare rows, which the first and fourth chunks take
    assert which_are_split(attention, chunks) == [True, False, True, True, False, True, True]
    kernels = Watched()
    assert torch.equal(attend(kernels, attention, chunks), all_split)
    assert len(kernels.arguments["attend"]["partials"]) == len(chunks) + 5


def test_the_smaller_tile_for_wide_heads_on_a_small_card_keeps_a_rows_bits(monkeypatch):
    monkeypatch.setattr(tiles, "LARGE_SHARED_BYTES", 64 * 2**10)  # which the interpreter is taken to have
    torch.manual_seed(0)
    kernels = Watched()
    attention = replace(attention_with(0), head_dim=256, scale=1 / 16)
    chunks = [range(60, 69)]
    split = attend(kernels, attention, chunks)
    assert kernels.grids["attend"][0] == 3  # of four tokens each
    assert_close(split, attend(EXACT, attention, chunks))

    monkeypatch.setattr(paged.SHORT_TOKENS, "value", 1)
    assert torch.equal(attend(kernels, attention, chunks), split)


# Experts


def mix(kernels, x, count, num_chosen, live_rows=None):
    """A row's first `count` values are its scores."""
    generator = torch.Generator().manual_seed(0)
    gate_ups = torch.randn(count, 32, 24, generator=generator) / 5
    downs = torch.randn(count, 24, 16, generator=generator) / 5
    weights = kernels.pack_experts(gate_ups, count, True), kernels.pack_experts(downs, count, False)
    experts = Experts(*weights, ACTIVATIONS["gated"], Routing(num_chosen))
    return kernels.experts(x, x[:, :count].contiguous(), experts, live_rows)


@pytest.mark.parametrize("live_rows", [0, 3])
def test_padded_rows_choose_no_expert(live_rows):
    torch.manual_seed(0)
    kernels = Watched()
    x = torch.randn(8, 24)
    x[-1] = math.nan
    padded = mix(kernels, x, 20, 2, ints(live_rows))
    counts = kernels.arguments["multiply_experts"]["spans"][:, 1]
    assert counts.tolist() == x[:live_rows, :20].topk(2).indices.flatten().bincount(minlength=20).tolist()
    assert not padded[live_rows:].any()
    assert torch.equal(padded[:live_rows], mix(kernels, x[:live_rows], 20, 2))


def test_one_rows_grid_has_a_tile_for_each_choice_and_no_more():
    torch.manual_seed(0)
    kernels = Watched()
    x = torch.randn(1, 24)
    assert_close(mix(kernels, x, 20, 3), mix(EXACT, x, 20, 3))
    assert kernels.grids["multiply_experts"] == (3,)


@pytest.mark.parametrize("counts", [[17, 1, 17, 1, 1], [0, 0, 0, 0, 33], [16, 0, 16, 1, 0]])
def test_every_choice_gets_a_tile_however_the_choices_fall(monkeypatch, counts):
    monkeypatch.setattr(mixture.SORT_BLOCK, "value", 16)
    torch.manual_seed(0)
    chosen = torch.repeat_interleave(torch.tensor(counts))[torch.randperm(sum(counts))]
    kernels = Watched()
    x = torch.randn(len(chosen), 24)
    x[range(len(x)), chosen] = 9
    assert_close(mix(kernels, x, 5, 1), mix(EXACT, x, 5, 1))
    assert kernels.arguments["multiply_experts"]["spans"][:, 1].tolist() == counts


@given(choices=st.integers(0, 12), num_experts=st.integers(1, 4), tile_rows=st.integers(1, 5))
def test_the_bound_on_expert_tiles_is_the_worst_case(choices, num_experts, tile_rows):
    ways = map(Counter, itertools.combinations_with_replacement(range(num_experts), choices))
    worst = max(sum(math.ceil(count / tile_rows) for count in way.values()) for way in ways)
    assert tiles.most_expert_tiles(choices, num_experts, tile_rows) == worst


# The sum over ranks


@settings(max_examples=20)
@given(ranks=st.integers(2, 8), count=st.integers(1, 2500), dtype=st.sampled_from([torch.float32, torch.float16]))
def test_one_launch_adds_the_ranks_parts_in_order(ranks, count, dtype):
    torch.manual_seed(count)
    parts = (torch.randn(ranks, count) * torch.randn(ranks, count).exp()).to(dtype)
    expected = sum(parts.float()).to(dtype)
    for kernels in (Watched(dtype), EXACT):
        total = torch.full((count + 1,), 7, dtype=dtype)
        kernels.add_in_order(parts, total[:count])
        assert torch.equal(total[:count], expected)
        assert total[count] == 7


# Draws

BLOCK = sample.BLOCK.value
LOGITS = {
    "spread": lambda x: x * 3,
    "ties": lambda x: (x * 3).round(),  # with zeros of both signs
    "negative": lambda x: x - 50,
    "neighbours": lambda x: 1 + (x * 4).round() * 2**-23,
    "equal": torch.zeros_like,
    "some banned": lambda x: (x * 3).where(torch.rand(x.shape) < 0.8, -math.inf),
    "most banned": lambda x: (x * 3).where(x.abs() > 3, -math.inf),
}


@settings(max_examples=50)
@given(
    vocabulary=st.integers(2 * BLOCK, 3 * BLOCK + 1),
    kind=st.sampled_from(list(LOGITS)),
    temperature=st.sampled_from([1, 1e-4, 0.3, 50]),
    top_k=st.sampled_from([0, 1, 40, 256, 257, 5000]),
    top_p=st.sampled_from([0.9, 1, 1e-9, 0.31, 0.9999]),
    min_p=st.sampled_from([0, 0, 0.07]),
)
@example(vocabulary=2 * BLOCK + 1, kind="most banned", temperature=1, top_k=256, top_p=1 - 2**-24, min_p=0)
@example(vocabulary=3 * BLOCK, kind="ties", temperature=1, top_k=3 * BLOCK // 2, top_p=1, min_p=0)
@example(vocabulary=3 * BLOCK, kind="spread", temperature=1, top_k=3 * BLOCK - 1, top_p=1, min_p=0)
def test_draws_over_several_blocks_match_torch(vocabulary, kind, temperature, top_k, top_p, min_p):
    torch.manual_seed(vocabulary)
    logits = LOGITS[kind](torch.randn(2, vocabulary))
    rows = [[temperature, top_k, top_p, min_p, uniform] for uniform in torch.rand(2).tolist()]
    draw_settings = torch.tensor(rows, dtype=torch.float64)
    ours, our_floors = Watched().draw(logits, draw_settings)
    theirs, floors = EXACT.draw(logits, draw_settings)
    assert torch.equal(logits >= our_floors[:, None], logits >= floors[:, None])
    assert torch.equal(ours, theirs)


def test_the_ends_of_the_unit_interval_draw_the_first_and_last_tokens_that_are_kept():
    logits = torch.full((2, 3 * BLOCK), -math.inf)
    logits[:, [BLOCK, BLOCK + 5, 2 * BLOCK - 1]] = 1
    draw_settings = torch.tensor([[1, 0, 1, 0, 0], [1, 0, 1, 0, 1 - 2**-53]], dtype=torch.float64)
    assert Watched().draw(logits, draw_settings)[0].tolist() == [BLOCK, 2 * BLOCK - 1]


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "passes"),
    [(0, 0, 1, 1), (1, 0, 1, 2), (1, 5000, 1, 5), (1, 0, 0.9, 5), (1, 20, 0.9, 8), (9, 9000, 0.9, 8)],
)
def test_a_draw_passes_over_the_vocabulary_at_most_eight_times(monkeypatch, temperature, top_k, top_p, passes):
    torch.manual_seed(0)
    logits = torch.randn(1, 4 * BLOCK) * 3
    start = logits.data_ptr()
    reads = []
    load = InterpreterBuilder.create_masked_load

    def counted_load(builder, pointers, mask, *others):
        reads.append((mask.data & (start <= pointers.data) & (pointers.data < start + logits.nbytes)).sum())
        return load(builder, pointers, mask, *others)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", counted_load)
    Watched().draw(logits, torch.tensor([[temperature, top_k, top_p, 0.01, 0.5]], dtype=torch.float64))
    assert logits.numel() <= sum(reads) <= passes * logits.numel() + BLOCK  # the token's own block is read again
