"""Rank 0's life once its model is loaded: a thread that answers gRPC, the engine on the main thread, and SIGTERM."""

import asyncio
import contextlib
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

import uvloop

from tokenloom_proto.keys import KeyRing
from tokenloom_shard.engine.engine import Engine
from tokenloom_shard.media.worker import MediaWorker
from tokenloom_shard.rpc.access import Keys
from tokenloom_shard.rpc.generation import TextGenerator
from tokenloom_shard.rpc.ports import Ports
from tokenloom_shard.rpc.service import ShardService
from tokenloom_shard.rpc.streams import Streams
from tokenloom_shard.rpc.tgi import TgiService
from tokenloom_shard.rpc.transfer import GrpcTransferLink
from tokenloom_shard.settings import DISK_CACHE_STOP_S, GrpcSettings


def serve(
    engine: Engine,
    folder: Path,
    address: str,
    settings: GrpcSettings,
    on_ready: Callable[[], None],
    media: MediaWorker | None = None,
    transfers: GrpcTransferLink | None = None,
) -> None:
    """Answer gRPC on a new thread, and run the engine on this one. Returns after SIGTERM, once sequences have ended.

    `address` is the private one, where the router connects without a key. If it is empty, there is none.
    """
    streams = Streams(engine, settings)
    generator = TextGenerator(streams, folder, engine.info, settings)
    service = ShardService(engine, streams, generator, media, transfers, settings)
    keys = Keys(settings, streams.usage.on_call_ended)
    stopping = asyncio.Event()
    started: Future[asyncio.AbstractEventLoop] = Future()

    async def listen() -> Ports:
        ports = Ports(settings, service, keys)
        if address:
            ports.add_private(address)
        if settings.grpc_port is not None:
            ports.add_public(settings.grpc_port)
        if settings.tgi_grpc_port is not None:
            ports.add_tgi(
                settings.tgi_grpc_port, lambda bound: TgiService(streams, generator, engine.info, settings, bound)
            )
        if transfers:
            transfers.start()
        await ports.start()
        return ports

    async def run() -> None:
        try:
            ports = await listen()
        except Exception as error:
            started.set_exception(error)
            return
        started.set_result(asyncio.get_running_loop())
        await _answer_until(stopping, ports, streams, keys.ring, address)
        engine.inbox.put(sys.exit)  # ends `engine.run` below
        await asyncio.Future()  # the loop stays open, since the engine may yet deliver a step

    threading.Thread(target=uvloop.run, args=[run()], daemon=True).start()
    loop = started.result()
    signal.signal(signal.SIGTERM, lambda *_: loop.call_soon_threadsafe(stopping.set))
    on_ready()
    with contextlib.suppress(SystemExit):
        engine.run(lambda outputs: loop.call_soon_threadsafe(streams.deliver, outputs))
    engine.finish_saving(DISK_CACHE_STOP_S)


async def _answer_until(stopping: asyncio.Event, ports: Ports, streams: Streams, ring: KeyRing, address: str) -> None:
    """Look after the streams, the keys and the router's socket until it is time to stop, and then stop in order."""
    sweeper = asyncio.create_task(streams.sweep(ring))
    key_watcher = asyncio.create_task(ring.watch()) if ports.is_public else None
    socket_keeper = asyncio.create_task(ports.keep_socket(address))
    await stopping.wait()
    socket_keeper.cancel()
    await ports.report_stopping()
    await streams.drain()
    sweeper.cancel()
    if key_watcher:
        key_watcher.cancel()
    await ports.stop()
