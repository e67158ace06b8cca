"""Mamba-2's selective scan, in plain torch."""

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom_shard.kernels.batch import Batch
from tokenloom_shard.kernels.kv_cache import LayerState
from tokenloom_shard.kernels.operands.recurrent import STATE_COLUMNS
from tokenloom_shard.kernels.operands.scan import SelectiveScan
from tokenloom_shard.kernels.reference.recurrent import RecurrentKernels
from tokenloom_shard.kernels.reference.state import StateStep, state_steps


class ScanKernels(RecurrentKernels):
    """Computes Mamba-2's selective scan."""

    def selective_scan(
        self, xbc: Tensor, time_steps: Tensor, gates: Tensor, scan: SelectiveScan, cache: LayerState, batch: Batch
    ) -> Tensor:
        """Take each sequence's state through its tokens, one by one, and give every head's gated outputs.

        They are in float32, since before their norm they can be too large for float16. Any input may be a slice of a
        matrix's columns.
        """
        y = self._scan(xbc, time_steps, gates, scan, cache, batch)
        self.keep_inputs(xbc[:, : scan.x_and_b.channels], scan.x_and_b, cache, batch)
        self.keep_inputs(time_steps, scan.time_steps, cache, batch)
        return y

    def _scan(
        self, xbc: Tensor, time_steps: Tensor, gates: Tensor, scan: SelectiveScan, cache: LayerState, batch: Batch
    ) -> Tensor:
        """Do all of `selective_scan` but keep its inputs."""
        y = xbc.new_zeros(len(xbc), scan.width)
        for step in state_steps(cache, batch):
            y[step.rows] = _scan_sequence(step, scan, xbc, time_steps)
        return y * functional.silu(gates)


def _scan_sequence(step: StateStep, scan: SelectiveScan, xbc: Tensor, time_steps: Tensor) -> Tensor:
    """Give the outputs of one sequence's chunk, before their gates."""
    c_start = scan.x_and_b.channels
    x_and_b = step.read_inputs(xbc[:, :c_start], scan.x_and_b)  # from the first token that is replayed
    x = x_and_b[:, : scan.width].unflatten(1, (scan.heads, scan.head_dim))
    x = functional.pad(x, (0, -scan.head_dim % STATE_COLUMNS))
    b = _for_each_head(x_and_b[:, scan.width :], scan)
    c = _for_each_head(xbc[step.rows, c_start:], scan)
    steps = functional.softplus(step.read_inputs(time_steps, scan.time_steps) + scan.time_biases)
    steps = steps.clamp(*scan.step_limits)
    decays = torch.exp(-scan.decay_rates * steps)

    blocks = step.load(0, len(scan.blocks), scan.state_size * STATE_COLUMNS)
    state = blocks.view(scan.heads, -1, scan.state_size)  # transposed: [heads, head_dim, state_size]
    settled = state
    outputs = []
    for token, position in enumerate(range(step.state_start, step.chunk_end)):
        change = steps[token, :, None] * x[token]
        state = state * decays[token, :, None, None] + change[:, :, None] * b[token, :, None]
        if position >= step.chunk_start:
            read_out = (state * c[position - step.chunk_start, :, None]).sum(2)
            outputs.append(read_out + scan.skips[:, None] * x[token])
        if position < step.state_end:
            settled = state
    step.store(0, settled.view_as(blocks))
    return torch.stack(outputs)[:, :, : scan.head_dim].flatten(1)


def _for_each_head(b_or_c: Tensor, scan: SelectiveScan) -> Tensor:
    """Give each head its group's, as [tokens, heads, state_size]."""
    groups: Tensor = b_or_c.unflatten(1, (scan.groups, scan.state_size))
    return groups.repeat_interleave(scan.heads // scan.groups, dim=1)
