"""Says how a tensor that a network asks for is made from stored ones, without reading any.

Picking, reordering and joining rows or columns leaves quantised weights as codes. Only `computed` expands them.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom_proto.errors import StartupError
from tokenloom_shard.checkpoint.gguf.stored import Indices, Stored, as_tensor, simplify, take


@dataclass(frozen=True)
class _Computed:
    """The result of arithmetic on some views. It is worked out whole for each read."""

    function: Callable[..., Tensor]
    shape: tuple[int, ...]
    operands: tuple["View", ...]

    @property
    def name(self) -> str:
        return " and ".join(operand.name for operand in self.operands)

    def values(self, rows: Indices, columns: Indices) -> Tensor:
        result = self.function(*(operand.values().float() for operand in self.operands))
        return take(take(result.reshape(-1, self.shape[-1]), rows), columns, dim=1)


class Segment(NamedTuple):
    """Some rows of a view, which all come from one tensor."""

    origin: Stored | _Computed
    rows: Indices
    columns: Indices


@dataclass(frozen=True, eq=False)
class View:
    """A tensor as segments, one below the other. Their rows run through all its dimensions but the last."""

    shape: tuple[int, ...]
    segments: tuple[Segment, ...]

    @classmethod
    def of(cls, origin: Stored | _Computed) -> "View":
        shape = origin.shape
        return cls(shape, (Segment(origin, range(math.prod(shape[:-1])), range(shape[-1])),))

    @property
    def name(self) -> str:
        """Names the stored tensors that it comes from."""
        return " and ".join(dict.fromkeys(segment.origin.name for segment in self.segments))

    def values(self) -> Tensor:
        """Read it. Unquantised numbers keep their type."""
        parts = [origin.values(rows, columns) for origin, rows, columns in self.segments]
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).reshape(self.shape)

    def rows(self, indices: Sequence[int] | Tensor) -> "View":
        """Pick along the first dimension: the result's item i is this one's item `indices[i]`."""
        if len(self.shape) == 1:
            return self.columns(indices)
        picked = self._checked(indices, dim=0)
        shape = (len(picked), *self.shape[1:])
        inner = math.prod(self.shape[1:-1])  # rows in an item
        if isinstance(picked, range):
            return View(shape, self._segments_for(range(picked.start * inner, picked.stop * inner)))
        return View(shape, self._segments_for((picked[:, None] * inner + torch.arange(inner)).flatten()))

    def columns(self, indices: Sequence[int] | Tensor) -> "View":
        """Pick along the last dimension."""
        picked = self._checked(indices, dim=-1)
        shape = (*self.shape[:-1], len(picked))
        if isinstance(picked, Tensor) and len(picked.unique()) < len(picked):  # a code can serve only one input
            return computed(lambda values: values[..., picked], shape, self)
        return View(shape, tuple(each._replace(columns=_compose(each.columns, picked)) for each in self.segments))

    def __getitem__(self, index: int) -> "View":
        """Give one item of the first dimension, such as an expert of a stack."""
        return self.rows(range(index, index + 1)).reshape(*self.shape[1:])

    def reshape(self, *shape: int) -> "View":
        """Give the same numbers in another shape, of which one size may be -1. Codes stay so if the last is kept."""
        count = math.prod(self.shape)
        others = math.prod(size for size in shape if size != -1)
        shape = tuple(count // max(1, others) if size == -1 else size for size in shape)
        if math.prod(shape) != count:
            raise self._misfit()
        if shape[-1] == self.shape[-1]:
            return View(shape, self.segments)
        return computed(lambda values: values, shape, self)

    def map(self, function: Callable[[Tensor], Tensor]) -> "View":
        """Apply arithmetic that keeps the shape."""
        return computed(function, self.shape, self)

    def _checked(self, indices: Sequence[int] | Tensor, dim: int) -> Indices:
        picked = simplify(indices if isinstance(indices, range) else torch.as_tensor(indices, dtype=torch.int64))
        if len(picked):
            low, high = (picked[0], picked[-1]) if isinstance(picked, range) else map(int, picked.aminmax())
            if low < 0 or high >= self.shape[dim]:
                raise self._misfit()
        return picked

    def _segments_for(self, rows: Indices) -> tuple[Segment, ...]:
        """Give the segments of a view that has these of our rows."""
        if len(self.segments) == 1 or not len(rows):
            first = self.segments[0]
            return (first._replace(rows=_compose(first.rows, rows)),)
        rows = as_tensor(rows)
        starts = torch.tensor([0, *itertools.accumulate(len(segment.rows) for segment in self.segments)])
        owners, counts = (torch.bucketize(rows, starts, right=True) - 1).unique_consecutive(return_counts=True)
        segments = []
        for owner, run in zip(owners.tolist(), rows.split(counts.tolist()), strict=True):
            segment = self.segments[owner]
            segments.append(segment._replace(rows=_compose(segment.rows, run - starts[owner])))
        return tuple(segments)

    def _misfit(self) -> StartupError:
        return StartupError(f"Tensor {self.name} has shape {list(self.shape)}, which does not fit the file's metadata")


def computed(function: Callable[..., Tensor], shape: Sequence[int], *operands: View) -> View:
    """Give what a function makes of some views, each of which it gets whole and as float32. It must not change them."""
    return View.of(_Computed(function, tuple(shape), operands))


def join(views: Sequence[View]) -> View:
    """Put views end to end along their first dimension. They may be stored in different types."""
    inner = views[0].shape[1:]
    for view in views:
        if view.shape[1:] != inner:
            raise view._misfit()
    shape = (sum(view.shape[0] for view in views), *inner)
    if not inner:
        return computed(lambda *vectors: torch.cat(vectors), shape, *views)
    return View(shape, tuple(segment for view in views for segment in view.segments))


def unpermute_rotary(view: View, num_heads: int) -> View:
    """Undo the interleaving of the two halves of each head's rows, by which GGUF makes rotated pairs neighbours."""
    if num_heads < 1 or view.shape[0] % (2 * num_heads):
        raise view._misfit()
    return view.rows(torch.arange(view.shape[0]).view(num_heads, -1, 2).mT.flatten())


def _compose(outer: Indices, inner: Indices) -> Indices:
    """Give `outer[inner]`."""
    if isinstance(outer, range) and isinstance(inner, range):
        return outer[inner.start : inner.stop]
    return simplify(take(as_tensor(outer), inner))
