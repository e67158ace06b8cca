"""The process of one rank."""

import gc
from collections.abc import Callable
from pathlib import Path

import torch
from pydantic import validate_call

from tokenloom_proto.errors import StartupError
from tokenloom_shard.group import Placement
from tokenloom_shard.loading import load_engine
from tokenloom_shard.model.checkpoint import Checkpoint
from tokenloom_shard.service import serve
from tokenloom_shard.settings import ShardSettings


@validate_call
def main(
    model_id: str,
    folder: Path,
    address: str,
    settings: ShardSettings,
    placement: Placement,
    on_ready: Callable[[], None],
) -> None:
    try:
        engine = load_engine(model_id, Checkpoint(folder), settings, placement)
    except torch.OutOfMemoryError:
        raise StartupError(
            "Not enough GPU memory for the largest step: lower --max-batch-prefill-tokens, --max-batch-size or "
            "--cuda-memory-fraction, or use more shards"
        ) from None
    gc.freeze()  # or a full collection would walk all of torch in the middle of a step
    if placement.rank == 0:
        serve(engine, address, on_ready)
    else:
        on_ready()
        with torch.inference_mode():
            while True:
                engine.runner.follow()
