"""Work that all ranks of a group do together, between steps."""

import itertools
import json
import math
from collections.abc import Callable, Sequence, Sized
from pathlib import Path

import xxhash

from tokenloom_proto.errors import StartupError
from tokenloom_proto.internal.ranks_pb2 import CheckSlice, Frames, RankCommand
from tokenloom_shard.adapters.adapter import Adapter, read_adapter
from tokenloom_shard.adapters.slots import AdapterSlots
from tokenloom_shard.checkpoint.reader import Checkpoint
from tokenloom_shard.engine.fingerprint import fingerprint
from tokenloom_shard.engine.reload import replace_weights
from tokenloom_shard.engine.weight_check import WEIGHTS, WeightCheck
from tokenloom_shard.hardware import machine
from tokenloom_shard.hardware.device import Device
from tokenloom_shard.hardware.memory import WORKING_BYTES
from tokenloom_shard.kernels.selection import choose_kernels
from tokenloom_shard.model.native import NativeNetwork
from tokenloom_shard.runner.runner import Runner


class RankCommands:
    """Each public method runs on every rank. Rank 0 calls it first, and that has the followers call it too.

    A method that raises `InvalidRequest` does so on all ranks, and has then changed nothing. A step may be under way:
    a device does its work in order, so the command takes effect after that step.
    """

    def __init__(self, runner: Runner, takes_checksums: bool = False) -> None:
        self._runner = runner
        self._network = runner.network
        self._group = runner.network.group
        self._adapter_serials = itertools.count(1)
        self._check = WeightCheck(runner.network) if takes_checksums else None
        self.unread_tensors: Sized = ()  # of the last update of the weights; it shrinks as the update gets on

    def update_weights(self, folder: str) -> str:
        """Replace the weights, and give the new fingerprint."""
        self._announce(RankCommand(update_weights=folder))
        replace_weights(self._network, Path(folder), self._watch_reading)
        if self._check:
            self._check.on_weights_replaced()
        return fingerprint(self._network)

    def read_adapter(self, folder: str) -> Adapter:
        """Read this rank's part of an adapter into the host's memory, under a serial number that all ranks share."""
        self._announce(RankCommand(read_adapter=folder))
        adapter = self._group.all_or_none(lambda: self._read_own_part(Path(folder)), "The adapter cannot be loaded.")
        parts = self._group.all_gather_texts(adapter.fingerprint)
        adapter.fingerprint = xxhash.xxh3_128_hexdigest(str(parts).encode())
        adapter.serial = next(self._adapter_serials)
        self._slots.adapters[adapter.serial] = adapter
        if self._check:
            self._check.on_adapter_read(adapter)
        return adapter

    def drop_adapter(self, serial: int) -> None:
        self._announce(RankCommand(drop_adapter=serial))
        del self._slots.adapters[serial]
        if self._check:
            self._check.on_adapter_dropped(serial)

    def check_weights(self, seconds: float, is_first: bool) -> list[str] | None:
        """Compare weights and adapters with their checksums for about that long, going on from the last call.

        Once every rank has read all of its own, name what is damaged.
        """
        self._announce(RankCommand(check_weights=CheckSlice(seconds=seconds, is_first=is_first)))
        by_rank = self._check_slice(seconds, is_first)
        if by_rank is None:
            return None
        return [f"the {what} of rank {rank}" for rank, damaged in enumerate(by_rank) for what in damaged]

    def verify_packed_weights(self) -> list[str]:
        """Before a restart, have each rank remove its packed weights on disk unless it can clear them. Say what it did.

        Steps stop meanwhile.
        """
        self._announce(RankCommand(verify_packed_weights=True))
        by_rank = self._check_slice(math.inf, is_first=True) if self._check else None
        has_memory_changed = any(WEIGHTS in damaged for damaged in by_rank or [])
        entry = self._network.cache_entry if isinstance(self._network, NativeNetwork) else None
        outcomes = self._group.all_gather_texts(entry.verify(has_memory_changed) if entry else "")
        return [f"The packed weights of rank {rank} {outcome}" for rank, outcome in enumerate(outcomes) if outcome]

    def read_frames(
        self, frames: list[int], parts: Sequence[int] = (), by_frame: bool = False
    ) -> Callable[[], memoryview]:
        """Start copying all ranks' contents of these frames to rank 0's host. See `KvCache.read`."""
        self._announce(RankCommand(read_frames=Frames(indices=frames, parts=parts, by_frame=by_frame)))
        return self._runner.cache.read(frames, parts, by_frame)

    def write_frames(self, frames: list[int], data: bytes | memoryview = b"", by_frame: bool = False) -> None:
        """Fill frames with what `read_frames` gave, here or on another group. Only rank 0 passes `data`."""
        self._announce(RankCommand(write_frames=Frames(indices=frames, by_frame=by_frame)))
        self._runner.cache.write(frames, data, by_frame)

    def clear_frames(self, frames: list[int]) -> None:
        self._announce(RankCommand(clear_frames=Frames(indices=frames)))
        self._runner.cache.clear(frames)

    def dismiss(self) -> None:
        """Let the followers return, for a program that goes on after its engine."""
        self._announce(RankCommand(dismiss=True))

    @property
    def _slots(self) -> AdapterSlots:
        assert self._network.slots
        return self._network.slots

    def _announce(self, command: RankCommand) -> None:
        if self._group.rank == 0 and not self._group.is_alone:
            self._runner.interrupt()
            self._group.broadcast_bytes(command.SerializeToString())

    def _check_slice(self, seconds: float, is_first: bool) -> list[list[str]] | None:
        """Give what is damaged on each rank, once all have finished."""
        assert self._check
        if is_first:
            self._check.begin()
        ours = self._check.go_on(seconds)
        by_rank = [json.loads(text) for text in self._group.all_gather_texts(json.dumps(ours))]
        return None if None in by_rank else by_rank

    def _watch_reading(self, checkpoint: Checkpoint) -> None:
        self.unread_tensors = checkpoint.unread

    def _read_own_part(self, folder: Path) -> Adapter:
        slots = self._slots
        kernels = self._network.kernels
        bytes_per_rank = WORKING_BYTES + 2 * slots.pool[0].nbytes
        if machine.free_bytes() < len(self._group.neighbours) * bytes_per_rank:
            raise StartupError("There is not enough memory; unload another")
        packer = choose_kernels(kernels.name, kernels.dtype, kernels.device)
        packer.device = Device()  # in the device's layout, but on the host until it gets a slot
        return read_adapter(folder, slots.sites, packer, slots.max_rank)
