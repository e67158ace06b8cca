"""Spreads the work of a load over the cores."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_on_threads(work: Callable[[Item], Result], items: Sequence[Item], num_threads: int) -> list[Result]:
    """Work on the items side by side, each on one thread. If some fail, raise the error of the first.

    Torch's own threads would meet after each small operation, which is many times slower if a core is busy.
    """
    if min(num_threads, len(items)) <= 1:
        return list(map(work, items))
    torch_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with ThreadPoolExecutor(num_threads) as pool:
            return list(pool.map(work, items))
    finally:
        torch.set_num_threads(torch_threads)
