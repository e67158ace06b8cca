"""Adapters by name, from their loading until their last sequence has finished."""

import itertools
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from pathlib import Path

import xxhash

from tokenloom_proto.errors import InvalidRequest, NotFound, StartupError
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.adapters.adapter import Adapter, read_adapter
from tokenloom_shard.adapters.slots import AdapterSlots
from tokenloom_shard.hardware import machine
from tokenloom_shard.hardware.device import Device
from tokenloom_shard.hardware.memory import WORKING_BYTES
from tokenloom_shard.kernels.selection import choose_kernels
from tokenloom_shard.model.network import Network

MAX_ADAPTERS = 4096
MAX_NAME_CHARACTERS = 256

Command = Callable[[str, str], str]  # has every rank run the method of that name


class Registry:
    def __init__(self, network: Network, info: pb.InfoResponse, command: Command) -> None:
        self._network, self._info, self._command = network, info, command
        self._named: dict[str, Adapter] = {}
        self._leaving: dict[Adapter, Future[None]] = {}
        self._serials = itertools.count(1)

    def find(self, name: str) -> Adapter:
        if name not in self._named:
            raise InvalidRequest(f"names {name[:MAX_NAME_CHARACTERS]!r}, which is not loaded", "adapter")
        return self._named[name]

    def load(self, request: pb.LoadAdapterRequest) -> pb.Adapter:
        name, slots = request.name, self._slots
        if not 0 < len(name) <= MAX_NAME_CHARACTERS:
            raise InvalidRequest(f"must have 1 to {MAX_NAME_CHARACTERS} characters", "name")
        if name in self._named and not request.replace:
            raise InvalidRequest(f"An adapter named {name!r} is already loaded")
        if len(slots.adapters) >= MAX_ADAPTERS:
            raise InvalidRequest(f"{MAX_ADAPTERS} adapters are loaded; unload some")
        adapter = slots.adapters[int(self._command("read_adapter", request.folder))]
        if name in self._named:
            self.unload(name)
        self._named[name] = adapter
        return self._info.adapters.add(name=name, fingerprint=adapter.fingerprint)

    def unload(self, name: str) -> Future[None]:
        """The future is done once the adapter is gone."""
        if name not in self._named:
            raise NotFound(f"The adapter {name[:MAX_NAME_CHARACTERS]!r} is not loaded")
        del self._info.adapters[list(self._named).index(name)]
        gone = self._leaving[self._named.pop(name)] = Future()
        gone.set_running_or_notify_cancel()
        return gone

    def drop_unused(self, used: Iterable[Adapter | None]) -> None:
        for adapter in self._leaving.keys() - used if self._leaving else ():
            self._command("drop_adapter", str(adapter.serial))
            self._leaving.pop(adapter).set_result(None)

    def read_adapter(self, folder: str) -> str:
        """On every rank. Gives its serial."""
        group, kernels, slots = self._network.group, self._network.kernels, self._slots

        def read() -> Adapter:
            if machine.free_bytes() < len(group.neighbours) * (WORKING_BYTES + 2 * slots.pool[0].nbytes):
                raise StartupError("There is not enough memory; unload another")
            packer = choose_kernels(kernels.name, kernels.dtype, kernels.device)
            packer.device = Device()
            return read_adapter(Path(folder), slots.sites, packer, slots.max_rank)

        adapter = group.all_or_none(read, "The adapter cannot be loaded.")
        adapter.fingerprint = xxhash.xxh3_128_hexdigest(str(group.collect_texts(adapter.fingerprint)).encode())
        adapter.serial = next(self._serials)
        slots.adapters[adapter.serial] = adapter
        return str(adapter.serial)

    def drop_adapter(self, serial: str) -> str:
        """On every rank."""
        del self._slots.adapters[int(serial)]
        return ""

    @property
    def _slots(self) -> AdapterSlots:
        if not self._network.slots:
            raise InvalidRequest(
                "Adapters are off: they need a model that generates, --max-loras above 0, and on a GPU, "
                "room for a slot of --max-lora-rank"
            )
        return self._network.slots
