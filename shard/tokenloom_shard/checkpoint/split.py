"""Ways to divide a dimension among the ranks of a tensor-parallel group. Each mixer and MLP picks its own."""

from dataclasses import dataclass
from typing import Self

from tokenloom_proto.errors import StartupError
from tokenloom_shard.checkpoint.config import ModelConfig

ALIGNMENT = 64  # kernels are fastest on widths that are multiples of this
LEAST_ALIGNED_PART = 4 * ALIGNMENT  # smaller parts are not aligned, which would make them too uneven


@dataclass(frozen=True)
class RankSlice:
    """The part of one dimension of a stored tensor that a rank holds."""

    total: int  # the size of the whole dimension
    ranges: tuple[range, ...]  # several only where layers are stored as one

    @classmethod
    def whole(cls, total: int) -> Self:
        return cls(total, (range(total),))

    @classmethod
    def fused(cls, *slices: "RankSlice") -> Self:
        """Give the slice of a tensor that stores these dimensions end to end."""
        start = 0
        ranges = []
        for each in slices:
            ranges += [range(start + part.start, start + part.stop) for part in each.ranges]
            start += each.total
        return cls(start, tuple(ranges))

    @property
    def size(self) -> int:
        return sum(len(part) for part in self.ranges)

    @property
    def only_range(self) -> range:
        (part,) = self.ranges
        return part

    def times(self, width: int) -> "RankSlice":
        """Give the same slice with each item `width` wide, as from heads to their features."""
        ranges = tuple(range(part.start * width, part.stop * width) for part in self.ranges)
        return RankSlice(self.total * width, ranges)


def check_num_ranks(config: ModelConfig, num_ranks: int) -> None:
    """Refuse a group that the model cannot fill. The launcher calls this before it starts any shard."""
    if num_ranks > config.num_attention_heads:
        raise StartupError(f"--num-shard {num_ranks} is more than the model's {config.num_attention_heads} heads")


def split_evenly(total: int, rank: int, num_ranks: int) -> RankSlice:
    return RankSlice(total, (_divide(range(total), num_ranks)[rank],))


def split_heads(heads: int, kv_heads: int, rank: int, num_ranks: int) -> tuple[RankSlice, RankSlice]:
    """Give a rank's query heads and its key/value heads.

    A query head stays with its key/value head. With more ranks than key/value heads, several hold a copy of one.
    """
    per_kv_head = heads // kv_heads
    if num_ranks <= kv_heads:
        our_kv_heads = split_evenly(kv_heads, rank, num_ranks)
        return our_kv_heads.times(per_kv_head), our_kv_heads

    ranks_by_kv_head = _divide(range(num_ranks), kv_heads)
    kv_head = next(head for head, ranks in enumerate(ranks_by_kv_head) if rank in ranks)
    sharers = ranks_by_kv_head[kv_head]
    its_heads = range(kv_head * per_kv_head, (kv_head + 1) * per_kv_head)
    our_heads = _divide(its_heads, len(sharers))[sharers.index(rank)]
    return RankSlice(heads, (our_heads,)), RankSlice(kv_heads, (range(kv_head, kv_head + 1),))


def _divide(items: range, count: int) -> list[range]:
    unit = ALIGNMENT if len(items) >= LEAST_ALIGNED_PART * count else 1
    num_units = -(-len(items) // unit)
    edges = [num_units * index // count * unit for index in range(count + 1)]
    return [items[edges[index] : edges[index + 1]] for index in range(count)]
