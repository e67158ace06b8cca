"""Comparing results with those of exact weights, where the kernels may round a matmul's inputs to 8 bits."""

import torch

from tokenloom_shard.kernels.codes import CodeFormat

EXACT_KERNELS = "torch"  # which multiply quantised weights by inputs at full width


def assert_close_for(kernels, ours, exact, tolerance, code_format=CodeFormat.INT8):
    """Kernels that round are allowed errors of 3% overall. `test_integer_matmul.py` holds them to far less."""
    if not kernels.rounds_inputs(code_format):
        torch.testing.assert_close(ours.float(), exact, atol=tolerance, rtol=tolerance)
        return
    assert ours.shape == exact.shape
    assert (ours - exact).norm() <= 0.03 * exact.norm()
