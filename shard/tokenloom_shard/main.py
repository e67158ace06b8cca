"""The shard process."""

import gc
from collections.abc import Callable
from pathlib import Path

from pydantic import validate_call

from tokenloom_shard.loading import load_engine
from tokenloom_shard.service import serve
from tokenloom_shard.settings import ShardSettings


@validate_call
def main(model_id: str, folder: Path, address: str, settings: ShardSettings, on_ready: Callable[[], None]) -> None:
    engine = load_engine(model_id, folder, settings)
    gc.freeze()  # or a full collection would walk all of torch in the middle of a step
    serve(engine, address, on_ready)
