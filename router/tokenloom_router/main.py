"""The router process."""

import asyncio
import gc
import socket
from collections.abc import Callable
from pathlib import Path
from typing import cast

import uvicorn
import uvloop
from pydantic import validate_call
from starlette.applications import Starlette

from tokenloom_proto.errors import StartupError
from tokenloom_router.app import make_app
from tokenloom_router.model import Model
from tokenloom_router.settings import RouterSettings

IDLE_CONNECTION_S = 120  # longer than proxies keep theirs, or they would answer 502


class Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """What is still open at the deadline gets an error, before uvicorn cuts its connection."""
        model: Model = cast(Starlette, self.config.app).state.model
        cause = "The server is shutting down"
        asyncio.get_running_loop().call_later(model.settings.graceful_termination_timeout, model.queue.fail_all, cause)
        await super().shutdown(sockets)


@validate_call
def main(
    model_id: str,
    folder: Path,
    addresses: list[str],
    listener: int,
    settings: RouterSettings,
    on_ready: Callable[[], None],
) -> None:
    """Serve on the socket whose descriptor is `listener`, in front of the shard groups at `addresses`."""

    async def serve() -> None:
        model = Model(model_id, folder, addresses, settings)
        config = uvicorn.Config(
            make_app(model),
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            timeout_keep_alive=IDLE_CONNECTION_S,
            timeout_graceful_shutdown=settings.graceful_termination_timeout + 1,
        )
        gc.freeze()
        async with asyncio.TaskGroup() as tasks:  # if the fleet's task fails, so does the process
            tasks.create_task(model.fleet.run(model.queue))
            tasks.create_task(Server(config).serve([socket.socket(fileno=listener)]))
            await model.fleet.is_ready.wait()
            on_ready()

    try:
        uvloop.run(serve())  # on SIGTERM uvicorn drains, then ends the process with the same signal
    except* StartupError as errors:
        first: BaseException = errors
        while isinstance(first, BaseExceptionGroup):
            first = first.exceptions[0]
        raise first from None
