"""What the parts of a network are given to load their weights with."""

import copy
import itertools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch
import xxhash
from torch import Tensor

from tokenloom_shard.checkpoint.config import ModelConfig
from tokenloom_shard.checkpoint.reader import Checkpoint, Piece
from tokenloom_shard.hardware.threads import HeapTrimmer, map_on_threads
from tokenloom_shard.kernels.operands.weights import Weight
from tokenloom_shard.kernels.reference import Kernels
from tokenloom_shard.model import rotary
from tokenloom_shard.weight_cache.packed import Packed, PackedWeights

Item = TypeVar("Item")
Loaded = TypeVar("Loaded")


@dataclass(frozen=True)
class WeightLoader:
    """Serves one rank while it loads one network, and is then dropped.

    `each`, `packed` and `shared` give every part of the work a loader of its own. Its place among the parts names it,
    and its digest joins the whole in that order. So neither depends on the threads, nor on the cache.
    """

    config: ModelConfig
    checkpoint: Checkpoint
    kernels: Kernels  # they pack the weights, and own the device
    rank: int
    context_length: int  # the most tokens in a sequence
    weights: PackedWeights = field(default_factory=PackedWeights)
    num_threads: int = 1
    _place: str = ""
    _part_numbers: Iterator[int] = field(default_factory=itertools.count)
    _shared: dict[Hashable, tuple[Tensor, str]] = field(default_factory=dict)
    _shared_lock: threading.Lock = field(default_factory=threading.Lock)
    _trimmer: HeapTrimmer = field(default_factory=HeapTrimmer)

    def packed(self, pack: Callable[["WeightLoader"], Weight]) -> Weight:
        """Give the weight that `pack` reads and packs. If the cache has it, `pack` is not called."""
        part = self._next_part()
        by_place = self.weights.by_place
        if part._place not in by_place:
            weight = pack(part)
            self._trimmer.note_packed(weight.data.nbytes)
            by_place[part._place] = Packed(weight, part.checkpoint.digest.hexdigest())
        weight, digest = by_place[part._place]
        self.checkpoint.digest.update(digest.encode())
        return weight

    def each(self, load: Callable[[Item, "WeightLoader"], Loaded], items: Sequence[Item]) -> list[Loaded]:
        """Load the items side by side."""
        parts = [self._next_part() for _ in items]
        loaded = map_on_threads(lambda index: load(items[index], parts[index]), range(len(items)), self.num_threads)
        for part in parts:
            self.checkpoint.digest.update(part.checkpoint.digest.digest())
        return loaded

    def check_all_read(self, may_stay_unread: Callable[[str], bool]) -> None:
        """Refuse tensors that are left over. The load that made a cache entry has done so for its files."""
        if self.weights.origin == "checkpoint":
            self.checkpoint.check_all_read(may_stay_unread)

    def vector(self, name: str, size: int) -> Tensor:
        """Read a whole vector, and give it in float32 on the device."""
        stored = self.checkpoint.read(name, (size,))
        return stored.to(self.kernels.device.torch, torch.float32, copy=True)

    def table(self, piece: Piece) -> Weight:
        """Give a weight whose rows are looked up."""
        return self.packed(lambda part: part.kernels.pack(part.checkpoint.read_table(piece)))

    def gains(self, norm: str, size: int) -> Tensor:
        """Read the gains of an RMS norm."""
        return self.vector(f"{norm}.weight", size) + self.config.family.gain_offset

    def rotary_table(self, layer_type: str, head_dim: int) -> Tensor:
        rope = self.config.ropes[layer_type]
        most_positions = self.config.max_position_embeddings
        key = ("rotary", layer_type, head_dim)
        return self.shared(key, lambda _: rotary.rotary_table(rope, head_dim, most_positions, self.context_length))

    def query_scales(self, layer_type: str) -> Tensor:
        rope = self.config.ropes[layer_type]
        return self.shared(("query scales", layer_type), lambda _: rotary.query_scales(rope, self.context_length))

    def shared(self, key: Hashable, make: Callable[["WeightLoader"], Tensor]) -> Tensor:
        """Give every layer that asks with the same key one tensor on the device, which is made only once."""
        part = self._next_part()
        with self._shared_lock:
            if key not in self._shared:
                tensor = make(part).to(self.kernels.device.torch)
                self._shared[key] = (tensor, part.checkpoint.digest.hexdigest())
        tensor, digest = self._shared[key]
        self.checkpoint.digest.update(digest.encode())  # in every layer, since any may be the first to ask
        return tensor

    def shared_tensors(self) -> list[Tensor]:
        return [tensor for tensor, _ in self._shared.values()]

    def _next_part(self) -> "WeightLoader":
        checkpoint = copy.copy(self.checkpoint)  # which shares `unread`
        checkpoint.digest = xxhash.xxh3_128()
        place = f"{self._place}/{next(self._part_numbers)}"
        return replace(self, checkpoint=checkpoint, num_threads=1, _place=place, _part_numbers=itertools.count())


def tensors_of(weight: Weight) -> Iterator[Tensor]:
    """Give everything in a packed weight that came from the checkpoint."""
    yield weight.data
    if weight.bias is not None:
        yield weight.bias
    if weight.coding and weight.coding.order is not None:
        yield weight.coding.order
