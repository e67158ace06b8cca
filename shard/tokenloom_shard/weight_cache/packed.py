"""The packed weights of one rank's network, and their way into and out of an entry's data and index."""

import dataclasses
import json
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from tokenloom_shard.hardware.arena import ALIGNMENT_BYTES
from tokenloom_shard.kernels.codes import CodeFormat, Coding
from tokenloom_shard.kernels.operands.weights import Weight
from tokenloom_shard.weight_cache.entry_file import Contents

RECORDS = {kind.__name__: kind for kind in (Weight, Coding)}  # all that an index can ask to have made


class Packed(NamedTuple):
    weight: Weight
    digest: str  # of the checkpoint's tensors that it was made from


@dataclasses.dataclass(frozen=True)
class PackedWeights:
    """A load takes the weights that it finds here, and adds those that it packs."""

    by_place: dict[str, Packed] = dataclasses.field(default_factory=dict)  # as `WeightLoader` numbers them
    origin: Literal["checkpoint", "mapped", "copied"] = "checkpoint"  # the last two are from an entry

    @classmethod
    def of_entry(cls, contents: Contents) -> "PackedWeights":
        index = json.loads(contents.index)
        by_place = {place: Packed(_restore(weight, contents.data), digest) for place, (weight, digest) in index.items()}
        return cls(by_place, "mapped" if contents.is_mapped else "copied")

    def lay_out(self) -> tuple[list[memoryview], bytes]:
        """Give an entry's data, as views of the weights' own memory, and its index."""
        layout = _Layout()
        index = {place: [layout.describe(weight), digest] for place, (weight, digest) in self.by_place.items()}
        return layout.parts, json.dumps(index).encode()


class _Layout:
    """Puts tensors end to end, aligned as in the arena."""

    def __init__(self) -> None:
        self.parts: list[memoryview] = []
        self._size = 0

    def describe(self, value: object) -> object:
        """Give a weight, or one of its fields, as JSON for `_restore`."""
        if isinstance(value, Tensor):
            dtype = str(value.dtype).removeprefix("torch.")
            return {"kind": "Tensor", "dtype": dtype, "shape": list(value.shape), "bytes": self._place(value)}
        if isinstance(value, CodeFormat):
            return {"kind": "CodeFormat", "value": value.value}
        if isinstance(value, Weight | Coding):
            fields = {field.name: self.describe(getattr(value, field.name)) for field in dataclasses.fields(value)}
            return {"kind": type(value).__name__, "fields": fields}
        assert value is None or isinstance(value, int | float | str), f"an entry cannot hold a {type(value)}"
        return value

    def _place(self, tensor: Tensor) -> tuple[int, int]:
        start = self._size
        padding = -tensor.nbytes % ALIGNMENT_BYTES
        if tensor.numel():
            self.parts += [tensor.flatten().view(torch.uint8).numpy().data, memoryview(bytes(padding))]
        self._size += tensor.nbytes + padding
        return start, start + tensor.nbytes


def _restore(described: Any, data: memoryview) -> Any:
    match described:
        case {"kind": "Tensor", "dtype": dtype, "shape": shape, "bytes": [start, end]}:
            if start == end:  # torch makes no tensor of an empty buffer
                return torch.zeros(shape, dtype=getattr(torch, dtype))
            return torch.frombuffer(data[start:end], dtype=getattr(torch, dtype)).view(shape)
        case {"kind": "CodeFormat", "value": value}:
            return CodeFormat(value)
        case {"kind": kind, "fields": fields}:
            return RECORDS[kind](**{name: _restore(value, data) for name, value in fields.items()})
    return described
