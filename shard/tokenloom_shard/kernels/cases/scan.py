"""The case of Mamba-2's selective scan."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from tokenloom_shard.kernels.batch import Batch
from tokenloom_shard.kernels.cases.base import Case, Inputs, Run
from tokenloom_shard.kernels.cases.state import CASE_TOKENS, Compute, state_run
from tokenloom_shard.kernels.kv_cache import LayerState
from tokenloom_shard.kernels.operands.scan import SelectiveScan
from tokenloom_shard.kernels.reference import Kernels
from tokenloom_shard.scheduler.cache_specs import StateSpec

STEP_LIMITS = (0.2, 2.0)  # which some of the random steps pass, on either side


@dataclass(frozen=True)
class Scan(Case):
    heads: int
    head_dim: int
    groups: int
    state_size: int

    @classmethod
    def of(cls, scan: SelectiveScan) -> Self:
        return cls(scan.heads, scan.head_dim, scan.groups, scan.state_size)

    def prepare(self, inputs: Inputs) -> Run:
        return state_run(*self.set_up(inputs, CASE_TOKENS))

    def set_up(self, inputs: Inputs, num_tokens: int) -> tuple[StateSpec, Compute]:
        scan = SelectiveScan(
            self.heads,
            self.head_dim,
            self.groups,
            self.state_size,
            decay_rates=inputs.random(self.heads, scale=0.1).abs(),  # low, so that early tokens still matter
            time_biases=inputs.random(self.heads),
            skips=inputs.random(self.heads),
            step_limits=STEP_LIMITS,
        )
        xbc = inputs.random(num_tokens, scan.xbc_width, scale=0.25)
        others = inputs.random(num_tokens, scan.width + self.heads)

        def compute(kernels: Kernels, rows: Tensor, cache: LayerState, batch: Batch) -> Tensor:
            dtype = kernels.activation_dtype
            gates, time_steps = others[rows].to(dtype).split([scan.width, self.heads], dim=1)
            return kernels.selective_scan(xbc[rows].to(dtype), time_steps, gates, scan, cache, batch)

        return StateSpec(scan.blocks, scan.input_blocks), compute
