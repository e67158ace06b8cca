"""The kernels that add and gate rows, on slices of columns as well as on whole matrices."""

import pytest
import torch

from tokenloom_shard.hardware.device import Device
from tokenloom_shard.kernels.reference import Kernels

EXACT = Kernels(torch.float32, Device())
WIDTHS = [1, 37, 64]


def side_by_side(width):
    """Give a matrix, and two slices of its columns that have others around them."""
    whole = torch.randn(5, 2 * width + 3, generator=torch.Generator().manual_seed(width)) * 3
    return whole, whole[:, 1 : width + 1], whole[:, width + 2 : -1]


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("factor", [None, torch.tensor([-0.3])])
def test_adding_changes_only_its_own_columns(make, width, factor):
    ours, x, update = side_by_side(width)
    theirs, *operands = side_by_side(width)
    torch.testing.assert_close(make().add(x, update, 0.7, factor), EXACT.add(*operands, 0.7, factor))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("gate", ["identity", "sigmoid", "silu", "gelu"])
def test_gates_may_be_as_wide_as_the_rows_or_one_column(make, width, gate):
    _, x, gates = side_by_side(width)
    for each in (gates, gates[:, :1]):
        torch.testing.assert_close(make().gate_rows(x, each, gate), EXACT.gate_rows(x, each, gate))


@pytest.mark.parametrize("width", WIDTHS)
def test_a_norm_reads_slices_of_columns(make, width):
    ours, x, update = side_by_side(width)
    theirs, *operands = side_by_side(width)
    gains = torch.linspace(0.5, 2, width)
    torch.testing.assert_close(make().norm(x, update, gains, 1e-5), EXACT.norm(*operands, gains, 1e-5))
    torch.testing.assert_close(ours, theirs)
