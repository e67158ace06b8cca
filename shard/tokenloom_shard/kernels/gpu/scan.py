"""Mamba-2's selective scan, in Triton."""

import torch
from torch import Tensor
from triton import next_power_of_2

from tokenloom_shard.kernels.batch import Batch
from tokenloom_shard.kernels.gpu.base import TritonBase, strided
from tokenloom_shard.kernels.gpu.state import state_arguments
from tokenloom_shard.kernels.kv_cache import LayerState
from tokenloom_shard.kernels.operands.scan import SelectiveScan
from tokenloom_shard.kernels.triton.scan import selective_scan


class TritonScan(TritonBase):
    """Launches the kernel of `triton/scan.py`."""

    def _scan(
        self, xbc: Tensor, time_steps: Tensor, gates: Tensor, scan: SelectiveScan, cache: LayerState, batch: Batch
    ) -> Tensor:
        y = xbc.new_empty((len(xbc), scan.width), dtype=torch.float32)
        least_step, most_step = scan.step_limits
        self.launch(
            selective_scan,
            (len(batch.query_starts) - 1, len(scan.blocks)),
            **strided(xbc=xbc, time_steps=time_steps, gates=gates),
            first_x_block=cache.num_blocks + scan.x_and_b.first_input_block,
            first_time_block=cache.num_blocks + scan.time_steps.first_input_block,
            decay_rates=scan.decay_rates,
            time_biases=scan.time_biases,
            skips=scan.skips,
            least_step=float(least_step),
            most_step=float(most_step),
            y=y,
            HEADS=scan.heads,
            DIM=scan.head_dim,
            GROUPS=scan.groups,
            STATE_SIZE=scan.state_size,
            PADDED_STATE_SIZE=next_power_of_2(scan.state_size),
            **state_arguments(cache, batch),
        )
        return y
