"""Checksums of tensors that must never change, by which a rank can tell that its memory has."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from tokenloom_shard.disk.checksums import hash_piece

PIECE_BYTES = 8 * 2**20  # about a millisecond's work
NUM_THREADS = 4  # that take the checksums; more would only wait for memory


class Checksums:
    """Remembers what some tensors hold, piece by piece. It keeps no tensor, so it can also vouch for a copy of them."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        with ThreadPoolExecutor(NUM_THREADS) as pool:
            self._hashes = list(pool.map(_hash, _pieces(tensors)))

    def compare(self, tensors: Iterable[Tensor]) -> Iterator[bool]:
        """Read one piece at a time, and say of each whether it is as it was."""
        for piece, expected in zip(_pieces(tensors), self._hashes, strict=True):
            yield _hash(piece) == expected


def _pieces(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """Give views of the tensors' bytes. A tensor with two uses counts once."""
    seen = set()
    for tensor in tensors:
        if not tensor.numel() or tensor.is_meta:
            continue
        memory = _memory_of(tensor)
        place = (memory.device, memory.data_ptr(), len(memory))
        if place not in seen:
            seen.add(place)
            yield from memory.split(PIECE_BYTES)


def _memory_of(tensor: Tensor) -> Tensor:
    """Give the bytes from its first element to its last. Flattening one that is not contiguous would copy it."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided((last + 1,), (1,)).view(torch.uint8)


def _hash(piece: Tensor) -> bytes:
    """A GPU's piece is copied to the host, so that the card which is in doubt computes none of its own checksum."""
    return hash_piece(piece.cpu().numpy().data)
