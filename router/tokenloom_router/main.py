"""The router process."""

import asyncio
import gc
import logging
import socket
import sys
from collections.abc import Callable

import uvicorn
import uvloop
from pydantic import ConfigDict, SkipValidation, validate_call
from starlette.applications import Starlette

from tokenloom_proto.errors import StartupError
from tokenloom_router.app import make_app
from tokenloom_router.http.connection import Connection
from tokenloom_router.http.report import SERVER_STOPPED
from tokenloom_router.listing import Launcher, Listing
from tokenloom_router.metrics.monitor import Monitor
from tokenloom_router.serving.registry import Registry
from tokenloom_router.serving.server import Server
from tokenloom_router.settings import BACKLOG, RouterSettings
from tokenloom_router.tls import server_context

IDLE_CONNECTION_S = 120  # longer than proxies keep theirs, or they would answer 502
ACCEPTS_PER_ITERATION = 64  # libuv takes one connection from each copy of the socket in an iteration of the loop
LAST_WORDS_S = 1  # for the errors of the requests that were cut off to reach their clients
LAST_LINES_S = 0.5  # for the handlers of connections that are cut after that to end, and so be logged


class DrainingUvicorn(uvicorn.Server):
    """Keeps the port open while requests finish. What is left at the deadline gets an error before it is cut."""

    def __init__(self, app: Starlette, server: Server) -> None:
        config = uvicorn.Config(
            app,
            http=Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            timeout_keep_alive=IDLE_CONNECTION_S,
            timeout_graceful_shutdown=LAST_WORDS_S + LAST_LINES_S,  # type: ignore[arg-type]
        )
        super().__init__(config)
        self._server = server
        self._tls = server_context(server.settings)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """Listens in uvicorn's stead, since that has no setting for the timeouts of TLS."""
        await super().startup(sockets=[])
        settings = self._server.settings
        loop = asyncio.get_running_loop()
        for listener in sockets or []:
            accepting = await loop.create_server(
                lambda: Connection(self.config, self.server_state, self.lifespan.state),
                sock=listener,
                backlog=BACKLOG,
                ssl=self._tls,
                ssl_handshake_timeout=settings.upload_timeout if self._tls else None,
                ssl_shutdown_timeout=settings.download_timeout if self._tls else None,  # it covers a reply's rest too
            )
            self.servers.append(accepting)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._server.begin_stopping()
        if open_requests := set(self.server_state.tasks):
            await asyncio.wait(open_requests, timeout=self._server.settings.graceful_termination_timeout)
        self._server.fail_open_requests()
        asyncio.get_running_loop().call_later(LAST_WORDS_S, self._cut_connections)
        await super().shutdown(sockets)
        logging.shutdown()  # the signal that ends the process would lose the last lines

    def _cut_connections(self) -> None:
        for connection in list(self.server_state.connections):
            assert isinstance(connection, Connection)
            connection.cut(SERVER_STOPPED)


@validate_call(config=ConfigDict(arbitrary_types_allowed=True, hide_input_in_errors=True))  # the settings have keys
def main(
    listings: list[Listing],
    launcher: SkipValidation[Launcher],
    listener: int,
    settings: RouterSettings,
    on_accepting: Callable[[], None],
    on_ready: Callable[[], None],
) -> None:
    """Serves on the socket whose descriptor is `listener`, in front of the listed models' shard groups."""

    async def serve() -> None:
        monitor = Monitor(settings)
        models = Registry(listings, launcher, monitor.observer_for)
        await models.read_essential_files()
        server = Server(settings, models)
        monitor.watch(server, launcher)
        Connection.logs_requests = settings.log_requests
        Connection.timeout_s = settings.upload_timeout
        Connection.download_timeout_s = settings.download_timeout
        http_server = DrainingUvicorn(make_app(server, monitor), server)
        _tune_interpreter()
        async with asyncio.TaskGroup() as tasks:  # if an essential model fails, so does the process
            tasks.create_task(models.run())
            tasks.create_task(server.responses.run())
            tasks.create_task(server.follow_key_file())
            tasks.create_task(http_server.serve(_copies_of_socket(listener)))
            on_accepting()
            await models.wait_until_started()
            on_ready()

    try:
        uvloop.run(serve())  # on SIGTERM uvicorn drains, then ends the process with the same signal
    except* StartupError as errors:
        raise _first_leaf(errors) from None


def _tune_interpreter() -> None:
    """Keeps the garbage collector and worker threads from holding up the streams."""
    gc.freeze()
    gc.set_threshold(5000, 4, 50)  # few objects are in cycles, and a full collection holds up every stream
    sys.setswitchinterval(0.0005)  # the loop waits this long for the GIL, at each callback, while a thread has it


def _copies_of_socket(descriptor: int) -> list[socket.socket]:
    original = socket.socket(fileno=descriptor)
    return [original, *(original.dup() for _ in range(ACCEPTS_PER_ITERATION - 1))]


def _first_leaf(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
