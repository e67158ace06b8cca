"""Starts the router, the shards or both, watches them, and stops them in order."""

import asyncio
import contextlib
import logging
import signal
import socket
import time
from collections.abc import Callable, Coroutine
from functools import partial
from pathlib import Path

from tokenloom_launcher.announcement import announce
from tokenloom_launcher.flags.reading import Flags
from tokenloom_launcher.listed import prepare_all
from tokenloom_launcher.model_manager import ModelManager
from tokenloom_launcher.preparation import PreparedModel, new_run_folder
from tokenloom_launcher.processes.process import ChildProcess
from tokenloom_launcher.processes.startup_server import StartupServer
from tokenloom_launcher.settings import Settings
from tokenloom_proto.errors import StartupError
from tokenloom_proto.ports import open_port, raise_open_file_limit
from tokenloom_router.listing import Listing
from tokenloom_router.settings import BACKLOG, RouterSettings
from tokenloom_router.tls import server_context, tls_warnings

log = logging.getLogger(__name__)

EXIT_S = 2  # for a process to end once it has drained


def serve(flags: Flags, on_ready: Callable[[str], None] | None = None) -> None:
    """Run `serve`, `router` or `shard` until a signal or a failure.

    `on_ready` gets the URL, in place of the lines that would be printed.
    """
    settings = flags.settings()
    raise_open_file_limit()
    with contextlib.ExitStack() as cleanup:
        startup_server = None
        if settings.command != "shard":  # first, so that a busy port is not reported only after a download
            tls = server_context(settings)
            for warning in tls_warnings(settings, tls):
                log.warning(warning)
            listener = _open_http_port(settings.hostname, settings.port)
            startup_server = StartupServer(listener, tls, settings.log_requests)
            cleanup.callback(startup_server.close)
        models = prepare_all(flags.models())
        run_folder = cleanup.enter_context(new_run_folder())
        on_ready = on_ready or partial(announce, models)
        with contextlib.suppress(asyncio.CancelledError):
            asyncio.run(_supervise(flags, models, run_folder, startup_server, on_ready))


async def _supervise(
    flags: Flags,
    models: list[PreparedModel],
    run_folder: Path,
    startup_server: StartupServer | None,
    on_ready: Callable[[str], None],
) -> None:
    """Start the children and wait. A signal cancels this task: the first lets open requests finish, a second not."""
    _cancel_this_task_on_signals()
    settings = flags.settings()
    async with contextlib.AsyncExitStack() as cleanup:

        def in_background(work: Coroutine[None, None, None]) -> None:
            cleanup.callback(asyncio.create_task(work).cancel)

        manager = ModelManager(settings, run_folder, flags.added_model)
        cleanup.push_async_callback(manager.kill)
        router = None
        url = ""
        if startup_server:  # first, so that it imports while the models are sized
            descriptors = [startup_server.socket.fileno()]
            router = ChildProcess("router", "tokenloom_router.main", run_folder, None, pass_fds=descriptors)
            cleanup.push_async_callback(router.stop)
        listings = await manager.open(models)
        if router and startup_server:
            url = _url(startup_server)
            router.begin(_routers_arguments(settings, listings, startup_server.socket), launcher=manager)
            in_background(_hand_over_port(startup_server, router))
            if settings.shards:
                log.info(f"Listening at {url}, and waiting for {', '.join(settings.shards)}")
        in_background(_call_when_ready(manager, router, partial(on_ready, url)))

        failure = await _wait_for_signal_or_failure(manager.failure, router)
        deadline = time.monotonic() + settings.graceful_termination_timeout + EXIT_S
        manager.cancel_adds()
        if router:
            await router.stop(deadline - time.monotonic())
        await manager.close(None if failure else deadline)
        if failure:
            raise StartupError(failure.result())


def _cancel_this_task_on_signals() -> None:
    task = asyncio.current_task()
    assert task
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        numbers.append(signal.SIGHUP)
    for number in numbers:
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)


def _routers_arguments(settings: Settings, listings: list[Listing], listener: socket.socket) -> dict[str, object]:
    return {
        "listings": [listing.model_dump(mode="json") for listing in listings],
        "listener": listener.fileno(),
        "settings": settings.part(RouterSettings),
    }


async def _wait_for_signal_or_failure(
    models_failure: asyncio.Future[str], router: ChildProcess | None
) -> asyncio.Future[str] | None:
    """Give the models' failure or the router's `ended`, whichever finishes first. After a signal, give None."""
    endings = [models_failure, router.ended] if router else [models_failure]
    try:
        ended, _ = await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
    except asyncio.CancelledError:
        log.info("Stopping once open requests have finished; Ctrl-C again stops at once")
        return None
    return ended.pop()


async def _hand_over_port(startup_server: StartupServer, router: ChildProcess) -> None:
    """Answer until the router does. We then close our copy, or the port would outlast the router."""
    await router.accepting.wait()
    startup_server.close()


async def _call_when_ready(manager: ModelManager, router: ChildProcess | None, on_ready: Callable[[], None]) -> None:
    await manager.wait_until_started()
    if router:
        await router.ready.wait()
    on_ready()


def _open_http_port(hostname: str, port: int) -> socket.socket:
    return open_port(hostname, port, "--port", backlog=BACKLOG, is_dual_stack=hostname == "::")


def _url(server: StartupServer) -> str:
    scheme = "https" if server.tls else "http"
    host, port = server.socket.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
