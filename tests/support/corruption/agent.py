"""A thread in a rank's process, which carries out a `Corruptor`'s orders."""

import os
import sys
import threading
import time
from pathlib import Path

from tests.support.corruption import FOLDER_VARIABLE, write_whole

POLL_S = 0.1
FACTOR = 1.0625  # enough to show in any type of float, and too little to make a NaN


def start():
    threading.Thread(target=_obey, args=[Path(os.environ[FOLDER_VARIABLE])], daemon=True).start()


def corrupt_weights(engine):
    """The first vector is the first layer's gains or biases, which every token meets."""
    tensors = engine.runner.network.constants()
    next(tensor for tensor in tensors if tensor.dim() == 1 and tensor.is_floating_point()).mul_(FACTOR)


def corrupt_adapters(engine):
    slots = engine.runner.network.slots
    assert slots.adapters, "no adapter is loaded"
    for adapter in slots.adapters.values():
        adapter.data.mul_(FACTOR)
    slots.pool.mul_(FACTOR)


def corrupt_pages(engine):
    frames = [frame for page in list(engine.planner.cache.pool.cached) for frame in page]
    assert frames, "no page is cached"
    for tensor in engine.runner.cache.tensors:
        tensor[frames] *= FACTOR


def _obey(folder):
    while not (loaded := _variables_of_main()):
        time.sleep(POLL_S)
    import torch

    placement = loaded["placement"]
    write_whole(folder / f"group-{placement.group_index}-rank-{placement.rank}", str(os.getpid()))
    order = folder / f"{os.getpid()}.order"
    while True:
        while not order.exists():
            time.sleep(POLL_S)
        corrupt = {"weights": corrupt_weights, "adapters": corrupt_adapters, "pages": corrupt_pages}[order.read_text()]
        order.unlink()
        outcome = "done"
        try:
            with torch.inference_mode():
                corrupt(loaded["engine"])
        except Exception as error:
            outcome = repr(error)
        write_whole(order.with_suffix(".outcome"), outcome)


def _variables_of_main():
    """Those of the shard's `main`, once it has its engine."""
    frame = sys._current_frames()[threading.main_thread().ident]
    while frame:
        is_main = frame.f_code.co_name == "main" and frame.f_globals["__name__"] == "tokenloom_shard.main"
        if is_main and "engine" in frame.f_locals:
            return dict(frame.f_locals)
        frame = frame.f_back
    return None
