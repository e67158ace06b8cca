"""What every mixer and MLP is given in a forward pass, beside its input."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from tokenloom_shard.adapters.site import Site
from tokenloom_shard.adapters.slots import AdapterSlots
from tokenloom_shard.hardware.ranks import TensorParallelGroup
from tokenloom_shard.kernels.batch import Batch
from tokenloom_shard.kernels.operands.weights import LowRank
from tokenloom_shard.kernels.reference import Kernels


@dataclass(frozen=True)
class ForwardContext:
    """Describes the rows that are being computed: at first one for each token, and at the end only the output rows.

    Counts are tensors on the device. A pass may be recorded once and replayed for other batches, so a layer must never
    read a count into Python.
    """

    kernels: Kernels
    group: TensorParallelGroup
    batch: Batch
    live_rows: Tensor  # how many rows are not padding
    adapter_slots: AdapterSlots | None  # None if no row can have an adapter
    row_slots: Tensor  # [rows]: the slot of each row's adapter, or -1
    adapted_tokens: Tensor  # how many tokens have an adapter
    embedded: Tensor | None = None  # [tokens, hidden]: the first layer's input, if later layers read it too

    @classmethod
    def for_tokens(
        cls, kernels: Kernels, group: TensorParallelGroup, batch: Batch, adapter_slots: AdapterSlots | None = None
    ) -> Self:
        return cls(
            kernels,
            group,
            batch,
            live_rows=batch.count("tokens"),
            adapter_slots=adapter_slots if batch.may_adapt else None,
            row_slots=batch.adapters,
            adapted_tokens=batch.count("adapted"),
        )

    def for_outputs(self) -> Self:
        """Give the context that holds once only the batch's output rows are left."""
        return replace(self, live_rows=self.batch.count("outputs"), row_slots=self.batch.output_adapters)

    def all_reduce(self, term: Tensor) -> Tensor:
        """Replace this rank's term with the sum of all ranks' terms, and return that."""
        group = self.group
        add_in_order = self.kernels.add_in_order
        if not group.is_alone:
            self.kernels.apply(lambda x: group.all_reduce(x, add_in_order), term)
        return term

    def low_rank(self, site: Site) -> LowRank | None:
        """Give what the rows' adapters add to the matmul at `site`."""
        if self.adapter_slots is None:
            return None
        return self.adapter_slots.low_rank(site, self.row_slots, self.adapted_tokens)
