"""What the checks on memory share: the room that a step needs, and how a size is written in a message."""

import ctypes

WORKING_BYTES = 256 * 2**20  # for one rank's activations and logits; on a GPU they are measured after loading


def gigabytes(num_bytes: int) -> str:
    return f"{num_bytes / 1e9:.2f} GB"


def return_freed_memory() -> None:
    """Give the system what a load's temporaries took. glibc would keep much of that, for each thread."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
