"""The adapters that a rank holds, and the few of them that are on its device."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from tokenloom_shard.adapters.adapter import Adapter
from tokenloom_shard.kernels.reference import Kernels, LowRank, Site, padded


def slot_size(sites: list[Site], max_rank: int) -> int:
    """Give the number of weights in the largest adapter that a slot must hold."""
    size = 0
    for site in sites:
        outputs = sum(padded(len(part)) for _, *parts in site.modules.values() for part in parts)
        size += _width(site, max_rank) * (padded(len(site.inputs[1])) + outputs)
    return size


def _width(site: Site, max_rank: int) -> int:
    """Layers that run as one have their adapters stacked, so their ranks add up."""
    return padded(max_rank * len(site.modules))


class AdapterSlots:
    def __init__(self, sites: list[Site], kernels: Kernels, count: int, max_rank: int) -> None:
        self.sites, self.max_rank = sites, max_rank
        self.adapters: dict[int, Adapter] = {}  # by serial
        self.serials = [0] * count  # what each slot holds; 0: nothing
        self.num_swaps = 0
        self._device = kernels.device
        self._widths = [_width(site, max_rank) for site in sites]
        self.pool = self._device.allocate((count, slot_size(sites, max_rank)), kernels.dtype)
        self._tables = self._device.allocate((len(sites), count, 3), torch.int64).zero_()
        self._by_age = list(range(count))  # the least recently used slot first

    def low_rank(self, site: int, slots: Tensor, count: Tensor) -> LowRank:
        return LowRank(self.pool.view(-1), self._tables[site], self._widths[site], slots, count)

    def choose(self, needed: Iterable[int]) -> list[int]:
        """On rank 0: what the slots are to hold, if a step needs these serials."""
        serials, wanted = self.serials.copy(), dict.fromkeys(needed)
        for serial in wanted:
            if serial not in serials:
                serials[next(slot for slot in self._by_age if serials[slot] not in wanted)] = serial
        self._by_age.sort(key=lambda slot: serials[slot] in wanted)
        return serials

    def hold(self, serials: Sequence[int]) -> None:
        """On every rank. A device runs its work in order, so an earlier step still sees the old content."""
        for slot, serial in enumerate(serials):
            if serial != self.serials[slot]:
                adapter, start = self.adapters[serial], slot * self.pool.shape[1]
                self._device.upload_to(self.pool[slot, : len(adapter.data)], adapter.data)
                self._tables[:, slot] = self._device.upload(adapter.table + torch.tensor([start, start, 0]))
                self.serials[slot] = serial
                self.num_swaps += 1
