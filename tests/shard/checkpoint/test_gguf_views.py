"""Parts of a GGUF file's tensors, expanded and as codes, against what the `gguf` library makes of the same bytes."""

import os

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.gguf_files import random_blocks
from tokenloom_proto.errors import StartupError
from tokenloom_shard.checkpoint.gguf import conversions
from tokenloom_shard.checkpoint.gguf.stored import Stored
from tokenloom_shard.checkpoint.gguf.views import View, computed, join, unpermute_rotary
from tokenloom_shard.kernels import codes

WIDTH = 768
OFFSET = 32


def store(folder, type_name, shape):
    """Give a view of a random tensor, and its weights."""
    blocks = random_blocks(type_name, shape, np.random.default_rng(0))
    path = folder / f"{type_name}{len(shape)}"
    path.write_bytes(bytes(OFFSET) + blocks.data.tobytes())
    return View.of(Stored(type_name, path, OFFSET, type_name, shape)), torch.tensor(blocks.expanded())


def decoded(view):
    coded = [origin.repack(rows, columns) for origin, rows, columns in view.segments]
    return torch.cat([codes.decode(each.words, each.coding) for each in coded])


@pytest.fixture(scope="module")
def matrices(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tensors")
    return {name: store(folder, name, (6, WIDTH)) for name in conversions.READABLE}


def picks(size):
    """A slice, heads in another order, or any distinct indices."""
    slices = st.tuples(st.integers(0, size - 1), st.integers(1, size)).map(
        lambda pair: range(size)[pair[0] :][: pair[1]]
    )
    heads = st.permutations(torch.arange(size).tensor_split(3)).map(torch.cat)
    return slices | heads | st.lists(st.integers(0, size - 1), min_size=1, max_size=12, unique=True)


@pytest.mark.parametrize("name", conversions.READABLE)
@pytest.mark.parametrize("columns", [range(WIDTH), range(70, 300), torch.arange(WIDTH).flip(0)[100:600]])
def test_every_type_is_kept_exactly_or_within_half_a_step(matrices, name, columns):
    view, weights = matrices[name]
    view, expected = view.columns(columns), weights[:, columns]
    assert view.values().equal(expected)
    num_steps = 253 if name in conversions.ROUNDED_TO_Q8_0 else 61
    half_step = weights.abs().max() / num_steps if name in conversions.ROUNDED else 0
    assert (decoded(view) - expected).abs().max() <= half_step


@pytest.mark.parametrize("name", ["Q2_K", "Q4_1"])
def test_rounding_keeps_zeros_and_the_least_scales(name):
    least = [random_blocks(name, (4, 256), np.random.default_rng(0), std).data for std in (1e-4, 1e-5)]
    blocks = torch.tensor(np.vstack([*least, least[0] * 0])).unflatten(1, (-1, 84 if name == "Q2_K" else 20))
    weights = conversions.expand(blocks, name)
    coded = conversions.encode(blocks, name, range(256))
    errors = codes.decode(coded.words, coded.coding) - weights
    assert weights[:8].any(1).all()
    assert (errors.abs().amax(1) <= weights.abs().amax(1) / 50).all()


def test_a_tensor_is_read_from_the_far_end_of_a_file_that_is_larger_than_memory(tmp_path):
    blocks = random_blocks("Q4_K", (2, 256), np.random.default_rng(0))
    offset = 2**40 + OFFSET
    path = tmp_path / "sparse"
    with path.open("wb") as file:
        file.seek(offset)
        file.write(blocks.data.tobytes())
    view = View.of(Stored("last", path, offset, "Q4_K", (2, 256)))
    assert decoded(view).equal(torch.tensor(blocks.expanded()))
    os.truncate(path, OFFSET)
    with pytest.raises(StartupError, match=r"Cannot read last .* cut short"):
        decoded(view)


@settings(max_examples=60)
@given(st.data())
def test_picks_of_joined_views_compose_and_stay_codes(matrices, data):
    names = data.draw(st.lists(st.sampled_from(conversions.KEPT), min_size=1, max_size=3))
    view = join([matrices[name][0] for name in names])
    weights = torch.cat([matrices[name][1] for name in names])
    for _ in range(2):
        rows, columns = (data.draw(picks(size)) for size in view.shape)
        view, weights = view.rows(rows).columns(columns), weights[rows][:, columns]
        assert view.values().equal(weights)
        assert decoded(view).equal(weights)


def test_only_the_blocks_in_use_are_kept_and_whole_ones_need_no_order(matrices):
    heads = torch.arange(WIDTH).view(6, 128)[[4, 0]].flatten()
    for name, depth, has_order in [("Q8_0", 256, False), ("Q4_K", 512, True)]:
        ((origin, rows, columns),) = matrices[name][0].columns(heads).segments
        coding = origin.repack(rows, columns).coding
        assert (coding.depth, coding.order is not None) == (depth, has_order)
        assert origin.count_codes(columns) == depth


def test_stacks_vectors_and_arithmetic(tmp_path):
    stack, weights = store(tmp_path, "Q5_K", (3, 4, 256))
    assert decoded(stack[2]).equal(weights[2])
    assert decoded(stack.rows([2, 0]).reshape(-1, 256)).equal(weights[[2, 0]].flatten(0, 1))
    assert stack.reshape(3, -1).values().equal(weights.flatten(1))
    assert stack[0].columns([5, 5]).values().equal(weights[0][:, [5, 5]])
    assert computed(lambda x: x.mT, (3, 256, 4), stack)[1].values().equal(weights[1].T)

    vector, values = store(tmp_path, "F16", (8,))
    assert vector.values().dtype == torch.float16
    assert unpermute_rotary(vector, 2).values().float().equal(values[[0, 2, 1, 3, 4, 6, 5, 7]])
    assert join([vector.map(lambda x: x - 1), vector]).values().equal(torch.cat([values - 1, values]))


@pytest.mark.parametrize(
    "misfit",
    [
        lambda view: view.rows(range(7)),
        lambda view: view.columns([-1, 3]),
        lambda view: view[6],
        lambda view: view.reshape(5, -1),
        lambda view: join([view, view.columns(range(5))]),
        lambda view: unpermute_rotary(view, 2),
    ],
)
def test_a_shape_that_does_not_fit_is_named(matrices, misfit):
    with pytest.raises(StartupError, match="Tensor Q4_0 has shape"):
        misfit(matrices["Q4_0"][0])


@pytest.mark.parametrize("name", ["Q4_K", "Q4_1", "IQ3_S"])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_scale_that_is_not_finite_is_refused(tmp_path, name):
    view, _ = store(tmp_path, name, (2, 256))
    with view.segments[0].origin.path.open("r+b") as file:
        file.seek(OFFSET)
        file.write(np.float16("inf").tobytes())
    with pytest.raises(StartupError, match=f"tensor {name} .* NaN or infinite"):
        decoded(view)
