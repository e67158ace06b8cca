"""Typed access to the keys that describe a file's model, and to the shapes of its tensors."""

from typing import Any

import numpy as np

from tokenloom_text.gguf.header import GgufError, Header

Values = dict[str, Any]  # keys of config.json and their values

MAX_LAYERS = 1000  # so that an absurd count fills no memory
MAX_CONTEXT = 2**22  # a rope's table has a row for each position


class Metadata:
    """Reads keys by the names that follow the architecture's, such as `block_count`, and remembers which it has read.

    A key that is read without a default is required.
    """

    def __init__(self, header: Header) -> None:
        self.header = header
        self._prefix = f"{header.architecture}."
        self._values = {
            key.removeprefix(self._prefix): value
            for key, value in header.metadata.items()
            if key.startswith(self._prefix)
        }
        self._read: set[str] = set()
        # Prediction heads are counted as further blocks.
        num_layers = self._count("block_count", None) - self._count("nextn_predict_layers", 0)
        if not 0 < num_layers <= MAX_LAYERS:
            raise self.refusal("block_count", f"which leaves the model {num_layers} layers")
        self.layers = range(num_layers)
        if self.count("context_length", 0) > MAX_CONTEXT:
            raise self.refusal("context_length", f"and the limit is {MAX_CONTEXT:,}")

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def unread(self) -> Values:
        return {key: value for key, value in self._values.items() if key not in self._read}

    def ignore(self, *prefixes: str) -> None:
        """Say that the keys which begin so have no effect on this model."""
        self._read.update(key for key in self._values if key.startswith(prefixes))

    def size(self, key: str, default: int | None = None) -> int:
        """Read a count that cannot be 0."""
        size = self.count(key, default)
        if not size:
            raise self.refusal(key, "but must be positive")
        return size

    def count(self, key: str, default: int | None = None) -> int:
        """Read a count. If the file lists it by layer, the layers that have it must agree, and the others give 0."""
        if not self.is_list(key):
            return self._count(key, default)
        return self.shared_count(key, list(self.layers))

    def shared_count(self, key: str, layers: list[int]) -> int:
        """Read a size that may be listed by layer, and that must be the same in those of `layers` that have it."""
        counts = self.by_layer(key)
        distinct = {counts[layer] for layer in layers} - {0}
        if len(distinct) > 1:
            raise self.refusal(key, "and layers that differ in it are not supported")
        return max(distinct, default=0)

    def by_layer(self, key: str) -> list[int]:
        """Read a size or a switch for each layer, which the file may give once for all."""
        value = self._get(key, None, (int, bool, list), "a whole number or a list")
        values = value if isinstance(value, list) else [value] * len(self.layers)
        if len(values) < len(self.layers) or not all(isinstance(each, int) and each >= 0 for each in values):
            raise self.refusal(key, f"but must have a whole number for each of {len(self.layers)} layers")
        return values[: len(self.layers)]

    def is_list(self, key: str) -> bool:
        return isinstance(self._values.get(key), list)

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default, (int, float), "a number")
        if not abs(value) <= float(np.finfo(np.float32).max):
            raise self.refusal(key, "but must be finite")
        return shortest(value) if key in self else float(value)

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._get(key, default, (bool, int), "true or false"))

    def text(self, key: str, default: str) -> str:
        return str(self._get(key, default, (str,), "a string"))

    def texts(self, key: str) -> list[str]:
        return [str(each) for each in self._get(key, [], (list,), "a list")]

    def has_tensor(self, name: str) -> bool:
        return name in self.header.tensors

    def layers_with(self, name: str) -> list[int]:
        """Give the layers that have a tensor, such as `attn_q.bias`."""
        return [layer for layer in self.layers if self.has_tensor(f"blk.{layer}.{name}")]

    def any_layer_has(self, *names: str) -> bool:
        return any(self.layers_with(name) for name in names)

    def shape(self, name: str) -> tuple[int, ...]:
        if not self.has_tensor(name):
            raise GgufError(f"it has no tensor {name}")
        return tuple(self.header.tensors[name].shape)

    def num_inputs(self, name: str) -> int:
        """Give the inputs of a matrix in the first layer that has it, or 0 if none does."""
        layers = self.layers_with(name)
        return self.shape(f"blk.{layers[0]}.{name}")[-1] if layers else 0

    def refusal(self, key: str, reason: str) -> GgufError:
        """Make the error for a key whose value cannot be served. `reason` goes on from the value."""
        shown = repr(self._values.get(key))
        if len(shown) > 60:
            shown = f"{shown[:60]}..."
        return GgufError(f"its `{self._prefix}{key}` is {shown}, {reason}")

    def _count(self, key: str, default: int | None) -> int:
        count: int = self._get(key, default, (int,), "a whole number")
        if count < 0:
            raise self.refusal(key, "but cannot be negative")
        return count

    def _get(self, key: str, default: object, types: tuple[type, ...], expected: str) -> Any:
        self._read.add(key)
        if key not in self:
            if default is None:
                raise GgufError(f"its metadata lacks `{self._prefix}{key}`")
            return default
        if type(self._values[key]) not in types:
            raise self.refusal(key, f"but must be {expected}")
        return self._values[key]


def shortest(value: float) -> float:
    """Give the decimal that a float32 was made from, such as 1e-05 for 9.99999975e-06."""
    return float(str(np.float32(value)))
