"""The process of one rank. It loads its share of the model; then rank 0 serves, and the others follow its steps."""

import gc
import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path

import torch
from pydantic import validate_call

from tokenloom_proto.errors import StartupError, TokenloomError
from tokenloom_shard.checkpoint.reader import Checkpoint
from tokenloom_shard.engine.engine import Engine
from tokenloom_shard.engine.follower import follow
from tokenloom_shard.hardware.ranks import Placement
from tokenloom_shard.media.families import has_media_encoder
from tokenloom_shard.media.worker import MediaWorker
from tokenloom_shard.rpc.ports import check_ports
from tokenloom_shard.rpc.server import serve
from tokenloom_shard.rpc.transfer import GrpcTransferLink
from tokenloom_shard.settings import GrpcSettings, ShardSettings
from tokenloom_shard.startup.environment import keep_out_hub_code, open_device
from tokenloom_shard.startup.loading import load_engine
from tokenloom_shard.startup.pinning import pin_rank
from tokenloom_shard.startup.weights import open_weight_cache

log = logging.getLogger(__name__)


def exit_if_stuck(engine: Engine, timeout_s: int) -> None:
    """End the process if the engine's thread makes no progress for `timeout_s`, so that the group is restarted.

    Of the three liveness checks, only this one ends a shard whose kernel, exchange between ranks or read hangs. The
    launcher's heartbeat goes on, since another thread sends it, and a router's `Ping` only affects its readiness.
    It counts its own ticks and reads no clock, so that a host which was paused is spared.
    """
    last = None
    ticks = 0
    while ticks < timeout_s:
        time.sleep(1)
        progress = engine.progress()
        is_standing_still = progress is not None and progress == last
        ticks = ticks + 1 if is_standing_still else 0
        last = progress
    log.error(
        f"A step, or a read of weights or of an adapter, has stood still for {timeout_s} s. "
        "If it is really that slow here, raise --step-timeout"
    )
    logging.shutdown()
    os._exit(1)


@validate_call(config={"hide_input_in_errors": True})  # the settings have keys
def main(
    model_id: str,
    folder: Path,
    address: str,
    settings: ShardSettings,
    grpc: GrpcSettings,
    placement: Placement,
    on_ready: Callable[[], None],
) -> None:
    keep_out_hub_code(settings)
    if placement.rank == 0:
        check_ports(grpc)
    settings = pin_rank(settings, placement, open_device(settings, placement))
    # Before the engine, whose cache takes what memory is left.
    media = None
    if placement.rank == 0 and has_media_encoder(folder):
        media = MediaWorker(folder, settings, open_device(settings, placement))
    media_bytes = media.working_bytes() if media else 0
    checkpoint = Checkpoint(folder, bits=settings.bits)
    try:
        engine = load_engine(model_id, checkpoint, settings, placement, media_bytes, open_weight_cache(settings))
    except torch.OutOfMemoryError:
        raise StartupError(
            "Not enough GPU memory for the largest step: lower --max-batch-prefill-tokens, --max-batch-size or "
            "--cuda-memory-fraction, or use more shards"
        ) from None
    gc.freeze()  # or a full collection would walk all of torch in the middle of a step
    if placement.rank == 0:
        threading.Thread(target=exit_if_stuck, args=[engine, settings.step_timeout], daemon=True).start()
        transfers = GrpcTransferLink(engine, settings, grpc) if engine.transfers.is_possible else None
        if media:
            media.settle(engine.info)
        serve(engine, folder, address, grpc, on_ready, media, transfers)
    else:
        stopping = threading.Event()  # rank 0 needs this rank until its sequences have ended, and then leaves
        signal.signal(signal.SIGTERM, lambda *_: stopping.set())
        on_ready()
        try:
            follow(engine.runner, engine.commands)
        except TokenloomError:
            if not stopping.is_set():
                raise
