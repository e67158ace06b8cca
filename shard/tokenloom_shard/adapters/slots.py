"""The adapters that a rank holds, and the few of them that are on its device."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from tokenloom_shard.adapters.adapter import Adapter
from tokenloom_shard.adapters.site import Site
from tokenloom_shard.kernels.operands.weights import LowRank, padded
from tokenloom_shard.kernels.reference import Kernels

EMPTY = 0  # in place of a serial; adapters count from 1
TABLE_COLUMNS = 3  # as in `LowRank.table`: where A starts, where B starts, and their LoRA rank


def slot_size(sites: list[Site], max_rank: int) -> int:
    """Give the number of weights in the largest adapter that a slot must hold."""
    size = 0
    for site in sites:
        outputs = sum(padded(len(part)) for module in site.modules.values() for part in module.ranges)
        size += _max_stacked_rank(site, max_rank) * (padded(site.inputs.size) + outputs)
    return size


def _max_stacked_rank(site: Site, max_rank: int) -> int:
    """Layers that run as one have their adapters stacked, so the site's LoRA rank is the sum of theirs."""
    return padded(max_rank * len(site.modules))


class AdapterSlots:
    """Owns a fixed pool on the device, with room for `count` adapters, and copies adapters into it as steps need them.

    The pool and its tables never move, so recorded steps and graphs stay valid whichever adapters they hold. Rank 0
    chooses what each slot holds and every rank follows, so the slots of a group always agree.
    """

    def __init__(self, sites: list[Site], kernels: Kernels, count: int, max_rank: int) -> None:
        self.sites = sites
        self.max_rank = max_rank  # the highest LoRA rank that an adapter may have
        self.adapters: dict[int, Adapter] = {}  # all that are loaded, on the host, by serial
        self.serials = [EMPTY] * count  # what each slot holds
        self.num_swaps = 0
        self._device = kernels.device
        self.pool = self._device.allocate((count, slot_size(sites, max_rank)), kernels.dtype)
        self._tables = self._device.allocate((len(sites), count, TABLE_COLUMNS), torch.int64).zero_()
        self._site_indices = {site.key: index for index, site in enumerate(sites)}
        self._stacked_ranks = [_max_stacked_rank(site, max_rank) for site in sites]
        self._by_age = list(range(count))  # the least recently used slot first

    def low_rank(self, site: Site, row_slots: Tensor, adapted_tokens: Tensor) -> LowRank:
        """Describe to the kernels what the adapters add at one site, for rows that use these slots."""
        index = self._site_indices[site.key]
        return LowRank(self.pool.view(-1), self._tables[index], self._stacked_ranks[index], row_slots, adapted_tokens)

    def choose(self, needed: Iterable[int]) -> list[int]:
        """Give the serial that each slot is to hold, for a step that needs these. Only rank 0 calls this."""
        serials = self.serials.copy()
        wanted = dict.fromkeys(needed)  # a set that keeps its order
        for serial in wanted:
            if serial not in serials:
                oldest_unwanted = next(slot for slot in self._by_age if serials[slot] not in wanted)
                serials[oldest_unwanted] = serial
        self._by_age.sort(key=lambda slot: serials[slot] in wanted)
        return serials

    def hold(self, serials: Sequence[int]) -> None:
        """Make the slots hold these adapters. Every rank calls this.

        A device runs its work in order, so an earlier step still sees the old content.
        """
        for slot, serial in enumerate(serials):
            if serial != self.serials[slot]:
                self._copy_in(self.adapters[serial], slot)
                self.serials[slot] = serial
                self.num_swaps += 1

    def copy_of(self, adapter: Adapter, slot: int) -> list[Tensor]:
        """Give what a slot has of the adapter that it holds. It should equal the adapter's `data` and `table`."""
        return [self.pool[slot, : len(adapter.data)], self._tables[:, slot].cpu() - self._table_offsets(slot)]

    def _table_offsets(self, slot: int) -> Tensor:
        start = slot * self.pool.shape[1]
        return torch.tensor([start, start, 0])

    def _copy_in(self, adapter: Adapter, slot: int) -> None:
        self._device.upload_to(self.pool[slot, : len(adapter.data)], adapter.data)
        self._tables[:, slot] = self._device.upload(adapter.table + self._table_offsets(slot))
