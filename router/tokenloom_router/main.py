"""The router process."""

import asyncio
import gc
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import cast

import uvicorn
import uvloop
from pydantic import validate_call
from starlette.applications import Starlette

from tokenloom_proto.errors import StartupError
from tokenloom_router.app import make_app
from tokenloom_router.http.connection import Connection
from tokenloom_router.http.endpoint import STOPPING
from tokenloom_router.serving.served_model import Model
from tokenloom_router.settings import BACKLOG, RouterSettings

IDLE_CONNECTION_S = 120  # longer than proxies keep theirs, or they would answer 502
ACCEPTS_PER_TURN = 64  # libuv takes one connection from each copy of the socket in a turn of the loop


class Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """The port stays open while requests finish. What is left at the deadline gets an error before it is cut."""
        model: Model = cast(Starlette, self.config.app).state.model
        model.is_stopping = True
        if open_requests := set(self.server_state.tasks):
            await asyncio.wait(open_requests, timeout=model.settings.graceful_termination_timeout)
        model.queue.fail_all(STOPPING)
        await super().shutdown(sockets)


@validate_call
def main(
    model_id: str,
    folder: Path,
    addresses: list[str],
    listener: int,
    settings: RouterSettings,
    on_accepting: Callable[[], None],
    on_ready: Callable[[], None],
) -> None:
    """Serve on the socket whose descriptor is `listener`, in front of the shard groups at `addresses`."""

    async def serve() -> None:
        model = Model(model_id, folder, addresses, settings)
        Connection.timeout_s, Connection.download_timeout_s = settings.upload_timeout, settings.download_timeout
        config = uvicorn.Config(
            make_app(model),
            http=Connection,
            backlog=BACKLOG,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            timeout_keep_alive=IDLE_CONNECTION_S,
            timeout_graceful_shutdown=1,
        )
        _ = model.tokenizer.longest_token  # now, while nobody waits: it holds the GIL for long
        gc.freeze()
        gc.set_threshold(5000, 4, 50)  # few objects are in cycles, and a full collection holds up every stream
        sys.setswitchinterval(0.0005)  # the loop waits this long for the GIL, at each callback, while a thread has it
        port = socket.socket(fileno=listener)
        async with asyncio.TaskGroup() as tasks:  # if the fleet's task fails, so does the process
            tasks.create_task(model.fleet.run(model.queue))
            tasks.create_task(Server(config).serve([port, *(port.dup() for _ in range(ACCEPTS_PER_TURN - 1))]))
            on_accepting()
            await model.fleet.is_ready.wait()
            on_ready()

    try:
        uvloop.run(serve())  # on SIGTERM uvicorn drains, then ends the process with the same signal
    except* StartupError as errors:
        first: BaseException = errors
        while isinstance(first, BaseExceptionGroup):
            first = first.exceptions[0]
        raise first from None
