"""Checks one rank's weights and adapters in memory, a slice at a time."""

import time
from collections.abc import Iterator

from tokenloom_shard.adapters.adapter import Adapter
from tokenloom_shard.adapters.slots import AdapterSlots
from tokenloom_shard.model.checksums import Checksums
from tokenloom_shard.model.network import Network

WEIGHTS = "weights"
ADAPTERS = "adapters"


class WeightCheck:
    """Owns the checksums, which are taken as soon as their tensors are loaded, and the pass that is under way.

    Only the thread that runs the steps uses it. So whatever is written on purpose is written between two slices.
    """

    def __init__(self, network: Network) -> None:
        self._network = network
        self._of_weights = Checksums(network.constants())
        self._of_adapters: dict[int, Checksums] = {}  # by serial number
        self._pass: Iterator[tuple[str, bool]] | None = None
        self._damaged: set[str] = set()  # what the pass has found so far

    def on_weights_replaced(self) -> None:
        self._of_weights = Checksums(self._network.constants())
        self._pass = None

    def on_adapter_read(self, adapter: Adapter) -> None:
        self._of_adapters[adapter.serial] = Checksums([adapter.data, adapter.table])

    def on_adapter_dropped(self, serial: int) -> None:
        del self._of_adapters[serial]

    def begin(self) -> None:
        self._pass = None
        self._damaged = set()

    def go_on(self, seconds: float) -> list[str] | None:
        """Read for about that long. Once all has been read, and from then on, give what is damaged."""
        deadline = time.monotonic() + seconds
        if self._pass is None:
            self._pass = self._compare_all()
        for what, is_intact in self._pass:
            if not is_intact:
                self._damaged.add(what)
            if time.monotonic() >= deadline:
                return None
        return sorted(self._damaged)

    def _compare_all(self) -> Iterator[tuple[str, bool]]:
        for is_intact in self._of_weights.compare(self._network.constants()):
            yield WEIGHTS, is_intact
        if slots := self._network.slots:
            for serial in list(slots.adapters):
                for is_intact in self._compare_adapter(slots, serial):
                    yield ADAPTERS, is_intact

    def _compare_adapter(self, slots: AdapterSlots, serial: int) -> Iterator[bool]:
        """Compare the adapter on the host, and then its copy on the device for as long as that stays in its slot."""
        if serial not in slots.adapters:  # it has been dropped since the pass began
            return
        adapter = slots.adapters[serial]
        checksums = self._of_adapters[serial]
        yield from checksums.compare([adapter.data, adapter.table])
        if serial in slots.serials:
            slot = slots.serials.index(serial)
            for is_intact in checksums.compare(slots.copy_of(adapter, slot)):
                if slots.serials[slot] != serial:
                    return
                yield is_intact
